"""What differs between two graphs: ops, wiring, the settings of modules, and weights."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fxquant.errors import ConfigError
from fxquant.graph.dataflow import nodes_in, target_name
from fxquant.graph.ops import Op
from fxquant.looking.contents import ModuleContents, modules_by_name, name_of, ops_by_graph, require_graph, text_of

_MOST_LINES = 12
"""Of each sort of change, so that a diff of any model fits a screen."""
_LONGEST_DETAIL = 200
_VALUES_AT_ONCE = 1 << 20
"""Tensors are compared in pieces, since a copy of a large one in float64 may not fit the memory."""

_Source = fx.Node | str
"""What a node reads: an op, or an attribute such as a parameter, by its name."""


class Change(NamedTuple):
    """One line of a `Diff`: the `name` of an op or a module, and the `detail` of what changed."""

    name: str
    detail: str


@dataclass(frozen=True, repr=False)
class Diff:
    """What `diff` returns. It is false if nothing differs, and printing it shows the first few changes of each sort.

    Attributes:
        added: the ops and modules that only the second graph has.
        removed: the ops and modules that only the first graph has.
        changed: the ops and modules with other inputs, arguments, settings or weights.
    """

    added: list[Change]
    removed: list[Change]
    changed: list[Change]

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.changed)

    def text(self, limit: int | None = _MOST_LINES) -> str:
        """The diff as text, with at most `limit` lines for each of the three lists. None gives every line."""
        if limit is not None and (not isinstance(limit, int) or limit < 0):
            raise ConfigError(f"limit must be a number of lines or None, not {limit!r}")
        if not self:
            return "no change"
        lines = [f"{len(self.added)} added, {len(self.removed)} removed, {len(self.changed)} changed"]
        for sign, changes in (("+", self.added), ("-", self.removed), ("~", self.changed)):
            for name, detail in changes[:limit]:
                if limit is not None and len(detail) > _LONGEST_DETAIL:
                    detail = detail[:_LONGEST_DETAIL] + "..."
                lines.append(f"{sign} {name or 'the model'}: {detail}")
            if limit is not None and len(changes) > limit:
                lines.append(f"{sign} and {len(changes) - limit} more")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.text()


def diff(before: fx.GraphModule, after: fx.GraphModule) -> Diff:
    """Compare two graphs or students, also inside opaque modules. Print the result to see what changed.

    Ops have the model's own names, and the second call of a module `relu` is `relu#2`. A function call is known by what
    it computes, so a renumbered node is no change. Among the settings of a module, numbers, strings, containers and
    dataclasses are compared by value, arrays by shape, and other objects by class.
    """
    require_graph(before, "diff")
    require_graph(after, "diff")
    old, new = _Side(before), _Side(after)
    partners = _pair_ops(old, new)
    details: dict[str, list[str]] = defaultdict(list)
    for node, name in new.names.items():
        if node in partners:
            details[name] += _op_changes(old, new, node, partners)
    # A module that a rule moved to another op also stays under its old name, which no op calls.
    no_longer_called = old.called_modules() - new.called_modules()
    for name, contents in new.modules.items():
        if name in old.modules and name not in no_longer_called:
            details[name] += _module_changes(old.modules[name], contents)
    return Diff(
        added=new.lacking_in(old, set(partners)),
        removed=old.lacking_in(new, set(partners.values())),
        changed=[Change(name, "; ".join(found)) for name, found in details.items() if found],
    )


class _Side:
    """One of the two models. The second call of a module `relu` has the name `relu#2`."""

    def __init__(self, model: fx.GraphModule) -> None:
        self.modules = modules_by_name(model)
        everything = [op for found in ops_by_graph(model) for op in found]
        self.ops = {op.node: op for op in everything if op.node.op != "get_attr"}
        self.attributes = {op.node: name_of(op) for op in everything if op.node.op == "get_attr"}
        self.names: dict[fx.Node, str] = {}
        calls: Counter[str] = Counter()
        for node, op in self.ops.items():
            name = name_of(op)
            calls[name] += 1
            self.names[node] = name if calls[name] == 1 else f"{name}#{calls[name]}"

    def called_modules(self) -> set[str]:
        return {op.name for op in self.ops.values() if op.module is not None}

    def action(self, node: fx.Node) -> str:
        """What the node calls, with its arguments if any is a literal. `_` stands for a value that flows in."""
        if node.op == "placeholder":
            return "input"
        op = self.ops[node]
        if op.module is None:
            called = target_name(node)
        else:
            called = self.modules[op.name].label if op.name in self.modules else ""
        return (called or op.kind) + _literals(node)

    def sources(self, node: fx.Node) -> list[_Source]:
        """What the node reads, as often as it reads it."""
        return [self.attributes.get(source, source) for source in nodes_in((node.args, node.kwargs))]

    def source_names(self, node: fx.Node, with_modules: bool = False) -> list[str]:
        """A quantized layer is handed the quantizers around it, which is seldom worth reading."""
        shown = [source for source in self.sources(node) if with_modules or source not in self.modules]
        return [source if isinstance(source, str) else self.names[source] for source in shown]

    def lacking_in(self, other: "_Side", paired: set[fx.Node]) -> list[Change]:
        """This side's ops and modules that `other` lacks. The parts of a module that is listed are not."""
        changes = []
        for node, name in self.names.items():
            if node not in paired:
                sources = ", ".join(self.source_names(node))
                changes.append(Change(name, self.action(node) + (f" of {sources}" if sources else "")))
        listed = {change.name for change in changes}
        # A module that took the place of a function is a change of that op.
        listed |= {self.names[node] for node in paired if node.op == "call_module"} - other.modules.keys()
        for name, contents in self.modules.items():
            if name in other.modules:
                if contents.type_name != other.modules[name].type_name and contents.type_name:
                    listed.add(name)
            elif name.rpartition(".")[0] in listed:
                listed.add(name)
            elif name not in listed and (contents.type_name or contents.tensors):
                changes.append(Change(name, contents.label or ", ".join(contents.tensors)))
                listed.add(name)
        return changes


