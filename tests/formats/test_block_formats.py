import math

import ml_dtypes
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fxquant as fq
from fxquant import Scheme
from fxquant.algorithms.solvers import SOLVERS
from fxquant.formats import (
    E2M1,
    E4M3FN,
    E5M2,
    E8M0,
    NF4,
    ExponentFormat,
    FloatFormat,
    IntFormat,
    Precision,
    TableFormat,
)
from fxquant.formats.blocks import block_scales, split_scales

mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
nv = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
E2M3, E3M2 = FloatFormat(2, 3), FloatFormat(3, 2)
IN_TORCHAO = {
    E2M1: torch.float4_e2m1fn_x2,
    E2M3: "fp6_e2m3",
    E3M2: "fp6_e3m2",
    E4M3FN: torch.float8_e4m3fn,
    E5M2: torch.float8_e5m2,
}
seeded = settings(max_examples=20, derandomize=True, deadline=None)
seeds = st.integers(0, 2**31)


def scheme_of(name):
    return Precision.of(f"w{name}").weight_scheme


def awkward(seed, grid, size, exponents, blocks=128):
    """Blocks of the grid's values, ties, their neighbours, subnormals, zeros and values that the scale clips."""
    generator = torch.Generator().manual_seed(seed)

    def drawn(choices, *shape):
        return choices[torch.randint(len(choices), shape, generator=generator)]

    probes = torch.cat([torch.linspace(0, 1, 999), torch.logspace(-35, 0, 999, base=2)]) * grid.highest
    values = grid.nearest(torch.cat([probes, -probes])).unique()
    ties = (values[1:] + values[:-1]) / 2
    x = drawn(torch.cat([values, ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties)]), blocks, size)
    # Half of the blocks have the grid's own peak, so that their ties stay ties.
    top = 2.0 ** math.ceil(math.log2(grid.highest))
    peaks = torch.tensor([*[grid.highest] * 4, top, top * (1 - 2**-24), top * 0.9, top * 1.3])
    x[:, 0] = drawn(peaks, blocks)
    x[::7] = torch.randn(x[::7].shape, generator=generator)
    x[::13] = 0
    x = x.double() * 2.0 ** drawn(torch.arange(*exponents).double(), blocks, 1)
    return x.clamp(-3.4e38, 3.4e38).float().view(8, -1)


def layer_rounding(weight, scheme):
    """The weights of a student's layer that has seen no data."""
    layer = fq.nn.QuantLayer(nn.Linear(weight.shape[1], len(weight)), None, Precision(scheme, None))
    with torch.no_grad():
        layer.layer.weight.copy_(weight)
        fq.distillation.calibration.round_to_nearest(layer)
        return layer.weights()[0]


def assert_rounds_to(expected, x, scheme):
    codes, scales, *_ = SOLVERS["nearest"]()(x[None], None, None, scheme, None)
    for found in (scheme.round(x), layer_rounding(x, scheme), (codes * scales)[0]):
        assert torch.equal(found, expected)


@seeded
@given(seeds, st.sampled_from(list(IN_TORCHAO)), st.sampled_from([(-3, 3), (-150, -115), (105, 128)]))
def test_mx_formats_round_as_torchao_does(seed, grid, exponents):
    x = awkward(seed, grid, 32, exponents)
    expected = mx.MXTensor.to_mx(x, IN_TORCHAO[grid], 32).dequantize(torch.float32)
    assert_rounds_to(expected, x, Scheme(grid, 32, scale_format=E8M0))


@seeded
@given(seeds, st.sampled_from([(0, 1), (-20, 3), (-150, 0), (110, 128)]), st.sampled_from([1, 0.3, 1.7e-3]))
def test_nvfp4_rounds_as_torchao_does(seed, exponents, factor):
    x = awkward(seed, E2M1, 16, exponents) * factor
    rounded = nv.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=nv.per_tensor_amax_to_scale(x.abs().max()))
    assert_rounds_to(rounded.dequantize(torch.float32), x, scheme_of("nvfp4"))
    scales = block_scales(x.view(8, -1, 16).abs().amax(2), E2M1, E4M3FN).whole()
    assert torch.equal(split_scales(scales, E4M3FN).whole(), scales)


