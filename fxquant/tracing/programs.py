"""Turns a `torch.export` program into a plain module, which capture then traces like any other model."""

import copy
import inspect
import operator
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.errors import ModelError, summary, unless_out_of_memory
from fxquant.graph import analysis, nodes
from fxquant.graph.module import Captured, fetch, join
from fxquant.graph.state import isolated, preserved
from fxquant.graph.trees import leaves, map_tensors, tensors_in
from fxquant.internals import torch as internals
from fxquant.tracing import aten

_BOOKKEEPING = ("aten::_assert_tensor_metadata", "aten::_assert_scalar", "aten::sym_constrain_range")
"""The beginnings of the names of the operators with which `torch.export` restates what it assumed."""
_TRAINING_NORM = "aten::_native_batch_norm_legit_functional"
_TOLERANCE = 1e-4  # Two spellings of an op run the same kernel. Two batch sizes may add in another order.


def as_module(model: Any) -> Any:
    """A module in place of a program or of a program's `.module()`. Anything else is returned as it is.

    The module shares the program's weights.
    """
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    elif not _is_program_module(model):
        return model
    graph = copy.deepcopy(model.graph)
    _inline_regions(model, graph)
    _remove_bookkeeping(graph)
    _require_float_and_eval(graph)
    result = fx.GraphModule(model, graph, class_name="ExportedProgram").eval()
    with isolated(seed=0), preserved(result.modules()), torch.no_grad():
        versions = _versions_of_stored_tensors(result)
        try:
            _run(result, _made_up_inputs(graph), _evaluate_and_respell)
        except Exception as error:
            raise ModelError(f"the torch.export program does not run on random inputs: {summary(error)}") from error
        if written := [name for name, now in _versions_of_stored_tensors(result).items() if now != versions[name]]:
            raise ModelError(
                f"the torch.export program updates its `{written[0]}` when it runs, which a graph cannot follow; "
                "pass the module that was exported, whose layers can be quantized around that update"
            )
        serves_any_batch = _serves_any_batch(result)
    _restore_modules(result)
    _check_inputs(graph, getattr(model, "range_constraints", {}), serves_any_batch)
    for node in graph.nodes:
        node.meta = {}
    result.recompile()
    return result


def input_shapes(program: torch.export.ExportedProgram) -> list[list[int | None]]:
    """The shape of each tensor that the caller passes, with None for a dynamic size."""
    given = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    examples = tensors_in([node.meta.get("val") for node in given if node.op == "placeholder"])
    return [[size if isinstance(size, int) else None for size in x.shape] for x in examples]


def _is_program_module(model: Any) -> bool:
    if not isinstance(model, fx.GraphModule) or isinstance(model, Captured):
        return False
    inputs = model.graph.find_nodes(op="placeholder")
    has_examples = any(isinstance(node.meta.get("val"), Tensor) for node in inputs)
    return has_examples and any(internals.is_operator(node.target) for node in model.graph.nodes)


def _inline_regions(root: fx.GraphModule, graph: fx.Graph) -> None:
    """A program keeps the code under `no_grad` or `autocast` in a graph of its own."""
    while calls := [node for node in graph.nodes if internals.is_higher_order(node.target)]:
        for call in calls:
            region = internals.plain_region_of(call)
            if region is None:
                what = "autocast" if "autocast" in str(call.target) else call.target
                raise ModelError(
                    f"the torch.export program uses `{what}`, which fxquant cannot trace; "
                    "pass the module that was exported"
                )
            _inline(root, call, *region)


def _inline(root: fx.GraphModule, call: fx.Node, body: fx.Node, operands: tuple[Any, ...]) -> None:
    graph, inner = call.graph, fetch(root, str(body.target)).graph
    copies = dict(zip(inner.find_nodes(op="placeholder"), operands, strict=True))
    with graph.inserting_before(call):
        results: Any = graph.graph_copy(inner, copies)
    for node in inner.find_nodes(op="get_attr"):
        copies[node].target = join(str(body.target), node.target)
    for item in list(call.users):
        item.replace_all_uses_with(results[item.args[1]])
        graph.erase_node(item)
    graph.erase_node(call)


