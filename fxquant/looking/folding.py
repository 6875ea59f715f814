"""Folds each run of equal blocks into its first. Blocks are found by their ops and wiring, whatever they are named.

If the picture is then still large, blocks fold that are only similar, as the levels of a U-Net are: they have the same
ops and inner wiring, but differ in their sizes or in their edges to other blocks.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fxquant.looking.boxes import Box, Row

_FEWEST_TO_FOLD = 16
"""A graph with fewer boxes fits a page as it is."""
_MOST_BOXES_IN_FULL = 24
"""About one column. Up to this many boxes, nothing is folded that would hide a size or an edge."""
_FEWEST_SIMILAR = 3
"""Two blocks are often similar by chance."""


class Block(NamedTuple):
    """The boxes that stand for several repeats, and the name of the module that each repeat is, if it is one."""

    boxes: range
    names: list[str]
    are_equal: bool


class _Run(NamedTuple):
    start: int
    period: int
    repeats: int
    are_equal: bool

    @property
    def boxes(self) -> range:
        return range(self.start, self.start + self.period * self.repeats)

    @property
    def hidden(self) -> int:
        return self.period * (self.repeats - 1)

    def overlaps(self, other: "_Run") -> bool:
        return self.start < other.boxes.stop and other.start < self.boxes.stop


def fold(boxes: list[Box]) -> tuple[list[Box], list[Block]]:
    if len(boxes) < _FEWEST_TO_FOLD:
        return boxes, []
    runs = _runs_to_fold(boxes)
    stands_for = {index: [index] for index in range(len(boxes))}
    earlier_repeats: dict[int, range] = {}
    for run in runs:
        for index in run.boxes[run.period :]:
            offset = (index - run.start) % run.period
            stands_for[run.start + offset] += stands_for.pop(index)
            earlier_repeats[index] = range(run.start, index - offset)
    new_index = {old: new for new, olds in enumerate(stands_for.values()) for old in olds}
    folded = []
    for first, olds in stands_for.items():
        rows = [_merged(same) for same in zip(*(boxes[old].rows for old in olds), strict=True)]
        sources: list[int] = []
        for old in olds:  # The frame around the block stands for the edges from one repeat to a later repeat.
            sources += (new_index[each] for each in boxes[old].sources if each not in earlier_repeats.get(old, ()))
        folded.append(replace(boxes[first], rows=rows, sources=list(dict.fromkeys(sources))))
    blocks = []
    for run in runs:
        names = [_module_name(boxes[start : start + run.period]) for start in run.boxes[:: run.period]]
        blocks.append(Block(range(new_index[run.start], new_index[run.start] + run.period), names, run.are_equal))
    return folded, blocks


def _merged(rows: tuple[Row, ...]) -> Row:
    noise = max((row.noise for row in rows if row.noise is not None), default=None)
    shape = rows[0].shape if len({row.shape for row in rows}) == 1 else None
    return replace(rows[0], names=[name for row in rows for name in row.names], shape=shape, noise=noise)


def _module_name(boxes: list[Box]) -> str:
    """The innermost module that holds these ops. Quantizers lie outside the model's own tree."""
    paths = [row.names[0].split(".") for box in boxes if box.style != "quantizer" for row in box.rows]
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return ".".join(names[0] for names in shared)


def _runs_to_fold(boxes: list[Box]) -> list[_Run]:
    """A run of similar blocks tells less than a run of equal blocks, so it must hide over twice as much to win."""
    equal = _runs(boxes, are_equal=True)
    if len(boxes) - sum(run.hidden for run in equal) <= _MOST_BOXES_IN_FULL:
        return equal
    similar = [
        run
        for run in _runs(boxes, are_equal=False)
        if run.hidden > 2 * sum(other.hidden for other in equal if run.overlaps(other))
    ]
    return similar + [run for run in equal if not any(map(run.overlaps, similar))]


