import pytest
import torch
from helpers import batches, conv, exported, images, quantized, snr, unit
from torch import nn

import fxquant as fq
from fxquant.formats import IntFormat


def lopsided():
    """Its one large layer is no more sensitive than the small ones."""
    return nn.Sequential(unit(3, 4), unit(4, 32, kernel=1), unit(32, 32), unit(32, 4, kernel=1), conv(4, 4)).eval()


def mean_bits(model, overrides):
    weights = {name: model.get_submodule(name).weight.numel() for name in overrides}
    return sum(int(overrides[name][1]) * count for name, count in weights.items()) / sum(weights.values())


def test_a_size_budget_is_kept_and_beats_a_uniform_width():
    model, data, x = lopsided(), batches(8), images(64)
    overrides = fq.choose_precisions(model, x[:2], iter(data), bits=4)
    assert 3 < mean_bits(model, overrides) <= 4 and len(overrides) == 5
    uniform = fq.quantize(model, x[:2], data, overrides={"*": "w4a8"})
    assert snr(model, fq.quantize(model, x[:2], data, overrides=overrides), x) > snr(model, uniform, x) + 0.5


@pytest.mark.parametrize(("asked", "at_the_ends"), [(4, 8), (16, 16)])
def test_the_first_and_last_layers_keep_activations_of_8_bits(asked, at_the_ends):
    model = lopsided()
    overrides = fq.choose_precisions(model, images(2), batches(8), bits=4, activation_bits=asked)
    found = [int(precision.partition("a")[2]) for precision in overrides.values()]
    assert found == [at_the_ends, asked, asked, asked, at_the_ends]


def test_an_error_budget_is_met_with_few_bits():
    model, data, x = lopsided(), batches(8), images(64)
    overrides = fq.choose_precisions(model, x[:2], data, snr_db=17, widths=(2, 4, 6, 8))
    student = fq.quantize(model, x[:2], data, overrides=overrides)
    assert fq.report(model, student, x).worst_db > 15 and mean_bits(model, overrides) < 7


@pytest.mark.parametrize(
    ("budget", "cause"), [({}, "one budget"), ({"bits": 1.5}, "fits a budget"), ({"snr_db": 90}, "the widest gives")]
)
def test_impossible_budgets_are_named(budget, cause):
    with pytest.raises(fq.ConfigError, match=cause):
        fq.choose_precisions(unit(), images(), batches(), **budget)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("bits", "4"), ("snr_db", float("nan"))),
        *(("activation_bits", value) for value in (1, 4.0, "4")),
        *(("group_size", value) for value in (1, 32.0, "32")),
        *(("widths", value) for value in (4, [], [1, 4], "48")),
    ],
)
def test_a_bad_argument_is_named(name, value):
    options = {name: value} if name == "snr_db" else {"bits": 4, name: value}
    with pytest.raises(fq.ConfigError, match=f"^{name} must"):
        fq.choose_precisions(unit(), images(), batches(), **options)


def conv_and_linear():
    return nn.Sequential(nn.Conv1d(3, 4, 1), nn.Flatten(), nn.Linear(8, 8), nn.Linear(8, 4)), torch.randn(16, 3, 2)


@pytest.mark.parametrize("target", fq.targets.TARGETS)
def test_the_target_runs_the_widths_that_were_chosen_for_it(target):
    model, x = conv_and_linear()
    overrides = fq.choose_precisions(model, x, x, bits=8, target=target)
    assert fq.quantize(model, x, x, target=target, overrides=overrides, min_snr_db=None)


def test_each_layer_is_measured_and_chosen_at_widths_that_its_own_kernel_takes():
    def kernel(weight_bits):
        return fq.Kernel(fq.Scheme(IntFormat(16, True)), fq.Scheme(IntFormat(weight_bits, True), "channel"), "float")

    target = fq.Target("narrow", kernels={"conv": kernel(8), "linear": kernel(3)})
    model, x = conv_and_linear()
    overrides = fq.choose_precisions(model, x, x, bits=8, activation_bits=16, target=target)
    assert overrides == {"0": "w8a16", "2": "w3a16", "3": "w3a16"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bits": 8, "widths": (2, 4)}, r"none of the widths \[2, 4\] suits `0`.*'tensorrt' cannot run"),
        ({"bits": 8, "widths": (4, 8)}, "widths holds 4, at which no layer runs.*'tensorrt' cannot run"),
        ({"bits": 8, "activation_bits": 4}, "suits `2` on 4-bit activations"),
        ({"bits": 6}, "fits a budget of 6 bits per weight: the narrowest takes 8"),
    ],
)
def test_widths_that_the_target_lacks_are_named(options, cause):
    model, x = conv_and_linear()
    with pytest.raises(fq.ConfigError, match=cause):
        fq.choose_precisions(model, x, x, target="tensorrt", **options)


def test_constant_data_is_refused():
    with pytest.raises(fq.DataError, match="constant"):
        fq.choose_precisions(lopsided(), images(), [images() * 0] * 4, bits=4)


@pytest.mark.parametrize("bits", [2, 3, 4, 6])
def test_a_file_holds_only_the_bits_that_were_chosen(bits, tmp_path):
    model, x = nn.Sequential(conv(3, 3), conv(3, 63, 1), conv(63, 129)).eval(), images(4)
    student = quantized(model, overrides={"2": f"w{bits}a8"})
    runtime = exported(student, x, tmp_path)
    assert runtime.kernels()["QLinearConv"] == 3 and torch.allclose(runtime(x)[0], student(x), atol=0.05)
    assert (tmp_path / "model.onnx").stat().st_size < bits / 8 * model[2].weight.numel() + 10_000
