import copy
import io
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import Net, conv, count, images, norm, quantized, small_resnet, snr, unit
from torch import nn

import fxquant as fq
from fxquant.formats import IntFormat, fake, fake_quantize
from fxquant.formats.float8 import kernels_for
from fxquant.nn import ActivationQuantizer, QuantLayer


def test_fake_quantization_and_its_gradients_by_hand():
    x = torch.tensor([-2.0, -0.3, 0.25, 0.75, 5.0], requires_grad=True)
    scale, zero_point = torch.tensor(0.5, requires_grad=True), torch.tensor(1.0, requires_grad=True)
    y = fake_quantize(x, scale, zero_point, IntFormat(2, signed=False))
    assert y.tolist() == [-0.5, -0.5, 0.0, 1.0, 1.0]  # ties go to even
    y.sum().backward()
    assert x.grad.tolist() == [0, 1, 1, 1, 0]
    assert scale.grad.item() == pytest.approx(-1 + (-1 + 0.6) + (0 - 0.5) + (2 - 1.5) + 2)
    assert zero_point.grad.item() == -1.0


def test_a_range_is_learned():
    quantizer = ActivationQuantizer(IntFormat(4, signed=False))
    quantizer.enabled = True
    x, optimizer = torch.rand(1000) * 5 - 2, torch.optim.Adam(quantizer.parameters(), 0.05)
    for _ in range(200):
        optimizer.zero_grad()
        F.mse_loss(quantizer(x), x).backward()
        optimizer.step()
    assert (quantizer.acts_clip_min.item(), quantizer.acts_clip_max.item()) == pytest.approx((-2, 3), abs=0.35)


def test_layers_stand_under_their_names_and_keep_their_norms():
    model = small_resnet()
    student = quantized(model)
    assert isinstance(student.get_submodule("1.a.0"), QuantLayer)
    assert student.get_submodule("1.a.1") is student.get_submodule("1.a.0").norm
    assert count(student, nn.BatchNorm2d) == 5 and not student.training
    assert torch.equal(student.get_submodule("1.a.0").weight, model[1].a[0].weight)
    endings = {name.rpartition(".")[2] for name, _ in student.named_parameters()}
    assert endings == {"weight", "bias", "acts_clip_min", "acts_clip_max", "wts_scales", "wts_offsets"}


def test_a_reused_activation_gets_a_range_at_each_call():
    model = Net(lambda s, x: s.c(s.relu(s.b(100 * s.relu(s.a(x))))), a=conv(), b=conv(4), c=conv(4), relu=nn.ReLU())
    highs = [m.acts_clip_max.item() for m in quantized(model).modules() if getattr(m, "limits", [1])[0] == 0]
    assert len(highs) == 2 and highs[1] > 10 * highs[0]


@pytest.mark.parametrize("autocast", [False, True])
def test_a_student_trains_in_an_ordinary_loop(autocast):
    student, x, labels = quantized(small_resnet(), precision="w4a8").train(), images(16), torch.randint(10, (16,))
    statistics = student.get_submodule("0.1").running_mean.clone()
    optimizer, losses = torch.optim.Adam(student.parameters(), 3e-3), []
    for _ in range(30):
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            losses.append(F.cross_entropy(student(x), labels))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.8 * losses[0]
    assert all(p.grad.isfinite().all() for p in student.parameters() if p.requires_grad)
    assert (
        student.get_submodule("0.1").weight.grad.any()
        and student.get_submodule("0.0").weight_quantizer.wts_scales.grad.any()
    )
    assert torch.equal(student.get_submodule("0.1").running_mean, statistics)


def layers_with_grids(student):
    for node in student.graph.find_nodes(op="call_module"):
        if isinstance(layer := student.get_submodule(node.target), QuantLayer):
            yield layer, [student.get_submodule(grid.target) for grid in node.args[1:]]


def test_degenerate_channels_stay_finite_and_their_biases_fit():
    model = nn.Sequential(unit(3, 6), conv(6, 4)).eval()
    with torch.no_grad():
        model[0][1].weight[:3] = torch.tensor([0.0, 1e-9, -1.0])
        model[0][1].bias[:2] = 2.0
        model[0][0].weight[3] = 0
        model[0][1].bias[4] = -100
    student = quantized(model)
    assert snr(model, student, images()) > 25
    for layer, grids in layers_with_grids(student):
        integers = layer.integers(*grids)
        assert (integers.scales > 0).all() and integers.scales.isfinite().all() and integers.bias.abs().max() < 2**31
    student.train()(images()).sum().backward()
    assert all(p.grad.isfinite().all() for p in student.parameters() if p.requires_grad)


