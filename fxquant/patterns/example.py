"""`like` makes a pattern of a function or a module."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.errors import ConfigError, summary
from fxquant.graph.dataflow import reads_only_size, writes_in_place
from fxquant.graph.module import fetch
from fxquant.graph.ops import Op
from fxquant.patterns.core import Capture, Found, Miss, OpPattern, Pattern, Search, written
from fxquant.patterns.rewriter import Inliner
from fxquant.patterns.sizes import SHAPE, SIZE, Size, as_size, rank_of, reads_only_type
from fxquant.patterns.spelling import arguments_of, is_layer, operation_of, with_axes_from_front

_TOLERANCE = 1e-6
"""Numbers are equal within float32's precision, since models write constants such as sqrt(2 / pi) to ten digits."""
_ANY_TYPE = object()
"""It stands for a dtype or a device that the example reads from a tensor."""


@dataclass(eq=False)
class ExampleValue:
    """A tensor that the example takes as an argument, or stores."""

    name: str | None
    is_stored: bool = False
    literal: Tensor | None = None


@dataclass(eq=False)
class ExampleStep:
    """An op of the example. Its `arguments` hold steps, values and literals."""

    name: str | None
    operation: Any
    atom: OpPattern
    is_layer: bool
    """Whether it has weights of its own, and so matches whatever its sizes and settings are."""
    arguments: dict[Any, Any] = field(default_factory=dict)
    has_axes: bool = False
    known_calls: dict[Any, list[list[tuple[Any, int]]]] = field(default_factory=dict)
    """For each form of call that has matched, and each order of operands, the position of each tensor."""


_Bound = dict[ExampleStep | ExampleValue, Op]
_Pairs = list[tuple[Any, Any]]


@dataclass(frozen=True, eq=False, repr=False)
class LikePattern(Pattern):
    last: ExampleStep
    steps: tuple[ExampleStep, ...]
    inputs: tuple[ExampleValue, ...]
    stored: tuple[ExampleValue, ...]

    def parts(self) -> Sequence[Pattern]:
        return [step.atom for step in self.steps]

    def names(self) -> list[str]:
        return [value.name for value in self.inputs if value.name]

    def offered_names(self) -> list[str]:
        parts: list[ExampleStep | ExampleValue] = [*self.steps, *self.stored]
        return [part.name for part in parts if part.name]

    def fits(self, end: Op, search: Search) -> Iterator[Found]:
        return self._ways(end, search) if operation_of(end) == self.last.operation else iter(())

    def _ways(self, end: Op, search: Search) -> Iterator[Found]:
        # Each entry is one choice of operand orders: the pairs left to compare, the ops bound, and the identities met.
        choices: list[tuple[_Pairs, _Bound, list[Op]]] = [([(self.last, end.node)], {}, [])]
        while choices:
            pairs, bound, identities = choices.pop()
            miss = None
            while pairs and not miss:
                wanted, node = pairs.pop()
                op = end if node is end.node else end.at(node)
                if isinstance(wanted, ExampleStep) and op.spelling is nn.Identity and op.source:
                    identities.append(op)
                    pairs.append((wanted, op.source.node))
                    continue
                orders = _compare(wanted, op, bound)
                if isinstance(orders, Miss):
                    miss = orders
                    continue
                bound[wanted] = op
                for order in orders[1:]:
                    choices.append((pairs + order, dict(bound), list(identities)))
                pairs += orders[0]
            ops = [op for part, op in bound.items() if isinstance(part, ExampleStep)]
            if miss is None:
                yield from self._found(bound, ops, identities)
            elif search.is_tolerant:
                yield Found(ops=tuple(ops) or (end,), misses=(miss,))

    def _found(self, bound: _Bound, ops: list[Op], identities: list[Op]) -> Iterator[Found]:
        nodes = {op.node for op in ops}
        arguments = tuple(bound[value].node for value in self.inputs)
        if len(nodes) < len(ops) or not nodes.isdisjoint(arguments):
            return
        captures: dict[str, Capture] = {str(value.name): bound[value] for value in self.inputs}
        offered: dict[str, Capture] = {part.name: op for part, op in bound.items() if part.name}
        yield Found(captures, (*reversed(ops), *identities), arguments, offered=offered, arguments=arguments)


