"""Writes ops that a pattern matches into a generated network.

A pattern's tests are plain functions, so they cannot be inverted. Each is put to a catalog of ops instead, and the
matcher has the last word on the finished network.
"""

import functools
import math
from typing import NamedTuple

from hypothesis.errors import InvalidArgument

from fxquant.errors import unless_out_of_memory
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op
from fxquant.passes import Normalize
from fxquant.patterns import Pattern, find_matches
from fxquant.patterns.core import ChainPattern, EitherPattern, OpPattern, OptionalPattern, RefinedPattern, Test
from fxquant.patterns.example import ExampleStep, ExampleValue, LikePattern
from fxquant.patterns.ready import ReadyPattern
from fxquant.patterns.several import RepeatPattern, SiblingsPattern
from fxquant.testing.builder import Builder, Value
from fxquant.testing.network import Network
from fxquant.tracing import capture

ADVICE = "Write a model that holds the pattern, and give it to `randomized`"
_SIDE = 4
_ACTIVATIONS = "ReLU ReLU6 LeakyReLU SiLU GELU Hardswish Hardsigmoid Hardtanh Sigmoid Tanh ELU SELU Mish Softplus PReLU"


class _Entry(NamedTuple):
    """An op as source code. `{0}`, `{1}` and `{2}` are its operands, and `{module}` is what `constructor` makes."""

    call: str
    constructor: str = ""

    @property
    def arity(self) -> int:
        return sum(f"{{{index}}}" in self.call for index in range(3))


def _entries(rank: int, width: int) -> list[_Entry]:
    modules = []
    if rank:
        sizes = ["1", "3, padding=1", "3, padding=2, dilation=2", "1, stride=2"]
        sizes += [f"1, groups={width}", f"3, padding=1, groups={width}"]
        for size in sizes:
            for layer in ("Conv", "ConvTranspose"):
                modules += [f"nn.{layer}{rank}d({width}, {width}, {size}{bias})" for bias in ("", ", bias=False")]
        modules += [f"nn.{kind}Pool{rank}d(3, 1, 1)" for kind in ("Max", "Avg")]
        modules += [f"nn.AdaptiveAvgPool{rank}d(1)", "nn.Upsample(scale_factor=2)", f"nn.GroupNorm(1, {width}, 0.1)"]
    else:
        modules += [f"nn.Linear({width}, {width}{bias})" for bias in ("", ", bias=False")]
        modules += [f"trained(nn.{norm}({width}, 0.1))" for norm in ("LayerNorm", "RMSNorm")]
    modules += [f"trained(nn.BatchNorm{max(rank, 1)}d({width}{rest}))" for rest in ("", ", eps=0.1", ", affine=False")]
    modules += [f"nn.{name}()" for name in _ACTIVATIONS.split()]
    modules += ["nn.Softmax(1)", "nn.Dropout()", "nn.Identity()", "nn.Flatten()"]
    calls = ["{0} + {1}", "{0} - {1}", "{0} * {1}", "torch.maximum({0}, {1})", "torch.minimum({0}, {1})"]
    calls += ["torch.cat([{0}, {1}], 1)", "-{0}", "{0}.abs()", "{0}.erf()", "{0}.square()", "{0}.clamp(-1, 1)"]
    calls += ["{0}.flip(1)", "{0}.mean(-1, keepdim=True)", "{0}.reshape({0}.shape)"]
    if rank:
        calls.append("F.scaled_dot_product_attention({0}, {1}, {2})")
    if rank > 1:
        calls += ["{0} @ {1}", "{0}.transpose(-2, -1)"]
    return [_Entry("{module}({0})", module) for module in modules] + [_Entry(call) for call in calls]


def _graph_of(network: Network) -> Captured:
    return Normalize()(capture(network.model, network.inputs))


@functools.cache
def _catalog(rank: int, width: int) -> dict[_Entry, Op]:
    """Each entry with the op that it becomes in a normalized graph."""
    entries = _entries(rank, width)
    init = [f"self.op{index} = {entry.constructor}" for index, entry in enumerate(entries) if entry.constructor]
    calls = [entry.call.format("x", "y", "z", module=f"self.op{index}") for index, entry in enumerate(entries)]
    forward = ["y, z = x.sin(), x.cos()", f"return {', '.join(calls)}"]
    graph = _graph_of(Network.from_lines(init, forward, (2, width, *[_SIDE] * rank)))
    results = graph.graph.output_node().all_input_nodes
    return {entry: Op(graph, node) for entry, node in zip(entries, results, strict=True)}