def pair_sums(codes):
    return codes[:, :-1:2] + codes[:, 1::2]


def test_no_pair_of_codes_can_saturate_even_after_training():
    student = quantized(small_resnet())
    for layer, grids in layers_with_grids(student):
        assert 100 < pair_sums(layer.integers(*grids).codes).abs().max() <= 128
        layer.layer.weight.data.abs_().mul_(3)
        assert pair_sums(layer.integers(*grids).codes).abs().max() == 128


def test_a_student_survives_copies_moves_and_a_state_dict():
    model = nn.Sequential(unit(act=nn.ReLU6), unit(4, 4, nn.Hardswish, groups=4), conv(4), nn.ReLU(), norm(4)).eval()
    student, x = quantized(model), images()
    state, expected = copy.deepcopy(student.state_dict()), student(x)
    torch.testing.assert_close(student.state_dict(), state, rtol=0, atol=0)
    file = io.BytesIO()
    torch.save(state, file)
    other = fq.quantize(model, x, [3 * images(8) + 1])
    assert not torch.equal(other(x), expected)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for twin in (other, copy.deepcopy(student), pickle.loads(pickle.dumps(student))):
        assert torch.equal(twin(x), expected)
    for dtype in (torch.float64, torch.float16, torch.bfloat16):
        result = copy.deepcopy(student).to(dtype)(x.to(dtype))
        assert result.dtype == dtype and (result - expected).norm() < 0.1 * expected.norm()
    assert student.to("meta")(x.to("meta")).shape == expected.shape


def test_only_finite_float_tensors_are_quantized():
    def forward(self, tokens):
        x = self.embed(tokens + tokens % 2)
        scores = self.score(x).masked_fill((tokens == 0)[..., None], -torch.inf)
        return (self.value(x) * (scores + self.score(-x)).softmax(1)).sum(1)

    model = Net(forward, embed=nn.Embedding(12, 8), score=nn.Linear(8, 1), value=nn.Linear(8, 4))
    data = [F.pad(torch.randint(1, 10, (8, 5)), (0, 2)) for _ in range(3)]
    assert snr(model, fq.quantize(model, data[0], data[1:]), data[0]) > 25


def test_a_concat_of_unlike_ranges_keeps_the_small_one():
    model = Net(lambda self, x: torch.cat([1000 * self.a(x), self.b(x).sigmoid()], 1), a=conv(), b=conv())
    student, x = quantized(model), images()
    assert (student(x) - model(x))[:, 4:].abs().mean() < 0.01


@pytest.mark.parametrize(
    "layout", [lambda x: x, lambda x: x.permute(0, 2, 3, 1), lambda x: x[..., ::2], lambda x: x[:0]]
)
def test_the_fused_kernels_equal_plain_torch(layout, monkeypatch):
    source, weights, results = 3 * torch.randn(2, 5, 40, 40), torch.randn(2, 5, 40, 40), []
    for has_kernel in (True, False):
        monkeypatch.setattr(fake, "_has_kernel", lambda *_, answer=has_kernel: answer)
        leaves = [x.requires_grad_() for x in (source.clone(), torch.tensor(0.3), torch.tensor(5.0))]
        y = fake_quantize(layout(leaves[0]), *leaves[1:], IntFormat(4, signed=False))
        results.append([y, *torch.autograd.grad(y, leaves, layout(weights).contiguous())])
    torch.testing.assert_close(results[0][:2], results[1][:2], rtol=0, atol=0)
    torch.testing.assert_close(results[0][2:], results[1][2:], rtol=1e-3, atol=1e-3)


def test_training_and_8_bit_floats_need_no_numba(monkeypatch):
    def run():
        x, student = torch.linspace(-3, 3, 384).view(2, 3, 8, 8), copy.deepcopy(original).train()
        student(x).sum().backward()
        return student.get_submodule("0").weight.grad, fq.quant_max(x, torch.ones(1))[0].view(torch.uint8)

    original = quantized(unit())
    with_numba = run()
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.setitem(sys.modules, "fxquant.formats.cpu_kernels", None)
    kernels_for.cache_clear()
    try:
        torch.testing.assert_close(run(), with_numba)
    finally:
        kernels_for.cache_clear()
