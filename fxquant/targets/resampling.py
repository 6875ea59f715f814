"""Pools and resizings that a runtime's kernels lack, as a product with one stored matrix for each axis."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.graph.ops import Op
from fxquant.patterns.building import Builder, decomposition
from fxquant.targets.matching import shape_of, varying
from fxquant.targets.windows import padding_of, per_axis, pool_windows, rounds_size, why_uneven

_MODES = ("nearest", "nearest-exact", "linear", "bilinear")
"""LiteRT has a kernel for these."""


def _shapes(found: Op) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the op's input and of its result. Both are empty unless it takes a batch of rows or of images."""
    before, after = shape_of(found.main_operands[0]) or (), found.shape or ()
    rank = len(before) - 2
    has_batch = found.kind == "resize" or f"{rank}d" in found.spelling.__name__
    return (before, after) if rank in (1, 2) and has_batch else ((), ())


def _by_matrices(build: Builder, resample: Callable[[Tensor, int], Tensor]) -> Any:
    """`resample(rows, axis)` does to a batch of rows what the op does along one of its spatial axes."""
    x, source = build.x, build.op.main_operands[0]
    rank = len(source.meta["shape"]) - 2
    for axis in range(rank):
        size = build.pinned_size(source, 2 + axis, "its weights are stored")
        matrix = resample(torch.eye(size)[None], axis)[0].to(build.op.node.meta["dtype"])
        if axis == rank - 1:
            x = x @ build.stored(matrix, "along_rows")
        else:
            x = build.stored(matrix.T.contiguous(), "along_columns") @ x
    return x


def _is_uneven(pool: Op) -> bool:
    return why_uneven(*_shapes(pool)) is not None


@decomposition(varying("adaptive_avg_pool", where=_is_uneven))
def decompose_uneven_pool(build: Builder) -> Any:
    sizes = (build.op.shape or ())[2:]
    return _by_matrices(build, lambda rows, axis: F.adaptive_avg_pool1d(rows, sizes[axis]))


def _has_odd_windows(pool: Op) -> bool:
    """Whether it leaves out of its averages some padding that `SAME` would not give it."""
    before, after = _shapes(pool)
    if not before or len(pool.node.all_input_nodes) > 1 or pool.option("divisor_override"):
        return False
    windows = pool_windows(pool.option, before, after)
    if pool.option("count_include_pad"):
        windows = [window.padded(window.before, window.before) for window in windows]
    return padding_of(windows) is None


@decomposition(varying("avg_pool", where=_has_odd_windows))
def decompose_odd_average_pool(build: Builder) -> Any:
    option = build.op.option
    windows = pool_windows(option, *_shapes(build.op))
    pool = partial(F.avg_pool1d, ceil_mode=option("ceil_mode"), count_include_pad=option("count_include_pad"))
    return _by_matrices(
        build, lambda rows, axis: pool(rows, windows[axis].span, windows[axis].stride, windows[axis].before)
    )


def _is_odd_resizing(resize: Op) -> bool:
    before, after = _shapes(resize)
    if not before:
        return False
    return resize.option("mode") not in _MODES or resize.option("antialias") or rounds_size(resize, before, after)


@decomposition(varying("resize", where=_is_odd_resizing))
def decompose_odd_resizing(build: Builder) -> Any:
    """It takes bicubic, area and antialiased resizing, and a `scale_factor` that gives no whole size."""
    option, (_, after) = build.op.option, _shapes(build.op)
    mode = "bilinear" if option("mode") == "linear" else option("mode")
    settings = {name: option(name) for name in ("align_corners", "recompute_scale_factor", "antialias")}

    def resize(rows: Tensor, axis: int) -> Tensor:
        if option("scale_factor") is None:
            new_size: Any = {"size": (1, after[2 + axis])}
        else:
            new_size = {"scale_factor": (1.0, per_axis(option("scale_factor"), len(after) - 2)[axis])}
        return F.interpolate(rows[:, :, None], mode=mode, **new_size, **settings)[:, :, 0]

    return _by_matrices(build, resize)
