"""Carries out what rules return."""

import inspect
from typing import Any

from torch import fx, nn

from fxquant.errors import PassError, summary
from fxquant.graph.dataflow import writes_in_place
from fxquant.graph.editing import Editor
from fxquant.graph.module import Captured, Scope, join, shallow_copy
from fxquant.graph.nodes import Leaf
from fxquant.graph.ops import Op, all_ops
from fxquant.internals.torch import ConvTransposeNd, child_dict
from fxquant.patterns.matcher import Match, Matcher, insertion_point
from fxquant.patterns.rules import Replace, Rule, as_rules

_MAX_ROUNDS = 32
"""A rule that still finds new matches after this many rounds is taken to match its own results for ever."""


def rewrite(graph: Captured, rules: Any, prefix: str = "") -> bool:
    """Apply each rule in turn, in place, until it finds nothing new, and tell whether any matched."""
    has_matched = False
    for rule in as_rules(rules):
        done: set[fx.Node] = set()
        for _ in range(_MAX_ROUNDS):
            if not _apply_once(graph, rule, prefix, done):
                break
        else:
            raise PassError(f"rule `{rule}` still finds new matches after {_MAX_ROUNDS} rounds")
        has_matched |= bool(done)
    return has_matched


def _apply_once(graph: Captured, rule: Rule, prefix: str, done: set[fx.Node]) -> bool:
    """Replace the present matches, add their nodes and the new nodes to `done`, and tell whether the graph changed."""
    matcher = Matcher(graph, prefix, keeps_edits=True)
    editor = Editor(graph)
    matches = matcher.find(rule, done)
    for node, reason in matcher.declined.items():
        Op(graph, node).decline(rule.name, reason)
    targets: dict[Any, str] = {}
    identities = [_identity(match) for match in matches]  # The edits below would change them.
    for match, identity in zip(matches, identities, strict=True):
        for op in match.ops:
            op.node.meta.setdefault("group", match.kind)
            done.add(op.node)
        for index, replacement in enumerate(match.replacements):
            replaced = sorted(filter(None, replacement.ops or match.ops), key=lambda op: op.node)
            module = replacement.module
            inner = _traced(module) if replacement.inline or type(module) is nn.Sequential else None
            if (identity, index) not in targets:  # Calls of one module stay calls of one module.
                named = next((op for op in replaced if op.module is not None), replaced[0])
                targets[identity, index] = editor.add(_without_code(module) if inner else module, named.path)
            done.update(_replace(editor, replacement, replaced, targets[identity, index], inner))
    if targets:
        editor.finish()
    return bool(targets)


def _identity(match: Match) -> Any:
    """Equal for matches of the same weighted modules, used in the same way."""
    if not any(op.module is not None and op.module.state_dict() for op in match.ops):
        return match.ops[0].node

    def constant_name(node: fx.Node) -> Any:
        if node.op == "get_attr":
            return node.target
        may_be_absorbed = not match.rule.comes_from("fxquant") and match.ops[0].at(node).is_constant
        return node.name if may_be_absorbed else None

    return tuple(
        (op.node.target, repr(fx.node.map_arg((op.node.args, op.node.kwargs), constant_name))) for op in match.ops
    )


def _takes(module: nn.Module, count: int) -> bool:
    try:
        inspect.signature(module.forward).bind(*range(count))
    except TypeError:
        return False
    return not isinstance(module, ConvTransposeNd)  # Its second argument is a size.


def _replace(
    editor: Editor, replacement: Replace, replaced: list[Op], target: str, inner: fx.Graph | None
) -> list[fx.Node]:
    graph = editor.graph
    nodes = [op.node for op in replaced]
    inputs = tuple(dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in nodes))
    if len(inputs) > 1 and not _takes(replacement.module, len(inputs)):
        inputs = tuple(source for source in inputs if not replaced[0].at(source).is_constant) or inputs[:1]
    anchor, last = insertion_point(nodes), nodes[-1]
    if inner:
        wanted = inner.find_nodes(op="placeholder")
        if len(wanted) != len(inputs):
            name = type(replacement.module).__name__
            raise PassError(f"{name} cannot be inlined on {len(inputs)} inputs: it takes {len(wanted)}")
        result, made = _inline(inner, target, dict(zip(wanted, inputs, strict=True)), anchor)
    else:
        result = editor.call(target, inputs, like=last, before=anchor)
        made = [result]
    declined = {name: reason for op in replaced for name, reason in op.declined.items()}
    for node in made:
        node.meta.update({key: nodes[0].meta[key] for key in ("owner", "source") if key in nodes[0].meta})
    if made:
        made[0].meta["declined"] = declined
        if len(made) == 1 and replacement.ops:  # The rest of the group is still there.
            made[0].meta["group"] = nodes[0].meta["group"]
    if writes_in_place(graph, last) and last.args[0] in inputs:
        result = _write_back(last, result)
    for node in reversed(nodes):
        node.replace_all_uses_with(result)
        graph.graph.erase_node(node)
    return made


def _write_back(original: fx.Node, result: fx.Node) -> fx.Node:
    """Other nodes may rely on what the replaced op did to its input."""
    with original.graph.inserting_before(original):
        write = original.graph.call_method("copy_", (original.args[0], result))
    write.meta = dict(original.meta)
    return write


class _Inliner(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, path: str) -> bool:
        return isinstance(module, Leaf) or super().is_leaf_module(module, path)


def _traced(module: nn.Module) -> fx.Graph:
    try:
        return _Inliner().trace(module)
    except Exception as error:
        raise PassError(f"{type(module).__name__} cannot be inlined: {summary(error)}") from error


def _without_code(module: nn.Module) -> nn.Module:
    """What stays of a module once its forward has become nodes."""
    scope = shallow_copy(module, Scope)
    for name, child in module.named_children():
        child_dict(scope)[name] = child if _Inliner().is_leaf_module(child, name) else _without_code(child)
    return scope


def _inline(
    inner: fx.Graph, target: str, values: dict[fx.Node, fx.Node], anchor: fx.Node
) -> tuple[fx.Node, list[fx.Node]]:
    inputs = set(values.values())
    for node in inner.nodes:
        if node.op in ("call_module", "get_attr"):
            node.target = join(target, node.target)
    with anchor.graph.inserting_before(anchor):
        result = anchor.graph.graph_copy(inner, values)
    made = [node for node in values.values() if node not in inputs]
    for node in made:
        node.meta = {}
    return result, made  # type: ignore[return-value]


def refusals(graph: nn.Module) -> list[tuple[str, str]]:
    """Each op that a rule or a pass declined, with the reason."""
    found = ((op.name, reason) for op in all_ops(graph) for reason in op.declined.values())
    return list(dict.fromkeys(found))
