"""The Triton kernels against the CPU."""

import os
import subprocess
import sys

import pytest
import torch
from kernel_checks import (
    CASTS,
    DTYPES,
    ROUNDINGS,
    check_fake_quantize,
    check_quant_max,
    check_rounding,
)

import fxquant as fq
from fxquant.formats import IntFormat, fake_quantize
from fxquant.formats.float8 import kernels_for


def test_triton_compiles():
    assert kernels_for("cuda") is not None


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("cast", CASTS, ids=str)
def test_quant_max_has_the_bytes_of_the_cpu(cast, dtype):
    check_quant_max("cuda", cast, dtype, 1_000_003)


def test_quant_max_counts_past_32_bits():
    x = torch.zeros(2**31 + 5, dtype=torch.float16, device="cuda")
    x[-1] = -3
    y, largest = fq.quant_max(x, torch.ones(1), "fp8_e4m3")
    assert y[-2:].float().tolist() == [0, -3] and largest == 3


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("grid", [IntFormat(8, False), IntFormat(2, True), IntFormat(16, False)], ids=repr)
def test_fake_quantization_equals_the_cpu(grid, dtype):
    check_fake_quantize("cuda", grid, dtype)


def test_fake_quantization_takes_an_empty_tensor():
    one = torch.ones((), device="cuda")
    assert fake_quantize(torch.ones(0, 3, device="cuda"), one, one, IntFormat(8, False)).shape == (0, 3)


@pytest.mark.parametrize("name", ROUNDINGS)
def test_rounding_finds_the_codes_of_the_cpu(name):
    check_rounding("cuda", name, width=192, rows=37)


def test_without_a_c_compiler_plain_torch_runs(tmp_path):
    script = """
import torch, kernel_checks as checks, fxquant as fq
checks.check_quant_max("cuda", (36, "rint"), torch.float32, 1000)
checks.check_fake_quantize("cuda", fq.formats.IntFormat(8, False), torch.float32)
checks.check_rounding("cuda", "pairs", width=192, rows=37)
"""
    variables = os.environ | {"CC": str(tmp_path / "missing"), "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count("UserWarning: Triton cannot compile") == 1, done.stderr
