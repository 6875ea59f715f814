"""Carries out what rules return."""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from fxquant.errors import Error, PassError, summary
from fxquant.graph.calls import Call
from fxquant.graph.dataflow import readers, writes_in_place
from fxquant.graph.editing import PLACE_IN_MODEL, Editor
from fxquant.graph.module import Captured, Scope, join, regions, shallow_copy
from fxquant.graph.nodes import Leaf
from fxquant.graph.ops import Op, all_ops, may_hold_tensors
from fxquant.internals.torch import ConvTransposeNd, child_dict
from fxquant.patterns.building import Builder
from fxquant.patterns.inner_sizes import inner_sizes, length_checks
from fxquant.patterns.matcher import Match, Matcher, about_functions
from fxquant.patterns.ordering import inputs_of, insertion_point, late_sources, why_not_movable
from fxquant.patterns.rules import Replace, Rule, as_rules
from fxquant.patterns.settling import History, Patience


def rewrite(graph: Captured, rules: Any, prefix: str = "", history: History | None = None) -> bool:
    """Apply each rule in turn to one graph, in place, and return whether any rule matched.

    Call this from a pass's `edit`, with that method's `graph` and `prefix`. For a whole model, use the pass `Rewrite`.
    """
    history = history or History()
    for rule in as_rules(rules):
        _apply(graph, rule, prefix, history)
    return bool(history.matched_rules)


def settle(model: Captured, rules: list[Rule]) -> list[Rule]:
    """Apply the rules to every region, over and over, until none finds anything new. Return those that matched."""
    history, patience = History(), Patience()
    waiting = list(rules)
    while waiting:
        active = []
        for rule in waiting:
            changes = [_apply(graph, rule, prefix, history) for prefix, graph in regions(model)]
            if any(changes):
                active.append(rule)
        if not active:
            break
        patience.spend(active, sum(len(graph.graph.nodes) for _, graph in regions(model)))
        waiting = [rule for rule in rules if [rule] != active]  # A rule that alone made changes has seen them all.
    return history.matched_rules


def _apply(graph: Captured, rule: Rule, prefix: str, history: History) -> bool:
    """Apply one rule until it finds nothing new, and tell whether the graph changed."""
    patience = Patience()
    has_changed = False
    size = len(graph.graph.nodes)
    while _apply_once(graph, rule, prefix, history):
        has_changed = True
        size_before, size = size, len(graph.graph.nodes)
        if size > size_before:  # A rule that adds no nodes runs out of new ones by itself.
            patience.spend([rule], size)
    return has_changed


def _apply_once(graph: Captured, rule: Rule, prefix: str, history: History) -> bool:
    """Replace the present matches, and tell whether the graph changed."""
    matcher = Matcher(graph, prefix, keeps_edits=True)
    editor = Editor(graph)
    matches = matcher.find(rule, lambda nodes: history.is_done(rule, nodes))
    for node, reason in matcher.declined.items():
        Op(graph, node).decline(rule.name, reason)
    targets: dict[Any, str] = {}
    successors: dict[fx.Node, fx.Node] = {}
    shared: dict[Any, Any] = {}
    identities = [_identity(match) for match in matches]  # The edits below would change them.
    for match, identity in zip(matches, identities, strict=True):
        kind = match.kind
        for op in match.ops:
            op.node.meta.setdefault("group", kind)
        removed, made = [], []
        if match.decomposition:
            builder = Builder(match.ops[0], editor, shared)
            builder.replace_op(match.decomposition.write)
            removed, made = match.ops, builder.made
            _hand_on_notes(removed, made, is_part=False)
        for index, replacement in enumerate(match.replacements):
            replaced = sorted(filter(None, replacement.ops or match.ops), key=lambda op: op.node)
            module = replacement.module
            inner = _traced(module, match) if replacement.inline or type(module) is nn.Sequential else None
            if (identity, index) not in targets:  # Calls of one module stay calls of one module.
                named = next((op for op in replaced if op.module is not None), replaced[0])
                targets[identity, index] = editor.add(_without_code(module) if inner else module, named.path)
            removed += replaced
            made += _replace(editor, match, replacement, replaced, targets[identity, index], inner, successors)
        history.record(match, removed, [Op(graph, node) for node in made])
    has_changed = any(match.replacements or match.decomposition for match in matches)
    if has_changed:
        try:
            editor.finish()
        except Error:
            raise
        except Exception as error:
            raise PassError(f"after rule `{rule}`, the graph does not run on its example: {summary(error)}") from error
    return has_changed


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
    if isinstance(module, ConvTransposeNd):  # Its second argument is a size.
        return False
    if inspect.ismethod(module.forward):
        return _has_room(module.forward.__func__, 1 + count)
    return _has_room(module.forward, count)


