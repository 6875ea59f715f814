"""The kernels for CUDA, in Triton's interpreter. It must be chosen before Triton is imported, so this starts itself."""

import os
import subprocess
import sys

import pytest
import torch
from kernel_checks import CASTS, ROUNDINGS, check_fake_quantize, check_quant_max, check_rounding

from fxquant.algorithms import feedback, rounding
from fxquant.formats import IntFormat, float8


class WithKernel(rounding.Rounder):
    def quickly(self, *problem):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(feedback, "_has_kernel", lambda *_: True)
            return super().quickly(*problem)


def in_the_interpreter():
    from fxquant.formats import gpu_kernels

    class FakeQuantize(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale, zero_point, grid):
            ctx.arguments = x, scale, zero_point, grid.lowest, grid.highest
            return gpu_kernels.fake_quantize(*ctx.arguments)

        @staticmethod
        def backward(ctx, gradient):
            x, *others = ctx.arguments
            return *gpu_kernels.fake_quantize_backward(x, gradient, *others), None

    check_fake_quantize("cpu", IntFormat(4, False), torch.float32, FakeQuantize.apply)
    float8.kernels_for = feedback.kernels_for = lambda _: gpu_kernels
    for cast, dtype in zip(CASTS, [torch.float16, torch.float32, torch.float32, torch.bfloat16], strict=True):
        check_quant_max("cpu", cast, dtype, 5000)
    gpu_kernels._PANEL = 8  # The interpreter is slow, and a few inputs then fill several panels.
    for name in ROUNDINGS:
        check_rounding("cpu", name, width=12, rows=3, on_device=WithKernel)


@pytest.mark.slow
def test_the_kernels_equal_plain_torch():
    pytest.importorskip("triton")
    variables = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, __file__], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    in_the_interpreter()
