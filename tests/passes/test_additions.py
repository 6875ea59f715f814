"""Passes that are written as one would edit an ordinary module."""

import pytest
import torch
from text_models import llama, token_batches
from torch import nn
from torch.nn.utils import parametrizations, prune

import fxquant as fq
from fxquant.passes import Pipeline

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.AccuracyWarning")


def subject():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).eval(), torch.randn(64, 8)


def add_dropout_and_norm(graph):
    graph.set_submodule("1", nn.Sequential(nn.Dropout(), nn.BatchNorm1d(16), nn.ReLU()))


def mask(graph):
    prune.l1_unstructured(graph.get_submodule("2"), "weight", 0.5)


def parametrize(graph):
    parametrizations.weight_norm(graph.get_submodule("2"))


def split(graph):
    graph.set_submodule("2", nn.Sequential(nn.Linear(16, 6), nn.Sequential(nn.Linear(6, 4))))


def test_modules_that_a_pass_makes_are_put_in_eval_mode():
    model, x = subject()
    graph = Pipeline(add_dropout_and_norm)(fq.capture(model, x))
    assert not any(module.training for module in graph.modules())


@pytest.mark.parametrize(
    ("step", "layers"),
    [(add_dropout_and_norm, ["0", "2"]), (mask, ["0", "2"]), (parametrize, ["0", "2"]), (split, ["0", "2.0", "2.1.0"])],
)
def test_every_layer_is_quantized_and_the_student_loads(step, layers, tmp_path):
    model, x = subject()
    student = fq.quantize(model, x, x, passes=[step], solver="nearest", min_snr_db=None)
    assert [row.name for row in fq.report(model, student, x).layers] == layers
    fq.save(student, tmp_path / "student.safetensors")
    assert torch.equal(fq.load(model, x, tmp_path / "student.safetensors")(x), student(x))
    if step is mask:
        assert (student.get_submodule("2").weight == 0).sum() >= 32


def test_a_language_model_generates_with_a_sequential_in_a_layers_place():
    def append_a_layer(graph):
        path = "model.layers.0.mlp.down_proj"
        graph.set_submodule(path, nn.Sequential(graph.get_submodule(path), nn.Linear(32, 32)))

    (example,) = token_batches(1)
    student = fq.quantize(llama(), example, None, "w8g16", passes=[append_a_layer])
    assert isinstance(student.get_submodule("model.layers.0.mlp.down_proj.1"), fq.nn.QuantLayer)
    assert student.generate(example["input_ids"][:1], max_new_tokens=1).shape == (1, 13)


@pytest.mark.parametrize(
    ("edit", "name"),
    [
        (lambda model: model[2].weight.data[0].zero_(), "2.weight"),
        (lambda model: model.add_module("1", nn.Tanh()), "1"),
    ],
)
def test_a_pass_that_edits_the_model_in_place_of_its_graph_is_refused(edit, name):
    model, x = subject()
    with pytest.raises(fq.PassError, match=f"changed `{name}` of your model"):
        fq.quantize(model, x, x, passes=[lambda graph: edit(model)])
