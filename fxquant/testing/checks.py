"""Assertions about graphs and passes."""

import ast
import warnings
from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor, fx, nn
from torch.fx.passes.infra.pass_base import PassResult

from fxquant.graph import analysis, dataflow
from fxquant.graph.calls import Call
from fxquant.graph.comparing import difference
from fxquant.graph.copying import clone
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, constant_nodes
from fxquant.graph.trees import leaves, map_tensors, tensors_in
from fxquant.nn import quantizers_off
from fxquant.passes import Normalize, Pipeline, Rewrite
from fxquant.passes.base import adopt
from fxquant.patterns import Rule, UnmatchedRuleWarning
from fxquant.patterns.rewriter import settle
from fxquant.patterns.rules import as_rules, module_types
from fxquant.testing.network import Network
from fxquant.testing.replay import CallSite, Pair, script, show
from fxquant.testing.search import find_failure, model_and_inputs
from fxquant.testing.strategies import networks
from fxquant.tracing import capture

_OTHER_EXAMPLES = "give `examples` that hold a match, such as `networks(containing=pattern)`"


def assert_equivalent(expected: nn.Module, actual: nn.Module, inputs: Any, *, tolerance: float = 1e-4) -> None:
    """Assert that two models or graphs return the same types, keys, shapes and values.

    A failure names the first op at which the graphs differ. Ops are paired by value, so renamed and fused ops are fine.

    Args:
        expected: the reference model or graph.
        actual: the model or graph under test.
        inputs: a tensor, a tuple of arguments or a dict of keyword arguments.
        tolerance: the largest error allowed, relative to the largest value of each output.
    """
    __tracebackhide__ = True
    call = Call.of(inputs)
    problem = difference(call.dry_run(expected), call.dry_run(actual), tolerance)
    if problem is None:
        return
    expected_graph = _as_graph(expected, call)
    actual_graph = _as_graph(actual, call)
    expected_values = _values(expected_graph, call)
    actual_values = _values(actual_graph, call)
    in_expected = _first_unshared_node(expected_graph, expected_values, actual_values, tolerance)
    in_actual = _first_unshared_node(actual_graph, actual_values, expected_values, tolerance)
    place, expected_place = _described(actual_graph, in_actual), _described(expected_graph, in_expected)
    if place != expected_place:
        place += f", where the expected graph has {expected_place}"
    raise AssertionError(f"the output has {problem}.\nThe graphs first differ at {place}.")


def _described(graph: fx.GraphModule, node: fx.Node) -> str:
    """A module's name does not tell its calls apart, so one call of several also gets its node's name."""
    op = Op(graph, node)
    calls = [call for call in graph.graph.find_nodes(op="call_module") if call.target == node.target]
    return f"{op}, node `{node}`" if len(calls) > 1 else str(op)


def _as_graph(model: nn.Module, call: Call) -> fx.GraphModule:
    return model if isinstance(model, fx.GraphModule) else capture(model, call)


def _values(graph: fx.GraphModule, call: Call) -> dict[fx.Node, Tensor]:
    """The tensor that each node gives, but for constants."""
    values = {}

    def keep(node: fx.Node, value: Any) -> None:
        if isinstance(value, Tensor) and node.op not in ("get_attr", "output"):
            values[node] = value.clone()

    call.dry_run(graph, lambda *args, **kwargs: analysis.run(graph, Call(args, kwargs), keep))
    constants = constant_nodes(graph)
    return {node: value for node, value in values.items() if node not in constants}


def _first_unshared_node(
    graph: fx.GraphModule, own: dict[fx.Node, Tensor], other: dict[fx.Node, Tensor], tolerance: float
) -> fx.Node:
    """The earliest node on the way to the output whose value the `other` graph does not have.

    Nodes are paired by value, since a pass renames them. A stray value that no output inherits does not count.
    """

    def is_shared(node: fx.Node) -> bool:
        return node in own and any(
            value.shape == own[node].shape and not difference(value, own[node], tolerance) for value in other.values()
        )

    unshared = set()
    pending = [graph.graph.output_node()]
    while pending:
        node = pending.pop()
        if node not in unshared and not is_shared(node) and not dataflow.reads_only_size(node):
            unshared.add(node)
            pending += node.all_input_nodes
    return min((node for node in unshared if node in own), default=graph.graph.output_node())


def _snapshot(module: nn.Module) -> Any:
    """What the module computes and holds, whatever its nodes are called."""
    state = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    if not isinstance(module, fx.GraphModule):
        return state
    positions = {node: position for position, node in enumerate(module.graph.nodes)}
    code = []
    for node in positions:
        arguments = leaves(fx.node.map_arg((node.args, node.kwargs), positions.get))
        code.append((str(node.target), str(Op(module, node).module), str(arguments)))
    return code, dict(sorted(state.items()))


