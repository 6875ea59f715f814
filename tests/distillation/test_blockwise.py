import copy
import gc
import tempfile

import pytest
import torch
import torch.nn.functional as F
from helpers import Net, batches, conv, small_resnet, snr, unit
from text_models import llama, token_batches
from torch import nn

import fxquant as fq
from fxquant.graph.trees import tensors_in
from fxquant.passes import Distill, Repair


def calibrated(model, data, precision="w3a8"):
    return fq.recipe(data, precision).without(Distill, Repair)(fq.capture(model, data[0]))


@pytest.fixture(scope="module")
def subject():
    torch.manual_seed(0)
    model, data = small_resnet(), batches(2, size=4)
    return model, calibrated(model, data), data


def joined(block, side):
    return torch.cat([pair[side] for pair in block.batches])


def test_a_loop_of_ones_own_trains_the_student(subject):
    model, student, data = copy.deepcopy(subject)
    x, names = torch.cat(data), []
    before, expected, given = snr(model, student, x), model(x), x
    for block in fq.blocks(model, student, data):
        names.append(block.name)
        assert torch.equal(joined(block, 0), given)
        optimizer = torch.optim.Adam(block.module.train().parameters(), 1e-3)
        for _ in range(10):
            optimizer.zero_grad()
            F.mse_loss(block.module(joined(block, 0)), joined(block, 1)).backward()
            optimizer.step()
        given = block.module(joined(block, 0))
    assert names == ["0.0..1.b.0", "3", "6"] and not any(module.training for module in student.modules())
    assert torch.equal(given, student(x)) and snr(model, student, x) > before + 2
    torch.testing.assert_close(joined(block, 1), expected)
    assert torch.equal(model(x), expected)


def test_targets_are_the_models_even_if_the_student_is_ruined(subject):
    model, student, data = copy.deepcopy(subject)
    student.get_submodule("1.b.0").weight.data.normal_()
    *_, last = fq.blocks(model, student, data)
    torch.testing.assert_close(joined(last, 1), model(torch.cat(data)))


def test_the_loop_keeps_its_own_random_numbers_and_gradients(subject):
    torch.manual_seed(1)
    drawn = [(torch.rand(()), torch.is_grad_enabled()) for _ in fq.blocks(*subject)]
    torch.manual_seed(1)
    assert drawn == [(torch.rand(()), True) for _ in range(3)]


def test_files_last_only_as_long_as_a_block_does(subject, monkeypatch):
    files, make = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: files.append(make(**options)) or files[-1])
    gc.disable()  # They must not wait for the collector.
    try:
        block = next(fq.blocks(*subject, memory=0))
        assert [file.closed for file in files].count(False) == 1 < len(files)
        assert torch.equal(joined(block, 0), torch.cat(subject[2]))
        del block
        assert all(file.closed for file in files)
    finally:
        gc.enable()


def opaque():
    return Net(lambda self, x: self.body(x) * (1 if x.isfinite().all() else 0), body=nn.Sequential(unit(), conv(4)))


def writes_through_a_view():
    def forward(self, x):
        y = self.a(x)
        half = y[:, :2]
        z = self.b(y.clone())
        z = self.c(z)
        half.mul_(2)
        return self.d(y) + z

    return Net(forward, a=conv(), b=unit(4), c=conv(4), d=conv(4))


@pytest.mark.parametrize(
    ("build", "data", "chosen"),
    [
        (opaque, lambda: batches(2, size=4), ()),
        (writes_through_a_view, lambda: batches(2, size=4), ["b"]),
    ],
    ids=["opaque", "in place"],
)
def test_in_float_each_block_turns_its_inputs_into_its_targets(build, data, chosen):
    model, data = build(), data()
    student, held = calibrated(model, data, "w8a16"), set()
    for block in fq.blocks(model, student, data, blocks=chosen):
        inputs, targets = block.batches[0]
        held.update(block.module.modules())
        with fq.quantizers_off(student):
            results = block.module(inputs), block.module(*inputs) if isinstance(inputs, tuple) else block.module(inputs)
        assert torch.equal(*(tensors_in(result)[0] for result in results))
        torch.testing.assert_close(results[0], targets, rtol=0.2, atol=0.2)
    assert held >= {module for module in student.modules() if isinstance(module, fq.nn.QuantLayer)}


@pytest.mark.parametrize("use_cache", [False, True])
def test_a_transformers_blocks_map_one_hidden_state_to_the_next(use_cache):
    model, data = llama(tie_word_embeddings=False), token_batches(1, use_cache=use_cache)
    student = fq.quantize(model, data[0], None, "w8g16")
    _, mlp, head = found = list(fq.blocks(model, student, data))
    assert [block.name for block in found] == ["model.layers.0.self_attn", "model.layers.0.mlp", "lm_head"]
    assert joined(mlp, 0).shape == joined(mlp, 1).shape == (16, 12, 32)
    torch.testing.assert_close(joined(head, 1), model(**data[0]).logits)
    for block in found:
        inputs, target = block.batches[0]
        torch.testing.assert_close(block.module(inputs), target, rtol=0.2, atol=0.2)


def test_a_student_with_nothing_to_train_gets_a_warning(subject):
    model, student, data = copy.deepcopy(subject)
    with pytest.warns(UserWarning, match="no parameter of the student requires a gradient"):
        fq.blocks(model, student.requires_grad_(False), data)


def test_bad_arguments_are_named(subject):
    model, student, data = subject
    with pytest.raises(fq.ModelError, match="not a student"):
        fq.blocks(model, model, data)
    with pytest.raises(fq.ModelError, match="not made from this model"):
        next(fq.blocks(small_resnet(4), student, data))
    with pytest.raises(fq.DataError, match="takes the 1 inputs"):
        next(fq.blocks(*subject)).module(*data)
