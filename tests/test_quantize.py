import copy
import itertools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import Net, batches, conv, count, exported, images, quantized, small_resnet, snr, unit
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fxquant as fq
from fxquant.nn import QuantLayer
from fxquant.running import source


def precisions(student):
    return {name: str(module.precision) for name, module in student.named_modules() if isinstance(module, QuantLayer)}


def test_the_model_and_the_random_state_are_left_alone():
    model = nn.Sequential(small_resnet(), nn.Dropout()).train()
    model[0][1].eval()
    before, x, data = copy.deepcopy(model), images(), images(32)
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    student = fq.quantize(model, x, DataLoader(TensorDataset(data), 8, shuffle=True))
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    assert (np.random.get_state()[1] == states[2]).all()
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert snr(before.eval(), student, x) > 25
    assert not {p.data_ptr() for p in model.parameters()} & {p.data_ptr() for p in student.parameters()}


def reused_buffer(x):
    buffer = torch.empty_like(x[:8])
    return (buffer.copy_(part) for part in x.split(8))


FORMS = {
    "one_tensor": lambda x: x,
    "generator": lambda x: iter(x.split(5)),
    "single_samples": lambda x: x.split(1),
    "labels": lambda x: DataLoader(TensorDataset(x, torch.zeros(len(x))), 8),
    "dicts": lambda x: [{"input": part, "label": 0} for part in x.split(8)],
    "doubles": lambda x: [x.double(), x[:0]],
    "reused_buffer": reused_buffer,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_form_of_the_data_does_not_matter(form):
    model, x = nn.Sequential(unit(), conv(4)).eval(), images(32)
    assert torch.equal(fq.quantize(model, x[:2], form(x))(x), fq.quantize(model, x[:2], x.split(16))(x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_does_not_matter(mode):
    with mode():
        model = small_resnet()
        student = quantized(model)
    assert not fq.opaque_modules(student) and student(images()).requires_grad


def test_first_and_last_layers_stay_at_8_bits_and_a_later_override_wins():
    model = small_resnet()
    found = precisions(quantized(model, precision="w4a4"))
    assert [found.pop("0.0"), found.pop("6"), set(found.values())] == ["w8a8", "w8a8", {"w4a4"}]
    student = quantized(model, overrides={nn.Conv2d: "w6a8", "3.*": "w3a16", "1": "w2a8", "1.b.0": "float"})
    assert precisions(student) == {"0.0": "w6a8", "1.a.0": "w2a8", "3.a.0": "w3a16", "3.b.0": "w3a16", "6": "w8a8"}
    assert ("1.b.0", "an override keeps it float") in fq.refusals(student)


def test_more_bits_give_less_error():
    model, x, data = small_resnet(), images(32), batches()
    ratios = [snr(model, fq.quantize(model, x[:2], data, name), x) for name in ("w2a4", "w4a8", "w8a8", "w8a16")]
    assert ratios == sorted(ratios)


def with_value(value):
    x = images(8)
    x[3, 0, 0, 0] = value
    return [images(8), x]


BAD = {
    "data is empty": {"data": []},
    "already used up": {"data": iter(())},
    "hold no samples": {"data": [images(0)]},
    "not a float": {"data": 1.5},
    "not a str": {"data": "images/"},
    "a 3-D tensor, not a 4-D": {"data": [images()[0]]},
    "a ndarray": {"data": [images().numpy()]},
    "torch.uint8": {"data": [images().byte()]},
    r"batch 1, of shapes \[\[2, 5, 8, 8\]\]": {"data": [images(), images(channels=5)]},
    "no input 0": {"data": [{"picture": images()}]},
    "batch 1 holds NaN": {"data": with_value(torch.nan)},
    "batch 1 holds NaN or Inf": {"data": with_value(-torch.inf)},
    "example_inputs holds NaN": {"example_inputs": with_value(torch.nan)[1]},
    "holds no tensor": {"example_inputs": None},
    "does not run on example_inputs": {"example_inputs": images(channels=5), "data": [images(channels=5)]},
    "unknown precision 'int8'": {"precision": "int8"},
    "unknown precision 'w9a8'": {"precision": "w9a8"},
    "unknown target 'tpu'": {"target": "tpu"},
    "unknown effort": {"effort": "max"},
    r"nearest names are \['1.a.0'": {"overrides": {"1.a.o": "float"}},
    "matches no conv": {"overrides": {nn.Conv3d: "float"}},
    "nothing to quantize": {"model": nn.Sequential(nn.ReLU())},
    "an override keeps it float": {"overrides": {"*": "float"}},
    "must be a torch.nn.Module": {"model": torch.relu},
}


@pytest.mark.parametrize(("cause", "change"), BAD.items(), ids=BAD)
def test_bad_input_names_its_cause(cause, change):
    with pytest.raises(fq.Error, match=cause):
        fq.quantize(**({"model": small_resnet(), "example_inputs": images(), "data": batches()} | change))


def test_bad_models_are_refused_before_any_data_is_read():
    model, data = small_resnet(), iter(batches())
    with pytest.raises(fq.ModelError, match="already quantized"):
        fq.quantize(quantized(model), images(), data)
    model[1].a[1].running_var[0] = torch.inf
    with pytest.raises(fq.ModelError, match=r"`1.a.1.running_var` holds NaN or Inf"):
        fq.quantize(model, images(), data)
    assert len(list(data)) == 4


def test_an_activation_that_overflows_is_named():
    model = Net(lambda self, x: self.conv(x.log()), conv=conv())
    with pytest.raises(fq.DataError, match="`log` gives NaN or Inf"):
        quantized(model)


def test_endless_data_is_refused(monkeypatch):
    monkeypatch.setattr(source, "MOST_BATCHES", 50)
    with pytest.raises(fq.DataError, match="may never end"):
        fq.quantize(unit(), images(), itertools.repeat(images()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_float_types(dtype, tmp_path):
    model, x = small_resnet().to(dtype), images(8).to(dtype)
    student = fq.quantize(model, x, batches())
    assert student(x).dtype == dtype and snr(model, student, x) > 25
    assert snr(model, fq.fold_batchnorm(model, x), x) > 35
    file = exported(student, x, tmp_path)
    assert snr(model, Net(lambda _, x: file(x.float() if dtype == torch.bfloat16 else x)), x) > 25


@pytest.fixture
def process_group(tmp_path):
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("wrap", [nn.DataParallel, nn.parallel.DistributedDataParallel, torch.compile])
def test_wrappers_are_seen_through(wrap, process_group):
    model = small_resnet()
    student = quantized(wrap(model))
    assert "1.a.0" in precisions(student) and snr(model, student, images()) > 25


def test_a_student_trains_under_ddp(process_group):
    student = quantized(Net(lambda self, x: self.body(x), body=unit(act=nn.SiLU), unused=conv()))
    wrapped = nn.parallel.DistributedDataParallel(student.train())
    for _ in range(2):  # the second step fails if any parameter went unused
        wrapped(images()).sum().backward()
    assert student.body[0].weight.grad.any()


def test_layers_inside_an_opaque_module_are_quantized_and_an_unreached_one_is_reported():
    def forward(self, x):
        return self.never(x) if x.isnan().any() else self.left(x) if x.sum() > 0 else self.right(x)

    model = Net(forward, left=unit(), right=conv(), never=conv())
    student = fq.quantize(model, images(), [images(8) + 2, images(8) - 2])
    assert count(student, QuantLayer) == 2
    assert all(20 < snr(model, student, x) < 60 for x in (images() + 2, images() - 2))
    assert "never" in dict(fq.report(model, student, batches()).left_float)


def test_a_bare_layer_is_a_model():
    model, x = nn.Linear(6, 3), torch.randn(64, 6)
    assert 25 < snr(model, fq.quantize(model, x[:1], [x]), x) < 60


@pytest.mark.parametrize("prepare", [fq.capture, fq.fold_batchnorm, lambda model, _: torch.fx.symbolic_trace(model)])
def test_a_graph_is_a_model_too(prepare):
    model = small_resnet()
    student = quantized(prepare(model, images()))
    assert count(student, QuantLayer) == 6 and not fq.opaque_modules(student)
    assert snr(model, student, images(3)) > 25


def test_a_graph_with_opaque_parts_is_a_model_too():
    gate = Net(lambda self, x: self.unit(x) * (1 if x.sum() > 0 else 2), unit=unit())
    for model in (gate, nn.Sequential(unit(3, 3), gate).eval()):
        student = quantized(fq.fold_batchnorm(model, images()))
        assert all(20 < snr(model, student, x) < 70 for x in (images() + 0.5, images() - 0.5))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_submodule_stays_float_and_is_reported():
    model = nn.Sequential(unit(), torch.jit.script(unit(4, 4)), conv(4)).eval()
    student = quantized(model)
    assert count(student, QuantLayer) == 2 and snr(model, student, images(3)) > 25
    assert "1" in dict(fq.report(model, student, batches()).left_float)


def test_a_model_whose_output_has_no_gradient(tmp_path):
    model, x = Net(lambda self, x: self.body(x).argmax(1), body=nn.Sequential(unit(), conv(4))), images(8)
    student = quantized(model)
    assert (student(x) == model(x)).float().mean() > 0.9
    assert (exported(student, x, tmp_path)(x)[0] == student(x)).float().mean() > 0.99
