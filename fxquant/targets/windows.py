"""How a conv's or a pool's window lies over its input, for runtimes that know only `SAME` and `VALID` padding."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Window(NamedTuple):
    """Along one axis. `span` counts the gaps of a dilated kernel too, and `before` is the padding ahead."""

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
        """Over an input that holds this much of the padding already."""
        return self._replace(size=self.size + before + after, before=self.before - before)


def padding_of(windows: Sequence[Window]) -> str | None:
    if not any(window.before or window.after for window in windows):
        return "VALID"
    return "SAME" if all(window.is_same for window in windows) else None


def ceil_padding(before: int, span: int, stride: int) -> int:
    """The padding at the end that gives a pool the windows of `ceil_mode`, at any size. None starts in the padding."""
    return min(before + stride, span) - 1


def per_axis(setting: Any, rank: int) -> list[Any]:
    values = list(setting) if isinstance(setting, (list, tuple)) else [setting]
    return values * rank if len(values) == 1 else values


def pool_windows(option: Callable[..., Any], before: Sequence[int], after: Sequence[int]) -> list[Window]:
    """Of a max or average pool with these `Op.option`s, which takes a batch of shape `before` to one of `after`."""
    spans = option("kernel_size", 1)
    settings = (
        per_axis(each, len(before) - 2) for each in (spans, option("stride", 2) or spans, option("padding", 3, 0))
    )
    return [Window(*each) for each in zip(before[2:], after[2:], *settings, strict=True)]


def rounds_size(option: Callable[..., Any], before: Sequence[int], after: Sequence[int]) -> bool:
    """Whether a resizing with these `Op.option`s takes its positions from a factor that its sizes do not give."""
    sizes = zip(per_axis(option("scale_factor", 2), len(before) - 2), before[2:], after[2:], strict=True)
    is_rounded = any(isinstance(factor, float) and abs(size * factor - new) > 1e-6 for factor, size, new in sizes)
    return is_rounded and not option("recompute_scale_factor", 5)
