import pytest
import torch
from helpers import conv, images, quantized, snr, unit
from torch import nn

import fxquant as fq


def test_what_was_learned_is_folded_in_with_the_last_weights_statistics_and_changes_no_code():
    model = nn.Sequential(unit(3, 8), unit(8, 8), conv(8)).eval()
    model[1][1].weight.data[0] *= -1
    student, x = quantized(model, overrides={"*": "w3a16"}, min_snr_db=None), images(64)
    layer, names, start = student.get_submodule("1.0"), list(student.state_dict()), student(x)
    with fq.nn.live_norms(student):
        optimizer = torch.optim.Adam(student.parameters(), 0.02)
        for _ in range(5):
            student.train()(x).square().mean().backward()
            optimizer.step()
        expected, codes = student(x), layer.integers(None).codes
    torch.testing.assert_close(student.eval()(x), expected, atol=5e-3, rtol=0)
    assert torch.equal(layer.integers(None).codes, codes) and (expected - start).abs().max() > 0.1
    assert list(student.state_dict()) == names and layer.norm.weight.requires_grad


def test_in_train_mode_a_batch_gets_the_statistics_of_the_float_model():
    model, x = unit(act=nn.Identity), images(16)
    student = quantized(model, precision="w8a16")
    with fq.nn.live_norms(student):
        assert snr(model.train(), student.train(), x / 2) > 30
    with pytest.raises(fq.ModelError, match="no quantized layer has a frozen BatchNorm"), fq.nn.live_norms(model):
        pass


def test_nothing_is_written_while_norms_are_live(tmp_path):
    student, x = quantized(unit()), images()
    with fq.nn.live_norms(student):
        with pytest.raises(fq.ModelError, match="inside `live_norms`"):
            fq.export_onnx(student, x, tmp_path / "model.onnx", verify=False)
        with pytest.raises(fq.ModelError, match="inside `live_norms`"):
            fq.save(student, tmp_path / "model.safetensors")
    assert not list(tmp_path.iterdir())