def _compare(wanted: ExampleStep | ExampleValue, op: Op, bound: _Bound) -> list[_Pairs] | Miss:
    """The pairs that must match next if `op` is to be `wanted`, for each order of its operands."""
    if wanted in bound:
        if bound[wanted].node is op.node:
            return [[]]
        return Miss(op, None, f"is not {bound[wanted]}, but the example has one value in both places")
    if isinstance(wanted, ExampleValue):
        if wanted.is_stored and not op.is_constant:
            return Miss(op, None, "is computed at run time, where the example has a stored tensor")
        if wanted.literal is not None and not _is_same_tensor(wanted.literal, op.constant):
            return Miss(op, None, "is not the constant that the example has")
        return [[]]
    if operation_of(op) != wanted.operation:
        return Miss(op, wanted.atom)
    args = op.node.args
    form = None if wanted.has_axes else _form_of_call(op)
    if form in wanted.known_calls:
        return [[(part, args[index]) for part, index in order] for order in wanted.known_calls[form]]
    orders = _compare_arguments(wanted, op)
    if not orders:
        return Miss(op, None, f"has other arguments than the example's `{wanted.atom.text}`")
    tensors = {node for _, node in orders[0]}
    if form and len(tensors) == len(args) and tensors == set(args):  # A size among them needs comparing anew.
        wanted.known_calls[form] = [[(part, args.index(node)) for part, node in order] for order in orders]
    return orders


def _form_of_call(op: Op) -> Any:
    """Equal for calls that differ only in their tensors. Most models repeat a few, which are compared only once."""
    if op.module is not None:
        return None
    args, kwargs = op.node.args, op.node.kwargs
    for argument in args:
        if not isinstance(argument, fx.Node) or not argument.meta.get("bases", True):
            return None
    for argument in kwargs.values():
        if not isinstance(argument, (int, float, str)):
            return None
    return op.node.target, len(args), *kwargs.items()


def _compare_arguments(wanted: ExampleStep, op: Op) -> list[_Pairs]:
    expected, given = wanted.arguments, arguments_of(op, wanted.operation)
    if wanted.is_layer:
        given = {name: given[name] for name in expected if name in given}
    if wanted.has_axes:
        tensors = op.tensor_arguments(with_options=False)
        rank = len(op.at(tensors[0]).shape or ()) if tensors else None
        expected, given = (with_axes_from_front(each, wanted.operation, rank) for each in (expected, given))
    reads_integers = any(op.at(node).dtype is not None and not op.at(node).is_float for node in op.node.all_input_nodes)
    if reads_integers and _number_types(expected) != _number_types(given):
        return []  # `mask * 1.0` is a float, unlike `mask * 1`.
    candidates = [given]
    if wanted.operation in ("add", "mul", "maximum", "minimum") and given.get("alpha", 1) == 1 and "other" in given:
        candidates.append(given | {"input": given["other"], "other": given["input"]})
    orders = []
    for candidate in candidates:
        pairs: _Pairs = []
        if _pair_up(expected, candidate, pairs):
            orders.append(pairs)
    return orders


def _pair_up(expected: Any, given: Any, pairs: _Pairs) -> bool:
    """Whether the literals in two arguments agree. The tensors in them are added to `pairs`."""
    if isinstance(expected, (ExampleStep, ExampleValue)):
        pairs.append((expected, given))
        return isinstance(given, fx.Node) and bool(given.meta.get("bases", True))
    if isinstance(expected, dict):
        has_same_keys = isinstance(given, dict) and given.keys() == expected.keys()
        return has_same_keys and all(_pair_up(item, given[key], pairs) for key, item in expected.items())
    if isinstance(expected, (torch.dtype, torch.device)) and isinstance(given, fx.Node):
        return given.target is getattr  # Capture reads these from the model, so that the graph can be moved.
    if expected is _ANY_TYPE:
        return not isinstance(given, fx.Node) or given.meta.get("shape") is None
    if isinstance(expected, Size):
        return _pair_up_sizes(expected, given, pairs)
    if isinstance(expected, slice) and isinstance(given, slice):
        expected, given = ((each.start, each.stop, each.step) for each in (expected, given))
    if isinstance(expected, (tuple, list)):
        if len(expected) == 1 and isinstance(expected[0], Size) and expected[0].operation == SHAPE:
            return _pair_up_sizes(expected[0], given, pairs)  # The example's `x.view(y.shape)` passes a whole shape.
        has_same_length = isinstance(given, (tuple, list)) and len(given) == len(expected)
        return has_same_length and all(_pair_up(*items, pairs) for items in zip(expected, given, strict=True))
    if isinstance(expected, (int, float)) and isinstance(given, (int, float)):
        if isinstance(expected, bool) != isinstance(given, bool):  # `x[:, True]` is not `x[:, 1]`.
            return False
        are_whole = isinstance(expected, int) and isinstance(given, int)
        return expected == given if are_whole else math.isclose(expected, given, rel_tol=_TOLERANCE)
    return bool(expected == given)


