"""The command that runs the benchmarks: its steps, and the pages that it writes."""

import re
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from benchmarks import pages
from benchmarks.__main__ import PAGE, README, TABLES, publish, run_tables
from benchmarks.bench import Bench, Table, figure
from benchmarks.steps import ROOT, StepError, Steps


def test_the_page_has_a_place_for_each_table():
    places = re.findall(r"<!-- table: (\S+) -->", (ROOT / PAGE).read_text("utf-8"))
    assert sorted(places) == sorted(["machine", *TABLES])


def test_a_table_replaces_only_what_is_between_its_markers(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("A\n<!-- table: a -->\nold\n<!-- end -->\nB\n<!-- table: b -->\nkept\n<!-- end -->\n")
    pages.write(page, "a", r"new \1")
    assert (
        page.read_text()
        == "A\n<!-- table: a -->\n\nnew \\1\n\n<!-- end -->\nB\n<!-- table: b -->\nkept\n<!-- end -->\n"
    )


def test_a_marker_with_no_end_is_refused(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("<!-- table: a -->\nprose\n<!-- table: b -->\n<!-- end -->\n")
    with pytest.raises(ValueError, match="must hold"):
        pages.write(page, "a", "new")


@pytest.mark.parametrize(("value", "text"), [(0.002149, "0.0021"), (0.0996, "0.10"), (5.74, "5.7"), (171.2, "171")])
def test_figures_have_two_digits_and_no_exponent(value, text):
    assert figure(value) == text


def test_a_headline_is_against_the_strongest_rival_even_where_that_wins():
    table = Table([])
    table.add_headline("job", "KL", 0.2, {"weak": 0.9, "strong": 0.1})
    assert table.headlines == [["job", "KL", "0.20", "**0.10**", "strong"]]


def test_a_table_that_runs_alone_keeps_the_other_headlines(tmp_path):
    (tmp_path / "docs").mkdir()
    for page in (PAGE, README):
        (tmp_path / page).write_bytes((ROOT / page).read_bytes())
    for name, job in (("language", "stale job"), ("phones", "phone job"), ("language", "fresh job")):
        publish(tmp_path, tmp_path, name, Table(["Model"], headlines=[[job]]))
    assert re.findall(r"\| (\w+) job \|", (tmp_path / README).read_text("utf-8")) == ["phone", "fresh"]


def test_a_table_that_fails_does_not_stop_the_next(tmp_path):
    def run(step, *arguments, **options):
        if step.__name__ == "time_starts":
            raise StepError("no Python")
        return defaultdict(lambda: 1.0)

    written = []
    bench = Bench(run, tmp_path, tmp_path, None, is_tiny=True)
    assert run_tables(["calls", "torch-files"], bench, lambda name, _: written.append(name), jobs=1) == ["calls"]
    assert written == ["torch-files"]


def _count_runs(_: Path, log: Path) -> dict[str, int]:
    with log.open("a") as file:
        file.write("x")
    return {"runs": len(log.read_text())}


def _fail(_: Path) -> None:
    raise ValueError("no such model")


def _tick(_: Path, log: Path, stop: Path) -> None:
    while not stop.exists():
        _count_runs(_, log)
        time.sleep(0.01)


def _count_ticks(_: Path, log: Path) -> dict[str, int]:
    before = len(log.read_text())
    time.sleep(0.3)
    return {"ticks": len(log.read_text()) - before}


@pytest.mark.slow
def test_a_later_run_takes_the_stored_result(tmp_path):
    results = [Steps(tmp_path, tmp_path, tmp_path / "images").run(_count_runs, tmp_path / "log") for _ in range(2)]
    assert [result["runs"] for result in results] == [1, 1]


@pytest.mark.slow
def test_a_failed_step_shows_the_end_of_its_log(tmp_path):
    with pytest.raises(StepError, match="no such model"):
        Steps(tmp_path, tmp_path, tmp_path).run(_fail)


@pytest.mark.slow
def test_other_steps_pause_while_one_runs_alone(tmp_path):
    steps, log, stop = Steps(tmp_path, tmp_path, tmp_path), tmp_path / "log", tmp_path / "stop"
    with ThreadPoolExecutor(1) as pool:
        ticking = pool.submit(steps.run, _tick, log, stop)
        try:
            while not log.exists() and not ticking.done():
                time.sleep(0.1)
            assert steps.run(_count_ticks, log, alone=True)["ticks"] == 0
        finally:
            stop.touch()
        ticking.result()
