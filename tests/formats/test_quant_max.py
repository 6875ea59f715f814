import itertools
import math
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import fx, nn

import fxquant as fq
from fxquant.formats import cpu_kernels, float8, quant_max_reference

CASTS = {"hif8_round": (34, "round"), "hif8_hybrid": (34, "hybrid"), "e5m2": (35, "rint"), "e4m3fn": (36, "rint")}
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
GOLDEN = Path(__file__).parents[3] / "shared/data/float8_golden.npz"
ONE = torch.ones(1)
each_cast = pytest.mark.parametrize("cast", CASTS.values(), ids=CASTS)


def codes(x, cast, scale=ONE, function=fq.quant_max):
    return function(torch.as_tensor(x), scale, *cast)[0].view(torch.uint8)


def every_half(dtype):
    return torch.arange(1 << 16).to(torch.uint16).view(dtype)


def value_of(code, dst_type):
    """The magnitude of a code below 128, read from its bits."""
    if dst_type != 34:
        fraction_bits, bias = {35: (2, 15), 36: (3, 7)}[dst_type]
        exponent, fraction = divmod(code, 1 << fraction_bits)
        return (bool(exponent) + Fraction(fraction, 1 << fraction_bits)) * Fraction(2) ** (max(exponent, 1) - bias)
    bits = f"{code:07b}"
    if bits.startswith("0000"):
        return Fraction(2) ** (code - 23) if code else Fraction(0)
    prefix, width = next(
        pair for pair in [("0001", 0), ("001", 1), ("01", 2), ("10", 3), ("11", 4)] if bits.startswith(pair[0])
    )
    field, fraction = bits[len(prefix) :][:width], bits[len(prefix) + width :]
    exponent = int("1" + field[1:], 2) * (-1 if field[0] == "1" else 1) if width else 0
    return (1 + Fraction(int(fraction, 2), 1 << len(fraction))) * Fraction(2) ** exponent


def finite_codes(dst_type):
    return [code for code in range({34: 128, 35: 0x7C, 36: 0x7F}[dst_type]) if (dst_type, code) != (34, 0x6F)]


@pytest.mark.parametrize("cast", [(34, "round"), (35, "rint"), (36, "rint")])
def test_grid_points_ties_and_their_neighbours_round_as_defined(cast):
    ordered = sorted(finite_codes(cast[0]), key=lambda code: value_of(code, cast[0]))
    values = torch.tensor([float(value_of(code, cast[0])) for code in ordered])
    assert torch.equal(fq.decode_float8(torch.tensor(ordered, dtype=torch.uint8), cast[0]), values)
    assert codes(values, cast).tolist() == ordered
    assert codes(-values[1:], cast).tolist() == [code + 128 for code in ordered[1:]]
    ties = (values[:-1] + values[1:]) / 2
    assert codes(ties.nextafter(values[:-1]), cast).tolist() == ordered[:-1]
    assert codes(ties.nextafter(values[1:]), cast).tolist() == ordered[1:]
    pairs = itertools.pairwise(ordered)
    assert codes(ties, cast).tolist() == [high if cast[0] == 34 or low % 2 else low for low, high in pairs]


def test_hybrid_compares_the_bits_cut_off_with_the_lowest_bits():
    def rounded(exponent, fraction):
        x = torch.tensor([(exponent + 127) << 23 | fraction], dtype=torch.int32).view(torch.float32)
        return fq.decode_float8(fq.quant_max(x, ONE, 34, "hybrid")[0]).item()

    assert (rounded(4, 0), rounded(-10, 0), rounded(3, 0)) == (20, 1.5 * 2**-10, 8)  # 0 >= 0 holds
    assert (rounded(4, 1 << 20 | 1), rounded(4, 1)) == (20, 16)
    assert (rounded(-23, 0x2008), rounded(-23, 0x2009), rounded(-24, 0)) == (2**-22, 0, 0)


@each_cast
def test_special_values(cast):
    top, negative_zero = {34: (0x6E, 0), 35: (0x7B, 0x80), 36: (0x7E, 0x80)}[cast[0]]
    x = [math.inf, 1e30, -math.inf, math.nan, -math.nan, -0.0, -1e-30]
    assert codes(x, cast).tolist() == [top, top, top + 128, 0, 0, negative_zero, negative_zero]
    assert codes([math.inf], cast, torch.zeros(1)).tolist() == [0]
    amax = [fq.quant_max(torch.tensor(values), ONE, *cast)[1].item() for values in (x, x[:3], [-0.0], [])]
    assert str(amax) == "[nan, inf, 0.0, 0.0]"


