import copy
import tempfile
from pathlib import Path

import pytest
import torch
from helpers import Net, exported
from hypothesis import given, settings
from hypothesis import strategies as st

import fxquant as fq
from fxquant.graph.calls import Call
from fxquant.graph.comparing import Noise
from fxquant.graph.trees import tensors_in
from fxquant.testing import assert_equivalent, networks

precisions = st.sampled_from(["w8a8", "w4a8", "w4a4"])


def assert_follows(student, file, model, inputs):
    """The file is 6 dB nearer to the student than that is to the model, or within 90 dB. Energies admit all zeros."""
    wanted, simulated, found = (tensors_in(Call.of(inputs).dry_run(module)) for module in (model, student, file))
    assert [y.shape for y in found] == [y.shape for y in simulated]
    assert all(y.isfinite().all() for y in (*wanted, *simulated, *found))
    rounding, export = Noise().add(wanted, simulated), Noise().add(simulated, found)
    assert export.noise <= max(rounding.noise * 10**-0.6, export.signal * 1e-9)


def test_following_fails_on_nan_and_passes_on_zeros():
    zeros, nans, x = Net(lambda _, x: x * 0), Net(lambda _, x: x * torch.nan), torch.ones(2)
    assert_follows(zeros, zeros, zeros, x)
    for student, file in [(nans, nans), (nans, zeros), (zeros, nans), (zeros, torch.nn.Identity())]:
        with pytest.raises(AssertionError):
            assert_follows(student, file, zeros, x)


@given(networks(), st.integers(1, 5))
def test_capture_equals_the_model(net, batch):
    graph = fq.capture(net.model, net.inputs)
    assert not fq.opaque_modules(graph)
    assert_equivalent(net.model, graph, net.batches(1, batch)[0])


@given(networks(), st.integers(1, 5))
def test_folding_equals_the_model(net, batch):
    folded = fq.fold_batchnorm(net.model, net.inputs)
    assert_equivalent(net.model, folded, net.batches(1, batch)[0])
    assert all("also feeds" in reason for _, reason in fq.refusals(folded))


@settings(max_examples=settings().max_examples * 2 // 3)
@given(networks(), precisions)
def test_a_student_with_its_quantizers_off_equals_the_model(net, precision):
    student = fq.quantize(net.model, net.inputs, net.batches(2), precision)
    with fq.quantizers_off(student):
        assert_equivalent(net.model, student, tuple(3 * x for x in net.batches(1, seed=2)[0]))


@settings(max_examples=settings().max_examples // 3)
@given(networks(), precisions)
def test_the_exported_file_equals_the_student(net, precision):
    student = fq.quantize(net.model, net.inputs, net.batches(2), precision)
    (inputs,) = net.batches(1, 64, seed=2)
    with tempfile.TemporaryDirectory() as folder:
        file = exported(student, net.inputs, Path(folder))
        assert_follows(student, file, net.model, inputs)


@settings(max_examples=settings().max_examples * 2 // 5)
@given(networks(max_channels=8), precisions, st.sampled_from(["onnxruntime", "openvino"]))
def test_torchscript_and_a_checkpoint_equal_the_student(net, precision, target):
    student = fq.quantize(net.model, net.inputs, net.batches(2), precision, target)
    (inputs,) = net.batches(1, 64, seed=2)
    with tempfile.TemporaryDirectory() as folder:
        file = torch.jit.load(fq.export_torchscript(student, net.inputs, Path(folder, "model.pt")))
        loaded = fq.load(net.model, net.inputs, fq.save(student, Path(folder, "student")))
    assert_follows(student, file, net.model, inputs)
    assert_equivalent(student, loaded, inputs, tolerance=0)


@settings(max_examples=settings().max_examples // 2)
@given(networks(), st.booleans())
def test_the_callers_model_is_unchanged(net, training):
    model = net.model.train(training)
    before, inputs = copy.deepcopy(model), copy.deepcopy(net.inputs)
    fq.fold_batchnorm(model, net.inputs)
    fq.report(model, fq.quantize(model, net.inputs, net.batches(2)), net.batches(1))
    torch.testing.assert_close((model.state_dict(), net.inputs), (before.state_dict(), inputs), rtol=0, atol=0)
    for used, kept in zip(model.modules(), before.modules(), strict=True):
        assert (used.training, vars(used).keys(), repr(used)) == (training, vars(kept).keys(), repr(kept))
        assert not used._forward_hooks and all(p.requires_grad and p.grad is None for p in used.parameters())