def _literals(node: fx.Node) -> str:
    if all(isinstance(argument, fx.Node) for argument in node.args) and not node.kwargs:
        return ""
    keywords = (f"{name}={text_of(value)}" for name, value in node.kwargs.items())
    return f"({', '.join([*map(text_of, node.args), *keywords])})"


def _as_old(sources: list[_Source], partners: dict[fx.Node, fx.Node]) -> list[_Source]:
    return [source if isinstance(source, str) else partners.get(source, source) for source in sources]


def _pair_ops(old: _Side, new: _Side) -> dict[fx.Node, fx.Node]:
    """For each new node, the old node that it is. Tracing again renumbers nodes, so their names alone would mislead."""
    partners: dict[fx.Node, fx.Node] = {}
    taken: set[fx.Node] = set()

    def pair_by(key: Callable[[Op, list[Any]], Any]) -> None:
        waiting = defaultdict(list)
        for node in reversed(old.ops):
            if node not in taken:
                waiting[key(old.ops[node], old.sources(node))].append(node)
        for node, op in new.ops.items():
            if node not in partners and (found := waiting[key(op, _as_old(new.sources(node), partners))]):
                partners[node] = found.pop()
                taken.add(partners[node])

    def has_own_name(op: Op) -> bool:
        return op.node.op not in ("call_function", "call_method")

    def computation(op: Op, sources: list[Any]) -> Any:
        called = name_of(op) if has_own_name(op) else (op.prefix, target_name(op.node), _literals(op.node))
        return called, tuple(sources)

    # A module that is called once is known by its name, and the ops after it by what they compute from it.
    repeated = {name.rpartition("#")[0] for side in (old, new) for name in side.names.values()} - {""}
    pair_by(lambda op, _: name_of(op) if has_own_name(op) and name_of(op) not in repeated else op)
    pair_by(computation)
    pair_by(lambda op, _: (name_of(op), op.node.name))
    pair_by(lambda op, _: name_of(op))
    pair_by(computation)
    return partners


