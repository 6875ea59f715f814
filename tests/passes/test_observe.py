"""`observe` shows each tensor as the model computes it, and shapes are right after any pass."""

import pytest
import torch
from torch import nn

import fxquant as fq
from fxquant.graph.ops import all_ops
from fxquant.passes import Batches, Pass, Pipeline
from fxquant.running.observing import observe


class Branching(nn.Module):
    """It decides on a value, so capture keeps its Python."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(4, 6), nn.ReLU(inplace=True))
        self.act = nn.Tanh()
        self.second = nn.Sequential(nn.Linear(6, 2))

    def forward(self, x):
        y = self.act(self.first(x))
        return self.second(y) if y.sum().item() > -1 else y


def plain():
    return nn.Sequential(nn.Sequential(nn.Linear(4, 6), nn.ReLU(inplace=True)), nn.BatchNorm1d(6), nn.Linear(6, 2))


def seen_at(graph, data, key):
    seen = []
    observe(graph, data, {key: seen.append})
    return seen


def op_named(graph, name):
    return next(op for op in all_ops(graph) if op.name == name)


def test_every_kind_of_key_gives_each_batch_before_it_is_overwritten():
    model, data = plain().eval(), [torch.randn(3, 4), torch.randn(5, 4)]
    graph = fq.capture(model, data[0])
    op = op_named(graph, "0.0")
    of_a_copy = op_named(fq.capture(model, data[0]), "0.0")
    for key in ("0.0", op, op.node, op.node.name, of_a_copy):
        torch.testing.assert_close(seen_at(graph, iter(data), key), [model[0][0](x) for x in data])
    labelled = Batches((x, "label") for x in data)
    for _ in range(2):
        torch.testing.assert_close(seen_at(graph, labelled, "0"), [model[0](x) for x in data])
    torch.testing.assert_close(seen_at(torch.fx.symbolic_trace(model), data, "2"), [model(x) for x in data])


def test_it_sees_below_an_opaque_module():
    model, x = Branching().eval(), torch.randn(3, 4)
    graph = fq.capture(model, x)
    assert graph.is_opaque
    torch.testing.assert_close(seen_at(graph, x, op_named(graph, "first.0")), [model.first[0](x)])
    torch.testing.assert_close(seen_at(graph, x, "first"), [model.first(x)])
    torch.testing.assert_close(seen_at(graph, x, "act"), [model.first(x).tanh()])


def test_the_graph_and_the_data_stay_as_they_were():
    model, x = nn.Sequential(nn.ReLU(inplace=True), plain()).eval(), torch.randn(3, 4)
    graph = fq.capture(model, x).train()
    given, state = x.clone(), {name: value.clone() for name, value in graph.state_dict().items()}
    seen = []
    observe(graph, [x, x], {"1.1": torch.Tensor.zero_, "1.2": seen.append})
    torch.testing.assert_close(x, given)
    torch.testing.assert_close(graph.state_dict(), state)
    torch.testing.assert_close(seen, [model(given)] * 2)
    assert all(module.training for module in graph.modules())


def test_errors_name_their_cause():
    x = torch.randn(3, 4)
    graph = fq.capture(Branching().eval(), x)
    with pytest.raises(fq.ConfigError, match=r"no op or module `frist.0`; the nearest names are \['first.0'"):
        observe(graph, x, {"frist.0": print})
    with pytest.raises(fq.ConfigError, match="cannot be called"):
        observe(graph, x, {"act": []})
    with pytest.raises(fq.ConfigError, match=r"call fxquant\.capture first"):
        observe(Branching(), x, {"act": print})
    with pytest.raises(fq.DataError, match="batch 1"):
        observe(graph, [x, torch.randn(3, 5)], {"act": len})
    with pytest.raises(ZeroDivisionError):
        observe(graph, x, {"act": lambda _: 1 / 0})


class KeepThreeChannels(Pass):
    exact = False

    def __init__(self, writer, reader=None):
        self.writer, self.reader = writer, reader

    def apply(self, model):
        for parameter in model.get_submodule(self.writer).parameters():
            parameter.data = parameter[:3]
        if self.reader:
            weight = model.get_submodule(self.reader).weight
            weight.data = weight[:, :3]
        return model


def test_shapes_follow_an_edit_in_place_from_graph_to_graph():
    graph = KeepThreeChannels("first.0", "second.0")(fq.capture(Branching().eval(), torch.randn(2, 4)))
    assert op_named(graph, "first.1").shape == op_named(graph, "second.0").source.shape == (2, 3)


def test_the_next_pass_of_a_pipeline_sees_the_new_shapes():
    seen = []
    pipeline = Pipeline(KeepThreeChannels("first.0", "second.0"), lambda g: seen.append(op_named(g, "first.1").shape))
    pipeline(fq.capture(Branching().eval(), torch.randn(2, 4)))
    assert seen == [(2, 3)]


def test_a_pass_that_breaks_the_graph_is_named():
    with pytest.raises(fq.PassError, match=r"KeepThreeChannels.*does not run on the example"):
        KeepThreeChannels("first.0")(fq.capture(Branching().eval(), torch.randn(2, 4)))
