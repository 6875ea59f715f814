"""`cut`: the part of a model between named modules, as a graph of its own."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from fxquant.errors import ConfigError, ModelError, nearest
from fxquant.graph import analysis, dataflow, nodes
from fxquant.graph.batch_axes import find_batch_axes
from fxquant.graph.calls import Call
from fxquant.graph.copying import clone
from fxquant.graph.editing import Editor
from fxquant.graph.examples import annotate_with_own_example, give_example
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, CapturedGraph
from fxquant.graph.ops import Op, ops
from fxquant.graph.state import LIFTED_FROM, ORIGIN, isolated, unwrap
from fxquant.nn import ADDED_AFTER_AN_OP, ActivationQuantizer, BlockRotation, QuantLayer
from fxquant.nn.channels import ChannelScale, ChannelShift
from fxquant.tracing.capture import capture
from fxquant.tracing.flatten import flattened, holds


class Part(NamedTuple):
    """What `cut` returns: a part of a model as a graph, and an example of that graph's inputs."""

    graph: Captured
    example_inputs: tuple[Any, ...]


def cut(model: nn.Module, example_inputs: Any, *, last: str | Sequence[str], first: str | None = None) -> Part:
    """Cut out the part of a model between named modules, such as a detector without its post-processing.

    The part is a graph that returns a dict, keyed by the names of the `last` modules. Export the part, or quantize it
    first if it is float. It records no labels, and no preprocessing if it begins inside the model.

    Args:
        model: a float model or a student. It is left unchanged.
        example_inputs: an example of the whole model's inputs.
        last: one or more module names or globs. The part returns every tensor that these modules pass on.
        first: the module whose inputs the part takes. By default the part takes the model's inputs.

    Returns:
        The part, and an example of its inputs.
    """
    example = Call.of(example_inputs)
    with isolated(seed=0):
        inner = unwrap(model)
        whole = clone(inner).eval() if isinstance(inner, Captured) else capture(model, example)
        globs = [last] if isinstance(last, str) else last
        ends = [name for glob in globs for name in _matching_paths(whole, glob)]
        if not ends:
            raise ConfigError("last must name at least one module")
        start = _matching_paths(whole, first)[0] if first else None
        graph, results = flattened(whole, example, [*ends, start] if start else ends)
        give_example(graph, example)
        editor = Editor(graph)
        outputs = {name: results[name] if name in results else _outputs_of(editor, name) for name in ends}
        graph.graph.output_node().args = (outputs,)
        info = info_of(graph)
        info.labels = info.yolo = None  # They speak of the model's outputs.
        if start:
            inputs = _inputs_of(graph, start)
            example = Call(tuple(_values_of(graph, example, inputs)))
            info.input_spreads, info.preprocessing = [], None
            graph.graph = _subgraph(graph, inputs, _ops_inside(graph, start)[0].node)
        else:
            graph.graph = _subgraph(graph, [], None)
        editor.finish(annotate=False)
        graph.set_example(example, find_batch_axes(graph, example) if start else graph.batch_axes)
        annotate_with_own_example(graph)
    return Part(graph, _as_example_inputs(example))


def _as_example_inputs(call: Call) -> Any:
    """A tuple or a dict, unless the call has arguments of both kinds."""
    if call.args and call.kwargs:
        return call
    return call.kwargs or call.args


def _matching_paths(model: nn.Module, glob: str) -> list[str]:
    """The paths of the outermost modules that match."""
    paths = [path for path, _ in model.named_modules() if path]
    found = [path for path in paths if fnmatchcase(path, glob) and not fnmatchcase(path.rpartition(".")[0], glob)]
    if not found:
        raise ConfigError(f"the model has no module {glob!r}; {nearest(glob, paths)}")
    return found


def _ops_inside(graph: Captured, name: str) -> list[Op]:
    def is_inside(op: Op) -> bool:
        """A module that many share, such as one activation, counts where it is called."""
        caller = op.node.meta.get("owner", "")
        return holds(name, caller) or (holds(name, op.path) and holds(caller, name))

    found = [op for op in ops(graph) if op.node.op != "get_attr" and is_inside(op)]
    found = [op for op in found if not isinstance(op.module, ADDED_AFTER_AN_OP)]
    if not found:
        raise ConfigError(
            f"`{name}` does not run on example_inputs, or is fused into a layer; name a module that contains it"
        )
    return found


def _after_rounding(op: Op) -> Op:
    readers = [op.at(reader) for reader in dataflow.readers(op.node)]
    return readers[0] if len(readers) == 1 and isinstance(readers[0].module, ActivationQuantizer) else op


