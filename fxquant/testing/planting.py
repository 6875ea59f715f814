"""Writes ops that a pattern matches into a generated network.

A pattern's tests are plain functions, so they cannot be inverted. Each is put to a catalog of ops instead. The network
is run as it grows, so that each op fits the shape before it, and the matcher has the last word on the result.
"""

import functools
import random
import re
from collections.abc import Collection, Sequence
from typing import cast

from hypothesis import find
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument, NoSuchExample

from fxquant.errors import unless_out_of_memory
from fxquant.graph.ops import Op
from fxquant.patterns import Pattern, find_matches
from fxquant.patterns.core import ChainPattern, EitherPattern, OpPattern, OptionalPattern, RefinedPattern, Test
from fxquant.patterns.example import ExampleStep, ExampleValue, LikePattern
from fxquant.patterns.ready import ReadyPattern
from fxquant.patterns.several import RepeatPattern, SiblingsPattern
from fxquant.testing import like_source
from fxquant.testing.builder import RANKS, Builder
from fxquant.testing.catalog import WIDTH, Entry, catalog, graph_of
from fxquant.testing.network import Network, output_shape
from fxquant.testing.search import quiet_settings
from fxquant.testing.writer import Value

_ADVICE = "Write a model that holds the pattern, and give it to `randomized`"
_TRIES = 30
"""A pattern that matches in none of so many networks is refused."""
_REMEMBERED = 1024
"""The verdicts that are kept. Shrinking draws the same few hundred networks over and over."""


def planted(
    pattern: Pattern, max_blocks: int, ranks: Sequence[int], max_channels: int, without: Collection[str]
) -> st.SearchStrategy[Network]:
    """Networks in which `pattern` matches. Raises `InvalidArgument` at once if none can be written."""
    if not isinstance(pattern, Pattern):
        raise InvalidArgument(f"containing={pattern!r} must be a pattern or a rule")
    lacks = {rank: _lacking(pattern, rank) for rank in ranks}
    if all(lacks.values()):
        missing = " or ".join(map(str, dict.fromkeys(lacks.values())))
        raise InvalidArgument(
            f"containing={pattern!r} cannot be planted: `networks` cannot write {missing} with ranks={list(lacks)}. "
            + _ADVICE
        )
    usable_ranks = [rank for rank in ranks if not lacks[rank]]

    @st.composite
    def candidates(draw: st.DrawFn) -> Network | None:
        try:
            return _Planter(draw, usable_ranks, max_channels, without).network(pattern, max_blocks)
        except _DoesNotFit:
            return None

    @functools.lru_cache(_REMEMBERED)
    def matches_in(source: str) -> bool:
        network = Network(source)
        return output_shape(network) is not None and bool(find_matches(graph_of(network), pattern))

    def holds(network: Network | None) -> bool:
        return network is not None and matches_in(network.source)

    try:
        find(candidates(), holds, settings=quiet_settings(_TRIES, shrink=False), random=random.Random(0))
    except NoSuchExample:
        raise InvalidArgument(
            f"containing={pattern!r} cannot be planted: it matched in none of {_TRIES} networks written for it, so it "
            f"may need options, shapes, values or neighbours that `networks` does not write. {_ADVICE}"
        ) from None
    return cast("st.SearchStrategy[Network]", candidates().filter(holds))


def _passes(condition: Test, op: Op) -> bool:
    with unless_out_of_memory():
        return bool(condition(op))
    return False


def _entries(atom: OpPattern, rank: int) -> list[Entry]:
    """The entries of the catalog that `atom` accepts."""
    ops, x, _ = catalog(rank)
    entries = [entry for entry, op in ops.items() if atom.test(op) and len(atom.operands) in (0, entry.arity)]
    for condition in atom.conditions:
        # A test that no entry passes may be about the op's neighbours, which the catalog does not have.
        entries = [entry for entry in entries if _passes(condition, ops[entry])] or entries
    # An op that changes the shape seldom fits the ops after it. But a rule for layers must meet strides and crops.
    return [entry for entry in entries if ops[entry].shape == x.shape or ops[entry].is_layer] or entries


def _entries_like(step: ExampleStep, rank: int) -> list[Entry]:
    """The entries of the catalog that compute a step of a `like` pattern."""
    arity = len(like_source.operands_of(step))
    return [
        entry
        for entry, op in catalog(rank).ops.items()
        if step.atom.test(op) and entry.arity == arity and (step.is_layer or like_source.has_settings_of(op, step))
    ]


