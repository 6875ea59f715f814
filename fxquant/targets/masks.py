"""Takes an attention mask apart into a boolean tensor and a finite bias, so that no -inf gets an integer range.

A float mask is followed back through sums and reshapes to where its huge negative values come from.
"""

import functools
import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fxquant.graph.dataflow import readers, reads_only_size
from fxquant.graph.fixed import is_fixed, is_input, value_on_example
from fxquant.graph.nodes import unpack
from fxquant.graph.op_table import Trait
from fxquant.graph.ops import Op
from fxquant.patterns.building import Builder
from fxquant.targets.matching import arguments_of, is_number, rank_of, shape_of

_MASKING = -100.0
"""A bias this low counts as a mask. It is the mildest value that is in common use, which is Swin's."""
_MOVES = Trait.RESHAPE | Trait.TRANSPOSE | Trait.SLICE | Trait.REPEAT
_KEEPS_VALUES = Trait.CAST | Trait.IDENTITY


class Mask(NamedTuple):
    """A tensor as the sum of `biases`, except where any of `masked` is true. All of them broadcast."""

    biases: list[Any]
    masked: list[Any]
    is_infinite: bool = True
    """Whether the masked values are -inf, and not only very low."""

    def plus(self, other: "Mask") -> "Mask":
        return Mask(self.biases + other.biases, self.masked + other.masked, self.is_infinite and other.is_infinite)

    def any_masked(self) -> Any:
        return functools.reduce(operator.or_, self.masked)


class _Sum(NamedTuple):
    """The sum of `terms`, but `fill` where `condition` is nonzero, or with `is_inverted` where it is zero."""

    terms: list[Any]
    condition: fx.Node | None = None
    is_inverted: bool = False
    fill: float = -math.inf


def holds_mask(found: Op) -> bool:
    """Whether some values of this float tensor may be masked."""
    known = found.analysis("masks", dict)  # A chain of residual sums would be walked again from each of its links.
    if found.node not in known:
        known[found.node] = found.is_float and _holds_mask(found)
    return known[found.node]


def _holds_mask(found: Op) -> bool:
    if is_fixed(found) or is_input(found):
        value = value_on_example(found)
        if value is None:
            return False
        is_blank_input = is_input(found) and not value.any()  # The example may happen to have no padding.
        return is_blank_input or bool((value <= _MASKING).any())
    if found.has(_MOVES | _KEEPS_VALUES) and found.source is not None:
        return found.kind != "dropout" and holds_mask(found.source)
    as_sum = _as_sum(found)
    if as_sum is None:
        return False
    return as_sum.condition is not None or any(holds_mask(found.at(term)) for term in as_sum.terms)


def is_sum_with_mask(found: Op) -> bool:
    """Whether the op adds a mask to a tensor, or fills a tensor with masked values."""
    return _as_sum(found) is not None and holds_mask(found)


def _as_sum(found: Op) -> _Sum | None:
    if found.writes_in_place:
        return None
    if found.kind == "add" and "alpha" not in found.node.kwargs:
        is_of_tensors = all(shape_of(each) is not None for each in found.main_operands)
        return _Sum(found.main_operands) if is_of_tensors else None
    if found.kind == "masked_fill":
        x, condition, fill = arguments_of(found, "input", "mask", "value")
        return _filled(found, x, condition, False, fill)
    if found.kind == "where" and found.is_float:
        names = ("input", "condition") if found.node.op == "call_method" else ("condition", "input")
        given = dict(zip(names, arguments_of(found, *names), strict=True))
        condition, x, other = given["condition"], given["input"], arguments_of(found, *names, "other")[2]
        return _filled(found, other, condition, False, x) or _filled(found, x, condition, True, other)
    if found.kind == "mul":
        for flags, fill in (found.main_operands, found.main_operands[::-1]):
            if _masking_value(found, fill) and isinstance(flags, fx.Node) and _is_binary(found.at(flags)):
                return _filled(found, 0.0, flags, False, fill)
    return None


def _filled(found: Op, x: Any, condition: fx.Node, is_inverted: bool, fill: Any) -> _Sum | None:
    value = _masking_value(found, fill)
    if value is None or (shape_of(x) is None and x != 0):
        return None
    is_own_condition = shape_of(x) is not None and _before_casts(found.at(condition)).node is x and not is_inverted
    terms = [] if shape_of(x) is None or is_own_condition else [x]  # Where it is not masked, its own condition is zero.
    return _Sum(terms, condition, is_inverted, value)


def _masking_value(found: Op, argument: Any) -> float | None:
    """The one value that the argument holds, if that masks."""
    value = argument
    if isinstance(argument, fx.Node) and is_fixed(found.at(argument)):
        value = value_on_example(found.at(argument))
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    return float(value) if is_number(value) and value <= _MASKING else None


def _before_casts(found: Op) -> Op:
    """What is zero where `found` is. A cast of floats to integers would drop their fractions, so it stays."""
    while found.has(Trait.CAST) or found.kind in ("bool", "type"):
        if found.source is None or (found.source.is_float and not found.is_float and found.dtype != torch.bool):
            break
        found = found.source
    return found