def _pair_up_sizes(expected: Size, given: Any, pairs: _Pairs) -> bool:
    """Only the same arithmetic on the same tensor's size will do. A number may equal it on the example alone."""
    if isinstance(given, (tuple, list)) and expected.operation == SHAPE:
        if len(given) == 1 and isinstance(given[0], fx.Node) and as_size(given[0]).operation == SHAPE:
            return _pair_up_sizes(expected, given[0], pairs)
        each_axis = [Size(SIZE, (*expected.arguments, axis)) for axis in range(len(given))]
        return bool(given) and _pair_up(each_axis, given, pairs) and rank_of(pairs[-1][1]) == len(given)
    if not isinstance(given, fx.Node):
        return False
    found = as_size(given)
    if found.operation != expected.operation:
        return False
    if found.operation == SIZE:
        (wanted, wanted_axis), (tensor, axis) = expected.arguments, found.arguments
        rank = rank_of(tensor)
        if rank and isinstance(axis, int) and isinstance(wanted_axis, int):
            return (axis - wanted_axis) % rank == 0 and _pair_up(wanted, tensor, pairs)
    return _pair_up(expected.arguments, found.arguments, pairs)


def _number_types(arguments: dict[Any, Any]) -> list[str]:
    return sorted(type(each).__name__ for each in arguments.values() if isinstance(each, (int, float)))


def _is_same_tensor(expected: Tensor, given: Any) -> bool:
    if not isinstance(given, Tensor) or given.shape != expected.shape:
        return False
    return torch.allclose(given.cpu().double(), expected.cpu().double(), rtol=_TOLERANCE, atol=0)


class _Tracer(Inliner):
    """It also traces a function that calls modules, or reads parameters, from its closure."""

    def path_of_module(self, module: nn.Module) -> str:
        try:
            return super().path_of_module(module)
        except NameError:
            name = f"_unnamed{len(list(self.root.children()))}"
            self.root.add_module(name, module)
            return name

    def create_arg(self, argument: Any) -> Any:
        if isinstance(argument, nn.Parameter) and all(argument is not own for own in self.root.parameters()):
            self.root.register_parameter(f"_unnamed_weight{len(list(self.root.parameters()))}", argument)
        return super().create_arg(argument)


class _Caller(nn.Module):
    """The root of the trace, so that tracing leaves nothing on the user's module."""

    graph: fx.Graph

    def __init__(self, example: Any, parameter_names: list[str]) -> None:
        super().__init__()
        self.example, self.parameter_names = example, parameter_names

    def forward(self, tensors: Any) -> Any:
        return self.example(*(tensors[name] for name in self.parameter_names))


def _required_parameters(example: Any) -> list[str]:
    try:
        parameters = inspect.signature(example.forward if isinstance(example, nn.Module) else example).parameters
    except ValueError:
        raise ConfigError(f"{written(example)} has no signature; wrap it in a lambda, or use op(...)") from None
    for each in parameters.values():
        if each.kind == each.VAR_POSITIONAL or (each.kind == each.KEYWORD_ONLY and each.default is each.empty):
            raise ConfigError(f"like needs an example with named, positional arguments, and no *args; it has `{each}`")
    return [name for name, each in parameters.items() if each.default is each.empty and each.kind != each.VAR_KEYWORD]


def _traced(example: Any, parameters: list[str]) -> Any:
    """A module with a `graph`. It never runs, and making a real GraphModule of it would take longer than tracing."""
    root = _Caller(example, parameters)
    modes = {module: module.training for module in root.modules()}
    try:
        root.graph = _Tracer().trace(root.eval())
        return root
    except Exception as error:
        raise ConfigError(f"like cannot trace {written(example)}: {summary(error)}") from error
    finally:
        for module, mode in modes.items():
            module.training = mode


def _capture_name(node: fx.Node) -> str | None:
    """The path of a layer or a tensor in the example's module, with underscores for dots."""
    head, _, path = str(node.target).partition(".")
    is_own = node.op in ("call_module", "get_attr") and head == "example"
    return path.replace(".", "_") if is_own and path else None


