"""The public torch functions that stand for ATen operators, so that a program reads as a model's own code does."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_TO_THE_END = 2**63 - 1
"""The end of an ATen slice that has none."""

# Each of these functions takes the arguments of the ATen operator of its name. Where that operator also returns
# statistics or indices, the function returns a tuple of the main result alone.


def convolution(
    x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, transposed: bool, *rest: Any
) -> Tensor:
    output_padding, groups = rest
    rank = weight.dim() - 2
    if transposed:
        return getattr(F, f"conv_transpose{rank}d")(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return getattr(F, f"conv{rank}d")(x, weight, bias, stride, padding, dilation, groups)


def batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Tensor:
    training, momentum, eps, _ = rest
    return F.batch_norm(x, mean, variance, weight, bias, training, momentum, eps)


def native_batch_norm_legit_no_training(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> tuple[Tensor]:
    return (F.batch_norm(x, mean, variance, weight, bias, False, momentum, eps),)


def layer_norm(x: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Tensor:
    return F.layer_norm(x, shape, weight, bias, eps)


def native_layer_norm(*arguments: Any) -> tuple[Tensor]:
    return (layer_norm(*arguments),)


def group_norm(x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Tensor:
    return F.group_norm(x, groups, weight, bias, eps)


def native_group_norm(x: Tensor, weight: Any, bias: Any, *rest: Any) -> tuple[Tensor]:
    *_, groups, eps = rest
    return (F.group_norm(x, groups, weight, bias, eps),)


def embedding(weight: Tensor, indices: Tensor, padding_idx: int = -1, *_: Any) -> Tensor:
    return F.embedding(indices, weight, None if padding_idx < 0 else padding_idx)


def max_pool(x: Tensor, kernel: Sequence[int], stride: Sequence[int] = (), *rest: Any) -> Tensor:
    return getattr(F, f"max_pool{len(kernel)}d")(x, kernel, stride or kernel, *rest)


def max_pool_with_indices(*arguments: Any) -> tuple[Tensor]:
    return (max_pool(*arguments),)


def upsample_nearest(x: Tensor, size: Any, factors: Any) -> Tensor:
    return F.interpolate(x, size, factors)


def upsample_bilinear2d(x: Tensor, size: Any, align_corners: bool, factors: Any) -> Tensor:
    return F.interpolate(x, size, factors, "bilinear", align_corners)


def constant_pad_nd(x: Tensor, widths: Sequence[int], value: float = 0) -> Tensor:
    return F.pad(x, widths, value=value)


def softmax(x: Tensor, dim: int, _half_to_float: bool) -> Tensor:
    return x.softmax(dim)


def log_softmax(x: Tensor, dim: int, _half_to_float: bool) -> Tensor:
    return x.log_softmax(dim)


def slice_along(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    if type(end) is int and end == _TO_THE_END:
        end = None
    return x[(*[slice(None)] * (dim % x.dim()), slice(start, end, None if step == 1 else step))]


def select(x: Tensor, dim: int, position: int) -> Tensor:
    before: list[Any] = [slice(None)] * (dim % x.dim())
    return x[(*before, position)]


def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return x[tuple(slice(None) if each is None else each for each in indices)]


def alias(x: Tensor) -> Tensor:
    return x


def to(x: Tensor, *args: Any, layout: Any = None, pin_memory: Any = None, **kwargs: Any) -> Tensor:
    return x.to(*args, **kwargs)


def to_copy(x: Tensor, **kwargs: Any) -> Tensor:
    return to(x, **kwargs, copy=True)


def in_place(x: Tensor, *args: Any, name: str) -> Tensor:
    """An activation such as `silu_`, which torch offers only as `F.silu(x, inplace=True)`."""
    return getattr(F, name)(x, *args, inplace=True)


_SPELLINGS: dict[str, Callable[..., Any] | str] = {
    "convolution": convolution,
    "batch_norm": batch_norm,
    "native_batch_norm_legit_no_training": native_batch_norm_legit_no_training,
    "layer_norm": layer_norm,
    "native_layer_norm": native_layer_norm,
    "group_norm": group_norm,
    "native_group_norm": native_group_norm,
    "rms_norm": F.rms_norm,
    "embedding": embedding,
    "dropout": F.dropout,
    "feature_dropout": F.dropout,
    "constant_pad_nd": constant_pad_nd,
    "upsample_bilinear2d": upsample_bilinear2d,
    "softmax": softmax,
    "log_softmax": log_softmax,
    "sym_size": "size",
    "sym_numel": "numel",
    "view": "reshape",  # A program's views assume the strides of its example.
    "unsafe_view": "reshape",
    "slice": slice_along,
    "select": select,
    "index": index,
    "alias": alias,
    "lift_fresh_copy": "clone",
    "detach_": "detach",
    "to": to,
    "to_copy": to_copy,
    **{f"max_pool{rank}d": max_pool for rank in (1, 2, 3)},
    **{f"max_pool{rank}d_with_indices": max_pool_with_indices for rank in (1, 2, 3)},
    **{f"upsample_nearest{rank}d": upsample_nearest for rank in (1, 2, 3)},
}
"""By an operator's name without its leading underscore, a function or the name of a tensor's method."""


def spellings_of(operator_name: str) -> Iterator[tuple[Callable[..., Any] | str, dict[str, Any]]]:
    """What may compute `aten::NAME` from the same arguments, best first, each with any further keyword arguments.

    One name has several overloads, so the caller must try each candidate.
    """
    namespace, _, name = operator_name.partition("::")
    if namespace != "aten":
        return
    if not name.startswith("__"):
        name = name.removeprefix("_")
    if name in _SPELLINGS:
        yield _SPELLINGS[name], {}
    if not name.startswith("__") and callable(getattr(torch, name, None)):
        yield getattr(torch, name), {}
    if callable(getattr(Tensor, name, None)):
        yield name, {}
    if callable(getattr(F, name, None)):
        yield getattr(F, name), {}
    if name.endswith("_") and hasattr(F, name[:-1]):
        yield in_place, {"name": name[:-1]}
