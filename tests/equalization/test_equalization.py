"""The peaks that equalization expects of channels, and where it clips them."""

import pytest
import torch
from helpers import Net, conv, images, quantized, snr
from torch import nn

import fxquant as fq
from fxquant.equalization.channels import Channels
from fxquant.equalization.clipping import Magnitudes
from fxquant.equalization.noise import balance, of_activation


def channels_with(sensitivities):
    channels = Channels(len(sensitivities), -1, torch.device("cpu"))
    channels.sensitivities = sensitivities
    return channels


def settled(batches, sensitivities):
    """The peaks that are expected after these batches."""
    channels = channels_with(sensitivities)
    channels.is_dense = True
    channels.see_peaks(torch.cat(batches).abs())
    channels.settle(lambda *_: None, lambda peaks: [peaks])
    return channels.peaks


def test_a_channel_that_never_fired_is_expected_to_go_as_high_as_the_others():
    assert settled([torch.tensor([[0.0, 2.0, 3.0, 8.0]])], torch.zeros(4)).tolist() == [3, 2, 3, 8]


def test_a_channel_that_no_gradient_reached_keeps_its_steps():
    channels = channels_with(torch.logspace(0, -4, 64))
    channels.peaks = torch.logspace(0, 2, 64)
    channels.sensitivities[5] = 0
    peaks = channels.peaks / balance([of_activation(channels, 8)])
    assert peaks[5] > peaks.max() / 3


@pytest.mark.parametrize("resting", [0.17, 1e-6])
def test_a_channel_that_rests_gets_room_to_fire(resting):
    peaks = torch.tensor([[resting] * 4 + [3.0] * 60])
    assert settled([peaks] * 8, torch.ones(64))[:4].min() > 2


def test_a_quiet_channel_that_counts_keeps_its_fine_steps():
    peaks = torch.logspace(-3, 0, 64)
    expected = settled([peaks[None]] * 30, peaks**-2)
    assert (expected / peaks).square().mean() == pytest.approx(1.05, abs=0.01)


def test_a_channel_that_was_hardly_excited_is_not_scaled_up_without_bound():
    peaks = torch.tensor([1e-6, 1.0, 1.0, 1.0])
    assert settled([peaks[None]] * 2, peaks**-2)[0] >= 1 / 256


def test_one_small_channel_among_many_in_a_head_keeps_its_steps():
    model, x = nn.Sequential(conv(3, 33, bias=False)).eval(), images(16)
    model[0].weight.data[1:] = 50 * model[0].weight.data[0]
    student = quantized(model, min_snr_db=None)
    assert snr(Net(lambda _, x: model(x)[:, 0]), Net(lambda _, x: student(x)[:, 0]), x) > 25


def best_ends(x):
    magnitudes = Magnitudes(x.shape[1], 4)
    for rows in x.split(128):
        magnitudes.add(rows)
    return magnitudes.best_ends(x.abs().amax(0))


@pytest.mark.parametrize("size", [1e-4, 1, 1e4])
@pytest.mark.parametrize(("fold", "lowest", "highest"), [(torch.relu, 0, 15), (torch.clone, -7, 7)])
def test_a_channels_end_is_near_the_best_of_a_search(size, fold, lowest, highest):
    x = fold(torch.stack([torch.randn(8192), torch.randn(8192) * torch.rand(8192) ** 2], 1)) * size

    def error(ends):
        step = ends / highest
        inside = (x / step).clamp(lowest - 0.5, highest + 0.5)
        return ((inside.round().clamp(lowest, highest) - inside) ** 2 + 8 * (x / step - inside) ** 2).sum(0) * step**2

    searched = torch.stack([error(x.abs().amax(0) * share) for share in torch.linspace(0.3, 1, 50)]).amin(0)
    assert (error(best_ends(x)) < 1.15 * searched).all()


def test_a_channel_that_was_seldom_seen_gives_up_the_usual_share():
    x = torch.randn(8192, 4).relu()
    x[20:, 0] = 0
    shares = best_ends(x) / x.amax(0)
    assert shares[0] == pytest.approx(float(shares[1:].median()))
    assert shares[0] < 0.9


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6])
def test_at_four_bits_a_rare_spike_does_not_take_a_channels_steps(activation):
    model = nn.Sequential(nn.Conv2d(8, 8, 1, groups=8, bias=False), activation(), nn.Conv2d(8, 8, 1)).eval()
    nn.init.ones_(model[0].weight)
    data, x = (torch.rand(64, 8, 64, 64) for _ in range(2))
    data[0, :4, 0, 0] = 3
    student = fq.quantize(model, x[:2], data, "w8a8", overrides={"2": "w8a4"}, min_snr_db=None)
    clean = fq.quantize(model, x[:2], data.clamp(max=1), "w8a8", overrides={"2": "w8a4"}, min_snr_db=None)
    assert snr(model, student, x) > snr(model, clean, x) - 2


def test_a_unit_that_fires_only_on_new_inputs_is_not_cut_off():
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)).eval()
    with torch.no_grad():
        model[0].weight[0], model[0].bias[0] = 0.1, -1.0
    data, new = torch.randn(64, 8, 16), torch.randn(64, 8, 16)
    data -= data.mean(2, keepdim=True)  # The first unit then stays in the dip of its GELU.
    new += 1.25 - new.mean(2, keepdim=True)
    student = fq.quantize(model, data[:2], list(data.split(8)), min_snr_db=None)
    new = new.clamp(-3, 3) * torch.rand(64, 8, 1)
    assert snr(model, student, new) > 30
