"""The float ONNX file, and the rivals that start from it, each through its documented API."""

from pathlib import Path
from typing import Any

import onnx
import torch
from onnxruntime import quantization
from torch import Tensor, nn


def write_float(model: nn.Module, example: Tensor, path: Path) -> None:
    shapes = ({0: torch.export.Dim("batch")},)
    torch.onnx.export(
        model, (example,), path, input_names=["x"], dynamic_shapes=shapes, external_data=False, verbose=False
    )


class Reader(quantization.CalibrationDataReader):
    def __init__(self, data: list[Tensor]) -> None:
        self.feeds = ({"x": batch.numpy()} for batch in data)

    def get_next(self) -> Any:
        return next(self.feeds, None)


def with_quantize_static(source: Path, data: list[Tensor], path: Path) -> None:
    quantization.quant_pre_process(source, path, skip_symbolic_shape=True)
    activations = quantization.QuantType.QUInt8
    quantization.quantize_static(onnx.load(path), path, Reader(data), per_channel=True, activation_type=activations)


def with_nncf(source: Path, data: list[Tensor], path: Path, is_transformer: bool) -> None:
    """On the ONNX graph, or on OpenVINO's own graph if `path` ends in .xml."""
    import nncf
    import openvino

    samples = [{"x": image[None].numpy()} for batch in data for image in batch]
    options = {"subset_size": len(samples), "model_type": nncf.ModelType.TRANSFORMER if is_transformer else None}
    if path.suffix == ".onnx":
        onnx.save(nncf.quantize(onnx.load(source), nncf.Dataset(samples), **options), path)
    else:
        result = nncf.quantize(openvino.convert_model(source), nncf.Dataset(samples), **options)
        openvino.save_model(result, path, compress_to_fp16=False)
