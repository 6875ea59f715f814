"""What a solver needs to know of a layer's inputs: means and covariances of their patches."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.errors import ConfigError
from fxquant.graph.layers import Geometry, widened

_LOUD = {False: 20, True: 200}
"""How many times as large as most a patch of a Linear, or of a conv, must be to be left out."""
_BAND = 384
_PATCHES_PER_PRODUCT = 768


def windows(geometry: Geometry, x: Tensor) -> Tensor:
    """A view `[*positions, *kernel, channels]` of what the layer multiplies its rows with."""
    rank = len(geometry.kernel)
    if not rank:
        return x.reshape(-1, x.shape[-1])
    x = x if x.dim() == rank + 2 else x[None]
    stride, spans = geometry.stride, [(k - 1) * d for k, d in zip(geometry.kernel, geometry.dilation, strict=True)]
    if geometry.output_padding is not None:  # a plain conv over the input with zeros put between its values
        spread = x.new_zeros(*x.shape[:2], *((n - 1) * s + 1 for n, s in zip(x.shape[2:], stride, strict=True)))
        spread[(slice(None), slice(None), *(slice(None, None, s) for s in stride))] = x
        sides = zip(spans[::-1], geometry.padding[::2], geometry.output_padding[::-1], strict=True)
        x, stride = F.pad(spread, [span - p + more for span, p, extra in sides for more in (0, extra)]), (1,) * rank
    elif any(geometry.padding):
        x = geometry.pad(x)
    x = x.movedim(1, -1)
    x = x.contiguous() if math.prod(geometry.kernel) > 1 else x
    for axis in range(rank):
        x = x.unfold(1 + axis, spans[axis] + 1, stride[axis])[..., :: geometry.dilation[axis]]
    return x.movedim(1 + rank, -1)


def patches(geometry: Geometry, view: Tensor, picked: Tensor) -> Tensor:
    """`[groups, patches, K]` at the picked positions, with K in the order of the layer's rows."""
    positions = view.shape[: view.dim() - 1 - len(geometry.kernel)]
    if math.prod(geometry.kernel) == 1 and view.is_contiguous():
        found = view.flatten(0, len(positions) - 1).index_select(0, picked.to(view.device))
    else:
        found = view[tuple(torch.from_numpy(index) for index in np.unravel_index(picked.numpy(), positions))]
    found = widened(found).reshape(len(picked), -1, geometry.groups, geometry.in_channels // geometry.groups)
    found = found.flip(1) if geometry.is_transposed else found
    return found.permute(2, 0, 1, 3).reshape(geometry.groups, len(picked), -1)


def _are_usual(rows: Tensor, loud: float) -> Tensor:
    """One massive token, or padding with a sentinel, would decide the fit for all the other rows."""
    sizes = torch.linalg.vector_norm(rows, dim=1)
    live = sizes[sizes > 0]
    return sizes <= loud * live.kthvalue(len(live) // 5 + 1).values if len(live) >= 5 else sizes >= 0


class Moments:
    """What a sample of `count` patches `x` of a layer's input in the student tells. Each tensor has the groups first.

    The error of a patch is what the teacher gives there, less what the teacher's weights make of `x`.

    Attributes:
        input_mean: `[groups, 1, K]`, as are the `variances`.
        blocks: a slice of the inputs and their centred covariance, for each block of a layer too wide for one.
        error_mean: `[groups, 1, rows]`, as are the `error_variances`.
        with_errors: `[groups, K, rows]`, the covariance of inputs and errors. It is empty if there are several blocks.
    """

    def __init__(self, geometry: Geometry, weight: Tensor, bias: Tensor, needs: str, widest: int) -> None:
        self._geometry, self._weight, self._bias, self.count = geometry, weight, bias[:, None], 0
        groups, rows, width = weight.shape
        size = math.ceil(width / math.ceil(width / widest) / 2) * 2  # even, so that pairs of codes stay together
        starts = range(0, width if needs == "covariance" else 0, size)
        sizes = {start: min(size, width - start) for start in starts}
        self.blocks = [(slice(start, start + n), weight.new_zeros(groups, n, n)) for start, n in sizes.items()]
        self.with_errors = weight.new_zeros(groups, width * (len(self.blocks) == 1), rows)
        self._waiting: list[tuple[Tensor, Tensor | None]] = []
        self._centre: Tensor | None = None  # subtracted first, or float32 sums would cancel
        self._x, self._xx, self._e, self._ee = (weight.new_zeros(groups, 1, n) for n in (width, width, rows, rows))

    @property
    def covariance(self) -> Tensor:
        """`[groups, K, K]`, centred. It is zero between blocks."""
        if not (parts := [block for _, block in self.blocks]):
            raise ConfigError("a solver that reads moments.covariance must set needs = 'covariance'")
        return (
            parts[0]
            if len(parts) == 1
            else torch.stack([torch.block_diag(*group) for group in zip(*parts, strict=True)])
        )

    def positions_in(self, x: Tensor) -> int:
        """About how many patches an input has."""
        stride = 1 if self._geometry.is_transposed else math.prod(self._geometry.stride)
        return x.numel() // self._geometry.in_channels // stride

    def add(self, x: Tensor, teacher_output: Tensor | None, most: int) -> None:
        """Take one patch from each of `most` stretches of the input's positions, or all."""
        if not x.numel():
            return
        view, (groups, rows, _) = windows(self._geometry, x), self._weight.shape
        positions = math.prod(view.shape[: view.dim() - 1 - len(self._geometry.kernel)])
        count, y = min(positions, most), None
        picked = (torch.arange(count) * positions + torch.randint(positions - count + 1, (count,))) // count
        found = patches(self._geometry, view, picked)
        if (
            self._geometry.groups == 1
            and not (is_usual := _are_usual(found[0], _LOUD[bool(self._geometry.kernel)])).all()
        ):
            found, picked = found[:, is_usual], picked[is_usual.cpu()]
        if teacher_output is not None and teacher_output.numel() == positions * groups * rows:
            y = teacher_output.movedim(self._geometry.channel_axis, -1).reshape(positions, groups, rows)
            y = widened(y.index_select(0, picked.to(y.device))).transpose(0, 1)
        self.count += len(picked)
        self._waiting.append((found, y))
        if sum(x.shape[:2].numel() for x, _ in self._waiting) >= _PATCHES_PER_PRODUCT:
            self._sum_waiting()

    def _errors(self, x: Tensor, y: Tensor | None) -> Tensor:
        return (
            x.new_zeros(*x.shape[:2], self._weight.shape[1])
            if y is None
            else (y - self._bias).baddbmm_(x, self._weight.mT, alpha=-1)
        )

    def _sum_waiting(self) -> None:
        xs, ys = zip(*self._waiting, strict=True)
        self._waiting.clear()
        x = torch.cat(xs, 1)
        e = self._errors(x, None if any(y is None for y in ys) else torch.cat(ys, 1))
        self._centre = x.mean(1, keepdim=True) if self._centre is None else self._centre
        x -= self._centre
        self._x += x.sum(1, keepdim=True)
        self._e += e.sum(1, keepdim=True)
        self._ee += e.square().sum(1, keepdim=True)
        if not self.blocks:
            self._xx += x.square().sum(1, keepdim=True)
        if len(self.blocks) == 1:
            self.with_errors.baddbmm_(x.mT, e)
        for columns, block in self.blocks:
            part = x[:, :, columns]
            for start in range(0, part.shape[2], _BAND):  # the upper triangle is enough
                block[:, start : start + _BAND, start:].baddbmm_(
                    part[:, :, start : start + _BAND].mT, part[:, :, start:]
                )

    def finish(self, add_up: Callable[..., None] = lambda *_: None) -> None:
        """Centre the sums on the mean of all patches. `add_up` replaces tensors by their sums over the ranks."""
        if self._waiting:
            self._sum_waiting()
        own_count, centre = self.count, torch.zeros_like(self._x) if self._centre is None else self._centre
        add_up(total := torch.tensor(own_count), sums := self._x + own_count * centre)
        self.count, count = int(total), max(int(total), 1)
        self.input_mean = sums / count
        shift = centre - self.input_mean
        midway = self._x + own_count * shift / 2
        self._xx += 2 * midway * shift
        if len(self.blocks) == 1:
            self.with_errors.baddbmm_(shift.mT, self._e)
        for columns, block in self.blocks:
            block.baddbmm_(
                torch.cat([midway, shift], 1)[:, :, columns].mT, torch.cat([shift, midway], 1)[:, :, columns]
            )
        for sums in (self._e, self._ee, self._xx, self.with_errors, *(block for _, block in self.blocks)):
            add_up(sums)
            sums /= count
        diagonals = [block.triu_().add_(block.triu(1).mT).diagonal(dim1=1, dim2=2) for _, block in self.blocks]
        self.variances = (torch.cat(diagonals, 1)[:, None] if diagonals else self._xx).clamp(min=0)
        self.error_mean, self.error_variances = self._e, (self._ee - self._e.square()).clamp(min=0)