def _runs(boxes: list[Box], *, are_equal: bool) -> list[_Run]:
    """Runs that do not overlap. Those that hide most come first."""
    taken: set[int] = set()
    last_reader = {source: index for index, box in enumerate(boxes) for source in box.sources}
    fewest_repeats = 2 if are_equal else _FEWEST_SIMILAR

    def link(start: int, period: int) -> tuple[int, ...]:
        if not taken.isdisjoint(range(start, start + 2 * period)):
            return ()
        return _equal_link(boxes, start, period, last_reader) if are_equal else _similar_link(boxes, start, period)

    runs = []
    for stretch, period in _periodic_stretches([_look(box, with_sizes=are_equal) for box in boxes]):
        if len(stretch) - len(taken.intersection(stretch)) < fewest_repeats * period:
            continue
        for start in _starts(boxes, stretch, period):
            starts = range(start, stretch.stop - period + 1, period)
            links = [link(first, period) for first in starts[:-1]]
            for first, repeats in _linked_repeats(starts, links):
                run = _Run(first, period, repeats, are_equal)
                saves_room = run.hidden > 1  # The frame takes as much room as one box.
                if repeats >= fewest_repeats and saves_room and taken.isdisjoint(run.boxes):
                    taken.update(run.boxes)
                    runs.append(run)
            if any(links):
                break
    return runs


def _periodic_stretches(looks: list[Any]) -> list[tuple[range, int]]:
    """Each stretch of boxes that look like those one period later, with that period."""
    numbers: dict[Any, int] = {}
    codes = np.array([numbers.setdefault(look, len(numbers)) for look in looks])
    found = []
    for period in range(1, len(looks) // 2 + 1):
        is_equal = codes[period:] == codes[:-period]
        ends = np.flatnonzero(np.diff(is_equal, prepend=False, append=False)).reshape(-1, 2)
        for start, stop in ends[ends[:, 1] - ends[:, 0] >= period].tolist():
            found.append((range(start, stop + period), period))
    return sorted(found, key=lambda each: (len(each[0]) // each[1] - 1) * each[1], reverse=True)


def _look(box: Box, *, with_sizes: bool) -> Any:
    ops = box.style, tuple((row.what, row.is_highlighted) for row in box.rows)
    if not with_sizes:
        return ops
    return ops, len(box.sources), tuple((row.shape, row.weight_shapes) for row in box.rows)


def _starts(boxes: list[Box], stretch: range, period: int) -> list[int]:
    """Where the first repeat may start.

    A block reads best if the repeats are named alike, and each is one module with the quantizer of its output.
    """

    def names_without_numbers(start: int) -> list[str]:
        rows = [row for box in boxes[start : start + period] if box.style != "quantizer" for row in box.rows]
        return [re.sub(r"_?\d+", "", row.names[0]) for row in rows]

    def merit(start: int) -> tuple[bool, int, bool]:
        name = _module_name(boxes[start : start + period])
        are_named_alike = names_without_numbers(start) == names_without_numbers(start + period)
        return are_named_alike, len(name.split(".")) if name else 0, boxes[start].style != "quantizer"

    spare = len(stretch) % period
    return sorted(range(stretch.start, stretch.start + spare + 1), key=merit, reverse=True)


def _equal_link(boxes: list[Box], start: int, period: int, last_reader: dict[int, int]) -> tuple[int, ...]:
    """Which boxes of the repeat at `start` the next repeat reads. It is empty unless both are wired alike."""
    following = start + period
    handed_on = []
    for index in range(start, following):
        is_read_later = last_reader.get(index, index) >= following + period
        if is_read_later:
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


def _similar_link(boxes: list[Box], start: int, period: int) -> tuple[int, ...]:
    """It is empty unless the next repeat reads the repeat at `start`, and both have the same edges inside."""

    def inner_edges(first: int) -> list[list[int]]:
        return [[source - first for source in box.sources if source >= first] for box in boxes[first : first + period]]

    following = start + period
    sources = {source for box in boxes[following : following + period] for source in box.sources}
    is_read = not sources.isdisjoint(range(start, following))
    return (period,) if is_read and inner_edges(start) == inner_edges(following) else ()


def _linked_repeats(starts: range, links: list[tuple[int, ...]]) -> Iterator[tuple[int, int]]:
    """The start and the number of each row of repeats that are linked in one way."""
    position = 0
    for link, same in itertools.groupby(links):
        count = len(list(same))
        if link:
            yield starts[position], count + 1
        position += count