def _is_number(argument: object) -> bool:
    return isinstance(argument, (int, float)) and math.isfinite(argument)


def _operands(step: ExampleStep) -> list[object]:
    """The tensors that a step of an example takes, and the number in `x * 0.5`."""
    operands = []
    for name in sorted(step.arguments, key=lambda name: name != "input"):
        argument = step.arguments[name]
        if isinstance(argument, (ExampleStep, ExampleValue)) or (name in ("input", "other") and _is_number(argument)):
            operands.append(argument)
        elif name == "tensors":
            operands += argument
    return operands


class Menu:
    """The entries of the catalog that the parts of a pattern accept, at one rank and width."""

    def __init__(self, rank: int, width: int) -> None:
        self.catalog = _catalog(rank, width)
        self.shape = (width, *[_SIDE] * rank)

    def keeps_shape(self, entry: _Entry) -> bool:
        return tuple(self.catalog[entry].shape or ())[1:] == self.shape

    def entries(self, atom: OpPattern, arity: int = 0) -> list[_Entry]:
        arity = arity or len(atom.operands)
        entries = [entry for entry, op in self.catalog.items() if atom.test(op) and arity in (0, entry.arity)]
        for condition in atom.conditions:
            # A test that no entry passes may be about the op's neighbours, which the catalog does not have.
            entries = [entry for entry in entries if self._passes(condition, entry)] or entries
        return [entry for entry in entries if self.keeps_shape(entry)] or entries

    def _passes(self, condition: Test, entry: _Entry) -> bool:
        with unless_out_of_memory():
            return bool(condition(self.catalog[entry]))
        return False

    def lacking(self, pattern: Pattern) -> str | None:
        """A part of `pattern` that is needed and cannot be written, or None."""
        if isinstance(pattern, OptionalPattern) or (isinstance(pattern, RepeatPattern) and not pattern.at_least):
            return None
        if isinstance(pattern, EitherPattern):
            return self.lacking(pattern.second) and self.lacking(pattern.first)
        if isinstance(pattern, ReadyPattern):
            return self.lacking(pattern.inner)
        if isinstance(pattern, LikePattern):
            if any(part in pattern.stored for step in pattern.steps for part in _operands(step)):
                return "a stored tensor"
            lacks = (step.atom.wanted for step in pattern.steps if not self.entries(step.atom, len(_operands(step))))
            return next(lacks, None)
        if isinstance(pattern, OpPattern):
            if pattern.is_consumed and not self.entries(pattern):
                return pattern.wanted
        elif not isinstance(pattern, (ChainPattern, RefinedPattern, RepeatPattern, SiblingsPattern)):
            return f"a {type(pattern).__name__}"
        return next(filter(None, map(self.lacking, pattern.parts())), None)


