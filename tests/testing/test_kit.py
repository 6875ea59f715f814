import copy

import pytest
import torch
from helpers import conv, images, small_resnet
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument
from torch import nn

import fxquant as fq
from fxquant import patterns as p
from fxquant.passes import FoldBatchNorm, InsertQAT, Normalize, Pipeline, Rewrite
from fxquant.testing import Network, assert_equivalent, check_pass, groups, layers, networks, randomized
from fxquant.testing.search import find_failure


def folded_copy(layer, norm, fault=None):
    gamma, beta = (1.0, 0.0) if norm.weight is None else (norm.weight.data, norm.bias.data)
    gain = gamma / (norm.running_var + (1e-5 if fault == "wrong eps" else norm.eps)).sqrt()
    gain = gain.abs() if fault == "lost sign" else gain
    result = layer if fault == "shared conv" else copy.deepcopy(layer)
    weight = layer.weight.data
    if getattr(layer, "transposed", False) and fault != "transposed axis":
        scaled = weight.unflatten(0, (layer.groups, -1)) * gain.view(layer.groups, 1, -1, *[1] * (weight.dim() - 2))
    else:
        scaled = weight * gain[torch.arange(len(weight)) % len(gain)].view(-1, *[1] * (weight.dim() - 1))
    bias = 0 if layer.bias is None else layer.bias.data
    if fault != "bias unscaled":
        bias = bias * gain
    result.weight = nn.Parameter(scaled.view_as(weight))
    result.bias = nn.Parameter(bias + beta - norm.running_mean * gain)
    return result


def fold_rule(fault=None):
    return p.rule(p.layer("layer") >> p.batch_norm("norm"))(
        lambda layer, norm: folded_copy(layer.module, norm.module, fault)
    )


def fold_by_hand(fault=None):
    """The matcher shields a rule from sharing and second readers, so those two faults need a pass of their own."""

    def fold(graph):
        for node in list(graph.graph.nodes):
            norm = p.Op(graph, node)
            if norm.kind != "batch_norm":
                continue
            layer = norm.at(node.args[0])
            if layer.kind not in ("conv", "linear"):
                continue
            if len(layer.node.users) == 1 or fault == "second reader":
                graph.add_module(f"folded_{node.name}", folded_copy(layer.module, norm.module, fault))
                layer.node.target = f"folded_{node.name}"
                node.replace_all_uses_with(layer.node)
                graph.graph.erase_node(node)

    return Pipeline(fold)


@pytest.mark.parametrize("step", [fold_rule(), fold_by_hand(), FoldBatchNorm()], ids=["rule", "by hand", "built in"])
def test_a_right_fold_passes(step):
    check_pass(step, max_examples=30)


@pytest.mark.parametrize(
    "fault", ["wrong eps", "bias unscaled", "transposed axis", "lost sign", "shared conv", "second reader"]
)
def test_the_default_budget_finds_each_classic_fault(fault):
    step = fold_by_hand(fault) if fault in ("shared conv", "second reader") else fold_rule(fault)
    with pytest.raises(AssertionError, match="The graphs first differ at"):
        check_pass(step, shrink=False)


def repeats(failure, capsys):
    """Runs what was printed, alone, and expects the same error of it."""
    code = capsys.readouterr().out
    with pytest.raises(AssertionError) as again:
        exec(code, {})
    assert str(again.value) == str(failure.value) and "The graphs first differ" in str(again.value)
    return code


def test_a_failure_shrinks_to_a_tiny_network_that_prints_as_runnable_source(capsys):
    with pytest.raises(AssertionError) as failure:
        check_pass(fold_rule("lost sign"), groups())
    source = repeats(failure, capsys).partition("failing =")[2]
    assert "nn.Conv2d(1, 1, 1)" in source or "nn.Linear(1, 1)" in source  # by the release of Hypothesis
    assert "weight.data[0] = -1.0" in source and "act" not in source


def test_any_block_can_shrink_away():
    found = []

    def has_embedding(net):
        """The first network to count has several layers before its embedding."""
        layers_before, embedding, _ = net.source.partition("nn.Embedding")
        if embedding and (found or layers_before.count("self.layer") > 5):
            found.append(net)
            return True
        return False

    search = settings(max_examples=200, phases=[Phase.generate, Phase.shrink])
    assert len(list(find(networks(), has_embedding, settings=search).model.children())) == 2


def test_the_search_checks_each_source_once_and_never_shrinks_to_a_longer_one():
    short, long = Network("a"), Network("b\nb")
    checked = []

    def fails(net):
        checked.append(net)
        raise ValueError(net.source)

    examples = st.integers(0, 99).map(lambda number: [Network(""), long, short][min(number, 2)])
    failure = find_failure(lambda net: net.source and fails(net), examples, max_examples=50, seed=0, shrink=True)
    assert checked == [short] and failure.example == short and str(failure.error) == "a"


def test_a_seed_chooses_the_examples():
    def drawn(seed):
        found = []
        find_failure(found.append, layers(), max_examples=5, seed=seed, shrink=False)
        return found

    assert drawn(1) == drawn(1) != drawn(2)