def _outputs_of(editor: Editor, name: str) -> Any:
    """The tensors that the module computes and others read: one, or a list."""
    inside = _ops_inside(editor.graph, name)
    members = {op.node for op in inside}

    def is_read_outside(op: Op) -> bool:
        readers = (op.at(node) for node in dataflow.readers(op.node) if node not in members)
        return any(not isinstance(each.module, ADDED_AFTER_AN_OP) or is_read_outside(each) for each in readers)

    found = [_as_the_model_has_it(editor, op, name) for op in inside if op.shape is not None and is_read_outside(op)]
    return found[0] if len(found) == 1 else found


def _path_in_model(norm: nn.Module) -> str:
    """It is empty where that is unknown."""
    origin = vars(norm).get(ORIGIN)
    return origin.path if origin else vars(norm).get(LIFTED_FROM, "")


def _as_the_model_has_it(editor: Editor, op: Op, name: str) -> fx.Node:
    """Equalization scales the channels between layers, and so a student's tensors are not all the model's."""
    layer = op.module
    node = _after_rounding(op).node
    graph = editor.graph.graph
    if node in dataflow.overwritten_nodes(editor.graph):  # Later code, such as a decoder, may work in place.
        with graph.inserting_after(node):
            node = graph.call_method("clone", (node,))
    if not isinstance(layer, QuantLayer):
        _require_unscaled(op, name)
        return node
    has_offsets = isinstance(layer.output_shift, Tensor)
    has_outside_norm = layer.norm is not None and not _path_in_model(layer.norm).startswith(f"{name}.")
    if has_outside_norm or (layer.is_shifted and not has_offsets):
        raise ConfigError(f"in the student, `{name}` is fused with what follows it; name a module that contains both")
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
        is_scaled = not dataflow.reads_only_size(op.node) and any(_is_scaled(each, known) for each in sources)
        known[op.node] = is_scaled != isinstance(op.module, ChannelScale)  # A ChannelScale begins or ends a scaling.
    return known[op.node]


def _require_unscaled(op: Op, name: str) -> None:
    if _is_scaled(op, {}):
        raise ModelError(
            f"cannot cut the student at `{name}`: equalization has rescaled the channels there. "
            "Cut the float model there, and quantize that part"
        )


def _inputs_of(graph: Captured, name: str) -> list[fx.Node]:
    """The tensors that the module reads from outside, before the student rounds or scales them."""
    inside = _ops_inside(graph, name)
    members = {op.node for op in inside}
    found: dict[fx.Node, None] = {}
    for source in (op.at(node) for op in inside for node in op.node.all_input_nodes):
        while isinstance(source.module, (ActivationQuantizer, BlockRotation, ChannelScale)):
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


def _subgraph(graph: Captured, inputs: list[fx.Node], first: fx.Node | None) -> fx.Graph:
    """What the output needs, with the writes and guards that concern it. Any `inputs` replace the placeholders."""
    result = CapturedGraph()
    copies: dict[fx.Node, fx.Node] = {}
    for index, node in enumerate(inputs):
        copies[node] = result.placeholder("input" if len(inputs) == 1 else f"input_{index}")
    for node in sorted(_needed_nodes(graph.graph, inputs, first) - copies.keys()):
        copies[node] = result.node_copy(node, copies.__getitem__)
    return result


def _needed_nodes(graph: fx.Graph, inputs: list[fx.Node], first: fx.Node | None) -> set[fx.Node]:
    needed = set(inputs or graph.find_nodes(op="placeholder"))

    def require(start: fx.Node) -> None:
        pending = [start]
        while pending:
            node = pending.pop()
            if node in needed:
                continue
            if node.op == "placeholder":
                raise ConfigError(
                    f"the `last` modules also need the input `{node.target}`; name an earlier module in first="
                )
            needed.add(node)
            pending += node.all_input_nodes

    output = graph.output_node()
    require(output)
    last = max(node for node in needed if node is not output)
    # A write is needed if a later node that is needed views the memory that it changes.
    for node in reversed(graph.nodes):
        written = node.meta.get("writes")
        if not written or node > last:
            continue
        if any(node < later and not written.isdisjoint(later.meta.get("bases", ())) for later in needed):
            require(node)
    # A guard within the part is kept if the part can compute its condition without further tensors.
    computable = set(needed)
    for node in graph.nodes:
        is_bookkeeping = node.meta.get("shape") is None and node.op not in ("placeholder", "call_module")
        if (is_bookkeeping or node.op == "get_attr") and computable.issuperset(node.all_input_nodes):
            computable.add(node)
            is_within = (first is None or first <= node) and node < last
            if is_within and node.target in nodes.SIDE_EFFECTS:
                require(node)
    return needed
