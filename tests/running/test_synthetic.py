import pytest
import torch
from helpers import Net, Pair, conv, images, small_resnet, snr, unit
from torch import nn

import fxquant as fq
from fxquant.running.synthetic import synthetic_data


def remembering(model, *inputs):
    for norm in (each for each in model.modules() if hasattr(each, "running_var")):
        norm.momentum = 1.0
    model.train()(*inputs)
    return model.eval()


def table_net():
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))


@pytest.mark.parametrize(
    ("build", "draw"),
    [(small_resnet, lambda: 128 + 40 * images(64).clamp(-3, 3)), (table_net, lambda: 0.01 * torch.randn(256, 6))],
)
def test_norms_alone_give_ranges_that_suit_the_real_inputs(build, draw):
    model, x = build(), draw()
    model = remembering(model, x)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    assert snr(model, fq.quantize(model, torch.zeros_like(x[:1]), None), draw()) > 25
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


def test_nothing_of_the_example_is_in_the_inputs_and_no_mode_stops_the_gradients():
    model, made = remembering(Net(lambda self, x: self.a(x).view(len(x), -1), a=unit()), images(32)), []
    for example in (images(1), 100 * images(3)):
        torch.manual_seed(0)
        with torch.no_grad():
            made.append(next(synthetic_data(model, example, "w8a8"))[0])
    assert torch.equal(*made)


def test_only_fixed_ranges_of_8_bits_and_trained_norms_call_for_inputs():
    assert [synthetic_data(unit(), images(), name) for name in ("w8a8-dynamic", "w8g32", "w4a8")] == [None] * 3
    with pytest.raises(fq.DataError, match="below 8 bits the ranges need real inputs"):
        fq.quantize(nn.Sequential(unit(3, 8), unit(8, 8), unit(8, 8)).eval(), images(), None, "w4a8")
    with pytest.raises(fq.DataError, match="no trained BatchNorm"):
        fq.quantize(nn.Sequential(conv(), nn.BatchNorm2d(4)).eval(), images(), None)
    with pytest.raises(fq.DataError, match="one float tensor"):
        fq.quantize(Pair(lambda self, x, y: self.a(x * y), a=unit()), (images(), images()), None)
    with pytest.raises(fq.ConfigError, match="need data"):
        fq.quantize(unit(), images(), None, min_snr_db=30)


def test_norms_that_tell_little_are_reported():
    sparse, unreachable = remembering(nn.Sequential(unit(), conv(4), conv(4), conv(4)), images(32)), unit(3, 16)
    unreachable[1].running_mean.normal_(0, 50)
    for model, reason in ((sparse, "4 layers have only 1"), (unreachable, "deviations from the statistics")):
        with pytest.warns(fq.AccuracyWarning, match=reason):
            next(synthetic_data(model, images(), "w8a8"))