@seeded
@given(seeds, st.sampled_from([(-3, 3), (-100, -90), (100, 120)]))
def test_nf4_has_the_codes_of_torchao(seed, exponents):
    """torchao then rounds the scales as well, which "wnf4" leaves in float32."""
    from torchao.quantization import to_nf4

    x = awkward(seed, NF4, 64, exponents)
    theirs = to_nf4(x, 64, 2)
    indices = torch.stack([theirs.quantized_data >> 4, theirs.quantized_data & 15], 1).view(-1, 64).long()
    expected = theirs.nf4[indices] * x.view(-1, 64).abs().amax(1, keepdim=True)
    assert_rounds_to(expected.view_as(x), x, scheme_of("nf4"))


def test_nf4_is_the_papers_quantiles():
    last = 1 - (1 / 30 + 1 / 32) / 2
    quantiles = [torch.special.ndtri(torch.linspace(0.5, last, count, dtype=torch.float64)) for count in (8, 9)]
    values = torch.cat([-quantiles[0][1:].flip(0), quantiles[1]]) / quantiles[1][-1]
    torch.testing.assert_close(torch.tensor(NF4.values).double(), values, rtol=0, atol=5.1e-5)


@pytest.mark.parametrize(
    ("grid", "dtype", "highest"),
    [(E2M1, ml_dtypes.float4_e2m1fn, 6), (E2M3, ml_dtypes.float6_e2m3fn, 7.5), (E3M2, ml_dtypes.float6_e3m2fn, 28)],
)
@pytest.mark.parametrize("float_type", [torch.float32, torch.float64])
def test_small_floats_are_those_of_the_mx_standard(grid, dtype, highest, float_type):
    x = torch.arange(-64 * highest, 64 * highest + 1, dtype=float_type) / 64
    assert grid.highest == highest
    assert torch.equal(grid.nearest(x.clone()), torch.from_numpy(x.numpy().astype(dtype).astype(x.numpy().dtype)))


def test_the_other_scale_rules_clip_less():
    x = torch.tensor([[6.0, 0.5], [6.5, 0.6], [7.9, 3.0]])
    assert Scheme(E2M1, 2, scale_format=E8M0).round(x).tolist() == [[6, 0.5], [6, 0.5], [6, 3]]
    assert Scheme(E2M1, 2, scale_format=ExponentFormat(clips=False)).round(x).tolist() == [[6, 0.5], [6, 1], [8, 3]]
    assert Scheme(E2M1, 2, scale_format=ExponentFormat(rounds_peak=True)).round(x)[1:].tolist() == [[6, 0.5], [8, 3]]


@pytest.mark.parametrize("name", ["mxfp8", "mxint8", "mxfp4", "nvfp4", "nf4"])
def test_short_blocks_zeros_and_nan(name):
    scheme, x = scheme_of(name), torch.randn(3, 70)
    assert torch.equal(scheme.round(x), scheme.round(nn.functional.pad(x, (0, 58)))[:, :70])
    assert torch.equal(scheme.round(0 * x), 0 * x)
    x[0, 0] = math.nan
    assert scheme.round(x)[0, 0].isnan()


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4", "wmxfp4", "wnvfp4g32", "wnf4", "wmxint8"])
def test_a_name_comes_back(name):
    assert str(Precision.of(name)) == name


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Precision.of("nf4"), "write 'wnf4'"),
        (lambda: Scheme(E2M1, scale_format=E8M0), "needs a block size"),
        (lambda: Scheme(E2M1, 32, scale_format="e8m0"), "must be a Format"),
        (lambda: Scheme(IntFormat(4, False), 32, scale_format=E8M0), "both signs"),
        (lambda: Scheme(E2M1, 32, power_of_two=True, scale_format=E4M3FN), "replaces power_of_two"),
        (lambda: Scheme(E8M0), "only be a scale_format"),
        (lambda: Scheme(E2M1, 32).round(torch.ones(32)), "has no scale_format"),
        (lambda: FloatFormat(5, 10), "7 in all"),
        (lambda: TableFormat("lopsided", [-1, 0, 2]), "minus the highest"),
    ],
)
def test_an_impossible_block_format_is_named(make, message):
    with pytest.raises(fq.ConfigError, match=message):
        make()