def test_a_pass_that_relies_on_the_size_of_the_batch_fails():
    def keeps_two_rows(graph):
        output = graph.graph.output_node()
        with graph.graph.inserting_before(output):
            output.args = (graph.graph.call_method("narrow", (output.args[0], 0, 0, 2)),)

    with pytest.raises(AssertionError, match="The graphs first differ"):
        check_pass(Pipeline(keeps_two_rows), layers(), max_examples=1, idempotent=False, shrink=False)


@pytest.mark.parametrize("has_source", [True, False])
def test_a_failure_on_a_model_of_ones_own_prints_as_runnable_source(has_source, capsys):
    class Twice(nn.Module):
        def forward(self, x):
            return 2 * x

    @p.rule(p.op(Twice))
    def drop():
        return nn.Identity()

    pairs = randomized(lambda act: nn.Sequential(conv(), Twice(), act()), (3, 2, 2), act=[nn.Sigmoid, nn.Tanh])
    with pytest.raises(AssertionError) as failure:
        check_pass(drop, pairs if has_source else pairs.map(tuple), shrink=False)
    assert ("failing =" in repeats(failure, capsys)) == has_source


@pytest.mark.parametrize("examples", [layers(), randomized(conv, (3, 2, 2), outputs=[1, 2])], ids=["network", "pair"])
def test_a_property_of_ones_own_prints_its_failing_example(examples, capsys):
    outputs = []

    def output(example):
        return example.model(*example.inputs) if isinstance(example, Network) else example[0](example[1])

    @given(examples)
    def has_one_channel(example):
        outputs.append(output(example))
        assert outputs[-1].shape[1] == 1

    with pytest.raises(AssertionError):
        has_one_channel()
    names = {}
    exec(capsys.readouterr().out, names)
    assert torch.equal(output(names["failing"]), outputs[-1])


def test_a_network_with_quotes_prints_as_itself():
    network = Network('"""Mine."""\nmodel = "\\n"')
    assert eval(repr(network)) == network


@pytest.mark.filterwarnings("error")
def test_a_rule_that_changes_nothing_fails_with_its_nearest_miss():
    never = p.rule(p.layer >> p.batch_norm >> p.op("flip"))(lambda: None)
    with pytest.raises(AssertionError, match=r"changed none.*expected `flip` after \w+ \(batch_norm\)"):
        check_pass(never, groups(), max_examples=10)


def test_the_other_properties_can_fail_too():
    def edits_its_input(graph):
        next(graph.parameters()).data.mul_(2)
        return graph

    def grows(graph):
        output = graph.graph.output_node()
        with graph.graph.inserting_before(output):
            output.args = (graph.graph.call_method("clone", output.args),)

    for step, cause in [
        (edits_its_input, "graph that it was given"),
        (Pipeline(grows), "idempotent"),
        (fold_rule(), "changed none"),
    ]:
        with pytest.raises(AssertionError, match=cause):
            check_pass(step, layers(), max_examples=3, shrink=False)


def test_the_assertion_names_the_first_node_that_differs():
    model = small_resnet()
    folded = fq.fold_batchnorm(model, images())
    folded.get_submodule("1.b.0").bias.data += 1
    with pytest.raises(AssertionError, match=r"first differ at 1\.b\.0 \(conv\)"):
        assert_equivalent(model, folded, images())


def test_the_assertion_tells_two_calls_of_a_module_apart():
    network = Network.from_lines(["self.fc = nn.Linear(3, 3)"], ["return self.fc(self.fc(x))"], (2, 3))
    edited = fq.capture(network.model, network.inputs)
    edited.get_submodule("fc").bias.data += 1
    with pytest.raises(AssertionError, match=r"first differ at fc \(linear\), node `fc`"):
        assert_equivalent(network.model, edited, network.inputs)


def test_the_error_holds_the_network_that_failed():
    step = fold_rule("bias unscaled")
    with pytest.raises(AssertionError) as failure:
        check_pass(step, shrink=False)
    network = failure.value.example
    graph = Normalize()(fq.capture(network.model, network.inputs))
    with pytest.raises(AssertionError, match="first differ"):
        assert_equivalent(graph, Rewrite(step)(graph), network.inputs)


def test_a_quantizing_pass_is_checked_with_its_quantizers_off():
    def once(graph):
        return graph if any(isinstance(m, fq.nn.QuantLayer) for m in graph.modules()) else InsertQAT()(graph)

    check_pass(once, networks().map(lambda net: (net.model, net.inputs)), max_examples=10)
    layer = conv()
    assert_equivalent(layer, layer, images())


@pytest.mark.parametrize(
    "text",
    ["torch.cat", " += ", "inplace=True", "relu_(", "F.conv", "F.batch_norm", "ConvTranspose", "nn.Linear", "(-x"],
)
def test_the_strategies_reach_each_feature(text):
    search = settings(max_examples=2000, phases=[Phase.generate])
    net = find(networks(), lambda net: text in net.source, settings=search)
    assert net.model(*net.inputs) is not None


def test_bad_bounds_are_named():
    for options in ({"max_blocks": 0}, {"ranks": (4,)}, {"max_channels": 0}, {"without": {"loops"}}):
        with pytest.raises(InvalidArgument, match=next(iter(options))):
            networks(**options)