def _step(op: Op, parts: dict[fx.Node, Any]) -> ExampleStep:
    operation = operation_of(op)
    types = () if op.module is None else (type(op.module),)
    atom = OpPattern(lambda found: operation_of(found) == operation, f"a {op.kind}", module_types=types, text=op.kind)
    arguments = {name: fx.node.map_arg(each, parts.__getitem__) for name, each in arguments_of(op, operation).items()}
    weights = [arguments[name] for name in ("weight", "bias") if name in arguments]
    has_own_weights = is_layer(op, operation) and all(getattr(each, "is_stored", False) for each in weights)
    step = ExampleStep(_capture_name(op.node), operation, atom, has_own_weights)
    step.arguments = {"input": arguments["input"]} if has_own_weights else arguments
    step.has_axes = operation == "permute" or any("dim" in str(name) for name in step.arguments)
    return step


def _reachable(last: ExampleStep) -> list[Any]:
    found: dict[Any, None] = {}
    pending: list[Any] = [last]
    while pending:
        part = pending.pop()
        if isinstance(part, Size):
            fx.node.map_aggregate(part.arguments, pending.append)
        if isinstance(part, (ExampleStep, ExampleValue)) and part not in found:
            found[part] = None
            if isinstance(part, ExampleStep):
                fx.node.map_aggregate(part.arguments, pending.append)
    return list(found)


def like(example: Callable[..., Any]) -> Pattern:
    """Make a pattern from an example: a function or a module that returns one tensor.

    The example is traced with torch.fx. `a * b`, `b * a` and `torch.mul(a, b)` count as one operation, as do `nn.SiLU`
    and `F.silu`. There is no algebra: `x * x` does not match `x ** 2`. The parts of the example match as follows.

    - An argument without a default matches any tensor, and is captured under the argument's name. A rule must take
      these captures, and its replacement is called with these tensors in the example's order.
    - A conv, Linear, embedding, PReLU or norm layer matches any layer of that type, whatever its sizes and settings.
      A rule may take the layer by its path in the example, with `_` for `.`. Such a layer as a function whose weight
      is an argument matches only a call with the same bias and settings.
    - A parameter or a buffer matches any constant. A rule may take it by its path too.
    - A number, or a setting such as `dim`, matches the same value, whether given by position, keyword or default.
    - A size that is read from a tensor matches the same arithmetic on the same axis, and never a plain number.
    - A dtype or a device that is read from a tensor matches any dtype or device.
    """
    if isinstance(example, (type, Pattern)) or not callable(example):
        raise ConfigError(f"like takes a function or an instance of a module, not {example!r}")
    inputs = {name: ExampleValue(name) for name in _required_parameters(example)}
    graph = _traced(example, list(inputs))
    tensors = graph.graph.find_nodes(op="placeholder")[0]
    stored = graph.state_dict()
    parts: dict[fx.Node, Any] = {}
    for node in list(graph.graph.nodes)[1:-1]:
        op, sources = Op(graph, node), node.all_input_nodes
        if sources == [tensors]:
            parts[node] = inputs[str(node.args[1])]
        elif node.op == "get_attr":
            name = _capture_name(node)
            tensor = fetch(graph, str(node.target))
            is_weight = isinstance(tensor, nn.Parameter) or (name and node.target in stored)
            parts[node] = ExampleValue(name, is_stored=True, literal=None if is_weight else tensor)
        elif reads_only_type(node):
            parts[node] = _ANY_TYPE
        elif reads_only_size(node) or (sources and all(isinstance(parts[source], Size) for source in sources)):
            size = as_size(node)
            parts[node] = Size(size.operation, fx.node.map_arg(size.arguments, parts.__getitem__))
        elif op.spelling is nn.Identity:
            parts[node] = parts[sources[0]]
        elif writes_in_place(graph, node) and not node.users:
            raise ConfigError(f"like cannot follow `{node.name}`, which writes in place; use its result instead")
        else:
            parts[node] = _step(op, parts)
    result = graph.graph.output_node().args[0]
    last = parts[result] if isinstance(result, fx.Node) else None
    if not isinstance(last, ExampleStep):
        raise ConfigError(f"like needs an example that computes one tensor, and {written(example)} does not")
    used = _reachable(last)
    if unused := [name for name, value in inputs.items() if value not in used]:
        raise ConfigError(f"the result of {written(example)} does not depend on the values of {unused}")
    steps = tuple(part for part in used if isinstance(part, ExampleStep))
    weights = tuple(part for part in used if isinstance(part, ExampleValue) and part.is_stored)
    return LikePattern(last, steps, tuple(inputs.values()), weights, text=f"like({written(example)})")
