"""What `compare_targets` returns."""

import math
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tabulate import tabulate

from fxquant.accuracy.file_judge import Grade
from fxquant.accuracy.tables import in_three_digits

_TIMING_NOISE = 0.03  # Two timings of one file differ by about this share.


@dataclass(frozen=True)
class TargetRow:
    """The measurements of one target's file, in the result of `compare_targets`."""

    target: str
    """The target's name."""
    path: Path
    """Where the file was written."""
    milliseconds: float
    """The time of one run on the example."""
    snr_db: float
    """The lowest signal-to-noise ratio of the file's outputs against the float model's, in dB."""
    bytes: int
    """The size of the file, with any external weights."""
    verdict: Grade
    """`"good"`, `"poor"` or `"ruined"`, by the limits that `quantize` uses, or `"none"` if nothing could be judged."""
    reason: str = ""
    """Why the verdict is not good."""
    input_shapes: tuple[tuple[int, ...], ...] = ()
    """The example's shapes as the file takes them, which may be with the channels last."""


class TargetComparison(list[TargetRow]):
    """The result of `compare_targets`: a list of `TargetRow`s that prints as a table.

    The rows are sorted by time, with ruined files last.

    Attributes:
        float_milliseconds: the float model's time, by the name of the runtime that it ran in.
        left_out: by target, the reason why it has no file.
        method: what was timed and scored, as a sentence.
    """

    def __init__(
        self, rows: Iterable[TargetRow], float_milliseconds: dict[str, float], left_out: dict[str, str], method: str
    ) -> None:
        super().__init__(sorted(rows, key=lambda row: (row.verdict == "ruined", row.milliseconds)))
        self.float_milliseconds = float_milliseconds
        self.left_out = left_out
        self.method = method

    @property
    def best(self) -> TargetRow | None:
        """The fastest good file, or else the fastest without a verdict, or the most accurate. It is never ruined."""
        for verdict in ("good", "none"):
            for row in self:
                if row.verdict == verdict:
                    return row
        poor = [row for row in self if row.verdict == "poor"]
        return max(poor, key=lambda row: -math.inf if math.isnan(row.snr_db) else row.snr_db, default=None)

    def __str__(self) -> str:
        notes = [self.method]
        notes += [f"{row.target}: {row.verdict}, since {row.reason}" for row in self if row.reason]
        notes += [f"{target} is left out: {indented(reason)}" for target, reason in self.left_out.items()]
        return "\n".join([self._table(), "", *notes, self._conclusion()])

    __repr__ = __str__

    def _table(self) -> str:
        fastest_float = min(self.float_milliseconds.values())
        lines = []
        for row in self:
            time = [in_three_digits(row.milliseconds), f"{row.milliseconds / fastest_float:.2f}"]
            snr_db = "" if math.isnan(row.snr_db) else f"{row.snr_db:.1f}"
            file = [in_three_digits(row.bytes / 1e6), " ".join(str(list(each)) for each in row.input_shapes), row.path]
            lines.append([row.target, *time, snr_db, row.verdict, *file])
        for runtime, milliseconds in sorted(self.float_milliseconds.items(), key=lambda item: item[1]):
            time = [in_three_digits(milliseconds), f"{milliseconds / fastest_float:.2f}"]
            lines.append([f"float, in {runtime}", *time, "", "", "", "", ""])
        headers = ["target", "ms", "of float", "SNR (dB)", "verdict", "MB", "input", "file"]
        alignment = ["left", "right", "right", "right", "left", "right", "left", "left"]
        return tabulate(lines, headers, disable_numparse=True, colalign=alignment)

    def _conclusion(self) -> str:
        best = self.best
        if best is None:
            return "No file is fit for use: all are ruined"
        if best.verdict == "good":
            text = f"Best: {best.path}, the fastest good file"
        elif best.verdict == "none":
            text = f"No file is known to be good. The fastest without a verdict is {best.path}"
        else:
            text = f"No file is good. The most accurate is {best.path}"
        runtime, milliseconds = min(self.float_milliseconds.items(), key=lambda item: item[1])
        if best.milliseconds >= (1 - _TIMING_NOISE) * milliseconds:
            text += f". It is no faster than the float model in {runtime}"
        return text


def indented(reason: str) -> str:
    """The text with every line but the first indented."""
    return textwrap.indent(reason, "  ").lstrip()
