"""`cut`: the part of a model between named modules, as a graph of its own."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from fxquant.errors import ConfigError, ModelError, nearest
from fxquant.graph import analysis, nodes
from fxquant.graph.batch_axes import find_batch_axes
from fxquant.graph.calls import Call
from fxquant.graph.editing import Editor
from fxquant.graph.examples import annotate_with_own_example, give_example
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, CapturedGraph
from fxquant.graph.ops import Op, ops
from fxquant.graph.state import ORIGIN, clone, isolated, unwrap
from fxquant.nn import ADDED_AFTER_AN_OP, ActivationQuantizer, QuantLayer
from fxquant.nn.channels import ChannelScale, ChannelShift
from fxquant.tracing.capture import capture
from fxquant.tracing.flatten import flattened, holds


class Part(NamedTuple):
    graph: Captured
    example_inputs: tuple[Any, ...]


def cut(model: nn.Module, example_inputs: Any, *, last: str | Sequence[str], first: str | None = None) -> Part:
    """The part of a model or a student that ends with the modules `last`, and an example of its inputs.

    Export it, or quantize it first if it is float. It returns a dict, under the names of those modules.

    Args:
        last: module names, or globs. The part returns all that they hand on.
        first: a module whose inputs become those of the part, in place of the model's own.
    """
    example = Call.of(example_inputs)
    with isolated(seed=0):
        whole = clone(unwrap(model)).eval() if isinstance(unwrap(model), Captured) else capture(model, example)
        ends = [name for glob in ([last] if isinstance(last, str) else last) for name in _modules(whole, glob)]
        if not ends:
            raise ConfigError("last must name at least one module")
        start = first and _modules(whole, first)[0]
        graph, results = flattened(whole, example, [*ends, start] if start else ends)  # type: ignore[arg-type]
        give_example(graph, example)
        editor = Editor(graph)
        outputs = {name: results[name] if name in results else _handed_on(editor, name) for name in ends}
        graph.graph.output_node().args = (outputs,)
        inputs = _taken_in(graph, start) if start else None
        if inputs is not None:
            example = Call(tuple(_values_of(graph, example, inputs)))
            info_of(graph).input_spreads = []
        graph.graph = _between(graph, inputs, _inside(graph, start)[0].node if start else None)
        editor.finish(annotate=False)
        graph.set_example(example, find_batch_axes(graph, example) if start else graph.batch_axes)
        annotate_with_own_example(graph)
    return Part(graph, example.kwargs or example.args if not (example.kwargs and example.args) else example)  # type: ignore[arg-type]


def _modules(model: nn.Module, glob: str) -> list[str]:
    """The outermost that match."""
    paths = [path for path, _ in model.named_modules() if path]
    found = [path for path in paths if fnmatchcase(path, glob) and not fnmatchcase(path.rpartition(".")[0], glob)]
    if not found:
        raise ConfigError(f"the model has no module {glob!r}; {nearest(glob, paths)}")
    return found


def _inside(graph: Captured, name: str) -> list[Op]:
    def is_inside(op: Op) -> bool:
        """A module that many share, such as one activation, counts where it is called."""
        caller = op.node.meta.get("owner", "")
        return holds(name, caller) or (holds(name, op.path) and holds(caller, name))

    found = [op for op in ops(graph) if op.node.op != "get_attr" and is_inside(op)]
    found = [op for op in found if not isinstance(op.module, ADDED_AFTER_AN_OP)]
    if not found:
        raise ConfigError(f"`{name}` does not run on example_inputs, or is fused into a layer; name a module around it")
    return found


def _after_rounding(op: Op) -> Op:
    readers = [op.at(reader) for reader in analysis.readers(op.node)]
    return readers[0] if len(readers) == 1 and isinstance(readers[0].module, ActivationQuantizer) else op


def _handed_on(editor: Editor, name: str) -> Any:
    """The tensors that the module computes and others read: one, or a list."""
    inside = _inside(editor.graph, name)
    members = {op.node for op in inside}

    def is_read_outside(op: Op) -> bool:
        readers = (op.at(node) for node in analysis.readers(op.node) if node not in members)
        return any(not isinstance(each.module, ADDED_AFTER_AN_OP) or is_read_outside(each) for each in readers)

    found = [_as_the_model_has_it(editor, op, name) for op in inside if op.shape is not None and is_read_outside(op)]
    return found[0] if len(found) == 1 else found


def _as_the_model_has_it(editor: Editor, op: Op, name: str) -> fx.Node:
    """Equalization scales the channels between layers, and so a student's tensors are not all the model's."""
    layer, node, graph = op.module, _after_rounding(op).node, editor.graph.graph
    if node in analysis.overwritten_nodes(editor.graph):  # later code, such as a decoder, may work in place
        with graph.inserting_after(node):
            node = graph.call_method("clone", (node,))
    if not isinstance(layer, QuantLayer):
        _require_unscaled(op, name)
        return node
    has_offsets = isinstance(layer.output_shift, Tensor)
    if (layer.is_shifted and not has_offsets) or (
        layer.norm is not None and not vars(layer.norm)[ORIGIN].path.startswith(f"{name}.")
    ):
        raise ConfigError(f"in the student, `{name}` is fused with what follows it; name a module around both")
    undoing: dict[str, nn.Module] = {}
    if (layer.output_factors != 1).any():
        undoing["scale"] = ChannelScale(layer.geometry.per_channel(1 / layer.output_factors))
    if has_offsets:
        undoing["offset"] = ChannelShift(layer.geometry.per_channel(-layer.output_shift))
    for suffix, module in undoing.items():
        node = editor.call(editor.add(module, f"{op.path}_{suffix}"), (node,), op.node, graph.output_node())
    return node


def _is_scaled(op: Op, known: dict[fx.Node, bool]) -> bool:
    if isinstance(op.module, QuantLayer):
        return bool((op.module.output_factors != 1).any())
    if op.node not in known:
        sources = (op.at(node) for node in op.node.all_input_nodes if node.meta.get("shape") is not None)
        is_scaled = not analysis.reads_only_size(op.node) and any(_is_scaled(each, known) for each in sources)
        known[op.node] = is_scaled != isinstance(op.module, ChannelScale)  # which either begins that or ends it
    return known[op.node]


def _require_unscaled(op: Op, name: str) -> None:
    if _is_scaled(op, {}):
        raise ModelError(
            f"at `{name}` the student's channels are scaled for the layers that follow. "
            "Cut the float model there, and quantize that part"
        )


def _taken_in(graph: Captured, name: str) -> list[fx.Node]:
    inside = _inside(graph, name)
    members, found = {op.node for op in inside}, dict[fx.Node, None]()
    for source in (op.at(node) for op in inside for node in op.node.all_input_nodes):
        while isinstance(source.module, (ActivationQuantizer, ChannelScale)):
            source = source.at(source.operands[0])
        if source.node not in members and source.shape is not None and not source.is_constant:
            _require_unscaled(source, name)
            found[source.node] = None
    return list(found)


def _values_of(graph: Captured, example: Call, wanted: list[fx.Node]) -> Iterable[Tensor]:
    values: dict[fx.Node, Tensor] = {}
    watch = analysis.watching({node: lambda x, node=node: values.update({node: x.clone()}) for node in wanted})
    example.dry_run(graph, lambda *args, **kwargs: analysis.run(graph, Call(args, kwargs), watch))
    return (values[node] for node in wanted)


def _between(graph: Captured, inputs: list[fx.Node] | None, first: fx.Node | None) -> fx.Graph:
    """What the output needs, with the writes and guards that concern it. `inputs` take the placeholders' place."""
    output, needed = graph.graph.output_node(), set(inputs or graph.graph.find_nodes(op="placeholder"))
    given = set(needed)

    def require(node: fx.Node) -> None:
        pending = [node]
        while pending:
            if (node := pending.pop()).op == "placeholder" and node not in given:
                raise ConfigError(f"the last modules also read the model's `{node.target}`; name an earlier first one")
            pending += [] if node in needed else node.all_input_nodes
            needed.add(node)

    require(output)
    last = max(node for node in needed if node is not output)
    for node in reversed(graph.graph.nodes):
        is_live = (
            any(node < each and not node.meta["writes"].isdisjoint(each.meta.get("bases", ())) for each in needed)
            if node.meta.get("writes")
            else False
        )
        if is_live and node <= last:
            require(node)
    known = set(needed)
    for node in graph.graph.nodes:
        is_bookkeeping = node.meta.get("shape") is None and node.op not in ("placeholder", "call_module")
        if (is_bookkeeping or node.op == "get_attr") and known.issuperset(node.all_input_nodes):
            known.add(node)
            if node.target in nodes.SIDE_EFFECTS and (first or node) <= node < last:
                require(node)
    result, copies = CapturedGraph(), dict[fx.Node, fx.Node]()
    for index, node in enumerate(inputs or ()):
        copies[node] = result.placeholder("input" if len(inputs or ()) == 1 else f"input_{index}")
    for node in sorted(needed - copies.keys()):
        copies[node] = result.node_copy(node, copies.__getitem__)
    return result