@functools.lru_cache(maxsize=64)
def _has_room(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


def _inputs(
    match: Match, module: nn.Module, nodes: list[fx.Node], is_whole: bool, successors: dict[fx.Node, fx.Node]
) -> list[fx.Node]:
    """What the module is called with. `successors` has the new node for each one that this round has replaced."""
    at = match.ops[0].at
    inputs = inputs_of(nodes)
    if match.arguments and is_whole:
        arguments = [successors.get(node, node) for node in match.arguments]
        others = [at(node) for node in inputs if node not in arguments]
        if all(other.shape is None or other.is_constant for other in others) and _takes(module, len(arguments)):
            return arguments
    names = match.rule.pattern.input_names() if is_whole else ()
    first = [successors.get(match[name].node, match[name].node) for name in names]
    if first and set(first).issubset(inputs):  # The user may have given one of the names to another op.
        inputs = first + [node for node in inputs if node not in first]
        tensors = [node for node in inputs if may_hold_tensors(node)]
        if _takes(module, len(tensors)):
            return tensors
    if len(inputs) <= 1 or _takes(module, len(inputs)):
        return inputs
    varying = [node for node in inputs if node in first or not at(node).is_constant]
    if not _takes(module, len(varying)):
        varying = [node for node in varying if may_hold_tensors(node)]
    return varying or inputs[:1]


def _free_inner_sizes(match: Match, replaced: list[Op], wanted: list[fx.Node]) -> list[fx.Node]:
    """Make other ops read inner sizes from an input or a result. Return all the nodes that the replacement retires."""
    sizes = inner_sizes(replaced, wanted)
    for op in replaced:
        if op.node in wanted:
            continue
        for user in list(op.node.users):
            if not sizes.serves(user):  # The matcher has seen to it for the whole match, but not for a part.
                raise PassError(f"rule `{match.rule}` cannot replace {replaced}: `{user}` needs the size of {op}")
            if user in sizes.sources:
                user.replace_input_with(op.node, sizes.sources[user])
    return sizes.nodes


def _read_outside(ops: Sequence[Op | None], nodes: list[fx.Node]) -> list[fx.Node]:
    inside = set(nodes)
    listed = dict.fromkeys(op.node for op in ops if op is not None)
    return [node for node in listed if not inside.issuperset(set(readers(node)) - length_checks(node))] or nodes[-1:]


def _trial_result(module: nn.Module, inputs: list[Op]) -> Any:
    """What the module returns for zeros of the example's shapes, or None if that cannot be found out."""
    if any(op.shape is None for op in inputs):
        return None
    device = next((tensor.device for tensor in inputs[0].graph.parameters()), None) if inputs else None
    zeros = tuple(torch.zeros(op.shape or (), dtype=op.dtype, device=device) for op in inputs)
    try:
        return Call(zeros, {}).dry_run(module)
    except Exception:  # The module may refuse zeros. A real fault shows when the graph runs on its example.
        return None


def _check_result_count(match: Match, module: nn.Module, returned: Any, wanted: list[fx.Node]) -> None:
    count = len(returned) if isinstance(returned, (tuple, list)) else 1
    if count != len(wanted):
        names = [match.ops[0].at(node).name for node in wanted]
        raise PassError(
            f"rule `{match.rule}`: {type(module).__name__} must return a tuple with one result for each of {names}, "
            f"since other ops read them, but it returns {count}"
        )


def _make_room(match: Match, graph: Captured, nodes: list[fx.Node], inputs: list[fx.Node]) -> None:
    """Compute `inputs` before the first of `nodes`, since its result may be read before the next of `nodes` runs."""
    late = late_sources(nodes, inputs)
    if reason := why_not_movable(graph, late, nodes):
        raise PassError(f"rule `{match.rule}` cannot replace {match} by one call: {reason}")
    for node in late:
        nodes[0].prepend(node)


def _parts(call: fx.Node, wanted: list[fx.Node], anchor: fx.Node) -> list[fx.Node]:
    """A node for each item of the tuple that `call` returns."""
    call.meta.update(shape=None, dtype=None)
    with call.graph.inserting_before(anchor):
        return [call.graph.call_function(operator.getitem, (call, index)) for index in range(len(wanted))]


def _replace(
    editor: Editor,
    match: Match,
    replacement: Replace,
    replaced: list[Op],
    target: str,
    inner: fx.Graph | None,
    successors: dict[fx.Node, fx.Node],
) -> list[fx.Node]:
    graph, module = editor.graph, replacement.module
    wanted = _read_outside(replacement.ops or match.ops, [op.node for op in replaced])
    nodes = _free_inner_sizes(match, replaced, wanted)
    inputs = _inputs(match, module, nodes, len(replaced) == len(match.ops), successors)
    if len(wanted) > 1:
        _make_room(match, graph, nodes, inputs)
    anchor = nodes[0] if len(wanted) > 1 else insertion_point(nodes)
    if inner:
        results, made = _insert_inlined(match, module, inner, target, inputs, wanted, anchor)
    else:
        call = editor.call(target, tuple(inputs), like=wanted[-1], before=anchor)
        parts = _parts(call, wanted, anchor) if _returns_tuple(match, module, inputs, wanted) else []
        results, made = parts or [call], [call, *parts]
    _hand_on_notes(replaced, made, is_part=bool(replacement.ops))
    for node, result in zip(wanted, results, strict=True):
        for key in node.meta.keys() & {"shape", "dtype"}:  # The next match of this round may read them.
            result.meta.setdefault(key, node.meta[key])
        is_write_to_input = writes_in_place(graph, node) and node.args[0] in inputs
        successors[node] = _write_back(node, result) if is_write_to_input else result
        node.replace_all_uses_with(successors[node])
    for node in reversed(nodes):
        graph.graph.erase_node(node)
    return made


def _insert_inlined(
    match: Match,
    module: nn.Module,
    inner: fx.Graph,
    target: str,
    inputs: list[fx.Node],
    wanted: list[fx.Node],
    anchor: fx.Node,
) -> tuple[list[fx.Node], list[fx.Node]]:
    """The results of the module's graph `inner`, and all the new nodes."""
    name, parameters = type(module).__name__, inner.find_nodes(op="placeholder")
    if len(parameters) != len(inputs):
        raise PassError(f"{name} cannot be inlined on {len(inputs)} inputs: it takes {len(parameters)}")
    returned, made = _inline(inner, target, dict(zip(parameters, inputs, strict=True)), anchor)
    if isinstance(returned, (tuple, list)):
        _check_result_count(match, module, returned, wanted)
        return list(returned), made
    # The one node that the graph returns may still hold a tuple, as that of `split` does.
    parts = _parts(returned, wanted, anchor) if _returns_tuple(match, module, inputs, wanted) else []
    return parts or [returned], made + parts


def _returns_tuple(match: Match, module: nn.Module, inputs: list[fx.Node], wanted: list[fx.Node]) -> bool:
    """A module that stands for `siblings` may return a tuple even where only one of them is read."""
    if len(wanted) == 1 and not any(isinstance(capture, list) for capture in match.captures.values()):
        return False
    trial = _trial_result(module, [match.ops[0].at(node) for node in inputs])
    if len(wanted) == 1:
        return isinstance(trial, (tuple, list)) and wanted[0].meta.get("shape") is not None
    if trial is not None:
        _check_result_count(match, module, trial, wanted)
    return True


def _hand_on_notes(replaced: list[Op], made: list[fx.Node], *, is_part: bool) -> None:
    """The new nodes take the place of the old in the model's tree, and in the report."""
    first = replaced[0].node.meta
    for node in made:
        node.meta.update({key: first[key] for key in PLACE_IN_MODEL if key in first})
    if made:
        made[0].meta["declined"] = {name: reason for op in replaced for name, reason in op.declined.items()}
    if len(made) == 1 and is_part:  # The rest of the group is still there.
        made[0].meta["group"] = first["group"]


def _write_back(original: fx.Node, result: fx.Node) -> fx.Node:
    """Other nodes may rely on what the replaced op did to its input."""
    with original.graph.inserting_before(original):
        write = original.graph.call_method("copy_", (original.args[0], result))
    write.meta = dict(original.meta)
    return write


class Inliner(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, path: str) -> bool:
        return isinstance(module, Leaf) or super().is_leaf_module(module, path)


def _traced(module: nn.Module, match: Match) -> fx.Graph:
    try:
        return Inliner().trace(module)
    except Exception as error:
        name = type(module).__name__
        problem = f"the {name} that rule `{match.rule}` gives for {match.ops} cannot be inlined: {summary(error)}"
        raise PassError(problem + about_functions(match.ops, error)) from error


def _without_code(module: nn.Module) -> nn.Module:
    """What stays of a module once its forward has become nodes."""
    scope = shallow_copy(module, Scope)
    for name, child in module.named_children():
        child_dict(scope)[name] = child if Inliner().is_leaf_module(child, name) else _without_code(child)
    return scope


def _inline(inner: fx.Graph, target: str, values: dict[fx.Node, fx.Node], anchor: fx.Node) -> tuple[Any, list[fx.Node]]:
    inputs = set(values.values())
    for node in inner.nodes:
        if node.op in ("call_module", "get_attr"):
            node.target = join(target, node.target)
    with anchor.graph.inserting_before(anchor):
        result = anchor.graph.graph_copy(inner, values)
    made = [node for node in values.values() if node not in inputs]
    for node in made:
        node.meta = {}
    return result, made


def refusals(graph: nn.Module) -> list[tuple[str, str]]:
    """`(name, reason)` for each op that a rule or a pass left unchanged, such as a BatchNorm that was not folded."""
    found = ((op.name, reason) for op in all_ops(graph) for reason in op.declined.values())
    return list(dict.fromkeys(found))
