"""A number format and a target of your own: weights that are powers of two, for hardware that shifts."""

import torch
from hypothesis import given, settings

import fxquant as fq
from fxquant.formats import Format, IntFormat, Precision
from fxquant.testing import assert_equivalent, networks


class PowersOfTwo(Format):
    """Zero, and plus or minus 1, 2, 4 and so on to 64."""

    name, bits, highest = "pot4", 4, 64
    storage = torch.int8  # it holds each value, so the student exports

    def nearest(self, x):
        power = torch.exp2((x.abs() * 2 / 3).log2().ceil().clamp(min=0))
        return torch.where(x.abs() < 0.5, 0, power.copysign(x))


POWERS_OF_TWO = PowersOfTwo()
SHIFTS = Precision(POWERS_OF_TWO, IntFormat(8, signed=False))
SHIFTER = fq.Target("shifter", quantizes_conv_outputs=True, integer_ops=frozenset({"add"}))


def quantize(model, example, data):
    # The override takes in the first and last layers, which would otherwise stay at 8 bits.
    return fq.quantize(model, example, data, SHIFTS, SHIFTER, overrides={"*": SHIFTS})


@settings(max_examples=5, deadline=None)
@given(networks(max_blocks=2))
def test_every_weight_is_a_power_of_two(net):
    student = quantize(net.model, net.inputs, net.batches(2, 4))
    for layer in student.modules():
        if isinstance(layer, fq.nn.QuantLayer):
            assert set(layer.integers(None).codes.abs().unique().tolist()) <= {0, 1, 2, 4, 8, 16, 32, 64}
    with fq.quantizers_off(student):
        assert_equivalent(net.model, student, net.inputs, tolerance=1e-3)


def test_it_is_saved_and_exported(tmp_path):
    model, x = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3)).eval(), torch.randn(16, 3, 6, 6)
    student = quantize(model, x, x)
    loaded = fq.load(model, x, fq.save(student, tmp_path / "student.safetensors"), extensions=[POWERS_OF_TWO])
    assert torch.equal(loaded(x), student(x))
    assert fq.export_onnx(loaded, x, tmp_path / "model.onnx").exists()