def _op_changes(old: _Side, new: _Side, node: fx.Node, partners: dict[fx.Node, fx.Node]) -> list[str]:
    partner = partners[node]
    changes = []
    calls_other_function = node.op != "call_module" and target_name(node) != target_name(partner)
    if calls_other_function or node.op != partner.op or _literals(node) != _literals(partner):
        changes.append(f"{old.action(partner)} -> {new.action(node)}")
    if _as_old(new.sources(node), partners) != old.sources(partner):
        with_modules = old.source_names(partner) == new.source_names(node)
        changes.append(_rewiring(old.source_names(partner, with_modules), new.source_names(node, with_modules)))
    return changes


def _rewiring(was: list[str], now: list[str]) -> str:
    """A source that stays in its place is shown as `_`, since long names would push the change off the line."""
    if len(was) == len(now) and was != now:
        pairs = [("_", "_") if old == new else (old, new) for old, new in zip(was, now, strict=True)]
        was, now = [old for old, _ in pairs], [new for _, new in pairs]
    return f"reads {', '.join(was) or 'nothing'} -> {', '.join(now) or 'nothing'}"


def _module_changes(old: ModuleContents, new: ModuleContents) -> list[str]:
    changes = []
    is_replaced = old.type_name != new.type_name
    if is_replaced:
        changes.append(f"{old.label or 'traced code'} -> {new.label or 'traced code'}")
    for name in old.settings | new.settings:
        was, now = old.settings.get(name, "unset"), new.settings.get(name, "unset")
        comes_with_type = is_replaced and "unset" in (was, now)
        if was != now and not comes_with_type:
            changes.append(f"{name} {was} -> {now}")
    for name in old.tensors | new.tensors:
        if name not in old.tensors:
            if not is_replaced:
                changes.append(f"{name} added")
        elif name not in new.tensors:
            changes.append(f"{name} removed")
        else:
            changes += [f"{name} {change}" for change in _tensor_changes(old.tensors[name], new.tensors[name])]
    return changes


def _tensor_changes(old: Tensor, new: Tensor) -> list[str]:
    if nn.parameter.is_lazy(old) or nn.parameter.is_lazy(new):
        return [] if type(old) is type(new) else ["initialized"]
    if old.shape != new.shape:
        return [f"{list(old.shape)} -> {list(new.shape)}"]
    changes = []
    for was, now in ((old.dtype, new.dtype), (old.device, new.device)):
        if was != now:
            changes.append(f"{was} -> {now}")
    if old.numel() and not old.is_meta and not new.is_meta and (size := _size_of_change(old, new)):
        changes.append(size)
    return changes


def _size_of_change(old: Tensor, new: Tensor) -> str:
    """The norm of the difference as a share of the old norm, and the largest difference. Empty if there is none."""
    energy = error = largest = 0.0
    wide = torch.complex128 if old.is_complex() or new.is_complex() else torch.float64
    for old_piece, new_piece in zip(_pieces(old), _pieces(new), strict=True):
        was, now = old_piece.cpu().to(wide), new_piece.cpu().to(wide)
        differs = (was != now) & ~(was.isnan() & now.isnan())
        distances = torch.where(differs, now - was, 0).abs()
        if not distances.isfinite().all():
            return "changed in values that are NaN or Inf"
        energy += float(was.abs().nan_to_num(0, 0, 0).square().sum())
        error += float(distances.square().sum())
        largest = max(largest, float(distances.max()))
    if not largest:
        return ""
    if old.numel() == 1 and f"{was.item():.4g}" != f"{now.item():.4g}":
        return f"{was.item():.4g} -> {now.item():.4g}"
    if not energy:
        return f"moved from zero by at most {largest:.3g}"
    return f"moved by {100 * (error / energy) ** 0.5:.3g}% (at most {largest:.3g})"


def _pieces(x: Tensor) -> tuple[Tensor, ...]:
    values = x.dequantize() if x.is_quantized else x.detach().to_dense()
    return values.flatten().split(_VALUES_AT_ONCE)
