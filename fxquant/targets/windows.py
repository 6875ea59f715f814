"""How a conv's or a pool's window lies over its input, for runtimes that know only `SAME` and `VALID` padding."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fxquant.graph.ops import Op

_WHOLE_SIZE_TOLERANCE = 1e-6
"""A size times a factor counts as whole within this, since factors such as 1/3 are rounded."""


class Window(NamedTuple):
    """The windows along one axis. `span` counts the gaps of a dilated kernel too, and `before` is the padding ahead."""

    size: int
    results: int
    span: int
    stride: int
    before: int

    @property
    def after(self) -> int:
        """How far the last window reaches past the input."""
        return max((self.results - 1) * self.stride + self.span - self.size - self.before, 0)

    @property
    def is_same(self) -> bool:
        """Whether `SAME` padding puts the windows in these places."""
        return self.results == math.ceil(self.size / self.stride) and self.after - self.before in (0, 1)

    def padded(self, before: int, after: int) -> "Window":
        """The same windows over an input that holds this much of the padding already."""
        return self._replace(size=self.size + before + after, before=self.before - before)


def padding_of(windows: Sequence[Window]) -> str | None:
    """`"VALID"` or `"SAME"`, or None if neither gives these windows."""
    if not any(window.before or window.after for window in windows):
        return "VALID"
    return "SAME" if all(window.is_same for window in windows) else None


def ceil_padding(before: int, span: int, stride: int) -> int:
    """The padding at the end that gives a pool the windows of `ceil_mode` at any size. No window starts in it."""
    return min(before + stride, span) - 1


def per_axis(setting: Any, rank: int) -> list[Any]:
    values = list(setting) if isinstance(setting, (list, tuple)) else [setting]
    return values * rank if len(values) == 1 else values


def pool_windows(option: Callable[[str], Any], before: Sequence[int], after: Sequence[int]) -> list[Window]:
    """The windows of a max or average pool that takes the shape `before` to `after`. `option` is as `Op.option`."""
    rank = len(before) - 2
    spans = per_axis(option("kernel_size"), rank)
    strides = per_axis(option("stride") or spans, rank)
    paddings = per_axis(option("padding"), rank)
    return [Window(*each) for each in zip(before[2:], after[2:], spans, strides, paddings, strict=True)]


def is_dilated(max_pool: Op) -> bool:
    return set(per_axis(max_pool.option("dilation"), 1)) != {1}


def why_uneven(before: Sequence[int], after: Sequence[int]) -> str | None:
    """A reason to refuse an adaptive pool between these shapes, if its windows differ in size."""
    if any(size % count for size, count in zip(before, after, strict=True)):
        return f"an adaptive pool needs equal windows, but the size {after[2:]} does not divide {before[2:]}"
    return None


def rounds_size(resize: Op, before: Sequence[int], after: Sequence[int]) -> bool:
    """Whether a resizing takes its positions from a `scale_factor` that is not the ratio of its sizes."""
    if resize.option("recompute_scale_factor"):
        return False
    factors = per_axis(resize.option("scale_factor"), len(before) - 2)
    return any(
        isinstance(factor, float) and abs(size * factor - new_size) > _WHOLE_SIZE_TOLERANCE
        for factor, size, new_size in zip(factors, before[2:], after[2:], strict=True)
    )
