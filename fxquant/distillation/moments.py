"""What the closed-form solver needs to know of a layer's inputs: means and covariances of their patches."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.distillation.team import Team
from fxquant.graph.layers import Geometry, widened

WIDEST = 8192
"""Past this many inputs per output, the covariance would not fit, and only its diagonal is kept."""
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


class Moments:
    """Sums over a sample of the student's patches `x`, and of the error `e` that they would cause in float.

    After `finish`, the fields without an underscore are means and centred covariances, each with the groups first.
    """

    def __init__(self, geometry: Geometry, rows: Tensor, batches: float, thoroughly: bool = False) -> None:
        self.geometry = geometry
        self.rows = rows.reshape(geometry.groups, -1, rows.shape[1])
        groups, outputs, width = self.rows.shape
        self.is_diagonal = width > WIDEST
        self.count = 0
        wanted = max(60 * width, 4_000 if geometry.is_depthwise else 10_000) * (8 if thoroughly else 1)
        self._per_batch = math.ceil(wanted / max(batches, 1))
        self._waiting: list[tuple[Tensor, Tensor]] = []
        self._centre: Tensor | None = None  # subtracted first, or float32 sums would cancel
        self._x, self._e, self._ee = (rows.new_zeros(groups, 1, size) for size in (width, outputs, outputs))
        self._xx = rows.new_zeros(groups, 1 if self.is_diagonal else width, width)
        self._xe = rows.new_zeros(groups, 0 if self.is_diagonal else width, outputs)

    def add(self, student_input: Tensor, teacher_input: Tensor | None) -> None:
        if not student_input.numel():
            return
        view = windows(self.geometry, student_input)
        positions = math.prod(view.shape[: view.dim() - 1 - len(self.geometry.kernel)])
        # One from each stretch of positions, or all of them.
        count = min(positions, self._per_batch)
        picked = (torch.arange(count) * positions + torch.randint(positions - count + 1, (count,))) // count
        x = patches(self.geometry, view, picked)
        if teacher_input is None or teacher_input.shape != student_input.shape:
            e = x.new_zeros(*x.shape[:2], self.rows.shape[1])
        else:
            drift = patches(self.geometry, windows(self.geometry, teacher_input), picked).sub_(x)
            e = self._times_rows(drift)
        self.count += count
        self._waiting.append((x, e))
        if sum(x.shape[:2].numel() for x, _ in self._waiting) >= _PATCHES_PER_PRODUCT:
            self._sum_waiting()

    def _times_rows(self, x: Tensor) -> Tensor:
        if not self.geometry.is_depthwise:
            return x @ self.rows.mT
        rows = self.rows.movedim(0, -1).contiguous()  # with the channels last in memory, as they are in `x`
        return x.movedim(0, -1).mul_(rows).sum(1).T[:, :, None]

    def _sum_waiting(self) -> None:
        x, e = (torch.cat(parts, 1) for parts in zip(*self._waiting, strict=True))
        self._waiting.clear()
        self._centre = x.mean(1, keepdim=True) if self._centre is None else self._centre
        x -= self._centre
        self._x += x.sum(1, keepdim=True)
        self._e += e.sum(1, keepdim=True)
        self._ee += e.square().sum(1, keepdim=True)
        if self.is_diagonal:
            self._xx += x.square().sum(1, keepdim=True)
            return
        self._xe.baddbmm_(x.mT, e)
        for start in range(0, x.shape[2], _BAND):  # the upper triangle is enough
            self._xx[:, start : start + _BAND, start:] += x[:, :, start : start + _BAND].mT @ x[:, :, start:]

    def finish(self, team: Team) -> None:
        """Centre the sums on the mean of all the ranks' patches, and add them up."""
        if self._waiting:
            self._sum_waiting()
        own_count, centre = self.count, torch.zeros_like(self._x) if self._centre is None else self._centre
        self.count, self.input_mean = int(team.total(own_count)), self._x + own_count * centre
        team.add_up(self.input_mean)
        count = max(self.count, 1)
        self.input_mean /= count
        shift = centre - self.input_mean
        midway = self._x + own_count * shift / 2
        if self.is_diagonal:
            self._xx += 2 * midway * shift
        else:
            self._xx.baddbmm_(torch.cat([midway, shift], 1).mT, torch.cat([shift, midway], 1))
            self._xe += shift.mT @ self._e
        team.add_up(self._e, self._ee, self._xx, self._xe)
        self.error_mean, self.with_errors = self._e / count, self._xe.div_(count)
        self.error_variances = (self._ee / count - self.error_mean.square()).clamp(min=0)
        self._xx /= count
        self.variances = (self._xx[:, 0] if self.is_diagonal else self._xx.diagonal(dim1=1, dim2=2)).clamp(min=0)
        self.covariance = None if self.is_diagonal else self._xx.triu_().add_(self._xx.triu(1).mT)
