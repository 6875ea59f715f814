"""Folds each run of equal blocks into its first. Blocks are found by their ops and wiring, whatever they are named."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fxquant.looking.boxes import Box, Row

_FEWEST_TO_FOLD = 16
"""A graph with fewer boxes fits a page as it is."""


class Block(NamedTuple):
    """The boxes that stand for several repeats, and the name of the module that each repeat is, if it is one."""

    boxes: range
    names: list[str]


class _Run(NamedTuple):
    start: int
    period: int
    repeats: int

    @property
    def boxes(self) -> range:
        return range(self.start, self.start + self.period * self.repeats)


def fold(boxes: list[Box]) -> tuple[list[Box], list[Block]]:
    if len(boxes) < _FEWEST_TO_FOLD:
        return boxes, []
    runs = _runs(boxes)
    stands_for = {index: [index] for index in range(len(boxes))}
    for run in runs:
        for index in run.boxes[run.period :]:
            stands_for[run.start + (index - run.start) % run.period] += stands_for.pop(index)
    new_index = {old: new for new, olds in enumerate(stands_for.values()) for old in olds}
    folded = []
    for first, olds in stands_for.items():
        rows = [_merged(same) for same in zip(*(boxes[old].rows for old in olds), strict=True)]
        folded.append(replace(boxes[first], rows=rows, sources=[new_index[old] for old in boxes[first].sources]))
    blocks = []
    for run in runs:
        names = [_module_name(boxes[start : start + run.period]) for start in run.boxes[:: run.period]]
        blocks.append(Block(range(new_index[run.start], new_index[run.start] + run.period), names))
    return folded, blocks


def _merged(rows: tuple[Row, ...]) -> Row:
    noise = max((row.noise for row in rows if row.noise is not None), default=None)
    return replace(rows[0], names=[name for row in rows for name in row.names], noise=noise)


def _module_name(boxes: list[Box]) -> str:
    """The innermost module that holds these ops. Quantizers lie outside the model's own tree."""
    paths = [row.names[0].split(".") for box in boxes if box.style != "quantizer" for row in box.rows]
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return ".".join(names[0] for names in shared)


def _runs(boxes: list[Box]) -> list[_Run]:
    """Runs that do not overlap. Those that hide most come first."""
    last_reader = {source: index for index, box in enumerate(boxes) for source in box.sources}
    taken: set[int] = set()
    runs = []
    for stretch, period in _periodic_stretches(boxes):
        if len(stretch) - len(taken.intersection(stretch)) < 2 * period:
            continue
        for start in _starts(boxes, stretch, period):
            starts = range(start, stretch.stop - period + 1, period)
            links = [_link(boxes, first, period, last_reader, taken) for first in starts[:-1]]
            for run in _linked_runs(starts, links):
                if taken.isdisjoint(run.boxes):
                    taken.update(run.boxes)
                    runs.append(run)
            if any(links):
                break
    return runs


def _periodic_stretches(boxes: list[Box]) -> list[tuple[range, int]]:
    """Each stretch of boxes that look like those one period later, with that period."""
    looks: dict[Any, int] = {}
    codes = np.array([looks.setdefault(_look(box), len(looks)) for box in boxes])
    found = []
    for period in range(1, len(boxes) // 2 + 1):
        is_equal = codes[period:] == codes[:-period]
        ends = np.flatnonzero(np.diff(is_equal, prepend=False, append=False)).reshape(-1, 2)
        for start, stop in ends[ends[:, 1] - ends[:, 0] >= period].tolist():
            found.append((range(start, stop + period), period))
    return sorted(found, key=lambda each: (len(each[0]) // each[1] - 1) * each[1], reverse=True)


def _look(box: Box) -> Any:
    rows = tuple((row.what, row.shape, row.weight_shapes, row.is_highlighted) for row in box.rows)
    return box.style, len(box.sources), rows


def _starts(boxes: list[Box], stretch: range, period: int) -> list[int]:
    """Where the first repeat may start. A block reads best as one module, with the quantizer of its output."""

    def merit(start: int) -> tuple[int, bool]:
        name = _module_name(boxes[start : start + period])
        return len(name.split(".")) if name else 0, boxes[start].style != "quantizer"

    spare = len(stretch) % period
    return sorted(range(stretch.start, stretch.start + spare + 1), key=merit, reverse=True)


def _link(boxes: list[Box], start: int, period: int, last_reader: dict[int, int], taken: set[int]) -> tuple[int, ...]:
    """Which boxes of the repeat at `start` the next repeat reads. It is empty unless both are wired alike."""
    following = start + period
    handed_on = []
    for index in range(start, following):
        is_read_later = last_reader.get(index, index) >= following + period
        if is_read_later or index in taken or index + period in taken:
            return ()
        for source, next_source in zip(boxes[index].sources, boxes[index + period].sources, strict=True):
            if source >= start:
                if next_source != source + period:
                    return ()
            elif start <= next_source < following:
                handed_on.append(next_source - start)
            elif next_source != source:  # All repeats may read one tensor, such as a mask.
                return ()
    return tuple(handed_on)


def _linked_runs(starts: range, links: list[tuple[int, ...]]) -> Iterator[_Run]:
    position = 0
    for link, same in itertools.groupby(links):
        count = len(list(same))
        if link:
            yield _Run(starts[position], starts.step, count + 1)
        position += count
