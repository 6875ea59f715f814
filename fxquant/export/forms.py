"""Other spellings of torch's functions, for those that an exporter refuses, gets wrong, or ties to one size.

A form takes the function's own arguments. It returns `NotImplemented` for a call that is better left as it is.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxquant.graph.branches import conditions_as
from fxquant.graph.trees import map_tensors, tensors_in, with_tensors

Table = dict[Any, Callable[..., Any]]
_FORMS: Table = {}


def form_of(*functions: Any) -> Callable[[Any], Any]:
    def register(form: Any) -> Any:
        _FORMS.update(dict.fromkeys(functions, form))
        return form

    return register


class Forms(TorchFunctionMode):
    """Swaps each call for its form, in graphs and in the model's own Python alike. A file format may add more."""

    def __init__(self) -> None:
        super().__init__()
        self.table = dict(_FORMS)

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.table[func](*args, **kwargs or {}) if func in self.table else NotImplemented
        return func(*args, **kwargs or {}) if result is NotImplemented else result

    @classmethod
    @contextmanager
    def applied(cls, model: nn.Module) -> Iterator[Any]:
        """For the time in which an exporter runs `model`."""
        with cls() as forms, conditions_as(forms._cond):
            yield forms

    def _cond(self, predicate: Any, if_true: Any, if_false: Any, operands: Any = ()) -> Any:
        sides = [branch(*operands) for branch in (if_true, if_false)]
        holds = predicate if isinstance(predicate, Tensor) else torch.scalar_tensor(predicate, dtype=torch.bool)
        return with_tensors(sides[0], self.choose(holds.reshape(()).bool(), *map(tensors_in, sides)))

    def choose(self, holds: Tensor, if_true: list[Tensor], if_false: list[Tensor]) -> list[Tensor]:
        """The result of a `torch.cond`, from those of both its branches."""
        return [torch.where(holds, *pair) for pair in zip(if_true, if_false, strict=True)]


@form_of(torch.linspace)
def linspace(start: Any, end: Any, steps: Any, *, dtype: Any = None, **_: Any) -> Any:
    if not isinstance(steps, torch.SymInt):
        return NotImplemented
    places = torch.arange(steps, dtype=torch.float64)
    return (places / places[-1].clamp(min=1) * (end - start) + start).to(dtype or torch.get_default_dtype())


@form_of(F.scaled_dot_product_attention)
def attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **options: Any) -> Any:
    """The exporter knows only a batch of heads."""
    operands: list[Any] = [query, key, value, attn_mask]
    ranks = [x.dim() for x in tensors_in(operands)]
    if max(ranks) > 4:
        outer = torch.broadcast_shapes(*(x.shape[:-3] for x in tensors_in(operands)))
        operands = map_tensors(lambda x: x[(None,) * (4 - x.dim())].expand(*outer, -1, -1, -1).flatten(0, -4), operands)
        return F.scaled_dot_product_attention(*operands, *args, **options).unflatten(0, outer)
    operands[:3] = (x if x.dim() == 4 else x[(None,) * (4 - x.dim())] for x in operands[:3])
    result = F.scaled_dot_product_attention(*operands, *args, **options)
    return result if max(ranks) == 4 else result[(0,) * (4 - max(ranks))]


@form_of(torch.scatter_reduce, Tensor.scatter_reduce)
def scatter_reduce(input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True) -> Any:
    """The exporter writes a mean as a plain scatter."""
    if reduce != "mean":
        return NotImplemented
    src = src[tuple(slice(size) for size in index.shape)]
    sums = (input if include_self else torch.zeros_like(input)).scatter_add(dim, index, src)
    counts = torch.full_like(input, int(include_self)).scatter_add(dim, index, torch.ones_like(src))
    means = torch.div(sums, counts.clamp(min=1), rounding_mode=None if input.is_floating_point() else "floor")
    return torch.where(counts > 0, means, input)


@form_of(torch.index_reduce, Tensor.index_reduce)
def index_reduce(input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True) -> Any:
    spread = index.reshape(-1, *[1] * (input.dim() - 1 - dim % input.dim())).expand_as(source)
    if reduce == "mean":
        return scatter_reduce(input, dim, spread, source, reduce, include_self)
    return input.scatter_reduce(dim, spread, source, reduce, include_self=include_self)


