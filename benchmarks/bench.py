"""What a benchmark is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from benchmarks.steps import Result
from benchmarks.subjects import BATCH, TINY, Subject

T = TypeVar("T")
CALIBRATED, SCORED = 256, 244


@dataclass(frozen=True)
class Bench:
    run: Callable[..., Result]
    """See `Steps.run`."""
    images: Path
    other_text: Path
    llama_cpp: Path | None
    is_tiny: bool
    """Whether models and data shrink so far that the run shows only that the benchmarks work."""

    def sized(self, full: T, tiny: T) -> T:
        return tiny if self.is_tiny else full

    def subject(self, name: str, calibrated: int = CALIBRATED) -> Subject:
        return Subject(name, self.images, self.sized(calibrated, BATCH), self.sized(SCORED, BATCH))

    def subjects(self, names: list[str], calibrated: int = CALIBRATED) -> list[Subject]:
        return [self.subject(name, calibrated) for name in self.sized(names, [TINY])]


@dataclass
class Table:
    headers: list[str]
    rows: list[list[str]] = field(default_factory=list)
    headlines: list[list[str]] = field(default_factory=list)
    """Its rows in the README."""
    picture: str = ""
    """The README's picture, as SVG."""

    def add_headline(self, job: str, measure: str, ours: float, rivals: dict[str, float]) -> None:
        """Beside the rival with the lowest figure. The better figure is bold."""
        rival = min(rivals, key=rivals.__getitem__)
        own, theirs = figure(ours), figure(rivals[rival])
        if float(own) < float(theirs):
            own = f"**{own}**"
        elif float(theirs) < float(own):
            theirs = f"**{theirs}**"
        self.headlines.append([job, measure, own, theirs, rival])


def figure(value: float) -> str:
    """Two significant digits, with no exponent."""
    exponent = int(f"{value:.1e}".partition("e")[2])
    return f"{value:.{max(0, 1 - exponent)}f}"


def megabytes(path: Path) -> str:
    return f"{path.stat().st_size / 1e6:.1f}"
