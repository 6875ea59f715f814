"""What users do to a model before they train it holds for its student too."""

import copy
import functools

import pytest
import torch
from helpers import Net, Residual, batches, conv, images, snr, unit
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

import fxquant as fq


def train(student, x, steps=5):
    optimizer = torch.optim.AdamW(student.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        student.train()(x).square().mean().backward()
        optimizer.step()
    return student.eval()


def test_a_frozen_backbone_gives_the_same_features_after_training():
    backbone = nn.Sequential(unit(3, 4), Residual(4), nn.AdaptiveAvgPool2d(2))
    nn.utils.parametrizations.weight_norm(backbone[0][0])
    model = nn.Sequential(backbone.requires_grad_(False), unit(4, 4), conv(4)).eval()
    student, x = fq.quantize(model, images(), batches()), images(8)
    features = []
    student.get_submodule("1.0").register_forward_pre_hook(lambda _, args: features.append(args[0]))
    fq.nn.live_norms(student)
    before = student(x)
    assert not torch.equal(train(student, x)(x), before) and torch.equal(features[0], features[-1])
    assert student.get_parameter("2.weight_quantizer.wts_scales").grad.any()
    assert sum(x.requires_grad for name, x in student.named_parameters() if name.endswith("acts_clip_max")) == 2


class Mask(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.register_buffer("mask", mask)

    def forward(self, weight):
        return weight * self.mask


def two_of_four(layer, how):
    fours = layer.weight.detach().movedim(1, -1).reshape(-1, 4)
    mask = torch.zeros_like(fours).scatter(1, fours.abs().topk(2).indices, 1)
    mask = mask.view(layer.weight.movedim(1, -1).shape).movedim(-1, 1)
    if how == "parametrized":
        parametrize.register_parametrization(layer, "weight", Mask(mask))
    else:
        prune.custom_from_mask(layer, "weight", mask)
    if how == "permanent":
        prune.remove(layer, "weight")
    return mask


@pytest.mark.parametrize(
    ("how", "precision", "options"),
    [("hook", "w8a8", {}), ("parametrized", "w4g4", {}), ("permanent", "w3a8", {"effort": "thorough", "steps": 3})],
)
def test_pruned_weights_stay_zero(how, precision, options, tmp_path):
    model, data, x = nn.Sequential(unit(3, 8), unit(8, 8), conv(8)).eval(), batches(), images(8)
    mask = two_of_four(model[1][0], how)
    student = fq.quantize(model, x, data, overrides={"1.0": precision}, min_snr_db=None)
    student = fq.distill(model, student, data, **options)
    loaded = fq.load(model, x, fq.save(student, tmp_path / "student.safetensors"))
    fq.nn.live_norms(loaded)
    for each in (student, train(loaded, x)):
        filters, _ = each.get_submodule("1.0").weights()
        assert not filters[mask == 0].any() and filters[mask == 1].count_nonzero() > mask.sum() / 2
    assert not loaded.get_parameter("1.0.layer.weight")[mask == 0].any()


@pytest.mark.parametrize(("solver", "decibels"), [("ridge", 8.3), ("annealing", 11.8)])
def test_a_solver_makes_up_for_its_errors_with_the_weights_that_are_left(solver, decibels):
    """Zeroing the pruned codes after an ordinary solve gains 2 to 3 dB less."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 32)).eval()
    two_of_four(model[0], "permanent")
    x = torch.randn(512, 6) @ torch.randn(6, 64) + 0.1 * torch.randn(512, 64)
    nearest, solved = (
        fq.quantize(model, x, x, overrides={"0": "w4a16"}, solver=each, min_snr_db=None) for each in ("nearest", solver)
    )
    assert snr(model, solved, x) > snr(model, nearest, x) + decibels


@pytest.mark.parametrize("is_pruned", [True, False])
def test_only_a_pruned_embedding_keeps_its_zeros(is_pruned):
    model = nn.Sequential(nn.Embedding(64, 64, padding_idx=0), nn.Linear(64, 4)).eval()
    prune.random_unstructured(model[0], "weight", 0.5 if is_pruned else 4)
    tokens = torch.arange(1, 64)[:, None]
    student = fq.quantize(model, tokens, tokens, min_snr_db=None)
    student(tokens).square().sum().backward()
    torch.optim.Adam(student.parameters()).step()
    assert torch.equal(student.get_parameter("0.weight") == 0, model[0].weight == 0) == is_pruned


def test_a_layer_that_starts_at_zero_is_not_taken_for_pruned():
    model, x = Net(lambda self, x: self.a(x) + self.b(x), a=conv(), b=conv()), images(8)
    prune.l1_unstructured(model.a, "weight", 0.5)
    nn.init.zeros_(model.b.weight)
    assert train(fq.quantize(model, x, x), x).get_parameter("b.layer.weight").all()


def test_a_recurrent_student_is_averaged_with_its_buffers_and_keeps_its_zeros():
    model, x = Net(lambda self, x: self.cell(x)[0], cell=nn.LSTM(32, 32)), torch.randn(4, 16, 32)
    model.cell.weight_ih_l0.data[:, ::2] = 0
    student = train(fq.quantize(model, x, [x], min_snr_db=None), x, 1)
    average = torch.optim.swa_utils.AveragedModel(student, use_buffers=True)
    for _ in range(2):
        average.update_parameters(student)
    assert torch.equal(average(x), student(x)) and not average.module.cell.weights()["weight_ih_l0"][:, ::2].any()


def saved_for_backward(student, x):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        student.train()(x)
    return sum(sizes)


def block_by_block(call):
    def forward(blocks, x):
        for block in blocks:
            x = call(block, x)
        return x

    return forward


@pytest.mark.parametrize(
    "run",
    [
        block_by_block(functools.partial(checkpoint, use_reentrant=False)),
        block_by_block(functools.partial(checkpoint, use_reentrant=True)),
        block_by_block(lambda block, x: checkpoint(block, x, use_reentrant=False) if block.training else block(x)),
        lambda blocks, x: checkpoint(
            block_by_block(functools.partial(checkpoint, use_reentrant=False)), blocks, x, use_reentrant=False
        ),
    ],
    ids=["plain", "reentrant", "only in train mode", "nested"],
)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_gradient_checkpoints_keep_fewer_activations_and_give_the_same_gradients(run, tmp_path):
    blocks = nn.Sequential(*(nn.Sequential(conv(4, 16, 1), nn.GELU(), nn.Dropout(), conv(16, 4, 1)) for _ in range(2)))
    parts, x = {"stem": conv(), "blocks": blocks}, images(8)
    plain = fq.quantize(Net(lambda self, x: self.blocks(self.stem(x)), **parts), x, x, min_snr_db=None)
    model = Net(lambda self, x: run(self.blocks, self.stem(x)), **parts)
    student = fq.quantize(model, x, x, min_snr_db=None)
    student = copy.deepcopy(fq.load(model, x, fq.save(student, tmp_path / "student.safetensors")))
    assert not fq.graph.opaque_modules(student) and saved_for_backward(student, x) < saved_for_backward(plain, x) / 2
    for each in (plain, student):
        torch.manual_seed(0)
        each(x).square().sum().backward()
    torch.testing.assert_close(*([x.grad for x in each.parameters() if x.requires_grad] for each in (plain, student)))
