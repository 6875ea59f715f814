"""The names under which a target's table lists ops."""

import operator
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from fxquant.errors import ConfigError, nearest
from fxquant.graph.ops import SPELLINGS, Op
from fxquant.nn import QuantLayer

LAYER_KINDS = ("conv", "depthwise_conv", "conv_transpose", "linear")
_KINDS = frozenset({*LAYER_KINDS, "output", *(row[0] for row in SPELLINGS)})
_SPELLED = {getattr(spelling, "__name__", spelling): row[0] for row in SPELLINGS for spelling in row[1:]}


def kind_of(op: Op) -> str:
    if not isinstance(op.module, QuantLayer):
        return op.kind
    geometry = op.module.geometry
    if geometry.is_transposed:
        return "conv_transpose"
    return "depthwise_conv" if geometry.is_depthwise else "conv" if geometry.kernel else "linear"


def checked_kinds(names: Iterable[str]) -> list[str]:
    """An op that has no kind of its own goes by the name of its function, method or module class."""
    names = [names] if isinstance(names, str) else list(names)
    for name in (name for name in names if name not in _KINDS):
        if known := _SPELLED.get(getattr(name, "__name__", name)):
            raise ConfigError(f"{name!r} is no kind of op; write {known!r}")
        is_function = any(callable(getattr(home, str(name), None)) for home in (torch, nn.functional, Tensor, operator))
        if not is_function and name not in _module_kinds(nn.Module):
            raise ConfigError(f"{name!r} is no kind of op, and no function or module class; {nearest(name, _KINDS)}")
    return names


def _module_kinds(base: type) -> Iterator[str]:
    cls: type
    for cls in base.__subclasses__():
        yield getattr(cls, "fx_kind", cls.__name__)
        yield from _module_kinds(cls)
