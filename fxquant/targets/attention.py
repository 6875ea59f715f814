"""Attention as two matrix products and a softmax, with a mask that integers can hold."""

import functools
import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx

from fxquant.graph import nodes
from fxquant.graph.dataflow import readers
from fxquant.graph.fixed import is_fixed, value_on_example
from fxquant.graph.op_table import Trait
from fxquant.graph.ops import Op
from fxquant.nn.floor import LogitFloor
from fxquant.patterns.building import Builder, decomposition
from fxquant.targets.masks import Mask, is_sum_with_mask, split_mask
from fxquant.targets.matching import arguments_of, is_number, rank_of, varying

_DEPTH = 16.0
"""A logit this far below its row's largest has a weight of 1e-7, which even a softmax of 16 bits rounds to zero."""
_MASKED_BIAS = -1000.0
"""It outweighs any logit that a range can hold, and an integer sum can still take it beside the logits."""


class _Arguments(NamedTuple):
    query: Any
    key: Any
    value: Any
    attn_mask: Any = None
    dropout_p: Any = 0.0
    is_causal: Any = False
    scale: Any = None
    enable_gqa: Any = False

    @staticmethod
    def of(found: Op) -> "_Arguments":
        return _Arguments(*arguments_of(found, "query", "key", "value", **_Arguments._field_defaults))


def _is_repeatable(found: Op) -> bool:
    """Whether it drops nothing in eval mode, and is causal always or never."""
    given = _Arguments.of(found)
    rate = given.dropout_p
    if isinstance(rate, fx.Node) and rate.target is nodes.by_mode:
        rate = rate.args[2]
    return rate == 0 and not isinstance(given.is_causal, fx.Node)


@decomposition(varying("scaled_dot_product_attention", where=_is_repeatable))
def decompose_attention(build: Builder) -> Any:
    given = _Arguments.of(build.op)
    query, key, value, scale = build.read((given.query, given.key, given.value, given.scale))
    if given.enable_gqa:
        key, value = (_for_each_head(build, each, given.query) for each in (given.key, given.value))
    if scale is None:
        scale = build.pinned_size(given.query, -1, "its scale is a stored number") ** -0.5
    if not is_number(scale) or scale != 1:
        query = query * scale
    logits = query @ key.transpose(-1, -2)

    mask = _mask_of(build, given)
    logits = functools.reduce(operator.add, mask.biases, logits)
    if mask.masked:
        masked = build.once(("masked", *(each.node for each in mask.masked)), mask.any_masked)
        logits = logits + _chosen(build, masked, torch.finfo(build.op.node.meta["dtype"]).min, 0.0)
    weights = logits.softmax(-1)
    if isinstance(given.dropout_p, fx.Node):
        weights = F.dropout(weights, build.read(given.dropout_p), build.read(given.dropout_p.args[0]))
    result = weights @ value
    if mask.masked and mask.is_infinite and _may_mask_whole_rows(build.op, given):
        # torch gives zeros for a query that sees no key, and a softmax does not.
        sees_any = build.once(("sees", masked.node), lambda: _chosen(build, masked, 0.0, 1.0).amax(-1, keepdim=True))
        result = result * sees_any
    return result


def _for_each_head(build: Builder, shared: fx.Node, query: fx.Node) -> Any:
    """Keys or values that a group of query heads shares, with a copy for each head."""
    heads, own_heads = (build.pinned_size(each, -3, "its queries are grouped") for each in (query, shared))
    x = build.read(shared)
    if heads == own_heads:
        return x
    return x.unsqueeze(-3).expand(*[-1] * (rank_of(shared) - 2), heads // own_heads, -1, -1).flatten(-4, -3)


def _mask_of(build: Builder, given: _Arguments) -> Mask:
    mask = Mask([], [])
    if given.attn_mask is not None and build.op.at(given.attn_mask).is_float:
        mask = split_mask(build, build.op.at(given.attn_mask))
    elif given.attn_mask is not None:
        mask = Mask([], [build.once(("not", given.attn_mask), lambda: ~build.read(given.attn_mask))])
    if given.is_causal:
        rows, columns = (torch.arange(x.size(-2), device=x.device) for x in build.read((given.query, given.key)))
        mask = mask.plus(Mask([], [columns > rows.unsqueeze(-1)]))
    return mask


def _may_mask_whole_rows(found: Op, given: _Arguments) -> bool:
    """A mask that is stored, or that lets the example's queries see themselves, is taken to do so at any size."""
    if given.attn_mask is None:
        return False
    mask = found.at(given.attn_mask)
    if given.is_causal or not is_fixed(mask):
        return True
    value = value_on_example(mask)
    is_seen = value > -torch.inf if mask.is_float else value
    return not is_seen.any(-1).all()


def _chosen(build: Builder, masked: Any, if_masked: float, otherwise: float) -> Any:
    """The two values are tensors, so that their range holds both even if no sample is masked."""

    def choose() -> Any:
        first, second = (torch.tensor([value], dtype=build.op.dtype) for value in (if_masked, otherwise))
        return torch.where(masked, build.stored(first, "masked"), build.stored(second, "unmasked"))

    return build.once((masked.node, if_masked, otherwise), choose)


class _Softmax(NamedTuple):
    """The softmax that reads a tensor: along which of the tensor's axes, and after a product with what number."""

    axis: int
    gain: float


def _softmax_after(found: Op) -> _Softmax | None:
    gain, is_reshaped = 1.0, False
    while len(readers(found.node)) == 1:
        reader = found.at(readers(found.node)[0])
        if reader.source is None or reader.source.node is not found.node or not reader.shape or not found.shape:
            return None
        if reader.kind == "softmax":
            axis = arguments_of(reader, "input", "dim")[1]
            is_last = axis in (-1, len(reader.shape) - 1)
            if not isinstance(axis, int) or (is_reshaped and not is_last):
                return None
            return _Softmax(-1 if is_last else axis, gain)
        if reader.kind in ("mul", "div") and (number := _positive_number(reader, reader.main_operands[1])):
            gain *= number if reader.kind == "mul" else 1 / number
        elif reader.has(Trait.RESHAPE) and reader.shape[-1] == found.shape[-1]:
            is_reshaped = True
        elif not reader.has(Trait.CAST) and reader.kind != "identity":
            return None
        found = reader
    return None


def _positive_number(found: Op, argument: Any) -> float | None:
    if isinstance(argument, fx.Node):
        is_scalar = is_fixed(found.at(argument)) and not rank_of(argument)
        argument = value_on_example(found.at(argument)) if is_scalar else None
    return float(argument) if argument is not None and argument > 0 else None


@decomposition(
    varying("add", "masked_fill", "where", where=lambda each: _softmax_after(each) and is_sum_with_mask(each))
)
def bound_masked_logits(build: Builder) -> Any:
    """It takes the mask of any softmax, whether the model wrote its attention out or `decompose_attention` did."""
    softmax = _softmax_after(build.op)
    assert softmax is not None
    depth, masked_bias = _DEPTH / softmax.gain, _MASKED_BIAS / softmax.gain
    mask = split_mask(build, build.op)
    masked = build.once(("masked", *(each.node for each in mask.masked)), mask.any_masked)
    bias = _chosen(build, masked, masked_bias, 0.0)
    logits = functools.reduce(operator.add, [*mask.biases, bias])
    return build.call(LogitFloor(softmax.axis, depth, masked_bias / 2), "floor", logits)
