"""Runs the benchmarks, and writes their tables into docs/benchmarks.md and the README. It needs Linux.

Each step's result is stored, so a run that was cut short goes on where it stopped. A stored result holds until its tool
changes: fxquant's source, or a rival's version. Delete the store to measure everything again.
"""

import argparse
import importlib
import itertools
import json
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path

from benchmarks import pages
from benchmarks.bench import Bench, Table
from benchmarks.options import folder_of_images
from benchmarks.steps import ROOT, StepError, Steps

TABLES = {
    "making": "images",
    "accuracy": "images",
    "accuracy-unlike": "images",
    "latency": "images",
    "language": "language",
    "encoders": "encoders",
    "folders": "folders",
    "phones": "phones",
    "calls": "calls",
    "runtimes": "runtimes",
    "torch-files": "torch_files",
    "genai": "genai",
    "low-bits": "precisions",
    "qat": "qat",
    "float8": "precisions",
}
"""Each table's module in `benchmarks.tables`. The most important tables come first, and the last three time nothing."""

PAGE, README, PICTURE = "docs/benchmarks.md", "README.md", "docs/pictures/accuracy-latency.svg"
_HEADLINE_TABLES = ("accuracy-unlike", "latency", "phones", "encoders", "language")
_HEADLINE_HEADERS = ["Model", "Lower is better", "fxquant", "Rival", "The strongest rival"]


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("tables", nargs="*", metavar="TABLE", help=f"by default, all: {', '.join(TABLES)}")
    add("--images", type=folder_of_images, required=True, help="a folder with calib/ and val/")
    add("--llama-cpp", type=Path, help="the folder with llama.cpp's programs, if they are not on PATH")
    add("--other-text", type=Path, default=Path("/usr/share/games/fortunes/literature"), help="unlike Python's help")
    add("--tools", type=Path, default=ROOT / "build/consumers", help="holds optimum/, genai/ and litert-torch/")
    add("--store", type=Path, default=ROOT / "build/bench", help="for results and files")
    add("--jobs", type=int, default=2, help="how many steps run at once, while none is timed alone")
    add("--tiny", action="store_true", help="a trial on tiny data, which writes copies of the pages into the store")
    options = parser.parse_args()
    if unknown := [name for name in options.tables if name not in TABLES]:
        parser.error(f"there is no table {unknown[0]!r}; the tables are {', '.join(TABLES)}")
    if options.jobs < 1:
        parser.error("--jobs must be 1 or more")
    return options


def _measure(name: str, bench: Bench) -> Table:
    module = importlib.import_module(f"benchmarks.tables.{TABLES[name]}")
    return getattr(module, name.replace("-", "_"))(bench)


def publish(root: Path, store: Path, name: str, table: Table) -> None:
    """The README's rows from other tables are those of their last run."""
    text = pages.markdown(table.headers, table.rows)
    print(f"\n{name}, at {time.strftime('%X')}\n{text}\n", flush=True)
    pages.write(root / PAGE, name, text)
    if table.picture:
        (root / PICTURE).parent.mkdir(exist_ok=True)
        (root / PICTURE).write_text(table.picture, "utf-8")
    if name in _HEADLINE_TABLES:
        stored = {each: store / f"headlines-{each}.json" for each in _HEADLINE_TABLES}
        stored[name].write_text(json.dumps(table.headlines))
        rows = [row for path in stored.values() if path.exists() for row in json.loads(path.read_text())]
        pages.write(root / README, "headlines", pages.markdown(_HEADLINE_HEADERS, rows))


def run_tables(names: list[str], bench: Bench, write: Callable[[str, Table], None], jobs: int) -> list[str]:
    """Writes each table as soon as it is measured. Returns the names of the tables that failed."""
    failed, writing = [], threading.Lock()

    def run_in_order(group: list[str]) -> None:
        for name in group:
            try:
                table = _measure(name, bench)
                with writing:
                    write(name, table)
            except Exception as error:
                failed.append(name)
                reason = error if isinstance(error, StepError) else traceback.format_exc()
                print(f"\n{name} failed. {reason}\n", file=sys.stderr, flush=True)

    # The tables of one module share their steps. On two threads, they would only wait for each other.
    groups = [list(group) for _, group in itertools.groupby(names, TABLES.get)]
    with ThreadPool(jobs) as pool:
        pool.map(run_in_order, groups, chunksize=1)
    return failed


def main() -> int:
    options = _options()
    root, store, tools = ROOT, options.store.resolve(), options.tools.resolve()
    if options.tiny:
        root = store = store / "tiny"
        (root / PAGE).parent.mkdir(parents=True, exist_ok=True)
        for page in (PAGE, README):
            if not (root / page).exists():
                shutil.copy(ROOT / page, root / page)
    images = options.images.resolve()
    steps = Steps(store, tools, images)
    bench = Bench(steps.run, images, options.other_text, options.llama_cpp, options.tiny)
    pages.write(root / PAGE, "machine", pages.machine(tools))

    failed = run_tables(options.tables or list(TABLES), bench, partial(publish, root, store), options.jobs)
    if failed:
        print(f"These tables failed: {' '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
