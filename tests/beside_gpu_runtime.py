"""Run by `make test-beside-gpu`, in an environment that had onnxruntime-gpu before it got fxquant."""

import base64
import hashlib
import importlib.metadata
import tempfile
from pathlib import Path

import onnxruntime
import torch

import fxquant as fq

files = [file for file in importlib.metadata.files("onnxruntime-gpu") if file.hash]
assert files
for file in files:
    digest = base64.urlsafe_b64encode(hashlib.new(file.hash.mode, file.read_binary()).digest())
    assert digest.rstrip(b"=").decode() == file.hash.value, f"{file} was overwritten"
assert "CUDAExecutionProvider" in onnxruntime.get_available_providers()

model, x = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU()).eval(), torch.randn(16, 3, 8, 8)
with tempfile.TemporaryDirectory() as folder:
    fq.export_onnx(fq.quantize(model, x, x), x, Path(folder, "model.onnx"))
print(f"all {len(files)} files of onnxruntime-gpu {onnxruntime.__version__} are its own, and an export was verified")