def _lacking(pattern: Pattern, rank: int) -> str | None:
    """A part of `pattern` that is needed and cannot be written, or None."""
    if isinstance(pattern, OptionalPattern) or (isinstance(pattern, RepeatPattern) and not pattern.at_least):
        return None
    if isinstance(pattern, EitherPattern):
        return _lacking(pattern.second, rank) and _lacking(pattern.first, rank)
    if isinstance(pattern, ReadyPattern):
        return _lacking(pattern.inner, rank)
    if isinstance(pattern, LikePattern):
        for step in pattern.steps:
            can_be_called = not step.is_layer and like_source.call_forms(step.operation)
            if not can_be_called and not _entries_like(step, rank):
                return step.atom.wanted
        return None
    if isinstance(pattern, OpPattern):
        if pattern.is_consumed and not _entries(pattern, rank):
            return pattern.wanted
    elif not isinstance(pattern, (ChainPattern, RefinedPattern, RepeatPattern, SiblingsPattern)):
        return f"a {type(pattern).__name__}"
    return next(filter(None, (_lacking(part, rank) for part in pattern.parts())), None)


@functools.lru_cache(_REMEMBERED)
def _output_shape(source: str) -> tuple[int, ...] | None:
    return output_shape(Network(source))


def _stem_of(constructor: str) -> str:
    """`"batchnorm"` for `trained(nn.BatchNorm2d(4))`, so that a failure names each module by what it is."""
    return re.findall(r"nn\.([A-Za-z]+)", constructor)[0].lower()


class _DoesNotFit(Exception):
    """No op that the pattern accepts runs on what has been written so far."""


