"""The names under which a target's table lists ops."""

import operator
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from fxquant.errors import ConfigError, nearest
from fxquant.graph.op_table import OP_TABLE
from fxquant.graph.ops import Op
from fxquant.nn import QuantLayer

LAYER_KINDS = ("conv", "depthwise_conv", "conv_transpose", "linear")
_KINDS = frozenset({*LAYER_KINDS, "output", *(row.kinds[0] for row in OP_TABLE if row.spellings)})
_KIND_BY_NAME = {getattr(each, "__name__", each): row.kinds[0] for row in OP_TABLE for each in row.spellings}


def kind_of(op: Op) -> str:
    """The key of the op's entry in a target's table."""
    if not isinstance(op.module, QuantLayer):
        return op.kind
    geometry = op.module.geometry
    if geometry.is_transposed:
        return "conv_transpose"
    if geometry.is_depthwise:
        return "depthwise_conv"
    return "conv" if geometry.kernel else "linear"


def checked_kinds(names: Iterable[str]) -> list[str]:
    """An op that has no kind of its own goes by the name of its function, method or module class."""
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if name in _KINDS:
            continue
        if kind := _KIND_BY_NAME.get(getattr(name, "__name__", name)):
            raise ConfigError(f"{name!r} is not a kind of op; write {kind!r}")
        is_function = any(callable(getattr(home, str(name), None)) for home in (torch, nn.functional, Tensor, operator))
        if not is_function and name not in _module_kinds(nn.Module):
            raise ConfigError(f"{name!r} is not a kind of op, a function or a module class; {nearest(name, _KINDS)}")
    return names


def _module_kinds(base: type) -> Iterator[str]:
    cls: type
    for cls in base.__subclasses__():
        yield getattr(cls, "fx_kind", cls.__name__)
        yield from _module_kinds(cls)
