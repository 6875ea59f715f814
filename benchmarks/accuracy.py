"""fxquant beside ONNX Runtime's quantizer and NNCF, on the same images. All figures come from the exported files."""

import hashlib
import json
import os
import subprocess
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from tabulate import tabulate

import fxquant
from benchmarks import cell, plot, rivals, subjects
from benchmarks.measures import agreement, in_turns, with_interval
from benchmarks.options import parser_with_images
from benchmarks.subjects import Subject, open_file
from fxquant.algorithms.metrics import divergences

CACHE = Path("build/bench")
HEADERS = ["tool", "KL (95% interval)", "agreement", "top-1", "latency", "size", "time", "memory (GB)"]


def cached_path(subject: Subject, tool: str) -> Path:
    """Named after all that the result depends on."""
    files = [Path(rivals.__file__), Path(subjects.__file__), *subject.paths("calib"), *subject.paths("val")]
    if tool not in rivals.RIVALS:
        files += [Path(cell.__file__), *sorted(Path(fxquant.__file__).parent.rglob("*.py"))]
    digest = hashlib.sha256(" ".join(map(version, ("torch", "onnxruntime", "nncf", "openvino", "timm"))).encode())
    for file in files:
        digest.update(file.read_bytes())
    suffix = "xml" if tool == "nncf-openvino" else "onnx"
    return CACHE / f"{Path(subject.name).name}-{tool}-{digest.hexdigest()[:12]}.{suffix}"


def run_cell(subject: Subject, tool: str) -> Path | None:
    path = cached_path(subject, tool)
    if not path.with_suffix(".json").exists():
        print(f"running {tool} on {subject.name}", file=sys.stderr, flush=True)
        arguments = [subject.name, tool, subject.images, cached_path(subject, "float"), path]
        done = subprocess.run([sys.executable, "-m", "benchmarks.cell", *arguments], capture_output=True, text=True)
        if done.returncode:
            print(f"{tool} failed on {subject.name}: {done.stderr.strip().splitlines()[-1:]}", flush=True)
            return None
    return path


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, path.with_suffix(".bin")) if file.exists())


def table(subject: Subject, paths: dict[str, Path], runtime: str) -> tuple[str, plot.Points]:
    """Latency and size are shares of the float file's, and time counts float passes over the calibration images."""
    prefixes = [path.name.partition("_")[0] for path in subject.paths("val")]
    labels = torch.tensor([int(prefix) for prefix in prefixes]) if all(map(str.isdigit, prefixes)) else None
    costs = {tool: json.loads(path.with_suffix(".json").read_text()) for tool, path in paths.items()}
    logits = {tool: torch.from_numpy(np.load(path.with_suffix(".npy"))) for tool, path in paths.items()}
    image = next(subject.batches("val"))[:1].numpy()
    jobs = {tool: partial(open_file(path, runtime), image) for tool, path in paths.items()}
    times = in_turns(jobs, 20 if subject.is_transformer else 80)
    rows, points = [], {}
    for tool, path in paths.items():
        top1 = "" if labels is None else f"{(logits[tool].argmax(1) == labels).double().mean():.1%}"
        errors, latency = divergences(logits["float"], logits[tool]), times[tool] / times["float"]
        shares = f"{latency:.3f}", f"{size_of(path) / size_of(paths['float']):.3f}"
        cost = f"{costs[tool]['seconds'] / costs['float']['seconds']:.1f}", f"{costs[tool]['peak'] / 1e9:.1f}"
        name = tool if tool in rivals.RIVALS else f"fxquant {tool}"
        row = [name, with_interval(errors), agreement(logits["float"], logits[tool]), top1, *shares, *cost]
        rows.append(row if tool != "float" else [tool, "", "", top1])
        points[tool] = (latency, float(errors.mean()))
    note = f"Float: {1000 * times['float']:.1f} ms in {runtime}; {costs['float']['seconds']:.1f} s for a pass."
    return f"{tabulate(rows, HEADERS, 'github', disable_numparse=True)}\n\n{note}", points


def main() -> None:
    parser = parser_with_images(__doc__, [*subjects.CNNS, subjects.DEIT, subjects.VIT, *subjects.MORE_FAMILIES])
    parser.add_argument("--settings", nargs="*", default=["w8a8", "w8a8-openvino"], help=cell.with_fxquant.__doc__)
    parser.add_argument("--rivals", nargs="*", default=list(rivals.RIVALS)[1:], choices=list(rivals.RIVALS)[1:])
    parser.add_argument("--plot", type=Path, default=CACHE / "accuracy-latency.svg")
    options = parser.parse_args()
    os.environ.update(NNCF_CI="1", CI="true")  # no telemetry
    CACHE.mkdir(parents=True, exist_ok=True)
    points = {}
    for subject in (Subject(name, options.images) for name in options.models):
        if source := run_cell(subject, "float"):
            paths = {tool: path for tool in (*options.rivals, *options.settings) if (path := run_cell(subject, tool))}
            print(f"\n### {subject.name}")
            for runtime in dict.fromkeys(map(cell.runtime_of, paths)):
                own = {tool: path for tool, path in paths.items() if cell.runtime_of(tool) == runtime}
                text, found = table(subject, {"float": source, **own}, runtime)
                print(f"\n{text}", flush=True)
                points.update({subject.name: found} if runtime == "onnxruntime" else {})
    if points:
        plot.draw(points, options.plot)


if __name__ == "__main__":
    main()
