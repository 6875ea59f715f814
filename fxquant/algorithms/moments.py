"""What a solver needs to know of a layer's inputs: means and covariances of their patches."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.algorithms.positions import Sampling, picked_positions, repeated_first_tokens
from fxquant.errors import ConfigError
from fxquant.graph.layers import Geometry, widened

# A patch is an outlier if its norm is so many times that of the smallest fifth of the patches. A conv's patches vary
# far more than tokens do, since much of an image is flat.
_OUTLIER_IN_LINEAR = 20
_OUTLIER_IN_CONV = 200
_BAND = 192  # A covariance is summed in bands of so many rows, which leave out most of its lower triangle.
_VALUES_PER_PIECE = 1 << 18  # The patches of a grouped layer are transposed in pieces that stay in the cache.
_PATCHES_PER_PRODUCT = 768  # Patches wait until there are so many, because one large product is faster than many small.


def windows(geometry: Geometry, x: Tensor) -> Tensor:
    """A view `[*positions, *kernel, channels]` of what the layer multiplies its rows with."""
    rank = len(geometry.kernel)
    if not rank:
        return x.reshape(-1, x.shape[-1])
    if x.dim() != rank + 2:  # A conv also takes a single sample.
        x = x[None]
    spans = [(size - 1) * dilation for size, dilation in zip(geometry.kernel, geometry.dilation, strict=True)]
    stride = geometry.stride
    if geometry.is_transposed:
        x = _spread_out(geometry, x, spans)
        stride = (1,) * rank
    elif any(geometry.padding):
        x = geometry.pad(x)
    x = x.movedim(1, -1)
    if math.prod(geometry.kernel) > 1:
        x = x.contiguous()
    for axis in range(rank):
        x = x.unfold(1 + axis, spans[axis] + 1, stride[axis])[..., :: geometry.dilation[axis]]
    return x.movedim(1 + rank, -1)


def _spread_out(geometry: Geometry, x: Tensor, spans: list[int]) -> Tensor:
    """A transposed conv is a plain conv over this tensor: its input with zeros between the values, and padded."""
    assert geometry.output_padding is not None
    sizes = [(size - 1) * stride + 1 for size, stride in zip(x.shape[2:], geometry.stride, strict=True)]
    spread = x.new_zeros(*x.shape[:2], *sizes)
    steps = [slice(None, None, stride) for stride in geometry.stride]
    spread[(slice(None), slice(None), *steps)] = x
    widths = []
    # `F.pad` and `geometry.padding` both begin with the last axis.
    for span, padding, extra in zip(spans[::-1], geometry.padding[::2], geometry.output_padding[::-1], strict=True):
        widths += [span - padding, span - padding + extra]
    return F.pad(spread, widths)


def _positions(geometry: Geometry, view: Tensor) -> torch.Size:
    """The sizes of the leading axes of a result of `windows`."""
    return view.shape[: view.dim() - 1 - len(geometry.kernel)]


def patches(geometry: Geometry, view: Tensor, picked: Tensor) -> Tensor:
    """`[groups, patches, K]` at the picked positions, with K in the order of the layer's rows."""
    positions = _positions(geometry, view)
    if math.prod(geometry.kernel) == 1 and view.is_contiguous():
        found = view.flatten(0, len(positions) - 1).index_select(0, picked.to(view.device))
    else:
        found = view[tuple(torch.from_numpy(index) for index in np.unravel_index(picked.numpy(), positions))]
    found = widened(found).reshape(len(picked), -1, geometry.groups, geometry.in_channels // geometry.groups)
    if geometry.is_transposed:
        found = found.flip(1)
    return found.permute(2, 0, 1, 3).reshape(geometry.groups, len(picked), -1)


def are_usual(geometry: Geometry, rows: Tensor) -> Tensor:
    """False for outliers. One massive token, or padding with a sentinel, would decide the fit for all other rows."""
    norms = torch.linalg.vector_norm(rows, dim=1)
    return norms <= _largest_usual(geometry, norms)


def with_outliers_shrunk(geometry: Geometry, rows: Tensor) -> Tensor:
    """Each outlier keeps its direction, and gets the largest norm that is still usual."""
    norms = torch.linalg.vector_norm(rows, dim=1)
    return rows * (_largest_usual(geometry, norms) / norms).nan_to_num(1).clamp(max=1)[:, None]


def _largest_usual(geometry: Geometry, norms: Tensor) -> Tensor | float:
    live = norms[norms > 0]
    if len(live) < 5:
        return math.inf
    ratio = _OUTLIER_IN_CONV if geometry.kernel else _OUTLIER_IN_LINEAR
    return ratio * live.kthvalue(len(live) // 5 + 1).values


def _column_blocks(width: int, widest: int) -> list[slice]:
    """As few slices of like size as keep to `widest`. The size is even, so that pairs of codes stay together."""
    count = math.ceil(width / widest)
    size = math.ceil(width / count / 2) * 2
    return [slice(start, min(start + size, width)) for start in range(0, width, size)]


def _transposed(x: Tensor) -> Tensor:
    """A view of `x.mT`. A single row gets the strides that the fast product wants."""
    return x.view(len(x), 1, -1) if x.shape[2] == 1 else x.mT


class Moments:
    """Statistics of `count` patches `x`, sampled from a layer's input in the student. Each tensor has the groups first.

    The error of a patch is what the teacher gives there, less what the teacher's weights make of `x`.

    Attributes:
        input_mean: `[groups, 1, K]`, as are the `variances`.
        blocks: a slice of the inputs and their centred covariance, for each block of a layer too wide for one.
        error_mean: `[groups, 1, rows]`, as are the `error_variances`.
        with_errors: `[groups, K, rows]`, the covariance of inputs and errors. It is empty if there are several blocks.
        pruned: `[groups, rows, K]`, true for the weights that must stay zero. It is None if the layer is not pruned.
    """

    def __init__(self, geometry: Geometry, weight: Tensor, bias: Tensor, needs: str, widest: int) -> None:
        self._geometry = geometry
        self._weight = weight
        self._bias = bias[:, None]
        self.count = 0
        self.sampling = Sampling()
        self.pruned: Tensor | None = None
        groups, rows, width = weight.shape
        self.blocks: list[tuple[slice, Tensor]] = []
        if needs == "covariance":
            for columns in _column_blocks(width, widest):
                size = columns.stop - columns.start
                self.blocks.append((columns, weight.new_zeros(groups, size, size)))
        self.with_errors = weight.new_zeros(groups, width if len(self.blocks) == 1 else 0, rows)
        self._waiting: list[tuple[Tensor, Tensor | None]] = []
        self._centre: Tensor | None = None
        """The mean of the first patches. It is subtracted from all patches, or float32 sums would cancel."""
        self._input_sums = weight.new_zeros(groups, 1, width)
        self._input_squares = weight.new_zeros(groups, 1, width)
        self._error_sums = weight.new_zeros(groups, 1, rows)
        self._error_squares = weight.new_zeros(groups, 1, rows)

    @property
    def covariance(self) -> Tensor:
        """`[groups, K, K]`, centred. It is zero between blocks."""
        parts = [block for _, block in self.blocks]
        if not parts:
            raise ConfigError("a solver that reads moments.covariance must set needs = 'covariance'")
        if len(parts) == 1:
            return parts[0]
        return torch.stack([torch.block_diag(*group) for group in zip(*parts, strict=True)])

    def positions_in(self, x: Tensor) -> int:
        """About how many patches an input has."""
        stride = 1 if self._geometry.is_transposed else math.prod(self._geometry.stride)
        return x.numel() // self._geometry.in_channels // stride

    def add(self, x: Tensor, teacher_output: Tensor | None, most: int) -> None:
        """Take one patch from each of `most` stretches of the input's positions, or all."""
        if not x.numel():
            return
        geometry = self._geometry
        groups, rows, _ = self._weight.shape
        view = windows(geometry, x)
        positions = math.prod(_positions(geometry, view))
        picked = picked_positions(positions, most)
        if self.sampling.weighs_first_tokens:
            picked = torch.cat([picked, repeated_first_tokens(geometry, x, len(picked))])
        found = patches(geometry, view, picked)
        if geometry.groups == 1 and self.sampling.keeps_outliers:
            found = with_outliers_shrunk(geometry, found[0])[None]
        elif geometry.groups == 1:
            is_usual = are_usual(geometry, found[0])
            if not is_usual.all():
                found, picked = found[:, is_usual], picked[is_usual.cpu()]
        y = None
        if teacher_output is not None and teacher_output.numel() == positions * groups * rows:
            y = teacher_output.movedim(geometry.channel_axis, -1).reshape(positions, groups, rows)
            y = widened(y.index_select(0, picked.to(y.device))).transpose(0, 1)
        self.count += len(picked)
        if groups > 1:
            # Each piece passes over all the covariances, so it must not be smaller than they are.
            width = found.shape[2]
            step = max(math.ceil(_VALUES_PER_PIECE / groups / width), min(width, _PATCHES_PER_PRODUCT))
            for start in range(0, len(picked), step):
                piece = slice(start, start + step)
                self._sum(found[:, piece].contiguous(), None if y is None else y[:, piece].contiguous())
            return
        self._waiting.append((found, y))
        if sum(x.shape[1] for x, _ in self._waiting) >= _PATCHES_PER_PRODUCT:
            self._sum_waiting()

    def _sum_waiting(self) -> None:
        xs, ys = zip(*self._waiting, strict=True)
        self._waiting.clear()
        self._sum(torch.cat(xs, 1), None if any(y is None for y in ys) else torch.cat(ys, 1))

    def _sum(self, x: Tensor, y: Tensor | None) -> None:
        """Add patches and the teacher's outputs there. Both are overwritten.

        Errors are multiplied as rows, which is several times as fast where each group has one output.
        """
        errors = None
        if y is not None:
            errors = y.sub_(self._bias)
            _transposed(errors).baddbmm_(self._weight, x.mT, alpha=-1)
        if self._centre is None:
            self._centre = x.mean(1, keepdim=True)
        x -= self._centre
        self._input_sums += x.sum(1, keepdim=True)
        if not self.blocks:  # Otherwise the diagonals of the blocks hold the squares.
            self._input_squares += x.square().sum(1, keepdim=True)
        if errors is not None:
            self._error_sums += errors.sum(1, keepdim=True)
            self._error_squares += errors.square().sum(1, keepdim=True)
            if len(self.blocks) == 1:
                _transposed(self.with_errors).baddbmm_(_transposed(errors), x)
        for columns, block in self.blocks:
            part = x[:, :, columns]
            for start in range(0, part.shape[2], _BAND):  # `finish` mirrors the upper triangle.
                band = slice(start, start + _BAND)
                block[:, band, start:].baddbmm_(part[:, :, band].mT, part[:, :, start:])

    def finish(self, add_up: Callable[..., None] = lambda *_: None) -> None:
        """Centre the sums on the mean of all patches. `add_up` replaces tensors by their sums over the ranks."""
        if self._waiting:
            self._sum_waiting()
        centre = torch.zeros_like(self._input_sums) if self._centre is None else self._centre
        total_count = torch.tensor(self.count)
        total_inputs = self._input_sums + self.count * centre
        add_up(total_count, total_inputs)
        divisor = max(int(total_count), 1)
        self.input_mean = total_inputs / divisor
        self._shift_own_patches(centre - self.input_mean)
        self.count = int(total_count)

        covariances = [block for _, block in self.blocks]
        for sums in (self._error_sums, self._error_squares, self._input_squares, self.with_errors, *covariances):
            add_up(sums)
            sums /= divisor
        for block in covariances:
            block.triu_().add_(block.triu(1).mT)
        if covariances:
            variances = torch.cat([block.diagonal(dim1=1, dim2=2) for block in covariances], 1)[:, None]
        else:
            variances = self._input_squares
        self.variances = variances.clamp(min=0)
        self.error_mean = self._error_sums
        self.error_variances = (self._error_squares - self.error_mean.square()).clamp(min=0)

    def _shift_own_patches(self, shift: Tensor) -> None:
        """Make the sums of products what they would be if `shift` had been added to each of this rank's patches.

        With `m = Σ x + count · shift / 2`, the sum `Σ x xᵀ` grows by `m shiftᵀ + shift mᵀ`.
        """
        midway = self._input_sums + self.count * shift / 2
        self._input_squares += 2 * midway * shift
        if len(self.blocks) == 1:
            self.with_errors.baddbmm_(shift.mT, self._error_sums)
        left, right = torch.cat([midway, shift], 1), torch.cat([shift, midway], 1)
        for columns, block in self.blocks:
            block.baddbmm_(left[:, :, columns].mT, right[:, :, columns])