class Planter:
    """Writes one pattern that reads `source`. Every value in it has as many channels as `source`."""

    def __init__(self, builder: Builder, source: Value) -> None:
        self.builder = builder
        self.source = source
        self.menu = Menu(builder.rank, source.channels)
        self.has_kept_shape = True

    def plant(self, pattern: Pattern, x: Value, named: dict[str, Value]) -> Value:
        """`x` flows into `pattern`. `named` holds what has been written for each capture, as a name means one op."""
        if isinstance(pattern, OpPattern):
            return self._atom(pattern, x, named)
        if isinstance(pattern, ChainPattern):
            return self.plant(pattern.second, self.plant(pattern.first, x, named), named)
        if isinstance(pattern, EitherPattern):
            choices = [part for part in pattern.parts() if not self.menu.lacking(part)]
            return self.plant(self.builder.pick(*choices), x, named)
        if isinstance(pattern, OptionalPattern):
            is_there = not self.menu.lacking(pattern.inner) and self.builder.pick(False, True)
            return self.plant(pattern.inner, x, named) if is_there else x
        if isinstance(pattern, RefinedPattern):
            fed = [self.plant(operand, x, named) for operand in pattern.operands]
            if isinstance(pattern.inner, LikePattern) and len(fed) == len(pattern.inner.inputs):
                return self._example(pattern.inner, fed)
            return self.plant(pattern.inner, fed[0] if fed else x, named)
        if isinstance(pattern, ReadyPattern):
            return self.plant(pattern.inner, x, {})
        if isinstance(pattern, LikePattern):
            return self._example(pattern, [self._value(value.name, x, named) for value in pattern.inputs])
        assert isinstance(pattern, (RepeatPattern, SiblingsPattern))
        return self._several(pattern, x)

    def _several(self, pattern: RepeatPattern | SiblingsPattern, x: Value) -> Value:
        if self.menu.lacking(pattern.inner):
            return x
        count = pattern.at_least + self.builder.pick(0, 1)
        if isinstance(pattern, RepeatPattern):
            for _ in range(count):
                x = self.plant(pattern.inner, x, {})
            return x
        first, *others = (self.plant(pattern.inner, x, {}) for _ in range(count))
        self.builder.extra_outputs += [other.name for other in others]
        return first

    def _value(self, name: str | None, x: Value, named: dict[str, Value]) -> Value:
        if name is None:
            return x
        if name not in named:
            named[name] = self._side_input() if x in named.values() else x
        return named[name]

    def _side_input(self) -> Value:
        channels = self.source.channels
        call = self.builder.layer(self.source, channels, may_resize=False)
        return self.builder.assign(call.format(self.source.name), channels)

    def _atom(self, atom: OpPattern, x: Value, named: dict[str, Value]) -> Value:
        if not atom.is_consumed:
            return self._value(atom.name, x, named)
        if atom.name in named:
            return named[atom.name]
        entry = self.builder.pick(*self.menu.entries(atom))
        operands = [self.plant(operand, x, named) for operand in atom.operands]
        if not operands:
            operands = [x, *(self._side_input() for _ in range(entry.arity - 1))]
        y = self._write(entry, [operand.name for operand in operands])
        if atom.name:
            named[atom.name] = y
        return y

    def _example(self, pattern: LikePattern, inputs: list[Value]) -> Value:
        written: dict[object, Value] = dict(zip(pattern.inputs, inputs, strict=True))

        def text_of(part: object) -> str:
            if not isinstance(part, (ExampleStep, ExampleValue)):
                return repr(part)
            if isinstance(part, ExampleStep) and part not in written:
                operands = [text_of(operand) for operand in _operands(part)]
                written[part] = self._write(self.builder.pick(*self.menu.entries(part.atom, len(operands))), operands)
            return written[part].name

        return Value(text_of(pattern.last), self.source.channels)

    def _write(self, entry: _Entry, operands: list[str]) -> Value:
        builder = self.builder
        module = builder.module("planted", entry.constructor) if entry.constructor else ""
        if "trained(" in entry.constructor and "affine" not in entry.constructor:
            builder.maybe_odd_gamma(module)
        if module and builder.maybe("shared_modules", 8):
            builder.extra_outputs.append(builder.assign(f"{module}(-{self.source.name})", self.source.channels).name)
        self.has_kept_shape &= self.menu.keeps_shape(entry)
        return builder.assign(entry.call.format(*operands, module=module), self.source.channels)


def ranks_for(pattern: Pattern, ranks: list[int], width: int) -> list[int]:
    """Those of `ranks` at which the catalog has every op that `pattern` needs."""
    lacks = {rank: Menu(rank, width).lacking(pattern) for rank in ranks}
    if all(lacks.values()):
        reasons = ", ".join(f"{lack} at rank {rank}" for rank, lack in lacks.items())
        raise InvalidArgument(f"containing={pattern!r} cannot be planted: the kit cannot write {reasons}. {ADVICE}")
    return [rank for rank, lack in lacks.items() if not lack]


def holds(network: Network, pattern: Pattern) -> bool:
    """Whether the network runs, which ops that change shapes can prevent, and `pattern` matches in it."""
    has_run = False
    with unless_out_of_memory():
        network.model(*(x.clone() for x in network.inputs))
        has_run = True
    return has_run and bool(find_matches(_graph_of(network), pattern))
