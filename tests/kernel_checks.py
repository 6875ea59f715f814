"""Checks of the Triton kernels against plain torch on the CPU. They serve a GPU, and Triton's interpreter."""

import torch

import fxquant as fq
from fxquant.algorithms.rounding import Rounder
from fxquant.formats import IntFormat, PairLimit, Scheme, fake_quantize, quant_max_reference

CASTS = [(34, "round"), (34, "hybrid"), (35, "rint"), (36, "rint")]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
ROUNDINGS = {
    "pairs": (Scheme(IntFormat(8, True), "channel", symmetric=True), PairLimit(127, 6), 1),
    "zero points": (Scheme(IntFormat(4, False), "channel"), None, 3),
    "groups": (Scheme(IntFormat(4, False), 6), None, 1),
}
"""Each has a scheme, a pair limit, and the number of a conv's groups."""


def check_quant_max(device, cast, dtype, count):
    generator = torch.Generator().manual_seed(0)
    any_bits = torch.randint(-(2**31), 2**31, (count,), dtype=torch.int32, generator=generator).view(dtype)
    spread = (torch.randn(count, generator=generator) * 4).exp().to(dtype)
    for x in (any_bits, -spread, spread[:900].view(30, 30).T, spread[1:2]):
        for scale in torch.tensor([[1.0], [0.3], [1e-40], [3e37]]):
            y, largest = fq.quant_max(x.to(device), scale.to(device), *cast)
            expected, expected_largest = quant_max_reference(x, scale, *cast)
            assert y.dtype == expected.dtype and torch.equal(y.view(torch.uint8).cpu(), expected.view(torch.uint8))
            torch.testing.assert_close(largest.cpu(), expected_largest, rtol=0, atol=0, equal_nan=True)


def check_fake_quantize(device, grid, dtype, on_device=fake_quantize):
    def results(function, *tensors):
        x, scale, zero_point, gradient = (each.detach().requires_grad_() for each in tensors)
        y = function(x, scale, zero_point, grid)
        return [each.cpu() for each in (y, *torch.autograd.grad(y, (x, scale, zero_point), gradient))]

    scale, zero_point = torch.tensor(1.7 / grid.highest), torch.tensor(1.0)
    dense = torch.randn(3, 5, 17, 19).to(dtype)
    ties = (torch.arange(-9, 300) + 0.5) * scale
    for x in (dense, dense.to(memory_format=torch.channels_last), dense[:, 1:, ::2], ties.to(dtype)):
        tensors = x, scale, zero_point, torch.randn(x.shape).to(dtype)
        found, expected = results(on_device, *(each.to(device) for each in tensors)), results(fake_quantize, *tensors)
        torch.testing.assert_close(found[:2], expected[:2], rtol=0, atol=0)
        torch.testing.assert_close(found[2], expected[2], rtol=1e-3, atol=1e-4 * grid.highest)
        torch.testing.assert_close(found[3], expected[3], rtol=1e-3, atol=1e-4)

    special = torch.tensor([torch.nan, torch.inf, -torch.inf], dtype=dtype), scale, zero_point
    found = on_device(*(each.to(device) for each in special), grid).cpu()
    torch.testing.assert_close(found, fake_quantize(*special, grid), rtol=0, atol=0, equal_nan=True)


def check_rounding(device, name, width, rows, on_device=Rounder):
    scheme, limit, groups = ROUNDINGS[name]
    torch.manual_seed(0)
    inputs = torch.randn(groups, 500, width) @ (torch.eye(width) + 0.1 * torch.randn(width, width))
    covariance, wanted = inputs.mT @ inputs / 500, torch.randn(groups, width, rows)
    shape = groups, width if scheme.group_size else 1, rows
    scales = (torch.rand(shape) + 4) / (scheme.format.highest - scheme.format.lowest)
    zero_points = torch.randint(6, 10, shape).float() if scheme.has_zero_points else torch.zeros(1, 1, 1)

    def codes(rounder_class, device):
        rounder = rounder_class(covariance.to(device, copy=True), 0.01, scheme, limit, not scheme.group_size)
        return rounder.quickly(wanted.to(device), scales.to(device), zero_points.to(device)).codes.cpu()

    found, expected = codes(on_device, device), codes(Rounder, "cpu")
    # Float error can turn a near tie the other way, and the rest of that row then differs too.
    assert (found == expected).all(1).float().mean() > 0.9
