"""`Op` reads a node the same way whether it calls a module, a function or a method."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import fx, nn

from fxquant.errors import ConfigError
from fxquant.graph.analysis import constant_value
from fxquant.graph.dataflow import (
    is_impure,
    is_mode_flag,
    nodes_in,
    overwritten_nodes,
    readers,
    reads_only_size,
    target_name,
)
from fxquant.graph.module import fetch, join, regions
from fxquant.graph.op_table import TENSOR_KEYWORDS, Row, Trait, kind_of_spelling, row_of
from fxquant.graph.trees import map_tensors
from fxquant.internals.torch import has_hooks


def lies_under(name: str, glob: str) -> bool:
    """Whether `glob` matches `name` or a module above it. So a module's name also selects the layers inside it."""
    return fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*")


@dataclass(eq=False)
class Op:
    """One node of a graph, read the same way whether it calls a module, a function or a method.

    Attributes:
        graph: the GraphModule that holds the node.
        node: the `torch.fx.Node`.
        prefix: the path of `graph` in the model. It is empty unless the graph lies below an opaque module.
    """

    graph: fx.GraphModule
    node: fx.Node
    prefix: str = ""
    _analyses: dict[str, Any] = field(default_factory=dict)  # The ops of one graph share it.
    module: Any = field(init=False)
    """The module that the node calls, or None."""

    def __post_init__(self) -> None:
        self.module = fetch(self.graph, str(self.node.target)) if self.node.op == "call_module" else None

    @property
    def spelling(self) -> Any:
        """The module's exact type, the function or the method's name. A subclass is never taken for its base."""
        if self.node.op in ("call_function", "call_method"):
            return self.node.target
        return None if self.module is None else type(self.module)

    @property
    def kind(self) -> str:
        """What the op computes: `"conv"`, `"relu"` and so on. A module class of your own may set `fx_kind`."""
        if kind := kind_of_spelling(self.spelling):
            return kind
        if self.module is not None:
            return getattr(self.module, "fx_kind", type(self.module).__name__)
        return target_name(self.node) if self.spelling else self.node.op

    @property
    def row(self) -> Row:
        """The op's row in the op table."""
        return row_of(self.kind, self.spelling)

    def has(self, traits: Trait) -> bool:
        """Whether the op has any of `traits`."""
        return bool(self.row.traits & traits)

    @property
    def is_layer(self) -> bool:
        """Whether the op is a conv or a Linear that is still in float."""
        return self.kind in ("conv", "linear")

    @property
    def path(self) -> str:
        """Where the op stands in its own graph's module tree."""
        if self.module is not None:
            return str(self.node.target)
        return join(self.node.meta.get("owner", ""), self.node.name)

    @property
    def name(self) -> str:
        """The op's dotted name in the whole model, such as `layer1.0.conv1`."""
        return join(self.prefix, self.path)

    def lies_under(self, glob: str) -> bool:
        """Whether `glob` matches the op's name, or the name of a module that contains the op."""
        return lies_under(self.name, glob)

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The shape of the result on the example, if it is a tensor and the graph has an example."""
        return self.node.meta.get("shape")

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype of the result on the example, if it is a tensor and the graph has an example."""
        return self.node.meta.get("dtype")

    @property
    def is_float(self) -> bool:
        """Whether the result on the example is a floating-point tensor."""
        return self.dtype is not None and self.dtype.is_floating_point

    @property
    def bases(self) -> frozenset[str]:
        """The names of the nodes that allocated the memory of the result on the example."""
        return self.node.meta.get("bases", frozenset())

    @property
    def written_bases(self) -> frozenset[str]:
        """The names of the nodes whose memory the op changed on the example."""
        return self.node.meta.get("writes", frozenset())

    @property
    def writes_in_place(self) -> bool:
        """Whether the op changed a tensor on the example. In a graph without an example it is False."""
        return bool(self.written_bases)

    @property
    def declined(self) -> dict[str, str]:
        """For each rule or pass that left the op as it is, the reason."""
        return self.node.meta.get("declined", {})

    def decline(self, by: str, reason: str) -> None:
        """Record for the report why the rule or pass `by` left the op as it is."""
        self.node.meta["declined"] = self.declined | {by: reason}  # Copies of the graph share the old dict.

    @property
    def has_hooks(self) -> bool:
        """Whether the op calls a module that has forward hooks."""
        return self.module is not None and has_hooks(self.module)

    @property
    def is_constant(self) -> bool:
        """Whether it is a parameter or a buffer, or is computed from those and from literals alone."""
        return self.node in self.analysis("constants", lambda: constant_nodes(self.graph))

    def analysis(self, name: str, compute: Callable[[], Any]) -> Any:
        """A fact about the whole graph, which is computed once for all the ops that were listed with this one."""
        if name not in self._analyses:
            self._analyses[name] = compute()
        return self._analyses[name]

    @property
    def constant(self) -> Any:
        """A copy of the value, or None if it is not constant."""
        if not self.is_constant:
            return None
        return map_tensors(lambda x: x.detach().clone(), constant_value(self.graph, self.node))

    def stored_option(self, name: str) -> Any:
        """Like `option`, but for an argument that is a node, it gives the node's `constant`."""
        value = self.option(name)
        return self.at(value).constant if isinstance(value, fx.Node) else value

    def at(self, node: fx.Node) -> "Op":
        """The op of another node in the same graph."""
        return Op(self.graph, node, self.prefix, self._analyses)

    @property
    def readers(self) -> list["Op"]:
        """The ops that read the result's values, in graph order. An op that reads only its size is no reader."""
        return [self.at(node) for node in sorted(readers(self.node))]

    @property
    def operands(self) -> list[Any]:
        """What flows in, in the order of the op's parameters: a node for each tensor, and numbers for arithmetic.

        A layer's stored weights and the index in `x[index]` are options, as they are when a module holds them.
        """
        main = self.main_operands
        if len(self.node.args) + len(self.node.kwargs) <= len(main) and self.kind != "stack":
            return main
        if self.node.op == "output" or self.has(Trait.IGNORES_VALUES_OF_OTHER):
            return main
        settings = [node for node in self.tensor_options if node.op == "get_attr" or not self.at(node).is_float]
        found = self.tensor_arguments(with_options=True)
        others = [node for node in found if node not in settings or node in main]
        if not self.has(Trait.BINARY) and (not main or not isinstance(main[0], fx.Node) or main[0] in others):
            return others or main
        for operand in main:
            if operand in others:
                others.remove(operand)
        return main + others

    def tensor_arguments(self, *, with_options: bool) -> list[fx.Node]:
        """The tensors that the call is given, with or without those that the op's row names as options."""
        args, kwargs = self.node.args, self.node.kwargs
        if not kwargs and len(args) == 1 and isinstance(args[0], fx.Node):
            return [args[0]] if may_hold_tensors(args[0]) else []
        names = sorted(kwargs.keys() - {"out"}, key=lambda name: (_keyword_rank(name), list(kwargs).index(name)))
        if not with_options and (self.row.options or self.has(Trait.IGNORES_VALUES_OF_OTHER)):
            args = args[:1]
            names = [name for name in names if name not in self.row.options and name != "other"]
        return _tensor_nodes([*args, *(kwargs[name] for name in names)])

    @property
    def tensor_options(self) -> list[fx.Node]:
        """The tensors among the arguments that the op's row names, such as the weight of `F.linear`."""
        given = self.named_arguments
        return _tensor_nodes([given[name] for name in self.row.options if name in given])

    @property
    def main_operands(self) -> list[Any]:
        """The operands that a kernel works on: both sides of a binary op, the parts of a concat, or else the first."""
        args, kwargs = self.node.args, self.node.kwargs
        if self.kind == "concat":
            tensors = args[0] if args else kwargs["tensors"]
            return list(tensors) if isinstance(tensors, (list, tuple)) else [tensors]
        given = [*args, *(kwargs[key] for key in ("input", "x", "other") if key in kwargs)]
        return given[:2] if self.has(Trait.BINARY) else given[:1]

    @property
    def source(self) -> "Op | None":
        """The op that computes the first operand. None if there is no operand, or if it is a number."""
        operands = self.main_operands
        if operands and isinstance(operands[0], fx.Node):
            return self.at(operands[0])
        return None

    @property
    def named_arguments(self) -> dict[str, Any]:
        """The arguments that the call gives, under the names in the op's row. The first is `"input"`."""
        names = ("input", *self.row.options)
        return dict(zip(names, self.node.args, strict=False)) | self.node.kwargs

    def option(self, name: str, position: int | None = None, default: Any = None) -> Any:
        """A setting: the module's attribute, or the call's argument.

        The op table knows the positions and defaults of torch's common ops. For any other function, give `position`.
        """
        options = self.row.options
        if position is None and default is None:
            default = options.get(name)
        if self.module is not None and hasattr(self.module, name):
            return getattr(self.module, name)
        if self.module is None and name in self.node.kwargs:
            return self.node.kwargs[name]
        if position is None and name not in options:
            raise ConfigError(f"{self} has no known argument `{name}`; write option({name!r}, position, default)")
        if self.module is not None:
            return default
        if position is None:
            position = 1 + list(options).index(name)
        return self.node.args[position] if position < len(self.node.args) else default

    @property
    def clamp_range(self) -> tuple[Any, Any] | None:
        """The two ends to which one of torch's clipping ops clamps. An end may be a node. None for any other op."""
        if self.kind == "relu":
            return 0.0, math.inf
        if self.kind == "relu6":
            return 0.0, 6.0
        if self.kind == "hardtanh":
            return self.option("min_val"), self.option("max_val")
        if self.kind == "clamp":
            low, high = self.option("min"), self.option("max")
            return -math.inf if low is None else low, math.inf if high is None else high
        return None

    @property
    def bounds(self) -> tuple[float, float] | None:
        """The interval, around zero, that a clipping op leaves unchanged. None for any other op."""
        if hasattr(self.module, "fx_bounds"):
            return self.module.fx_bounds
        if self.clamp_range is None:
            return None
        low, high = self.clamp_range
        is_literal = isinstance(low, (int, float)) and isinstance(high, (int, float))
        return (float(low), float(high)) if is_literal and low <= 0 < high else None

    def __repr__(self) -> str:
        return f"{self.name} ({self.kind})"