def _complement_of(found: Op) -> Op | None:
    """The op `flags`, if `found` is `1 - flags`."""
    if found.kind == "sub" and not found.node.kwargs and is_number(found.main_operands[0]):
        one, flags = found.main_operands
        return found.at(flags) if one == 1 else None
    return None


def _is_binary(found: Op) -> bool:
    """Whether it holds flags, and not results such as distances, which may be scaled by any number."""
    if not found.is_float:
        return True
    if is_input(found):
        value = value_on_example(found)
        return value is not None and bool(((value == 0) | (value == 1)).all())
    source = found.source if found.has(_MOVES | _KEEPS_VALUES) else _complement_of(found)
    return source is not None and _is_binary(source)


def _is_set(build: Builder, flags: Op, is_inverted: bool) -> Any:
    """Where the flags are nonzero. `1 - flags` is bypassed, since it has no range if no sample is padded."""
    flags = _before_casts(flags)
    if _is_binary(flags) and (complement := _complement_of(flags)):
        return _is_set(build, complement, not is_inverted)
    x = build.read(flags.node)
    if flags.dtype == torch.bool:
        return ~x if is_inverted else x
    if flags.is_float and _is_binary(flags):  # Rounded flags are not exactly one.
        return x < 0.5 if is_inverted else x > 0.5
    return x == 0 if is_inverted else x != 0


def split_mask(build: Builder, found: Op) -> Mask:
    """The parts of a float tensor. All the layers that read one mask share the nodes of its parts."""
    if is_fixed(found):
        return _split_fixed(build, found)
    if not holds_mask(found):
        return Mask([build.read(found.node)], [])
    return build.once(("mask", found.node), lambda: _split_in_place(build, found))


def _split_fixed(build: Builder, found: Op) -> Mask:
    x, value = build.read(found.node), value_on_example(found)
    # A single key tells nothing of the values that other sizes bring.
    has_bias = value is None or bool(value[value > _MASKING].any()) or value.shape[-1:] == (1,)
    if has_bias and not holds_mask(found):
        return Mask([x], [])
    if not rank_of(found.node) and not holds_mask(found):
        return Mask([], [])
    masked = x <= _MASKING
    is_infinite = bool(value[value <= _MASKING].isinf().all())
    return Mask([x.masked_fill(masked, 0.0)] if has_bias else [], [masked], is_infinite)


def _split_in_place(build: Builder, found: Op) -> Mask:
    """The parts are computed where the tensor is, so that they can tell its size, and it can go."""
    if is_input(found):
        with build.before(min(user for user in readers(found.node) if user.target is not unpack)):
            return _split_input(build, found)
    with build.before(found.node):
        mask = _split_computed(build, found)
        size_readers = [user for user in found.node.users if reads_only_size(user) and "dtype" not in user.args]
        if size_readers and found.node is not build.op.node:
            mask = _at_full_size(mask)
            for user in size_readers:
                user.replace_input_with(found.node, mask.masked[0].node)
    return mask


def _split_input(build: Builder, found: Op) -> Mask:
    """The clamp gives the input a finite range. The comparison lies well within that, so rounding cannot flip it."""
    value = value_on_example(found)
    finite = build.read(found.node).clamp(min=_MASKING)
    masked = finite < _MASKING / 2
    bias = torch.where(masked, build.stored(value.new_zeros(1), "zero"), finite)
    return Mask([bias], [masked], bool(value[value <= _MASKING].isinf().all()))


def _split_computed(build: Builder, found: Op) -> Mask:
    if as_sum := _as_sum(found):
        mask = Mask([], [])
        for term in as_sum.terms:
            mask = mask.plus(split_mask(build, found.at(term)))
        if as_sum.condition is not None:
            masked = _is_set(build, found.at(as_sum.condition), as_sum.is_inverted)
            mask = mask.plus(Mask([], [masked], math.isinf(as_sum.fill)))
        return mask
    assert found.source is not None
    mask = split_mask(build, found.source)
    if found.has(_KEEPS_VALUES):
        return mask
    mask = _at_full_size(mask)
    return mask._replace(
        biases=[_moved(build, found, each) for each in mask.biases], masked=[_moved(build, found, mask.masked[0])]
    )


def _at_full_size(mask: Mask) -> Mask:
    """The same mask with one boolean tensor, and one bias at most, which both have the shape of the whole."""
    masked = mask.any_masked()
    if not mask.biases:
        return mask._replace(masked=[masked])
    bias = functools.reduce(operator.add, mask.biases)
    masked = masked | torch.zeros(bias.size(), dtype=torch.bool, device=bias.device)
    return mask._replace(biases=[bias.expand(masked.size())], masked=[masked])


def _moved(build: Builder, move: Op, part: Any) -> Any:
    """`move` once more, with `part` as its operand."""
    node, source = move.node, move.main_operands[0]
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: part if each is source else build.read(each))
    return build.create_proxy(node.op, node.target, args, kwargs)
