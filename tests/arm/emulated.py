"""The default ONNX file on ARM CPUs, under QEMU. `make test-arm` sets that up and runs this file."""

import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
import timm
import torch
from helpers import OnnxModel, batches, images

import fxquant as fq
from fxquant.graph.comparing import Noise

FOLDER = Path(__file__).parents[2] / "build" / "arm"
# ONNX Runtime picks its kernels by the CPU: one without dot products, one with, and one with matrix products too.
CPUS = {
    "cortex-a53": ("0xd03", ""),
    "neoverse-n1": ("0xd0c", "fphp asimdhp asimddp"),
    "max": ("0xd49", "fphp asimdhp asimddp i8mm"),
}


def on_arm(cpu, path, x):
    """The output, and the kernels that ONNX Runtime chose."""
    part, features = CPUS[cpu]
    fields = {"processor": 0, "Features": f"fp asimd {features}", "CPU implementer": "0x41", "CPU architecture": 8}
    fields |= {"CPU variant": "0x0", "CPU part": part, "CPU revision": 0}
    (FOLDER / "root/proc/cpuinfo").write_text("".join(f"{name}\t: {value}\n" for name, value in fields.items()))
    given, result = path.with_name("input.npy"), path.with_name(f"{cpu}.npy")
    np.save(given, x.numpy())
    python = [FOLDER / "qemu", "-cpu", cpu, "-L", FOLDER / "root", FOLDER / "root/usr/bin/python3"]
    environment = {"PYTHONHOME": FOLDER / "root/usr", "PYTHONPATH": FOLDER / "packages", "OPENBLAS_NUM_THREADS": "1"}
    subprocess.run([*python, Path(__file__).with_name("run.py"), path, given, result], env=environment, check=True)
    return torch.from_numpy(np.load(result)), Counter(node.op_type for node in onnx.load(f"{result}.onnx").graph.node)


@pytest.fixture(scope="module", params=["resnet10t", "mobilenetv3_small_050", "test_efficientnet"])
def written(request, tmp_path_factory):
    torch.manual_seed(0)
    model, x = timm.create_model(request.param, num_classes=100), images(4, 64)
    with torch.no_grad():
        for batch in batches(30, size=64):  # or the signal fades, for want of statistics
            model(batch)
    student = fq.quantize(model.eval(), x, batches(size=64), min_snr_db=None)
    return model, x, fq.export_onnx(student, x, tmp_path_factory.mktemp("arm") / "model.onnx")


@pytest.mark.parametrize("cpu", CPUS)
def test_the_default_file_runs_on_integers_and_gives_what_it_does_here(written, cpu):
    model, x, path = written
    (here,), (there, kernels) = OnnxModel(path)(x), on_arm(cpu, path, x)
    assert kernels["QLinearConv"] > 5 and not kernels["Conv"]
    assert Noise().add(here, there).decibels > 100 > Noise().add(model(x).detach(), there).decibels
