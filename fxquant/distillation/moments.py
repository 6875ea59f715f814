"""What the closed-form solver needs to know of a layer's inputs: means and covariances of their patches."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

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
    found = widened(view[torch.unravel_index(picked.to(view.device), positions)])
    found = found.reshape(len(picked), -1, geometry.groups, geometry.in_channels // geometry.groups)
    found = found.flip(1) if geometry.is_transposed else found
    return found.permute(2, 0, 1, 3).reshape(geometry.groups, len(picked), -1)


class Moments:
    """Sums over a sample of the student's patches `x`, and of the error `e` that they would cause in float.

    Even and odd batches are summed apart where `e` is involved: how far the halves differ shows what is only chance.
    """

    def __init__(self, geometry: Geometry, rows: Tensor, batches: int) -> None:
        self.geometry = geometry
        self.rows = rows.reshape(geometry.groups, -1, rows.shape[1])
        groups, outputs, width = self.rows.shape
        self.is_diagonal = width > WIDEST
        self._per_batch = math.ceil(max(60 * width, 4_000 if geometry.is_depthwise else 20_000) / batches)
        self._batches = 0
        self._counts = [0, 0]
        self._waiting: list[list[tuple[Tensor, Tensor]]] = [[], []]
        self._centre: Tensor | None = None  # subtracted first, or float32 sums would cancel
        self._x, self._e = rows.new_zeros(2, groups, 1, width), rows.new_zeros(2, groups, 1, outputs)
        self._xx = rows.new_zeros(groups, 1 if self.is_diagonal else width, width)
        self._xe = rows.new_zeros(2, groups, 0 if self.is_diagonal else width, outputs)

    def add(self, student_input: Tensor, teacher_input: Tensor | None) -> None:
        if not student_input.numel():
            return
        view = windows(self.geometry, student_input)
        positions = math.prod(view.shape[: view.dim() - 1 - len(self.geometry.kernel)])
        is_few = positions <= self._per_batch
        picked = torch.arange(positions) if is_few else torch.randperm(positions)[: self._per_batch].sort().values
        x = patches(self.geometry, view, picked)
        if teacher_input is None or teacher_input.shape != student_input.shape:
            drift = torch.zeros_like(x)
        else:
            drift = patches(self.geometry, windows(self.geometry, teacher_input), picked) - x
        half = self._batches % 2
        self._batches += 1
        self._counts[half] += len(picked)
        self._waiting[half].append((x, drift))
        if sum(x.shape[1] for x, _ in self._waiting[half]) >= _PATCHES_PER_PRODUCT:
            self._sum_waiting(half)

    def flush(self) -> None:
        """Call this after the last batch."""
        for half in (0, 1):
            if self._waiting[half]:
                self._sum_waiting(half)

    def _sum_waiting(self, half: int) -> None:
        x, drift = (torch.cat(parts, 1) for parts in zip(*self._waiting[half], strict=True))
        self._waiting[half].clear()
        self._centre = x.mean(1, keepdim=True) if self._centre is None else self._centre
        x -= self._centre
        e = drift @ self.rows.mT
        self._x[half] += x.sum(1, keepdim=True)
        self._e[half] += e.sum(1, keepdim=True)
        if self.is_diagonal:
            self._xx += x.square().sum(1, keepdim=True)
            return
        self._xe[half].baddbmm_(x.mT, e)
        for start in range(0, x.shape[2], _BAND):  # the upper triangle is enough
            self._xx[:, start : start + _BAND, start:] += x[:, :, start : start + _BAND].mT @ x[:, :, start:]

    @property
    def count(self) -> int:
        return sum(self._counts)

    @property
    def input_mean(self) -> Tensor:
        return self._x.sum(0) / self.count + (0 if self._centre is None else self._centre)

    def variances(self) -> Tensor:
        squares = self._xx[:, 0] if self.is_diagonal else self._xx.diagonal(dim1=1, dim2=2)
        return (squares / self.count - (self._x.sum(0)[:, 0] / self.count).square()).clamp(min=0)

    def covariance(self) -> Tensor:
        """Of the inputs, `[groups, K, K]`."""
        mean = self._x.sum(0) / self.count
        return self._xx.triu().add_(self._xx.triu(1).mT).div_(self.count).baddbmm_(mean.mT, mean, alpha=-1)

    def error_means(self) -> Tensor:
        """`[2, groups, 1, outputs]`: each half's share of the mean."""
        return self._e / self.count

    def error_covariances(self) -> Tensor:
        """`[2, groups, K, outputs]`: each half's share of the covariance of inputs and errors."""
        x, e = self._x.sum(0) / self.count, self._e.sum(0) / self.count
        counts = x.new_tensor(self._counts).view(2, 1, 1, 1)
        return (self._xe - self._x.mT @ e - x.mT @ (self._e - counts * e)) / self.count