def _in_place(form: Callable[..., Any]) -> Callable[..., Any]:
    def write(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = form(x, *args, **kwargs)
        return result if result is NotImplemented else x.copy_(result)

    return write


form_of(Tensor.scatter_reduce_)(_in_place(scatter_reduce))
form_of(Tensor.index_reduce_)(_in_place(index_reduce))


@form_of(F.embedding_bag)
def embedding_bag(input: Tensor, weight: Tensor, offsets: Any = None, **options: Any) -> Any:
    """The exporter loops over the bags, and fixes their number. torch passes all the options on by name."""
    if options["max_norm"] is not None:
        return NotImplemented
    rows, counted = F.embedding(input, weight), torch.ones_like(input, dtype=weight.dtype)
    if options["padding_idx"] is not None:
        counted = (input != options["padding_idx"] % len(weight)).to(weight.dtype)
    return pooled_bags(
        rows, counted, offsets, options["mode"], options["per_sample_weights"], options["include_last_offset"]
    )


def pooled_bags(rows: Tensor, counted: Tensor, offsets: Any, mode: str, weights: Any, has_end: bool) -> Tensor:
    """One row for each bag, from those of its members. `counted` is 0 for a member that is only padding."""
    counted = counted[..., None]
    rows = rows if weights is None else rows * weights[..., None]
    rows = rows.masked_fill(counted == 0, -math.inf if mode == "max" else 0.0)
    if offsets is None:
        pooled, counts = rows.amax(1) if mode == "max" else rows.sum(1), counted.sum(1)
    else:
        offsets = offsets.long()
        starts = offsets.new_zeros(rows.shape[0] + 1).scatter_add(0, offsets, torch.ones_like(offsets))
        bags = (starts.cumsum(0)[:-1, None] - 1).expand_as(rows)
        empty = rows.new_full((offsets.shape[0], rows.shape[1]), -math.inf if mode == "max" else 0.0)
        pooled = empty.scatter_reduce(0, bags, rows, "amax" if mode == "max" else "sum")
        counts = rows.new_zeros(offsets.shape[0], 1).scatter_add(0, bags[:, :1], counted)
        pooled, counts = (pooled[:-1], counts[:-1]) if has_end else (pooled, counts)
    return pooled / counts.clamp(min=1) if mode == "mean" else pooled.masked_fill(counts == 0, 0.0)


@form_of(torch.istft, Tensor.istft)
def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Any:
    """The inverse transform of each frame, its window and the overlapping sum are one transposed conv."""
    if return_complex:
        return NotImplemented
    hop, bins, width = hop_length or n_fft // 4, n_fft // 2 + 1, win_length or n_fft
    window = torch.ones(width) if window is None else window
    window = F.pad(window, ((n_fft - width) // 2, (n_fft - width + 1) // 2))
    frequencies = torch.arange(bins)[:, None]
    angles = (frequencies * torch.arange(n_fft) % n_fft) * (2 * math.pi / n_fft)
    mirrored = 1 + (2 * frequencies % n_fft != 0).float()  # all but the first and the middle bin stand for two
    basis = torch.stack([angles.cos(), -angles.sin()], 1) * (mirrored * window)[:, None]
    parts = torch.view_as_real(input)
    frames = (parts if input.dim() == 3 else parts[None])[:, :bins].transpose(2, 3).flatten(1, 2)
    wave = F.conv_transpose1d(frames, basis.reshape(-1, 1, n_fft) / n_fft ** (0.5 if normalized else 1), stride=hop)
    envelope = F.conv_transpose1d(torch.ones_like(frames[:1, :1]), window.square()[None, None], stride=hop)
    start = n_fft // 2 * center
    end = start + length if length is not None else wave.shape[2] - start
    wave = F.pad((wave / envelope.clamp(min=1e-11))[:, 0], (-start, end - wave.shape[2]))
    return wave if input.dim() == 3 else wave[0]