class _Planter(Builder):
    """Writes one pattern among random blocks. The match reads `source`."""

    def network(self, pattern: Pattern, max_blocks: int) -> Network:
        # The pattern's tests are known to pass at the catalog's width, so that is the usual one.
        width = self.any_channels() if self.one_in(3) else min(WIDTH, self.max_channels)
        self.sample_shape = [width, *[self.number(3, 5)] * self.rank]  # Equal sides suit a matmul or a transpose.
        blocks_before = self.number(0, max_blocks - 1)

        def lead_in(x: Value) -> Value:
            return self.maybe_read_twice(self.group(self.optional_blocks(x, blocks_before - 1), width))

        self.source = Value("x", width)
        if blocks_before:
            self.source = self.unless_left_out(lead_in, self.source, one_in=4)
        y = self.plant(pattern, self.source, {})
        if len(self.shape_of(y.name)) == self.rank + 2:
            y = self.optional_blocks(self.maybe_read_twice(y), max_blocks - 1 - blocks_before)
        return self.finish(y, self.sample_shape)

    def try_out(self, expression: str, constructor: str = "") -> tuple[int, ...] | None:
        """The shape of `expression` after the lines so far, or None if it fails. It may call `self.trial`."""
        init = [*self.init, f"self.trial = {constructor or None}"]
        trial = Network.from_lines(init, [*self.forward, f"return {expression}"], (2, *self.sample_shape))
        return _output_shape(trial.source)

    def shape_of(self, expression: str) -> tuple[int, ...]:
        shape = self.try_out(expression)
        if shape is None:
            raise _DoesNotFit
        return shape

    def rank_of(self, expression: str) -> int:
        """The rank of the catalog that suits `expression`, which differs from the network's after a `flatten`."""
        rank = len(self.shape_of(expression)) - 2
        return rank if rank in RANKS else self.rank

    def plant(self, pattern: Pattern, x: Value, named: dict[str, Value]) -> Value:
        """`x` flows into `pattern`. `named` holds what has been written for each capture, as a name means one op."""
        if isinstance(pattern, OpPattern):
            return self._atom(pattern, x, named)
        if isinstance(pattern, ChainPattern):
            return self.plant(pattern.second, self.plant(pattern.first, x, named), named)
        if isinstance(pattern, EitherPattern):
            choices = [part for part in pattern.parts() if not _lacking(part, self.rank)]
            return self.plant(self.pick(*choices), x, named)
        if isinstance(pattern, OptionalPattern):
            is_there = not _lacking(pattern.inner, self.rank) and self.one_in(2)
            return self.plant(pattern.inner, x, named) if is_there else x
        if isinstance(pattern, RefinedPattern):
            fed = [self.plant(operand, x, named) for operand in pattern.operands]
            return self._with_inputs(pattern.inner, fed, named) if fed else self.plant(pattern.inner, x, named)
        if isinstance(pattern, ReadyPattern):
            return self.plant(pattern.inner, x, {})
        if isinstance(pattern, LikePattern):
            return self._example(pattern, [self._value(value.name, x, named) for value in pattern.inputs])
        assert isinstance(pattern, (RepeatPattern, SiblingsPattern))
        return self._several(pattern, x)

    def _with_inputs(self, pattern: Pattern, inputs: list[Value], named: dict[str, Value]) -> Value:
        """Plant a pattern of several ops whose `.of` has been written as `inputs`."""
        if isinstance(pattern, LikePattern) and len(inputs) == len(pattern.inputs):
            return self._example(pattern, inputs)
        if isinstance(pattern, ReadyPattern):
            return self.plant(pattern.inner, inputs[0], dict(zip(pattern.inputs, inputs, strict=False)))
        return self.plant(pattern, inputs[0], named)

    def _several(self, pattern: RepeatPattern | SiblingsPattern, x: Value) -> Value:
        if _lacking(pattern.inner, self.rank):
            return x
        count = pattern.at_least + self.number(0, 1)
        if isinstance(pattern, RepeatPattern):
            for _ in range(count):
                x = self.plant(pattern.inner, x, {})
            return x
        first, *others = (self.plant(pattern.inner, x, {}) for _ in range(count))
        self.extra_outputs += [other.name for other in others]
        return first

    def _value(self, name: str | None, x: Value, named: dict[str, Value]) -> Value:
        """Each new name gets a tensor of its own."""
        if name is None:
            return x
        if name not in named:
            named[name] = self._side_input() if x in named.values() else x
        return named[name]

    def _side_input(self) -> Value:
        channels = self.source.channels
        return self.assign(self.layer(self.source, channels).format(self.source.name), channels)

    def _parameter(self, x: Value) -> Value:
        """A weight for each position on the last axis of `x`."""
        return Value(self.module("weight", f"nn.Parameter(torch.rand({self.shape_of(x.name)[-1]}) + 0.5)"), x.channels)

    def _atom(self, atom: OpPattern, x: Value, named: dict[str, Value]) -> Value:
        if atom.name in named:
            return named[atom.name]
        if atom.is_consumed:
            y = self._op(atom, x, named)
        elif self._wants_a_parameter(atom):
            y = self._parameter(x)
        else:
            y = self._value(atom.name, x, named)
        if atom.name:
            named[atom.name] = y
        return y

    def _wants_a_parameter(self, value: OpPattern) -> bool:
        _, x, parameter = catalog(self.rank)
        return any(_passes(test, parameter) and not _passes(test, x) for test in value.conditions)

    def _op(self, atom: OpPattern, x: Value, named: dict[str, Value]) -> Value:
        operands = [self.plant(operand, x, named) for operand in atom.operands] or [x]
        entries = self._in_drawn_order(_entries(atom, self.rank_of(operands[0].name)))
        operands += [self._side_input() for _ in range(entries[0].arity - len(operands))]
        return self._first_that_runs(entries, [operand.name for operand in operands])

    def _example(self, pattern: LikePattern, inputs: list[Value]) -> Value:
        written: dict[ExampleStep | ExampleValue, Value] = dict(zip(pattern.inputs, inputs, strict=True))

        def name_of(part: ExampleStep | ExampleValue) -> str:
            if part in written:
                return written[part].name
            if isinstance(part, ExampleStep):
                written[part] = self._step(part, name_of)
            elif part.literal is None:
                written[part] = self._parameter(inputs[0] if inputs else self.source)
            else:
                written[part] = self.assign(f"torch.tensor({part.literal.tolist()}, dtype={part.literal.dtype})", 0)
            return written[part].name

        name_of(pattern.last)
        return written[pattern.last]

    def _step(self, step: ExampleStep, name_of: like_source.NameOf) -> Value:
        """An op of the catalog if there is one, since those come as modules too. Otherwise the example's own call."""
        operands = [like_source.text_of(operand, name_of) for operand in like_source.operands_of(step).values()]
        entries = _entries_like(step, self.rank_of(operands[0]) if step.is_layer else self.rank)
        if entries:
            return self._first_that_runs(self._in_drawn_order(entries), operands)
        return self._first_that_runs([Entry(call) for call in like_source.calls_of(step, name_of)], [])

    def _in_drawn_order(self, entries: list[Entry]) -> list[Entry]:
        if not entries:
            raise _DoesNotFit
        start = self.number(0, len(entries) - 1)
        return entries[start:] + entries[:start]

    def _first_that_runs(self, entries: list[Entry], operands: list[str]) -> Value:
        for entry in entries:
            if entry.arity != len(operands) or (entry.is_functional and "functional" not in self.features):
                continue
            constructor = entry.constructor_for(self.shape_of(operands[0])) if entry.constructor else ""
            shape = self.try_out(entry.call.format(*operands, module="self.trial"), constructor)
            if shape is not None:
                module = self._module_with_hazards(entry, operands[0]) if constructor else ""
                return self.assign(entry.call.format(*operands, module=module), shape[1] if len(shape) > 1 else 0)
        raise _DoesNotFit

    def _module_with_hazards(self, entry: Entry, operand: str) -> str:
        constructor = entry.constructor_for(self.shape_of(operand))
        module = self.module(_stem_of(constructor), constructor)
        if constructor.startswith(("nn.Conv", "nn.Linear")):
            self.maybe_odd_weights(module)
        if constructor.startswith("trained(") and "affine" not in constructor:
            self.maybe_odd_gamma(module)
        # The second call reads the source, since a second reader of the operand would break the match.
        if self.has("shared_modules") and self.shape_of(operand) == self.shape_of(self.source.name):
            second_call = entry.call.format(f"(-{self.source.name})", module=module)
            self.extra_outputs.append(self.assign(second_call, self.source.channels).name)
        return module
