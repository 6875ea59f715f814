"""Graphs and students go through torch's own tracers and fx passes."""

import inspect

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import Net
from torch import fx, nn
from torch.fx.experimental.optimization import fuse, remove_dropout
from torch.fx.passes.dialect.common.cse_pass import CSEPass
from torch.fx.passes.shape_prop import ShapeProp

import fxquant as fq
from fxquant.passes import Pipeline


class Guarded(nn.Module):
    """It takes and returns a dict, branches on a size and reads its mode."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.drop, self.fc = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Linear(4, 2)
        self.norm.running_mean.normal_()

    def forward(self, batch):
        y = self.drop(self.norm(self.conv(batch["image"])))
        if y.shape[-1] > 2:
            y = y.tanh() * y.tanh()
        return {"scores": self.fc(F.dropout(y.mean((2, 3)), 0.5, self.training)) + batch["prior"]}


def inputs(samples=2, size=6):
    return {"image": torch.randn(samples, 3, size, size), "prior": torch.randn(samples, 2)}


@pytest.fixture(scope="module")
def model():
    return Guarded().eval()


@pytest.fixture(scope="module")
def graph(model):
    return fq.capture(model, (inputs(),))


def kinds_in(graph):
    return [fq.patterns.Op(graph, node).kind for node in graph.graph.nodes]


def test_a_new_trace_keeps_the_guards_and_the_mode(model):
    traced, x = fx.symbolic_trace(fq.capture(model, (inputs(),))), inputs(3)
    torch.testing.assert_close(traced(x), model(x))
    assert not torch.equal(traced.train()(x)["scores"], traced(x)["scores"])
    with pytest.raises(fq.GuardError):
        traced.forward(inputs(size=4))


def test_outside_a_trace_the_forward_is_the_one_that_fx_wrote(graph):
    assert inspect.getsource(type(graph).forward).strip() in graph.code
    assert not hasattr(graph.forward, "__wrapped__")


def test_dynamo_still_takes_a_graph_whole():
    x = torch.randn(2, 3)
    compiled = torch.compile(fq.capture(nn.Sequential(nn.Tanh()), x), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), x.tanh())


def test_a_model_that_is_opaque_as_a_whole_says_so():
    class Deciding(nn.Module):
        def forward(self, x):
            return x if x.sum().item() > 0 else -x

    with pytest.raises(fq.ModelError, match="opaque as a whole"):
        fx.symbolic_trace(fq.capture(Deciding(), torch.ones(2)))


def test_a_graph_is_traced_as_a_child_too(model, graph):
    x = inputs()
    torch.testing.assert_close(fx.symbolic_trace(nn.Sequential(graph))(x), model(x))


@pytest.mark.parametrize(("step", "removed"), [(fuse, "batch_norm"), (remove_dropout, "dropout"), (CSEPass(), "tanh")])
def test_torchs_passes_run_as_they_are(model, graph, step, removed):
    result, x = Pipeline(step, verify=True)(graph), inputs(5)
    assert kinds_in(result).count(removed) == kinds_in(graph).count(removed) - 1
    assert not any(module.training for module in result.modules())
    torch.testing.assert_close(result(x), model(x))


def test_torchs_passes_take_each_others_results(model, graph):
    fused, x = fuse(remove_dropout(fuse(graph))), inputs(3)
    torch.testing.assert_close(fused(x), model(x))
    with pytest.raises(fq.GuardError):
        fused.forward(inputs(size=4))
    halves = fq.capture(Net(lambda _, x: torch.mul(*x.chunk(2, 1))), torch.ones(2, 4))
    assert fuse(fuse(halves))(torch.ones(3, 4)).shape == (3, 2)


def test_common_slices_are_eliminated():
    model, x = Net(lambda _, x: x[:, 1 : x.size(1)] * x[:, 1 : x.size(1)] + x[:, :-1]), torch.randn(2, 4)
    graph = fq.capture(model, x)
    result = Pipeline(CSEPass(), verify=True)(graph)
    assert kinds_in(result).count("getitem") == kinds_in(graph).count("getitem") - 1
    assert "slice" not in kinds_in(result)
    torch.testing.assert_close(result(x), model(x))


def test_a_rebuilt_language_model_still_generates():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=16)).eval()
    tokens = torch.randint(16, (2, 4))
    result = Pipeline(fuse)(fq.capture(model, tokens))
    assert torch.equal(result.generate(tokens, max_new_tokens=3), model.generate(tokens, max_new_tokens=3))
    assert result.config.vocab_size == 16
    result.lm_head.weight.data.zero_()
    assert not result.generate(tokens, max_new_tokens=1)[:, -1].any()


def test_a_pass_that_edits_nothing_still_returns_a_graph_with_code(graph):
    class Reading(fq.passes.Pass):
        def apply(self, model):
            assert model.code == graph.code
            return model

    Reading()(graph)
    result, x = fq.passes.Rewrite([])(fq.capture(nn.Sequential(nn.Tanh()), torch.ones(2, 3))), torch.randn(2, 3)
    torch.testing.assert_close(torch.compile(lambda x: result(x), backend="eager", fullgraph=True)(x), x.tanh())


def test_an_interpreter_runs_on_the_example_and_a_transformer_transforms(graph):
    class TanhToSigmoid(fx.Transformer):
        def call_method(self, target, args, kwargs):
            return super().call_method("sigmoid" if target == "tanh" else target, args, kwargs)

    result = Pipeline(TanhToSigmoid, ShapeProp)(graph)
    first, _ = result.graph.find_nodes(op="call_method", target="sigmoid")
    assert first.meta["tensor_meta"].shape == (2, 4, 4, 4)


@pytest.mark.parametrize("precision", ["w8a8", "fp8_e4m3"])
def test_a_student_is_exported_with_a_dynamic_batch(model, precision):
    student = fq.quantize(model, (inputs(),), [(inputs(16),)], precision, min_snr_db=None)
    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(student, (inputs(),), dynamic_shapes=({"image": batch, "prior": batch},))
    x = inputs(7)
    torch.testing.assert_close(program.module()(x), student(x))