def _keyword_rank(name: str) -> int:
    return TENSOR_KEYWORDS.index(name) if name in TENSOR_KEYWORDS else len(TENSOR_KEYWORDS)


def may_hold_tensors(node: fx.Node) -> bool:
    if "bases" in node.meta:
        return bool(node.meta["bases"])
    return not reads_only_size(node) and not is_mode_flag(node)


def _tensor_nodes(arguments: list[Any]) -> list[fx.Node]:
    return [node for node in nodes_in(arguments) if may_hold_tensors(node)]


def ops(graph: fx.GraphModule, prefix: str = "") -> list[Op]:
    analyses: dict[str, Any] = {}
    return [Op(graph, node, prefix, analyses) for node in graph.graph.nodes]


def constant_nodes(graph: fx.GraphModule) -> set[fx.Node]:
    """Nodes that pure functions and pure modules compute from parameters and buffers alone."""
    overwritten = overwritten_nodes(graph)
    constants: set[fx.Node] = set()
    for node in graph.graph.nodes:
        if node not in overwritten and constants.issuperset(node.all_input_nodes) and _is_pure(Op(graph, node)):
            constants.add(node)
    return constants


def _is_pure(op: Op) -> bool:
    if op.node.op == "get_attr":
        return isinstance(fetch(op.graph, str(op.node.target)), torch.Tensor)
    if op.module is not None:
        is_stock = op.spelling.__module__.startswith("torch.nn.")
        if not is_stock or not op.has(Trait.PURE_MODULE) or op.has_hooks:
            return False
    return not is_impure(op.graph, op.node)


def all_ops(model: nn.Module) -> list[Op]:
    """The ops of the model's own graph, and of the graphs below its opaque modules."""
    return [op for prefix, graph in regions(model) for op in ops(graph, prefix)]
