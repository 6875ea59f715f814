"""A student in eval mode keeps its rounded weights between calls, and never uses them once they are stale."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from helpers import conv, images, quantized, unit
from torch import nn
from torch.nn.utils import parametrize, prune

import fxquant as fq
from fxquant.graph.state import isolated
from fxquant.internals.patching import patched
from fxquant.internals.torch import lazy_clone
from fxquant.nn import caching


@pytest.fixture(scope="module")
def made():
    torch.manual_seed(0)
    model = nn.Sequential(unit(3, 4, nn.Hardswish), unit(4, 4, nn.ReLU6), conv(4, 4)).eval()
    return model, quantized(model)


@pytest.fixture
def student(made):
    return copy.deepcopy(made[1]).eval()


def cached(student, x):
    with torch.no_grad():
        return student(x)


def plain(student, x):
    """With gradients, nothing is cached."""
    with torch.enable_grad():
        return student(x).detach()


def roundings_in(student, x):
    count = 0
    weights = fq.nn.QuantLayer.weights

    def counting(*arguments):
        nonlocal count
        count += 1
        return weights(*arguments)

    with patched(fq.nn.QuantLayer, "weights", counting):
        cached(student, x)
    return count


def layer_of(student):
    return student.get_submodule("1.0")


def input_range_of(student):
    return next(module for module in student.modules() if type(module) is fq.nn.ActivationQuantizer)


def step(student, **options):
    student(images()).square().sum().backward()
    torch.optim.Adam(student.parameters(), 0.1, **options).step()


def write_then_clone(student):
    """A lazy clone puts back the mark that the write has removed."""
    layer_of(student).weight.data.neg_()
    lazy_clone(layer_of(student).weight.detach())


def halved(student):
    return {name: x / 2 if name.endswith("layer.weight") else x for name, x in student.state_dict().items()}


class Negated(nn.Module):
    def forward(self, weight):
        return -weight


EDITS = {
    "optimizer": step,
    "fused optimizer": lambda student: step(student, fused=True),
    "data in place": lambda student: layer_of(student).weight.data[0].neg_(),
    "data replaced": lambda student: setattr(layer_of(student).weight, "data", -layer_of(student).weight.data),
    "data transposed": lambda student: setattr(layer_of(student).weight, "data", layer_of(student).weight.data.mT),
    "numpy": lambda student: layer_of(student).weight.detach().numpy().fill(0.1),
    "lazy clone": write_then_clone,
    "state": lambda student: student.load_state_dict(halved(student)),
    "state assigned": lambda student: student.load_state_dict(halved(student), assign=True),
    "half and back": lambda student: student.bfloat16().float(),
    "statistics": lambda student: layer_of(student).norm.running_var.data.mul_(4),
    "epsilon": lambda student: setattr(layer_of(student).norm, "eps", 3.0),
    "range": lambda student: input_range_of(student).acts_clip_max.data.div_(3),
    "limits": lambda student: setattr(input_range_of(student), "limits", (-0.3, 0.3)),
    "range off": lambda student: setattr(input_range_of(student), "enabled", False),
    "shift": lambda student: layer_of(student).shift_outputs(torch.ones(4)),
    "pruning": lambda student: prune.l1_unstructured(layer_of(student).layer, "weight", 0.5),
    "parametrization": lambda student: parametrize.register_parametrization(
        layer_of(student).layer, "weight", Negated()
    ),
    "hook": lambda student: layer_of(student).weight_quantizer.register_forward_hook(lambda _, __, y: (-y[0], y[1])),
}


@pytest.mark.parametrize("edit", EDITS)
def test_no_edit_leaves_the_cache_stale(student, edit):
    x = images()
    before = cached(student, x)
    assert torch.equal(before, plain(student, x)) and roundings_in(student, x) == 0
    EDITS[edit](student)
    assert torch.equal(cached(student, x), plain(student, x)) and not torch.equal(cached(student, x), before)


@pytest.mark.parametrize("kind", ["array of the tensor", "tensor of an array", "shared"])
def test_memory_that_others_can_write_to_is_compared(student, kind):
    weight, x = layer_of(student).weight, images()
    if kind == "shared":
        weight.share_memory_()
    array = weight.detach().numpy()
    if kind == "tensor of an array":
        weight.data = torch.from_numpy(array := array.copy())
    before = cached(student, x)
    assert roundings_in(student, x) == 0
    np.negative(array, out=array)
    assert torch.equal(cached(student, x), plain(student, x)) and not torch.equal(cached(student, x), before)


def test_an_average_of_weights_follows_its_updates(student):
    average, x = torch.optim.swa_utils.AveragedModel(student).eval(), images()
    for _ in range(3):
        cached(average, x)
        step(student)
        average.update_parameters(student)
        assert torch.equal(cached(average, x), plain(average, x))


def test_the_cache_moves_no_memory_and_is_never_copied_or_kept(student):
    x, weight = images(), layer_of(student).weight
    gc.collect()
    address, size, spent = weight.data_ptr(), len(pickle.dumps(layer_of(student))), caching.BUDGET.spent
    cached(student, x)
    assert caching.BUDGET.spent > spent and len(pickle.dumps(layer_of(student))) == size
    assert roundings_in(copy.deepcopy(student), x) == 4 and weight.data_ptr() == address
    other = copy.deepcopy(student)
    cached(other, x)
    alive = weakref.ref(layer_of(other).weight)
    del other
    gc.collect()
    assert alive() is None


def test_weights_are_not_cached_in_jobs_in_train_mode_or_past_the_budget(student, monkeypatch):
    x = images()
    with isolated():
        assert roundings_in(student, x) == roundings_in(student, x) == 4
    assert roundings_in(student.train(), x) == roundings_in(student, x) == 4
    monkeypatch.setattr(caching, "MOST_CACHED_BYTES", 0)
    assert roundings_in(student.eval(), x) == roundings_in(student, x) == 4


@pytest.mark.slow
def test_tracers_and_transforms_see_the_weights_and_not_the_cache(student):
    x = images()
    cached(student, x)
    with torch.no_grad():
        compiled = torch.compile(student, backend="eager", fullgraph=True)
        program = torch.export.export(student, (x,)).module()
        compiled(x)
        layer_of(student).weight.neg_()
        assert torch.equal(compiled(x), plain(student, x)) and torch.equal(program(x), plain(student, x))
        negated = {"1.0.layer.weight": -layer_of(student).weight}
        assert not torch.equal(torch.func.functional_call(student, negated, x), cached(student, x))


def test_inference_mode_fills_the_cache_and_leaves_the_student_trainable(student):
    x = images()
    with torch.inference_mode():
        y = student(x)
    assert roundings_in(student, x) == 0 and torch.equal(y, plain(student, x)) and x.untyped_storage().resizable()
    step(student)
    assert layer_of(student).weight.grad.any()