@pytest.mark.skipif(not GOLDEN.exists(), reason="no golden file beside the checkout")
@pytest.mark.parametrize("function", [fq.quant_max, quant_max_reference])
@pytest.mark.parametrize("name", CASTS)
def test_every_golden_byte(name, function):
    golden = np.load(GOLDEN)
    sources = {"f32": torch.from_numpy(golden["f32_bits"].view(np.float32))}
    sources |= {"f16": every_half(torch.float16), "bf16": every_half(torch.bfloat16)}
    for source, x in sources.items():
        assert np.array_equal(codes(x, CASTS[name], ONE, function), golden[f"{source}_{name}"])
        for index, scale in enumerate(torch.from_numpy(golden["scales"]) if source != "f32" else ()):
            assert np.array_equal(
                codes(x, CASTS[name], scale[None], function), golden[f"{source}_scaled_{name}"][index]
            )
    decoded = fq.decode_float8(torch.arange(256, dtype=torch.uint8), CASTS[name][0])
    assert np.array_equal(decoded, golden[f"decode_{name.partition('_')[0]}"], equal_nan=True)


def assert_as_reference(x, scale, cast):
    (y, amax), (expected, largest) = (function(x, scale, *cast) for function in (fq.quant_max, quant_max_reference))
    assert (y.dtype, y.shape) == (expected.dtype, x.shape) and torch.equal(
        y.view(torch.uint8), expected.view(torch.uint8)
    )
    torch.testing.assert_close(amax, largest, rtol=0, atol=0, equal_nan=True)


def random_floats(seed, count, dtype):
    bits = torch.randint(-(2**31), 2**31, (count,), dtype=torch.int32, generator=torch.Generator().manual_seed(seed))
    near_the_grid = bits & ~0x7F800000 | (bits // 7 % 44 + 101) << 23
    return near_the_grid.view(torch.float32).to(dtype) if seed % 2 else bits.view(dtype)[:count]


arguments = given(
    st.integers(0, 1000),
    st.sampled_from([0, 1, 63, 2049, 70_001]),
    st.sampled_from(DTYPES),
    st.just(1.0) | st.floats(width=32),
    st.sampled_from(list(CASTS.values())),
)


@arguments
def test_the_cpu_kernel_equals_the_reference(seed, count, dtype, scale, cast):
    assert_as_reference(random_floats(seed, count, dtype), torch.tensor([scale]), cast)


@pytest.mark.parametrize("dtype", DTYPES)
def test_threads_and_strided_pieces_change_nothing(dtype, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "_PER_THREAD", 1000)
    monkeypatch.setattr(float8, "_PIECE", 5000)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    x = (torch.randn(1, 7, 101, 103) * 50).to(dtype)
    for view in (x, x.transpose(1, 3), x[..., ::2], x[0, 0, :1].expand(300, -1), x.flatten()[::3]):
        assert_as_reference(view, torch.tensor([0.3]), (34, "hybrid"))


@pytest.mark.parametrize(
    ("given_arguments", "code", "cause"),
    [
        ((None, None, 0, None), 161001, "x is missing"),
        ((torch.ones(2).int(), None, 0, None), 161001, "scale is missing"),
        ((torch.ones(()).double(), ONE.half(), 0, None), 161002, "x must be a float32"),
        ((torch.ones(()), ONE.half(), 0, None), 161002, "1 to 8 dimensions"),
        ((torch.ones([1] * 9), ONE, 35, "rint"), 161002, "1 to 8 dimensions"),
        ((torch.ones(0), torch.ones(2).half(), 0, None), 161002, "scale must be a float32"),
        ((ONE, torch.ones(()), 0, None), 161002, "shape"),
        ((ONE, ONE, 33, None), 161002, "unknown dst_type"),
        ((ONE, ONE, 34, None), 161001, "round_mode is missing"),
        ((ONE, ONE, 34), 161002, "round_mode must be"),
        ((ONE, ONE, 36, "RINT"), 161002, "round_mode must be"),
    ],
)
def test_the_first_bad_argument_wins(given_arguments, code, cause):
    with pytest.raises(fq.QuantMaxError, match=cause) as failure:
        fq.quant_max(*given_arguments)
    assert failure.value.code == code


@each_cast
def test_opcheck(cast):
    for x in (torch.randn(3, 5, requires_grad=True), torch.randn(4, 6).bfloat16().T):
        assert set(torch.library.opcheck(torch.ops.fxquant.quant_max, (x, ONE * 3, *cast)).values()) == {"SUCCESS"}


class Caster(nn.Module):
    def forward(self, x, scale):
        y, amax = fq.quant_max(x + 1, scale, "fp8_e4m3")
        return y.float(), amax


@pytest.mark.parametrize(
    "trace",
    [
        lambda inputs: fx.symbolic_trace(Caster()),
        lambda inputs: fq.capture(Caster(), inputs),
        lambda inputs: torch.compile(Caster(), backend="aot_eager", fullgraph=True),
        lambda inputs: torch.export.export(Caster(), inputs).module(),
    ],
    ids=["fx", "capture", "compile", "export"],
)
def test_it_goes_through_tracers(trace):
    traced, inputs = trace((torch.randn(3, 5), ONE)), (torch.randn(3, 5), ONE * 7)
    torch.testing.assert_close(traced(*inputs), Caster()(*inputs), rtol=0, atol=0)
