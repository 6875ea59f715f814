"""What fxquant needs in order to be imported, and what it leaves installed."""

import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
WITHOUT_TORCHSCRIPT = """
import sys
import torch

class OnlyForTorch(type(sys)):
    "Today's torch still needs the module itself, to look up its operators."

    def __getattribute__(self, name):
        if sys._getframe(1).f_globals["__name__"].startswith("fxquant"):
            raise AttributeError(f"torch.jit.{name} is gone")
        return super().__getattribute__(name)

torch.jit.__class__ = OnlyForTorch

import fxquant as fq

ON_USE = {"torchvision", "onnx", "onnx_ir", "onnxscript", "onnxruntime", "openvino", "executorch", "ai_edge_litert"}
assert not ON_USE & sys.modules.keys(), ON_USE & sys.modules.keys()

model, x = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU()).eval(), torch.randn(16, 3, 8, 8)
student = fq.load(model, x, fq.save(fq.quantize(model, x, x), "student.safetensors"))
assert fq.report(model, student, x).output_snr_db > 25
assert not ON_USE & sys.modules.keys(), ON_USE & sys.modules.keys()
"""


def test_a_student_is_made_without_torchscript_torchvision_or_any_runtime(tmp_path):
    done = subprocess.run([sys.executable, "-c", WITHOUT_TORCHSCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def project_of(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


def test_the_placeholder_meets_the_need_for_onnx_runtime_with_as_new_a_gpu_build():
    """`make test-beside-gpu` installs both for real."""
    placeholder = project_of(ROOT / "packaging/keep-onnxruntime-gpu")
    needs = {each.name: each for each in map(Requirement, project_of(ROOT)["dependencies"])}
    need = needs[placeholder["name"]]
    assert placeholder["version"] in need.specifier
    assert placeholder["dependencies"] == [f"onnxruntime-gpu{need.specifier}"]