def check_pass(
    step: Any,
    examples: st.SearchStrategy[Any] | None = None,
    *,
    max_examples: int = 100,
    tolerance: float = 1e-4,
    idempotent: bool = True,
    seed: int = 0,
    shrink: bool = True,
) -> None:
    """Property-test a pass or a rule on generated networks, each of which is first captured and normalized.

    The step must keep the outputs, leave its input graph alone, and change nothing on a second run. It must change
    at least one network, and each of several rules must match in at least one. A step with `exact = False` may change
    the values of the outputs, but not their shapes, dtypes or finiteness.

    A failing network is shrunk, and printed as a script that repeats the failure. The raised error holds that network
    in its attribute `example`.

    Args:
        step: a `Pass`, a rule, a list of rules, an `fx.Transformer` class, or a function that returns a new GraphModule
            or a `PassResult`. Wrap a function that edits its argument in a `Pipeline`.
        examples: a strategy of `Network`s or of `(model, inputs)` pairs; `networks()` by default.
        max_examples: how many networks to try.
        tolerance: the largest error allowed, relative to the largest value of each output.
        idempotent: False allows a second run to change the graph again.
        seed: another seed gives other networks.
        shrink: False reports the first failing network as it is, which is quicker.
    """
    __tracebackhide__ = True
    if isinstance(step, (Rule, list, tuple)):
        rules = as_rules(step)
        run = Pipeline(Rewrite(rules))
    else:
        rules = step.rules if isinstance(step, Rewrite) else []
        run = Pipeline(step) if isinstance(step, type) else step
    own_types = module_types(rules)
    site = CallSite("check_pass(step, examples)")
    has_changed: list[bool] = []
    graphs: list[Captured] = []
    unmatched = list(rules)

    def check(example: Any) -> None:
        __tracebackhide__ = True
        model, inputs = model_and_inputs(example)
        graph: Captured = Normalize()(capture(model, inputs, leaves=own_types))
        # The example has a batch of two, so a pass that relies on that size fails on the other batch.
        other_batches = example.batches(count=1, size=3) if isinstance(example, Network) else []
        has_changed.append(_check_on_graph(run, graph, [inputs, *other_batches], tolerance, idempotent))
        if unmatched:
            matched = settle(clone(graph), rules)
            unmatched[:] = [rule for rule in unmatched if rule not in matched]
        if unmatched or not any(has_changed):
            graphs.append(graph)

    with warnings.catch_warnings(action="ignore", category=UnmatchedRuleWarning):
        failure = find_failure(check, networks() if examples is None else examples, max_examples, seed, shrink)
    if failure:
        show(_replay_script(site, failure.example, tolerance, idempotent), failure.error)
        raise failure.error
    if not any(has_changed):
        if rules and not unmatched:
            advice = "each match was left as it was. A rule must return a module or a `Replace` to change the graph"
        else:
            advice = _OTHER_EXAMPLES + _nearest_miss(run, graphs)
        raise AssertionError(f"the pass changed none of {len(graphs)} networks, so nothing was tested; {advice}")
    assert not unmatched, (
        f"the rules {unmatched} matched in none of {len(graphs)} networks, so they were not tested; {_OTHER_EXAMPLES}"
        + _nearest_miss(Rewrite(unmatched), graphs)
    )


def _check_on_graph(run: Any, graph: Captured, batches: list[Any], tolerance: float, idempotent: bool) -> bool:
    """Assert each property of a pass on one graph. Returns whether the pass made a change."""
    __tracebackhide__ = True
    before = _snapshot(graph)
    result = _result_of(run, graph)
    assert not difference(before, _snapshot(graph), 0), "the pass changed the graph that it was given"
    assert isinstance(result, fx.GraphModule), f"the pass returned {result!r}, not a GraphModule"
    result.graph.lint()
    after = _snapshot(result)
    has_changed = difference(before, after, 0) is not None
    assert_kept = assert_equivalent if getattr(run, "exact", True) else _assert_same_form
    with quantizers_off(result):
        for inputs in batches:
            assert_kept(graph, result, inputs, tolerance=tolerance)
    if idempotent and has_changed:  # A second run on an unchanged graph would only repeat the first.
        again = _snapshot(_result_of(run, result))
        assert not difference(after, again, tolerance), (
            "the pass is not idempotent; if it is not meant to be, give `idempotent=False`"
        )
    return has_changed


def _result_of(run: Any, graph: fx.GraphModule) -> Any:
    """What `run` returns. A plain GraphModule is taken over as a pipeline takes it, so that it can be traced again."""
    result = run(graph)
    if isinstance(result, PassResult):
        result = result.graph_module
    if isinstance(result, fx.GraphModule) and not isinstance(result, Captured):
        return adopt(result).eval()
    return result


def _assert_same_form(expected: nn.Module, actual: nn.Module, inputs: Any, *, tolerance: float) -> None:
    """Assert what even an inexact pass must keep: all that `assert_equivalent` compares, but for finite values."""
    __tracebackhide__ = True
    call = Call.of(inputs)
    wanted = call.dry_run(expected)
    found = call.dry_run(actual)
    problem = difference(_zeroed(wanted), _zeroed(found), tolerance)
    assert problem is None, f"the inexact pass changed more than values: the output has {problem}"
    for before, after in zip(tensors_in(wanted), tensors_in(found), strict=True):
        assert after[before.isfinite()].isfinite().all(), "the inexact pass turned finite outputs into NaN or infinity"


def _zeroed(output: Any) -> Any:
    return map_tensors(torch.zeros_like, output)


def _replay_script(site: CallSite, example: Any, tolerance: float, idempotent: bool) -> str:
    call = site.call()
    if not isinstance(example, (Network, Pair)):
        # Such an example has no source. The search is seeded, so the script repeats the whole search.
        return script(None, site.definitions(ast.unparse(call)), ast.unparse(call))
    if call.args:
        step = ast.unparse(call.args[0])
    else:
        step = ast.unparse(next(keyword.value for keyword in call.keywords if keyword.arg in ("step", None)))
    options = f"tolerance={tolerance}, idempotent={idempotent}"
    last = f"from hypothesis.strategies import just\ncheck_pass({step}, just(failing), {options})"
    return script(example, site.definitions(step), last)


def _nearest_miss(run: Any, graphs: list[Captured]) -> str:
    with warnings.catch_warnings(record=True, action="always") as caught:
        for graph in graphs:
            run(graph)
    misses = [item.message for item in caught if isinstance(item.message, UnmatchedRuleWarning)]
    return f". In the network that came nearest, {max(misses, key=lambda miss: miss.progress)}" if misses else ""