def _remove_bookkeeping(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        name = internals.operator_name(node.target) or ""
        is_check = name.startswith(_BOOKKEEPING) or internals.checks_program_inputs(node)
        is_size_or_weight = node.op == "get_attr" or getattr(node.target, "__module__", "") == "_operator"
        if not node.users and (is_check or is_size_or_weight):
            graph.erase_node(node)


def _require_float_and_eval(graph: fx.Graph) -> None:
    for node in graph.nodes:
        name = internals.operator_name(node.target) or ""
        if name.startswith("quantized"):
            raise ModelError("the torch.export program is already quantized; pass the float model")
        drops = name.endswith(("dropout", "dropout_")) and node.args[1] > 0 and node.args[2]
        updates_statistics = name == "aten::batch_norm" and node.args[3] is not None and node.args[5]
        if drops or updates_statistics or name == _TRAINING_NORM:
            raise ModelError(
                f"the torch.export program was made in train mode, as its `{node.name}` shows; export model.eval()"
            )


def _versions_of_stored_tensors(module: fx.GraphModule) -> dict[str, int]:
    stored = {str(node.target): fetch(module, str(node.target)) for node in module.graph.find_nodes(op="get_attr")}
    return {name: internals.version_of(x) for name, x in stored.items() if isinstance(x, Tensor)}


def _made_up_inputs(graph: fx.Graph) -> analysis.Values:
    """Inputs of the sizes that were exported. An integer is 0 or 1, which suits both a token and a mask."""

    def size_of(size: Any) -> Any:
        return (internals.example_value(size) or 2) if isinstance(size, torch.SymInt) else size

    def like(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return size_of(x)
        shape = [size_of(size) for size in x.shape]
        values = torch.randn(shape) if x.is_floating_point() else torch.randint(2, shape)
        return values.to(x.device, x.dtype)

    return {node.name: like(node.meta.get("val")) for node in graph.find_nodes(op="placeholder")}


def _run(module: fx.GraphModule, inputs: analysis.Values, evaluate: Any = analysis.evaluate) -> list[Tensor]:
    values = analysis.Segment(module.graph.nodes).run(module, map_tensors(torch.clone, inputs), evaluate=evaluate)
    return tensors_in(values[module.graph.output_node().name])


def _evaluate_and_respell(module: fx.GraphModule, node: fx.Node, values: analysis.Values) -> Any:
    """Give `node` the first public spelling that computes the same. Without one, the node keeps its ATen operator."""
    name = internals.operator_name(node.target)
    if name is None:
        return analysis.evaluate(module, node, values)
    args, kwargs = analysis.arguments(module, node, values)

    def trial(target: Any, more: dict[str, Any]) -> Any:
        own_args = map_tensors(torch.clone, args) if name.endswith("_") else args
        with torch.random.fork_rng(devices=[]):
            if isinstance(target, str):
                return getattr(own_args[0], target)(*own_args[1:], **kwargs)
            return target(*own_args, **kwargs, **more)

    expected = trial(node.target, {})
    for target, more in aten.spellings_of(name):
        with unless_out_of_memory():
            if _can_replace(node, expected, trial(target, more)):
                node.op = "call_method" if isinstance(target, str) else "call_function"
                node.target = target
                node.kwargs = node.kwargs | more
                break
    return analysis.evaluate(module, node, values)


def _can_replace(node: fx.Node, expected: Any, actual: Any) -> bool:
    """A shorter tuple will do, if nothing reads the rest."""
    if isinstance(actual, tuple) and len(actual) < len(expected):
        if any(user.target is not operator.getitem or user.args[1] not in range(len(actual)) for user in node.users):
            return False
        expected = expected[: len(actual)]
    return _are_close(leaves(expected), leaves(actual))


def _are_close(expected: list[Any], actual: list[Any]) -> bool:
    try:
        torch.testing.assert_close(actual, expected, rtol=_TOLERANCE, atol=_TOLERANCE, equal_nan=True)
    except AssertionError:
        return False
    return True


def _restore_modules(root: fx.GraphModule) -> None:
    """Call embeddings and LayerNorms as the modules that they were. `Normalize` does that for layers and BatchNorms."""
    for node in root.graph.find_nodes(op="call_function", target=aten.embedding):
        given = _arguments_by_name(node)
        if path := _holder_of(root, weight=given["weight"]):
            rows, width = fetch(root, path).weight.shape
            padding_idx = given["padding_idx"] if given["padding_idx"] >= 0 else None
            _call_as_module(root, node, path, nn.Embedding(rows, width, padding_idx, device="meta"), given["indices"])
    for node in root.graph.find_nodes(op="call_function", target=aten.layer_norm):
        given = _arguments_by_name(node)
        if path := _holder_of(root, weight=given["weight"], bias=given["bias"]):
            _call_as_module(root, node, path, nn.LayerNorm(given["shape"], given["eps"], device="meta"), given["x"])


def _arguments_by_name(node: Any) -> dict[str, Any]:
    bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    return bound.arguments


def _holder_of(root: fx.GraphModule, **tensors: Any) -> str:
    """The path of the bare container that holds these parameters under these names and nothing else, or ""."""
    if not all(isinstance(node, fx.Node) and node.op == "get_attr" for node in tensors.values()):
        return ""
    path = tensors["weight"].target.rpartition(".")[0]
    holder = fetch(root, path)
    are_named_so = all(node.target == join(path, name) for name, node in tensors.items())
    holds_only_those = holder.state_dict().keys() == dict(holder.named_parameters()).keys() == tensors.keys()
    is_bare = type(holder) is nn.Module
    return path if is_bare and are_named_so and holds_only_those else ""


def _call_as_module(root: fx.GraphModule, node: fx.Node, path: str, module: nn.Module, x: fx.Node) -> None:
    for name, parameter in fetch(root, path).named_parameters():
        setattr(module, name, parameter)
    root.set_submodule(path, module.eval())
    node.op, node.target, node.args = "call_module", path, (x,)


def _serves_any_batch(module: fx.GraphModule) -> bool:
    """Whether two batches, joined, give their results joined. A program of fixed sizes often does, as a CNN's does."""
    first, second = _made_up_inputs(module.graph), _made_up_inputs(module.graph)
    with unless_out_of_memory():
        joined = {name: torch.cat([x, second[name]]) if isinstance(x, Tensor) else x for name, x in first.items()}
        expected = [torch.cat(pair) for pair in zip(_run(module, first), _run(module, second), strict=True)]
        return _are_close(expected, _run(module, joined))
    return False


def _check_inputs(graph: fx.Graph, ranges: dict[Any, Any], serves_any_batch: bool) -> None:
    """The program holds only for the sizes and literals that it was exported for. Capture makes guards of these."""
    inputs = graph.find_nodes(op="placeholder")
    with graph.inserting_before(inputs[-1].next):
        for node in inputs:
            example, name = node.meta.get("val"), str(node.target)
            if isinstance(example, (bool, int, float, str)):
                graph.call_function(require_literal, (node, name, example))
            if not isinstance(example, Tensor):
                continue
            for axis, size in enumerate(example.shape):
                if isinstance(size, torch.SymInt):
                    graph.call_function(require_size, (node, name, axis, *internals.range_of(size, ranges)))
                elif axis > 0 or not serves_any_batch:
                    graph.call_function(require_size, (node, name, axis, size, size))


def require_size(x: Tensor, name: str, axis: int, least: int | None, most: int | None) -> None:
    """Each comparison says what is allowed, since a guard's message quotes it."""
    size = x.size(axis)
    if least is not None and least == most:
        is_allowed, allowed = size == least, str(least)
    else:
        is_allowed = (least is None or size >= least) and (most is None or size <= most)
        allowed = f"at least {least}" if most is None else f"{least or 1} to {most}"
    if not is_allowed:
        raise ValueError(
            f"the torch.export program needs a size of {allowed} on axis {axis} of `{name}`; "
            "export it with dynamic_shapes that allow this input"
        )


def reword_guards(graph: Captured) -> None:
    """A guard's usual advice is to capture again, which cannot free a size that the program has fixed."""
    guards = graph.graph.find_nodes(op="call_function", target=nodes.guard)
    of_program = [node for node in guards if "programs_require_size(" in node.meta.get("source", "")]
    for node in of_program:
        condition = str(node.args[1]).partition(", as it was")[0]
        node.update_arg(1, f"{condition}, as the torch.export program demands; export it with wider dynamic_shapes")
    if of_program:
        graph.recompile()


def require_literal(value: Any, name: str, exported: Any) -> None:
    if value != exported:
        raise ValueError(f"the torch.export program was made for {name}={exported!r}; export it for this value")
