"""The float file, and each rival through its documented API. Each writes a file and returns the seconds it took."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch
from onnxruntime import quantization

from benchmarks.subjects import Subject


def write_float(subject: Subject, _: Path, path: Path) -> float:
    """Returns the seconds of one PyTorch pass over the data, the unit of quantization time."""
    model, data, shapes = subject.model(), list(subject.batches("calib")), ({0: torch.export.Dim("batch")},)
    torch.onnx.export(
        model, (data[0],), path, input_names=["x"], dynamic_shapes=shapes, external_data=False, verbose=False
    )
    started = time.perf_counter()
    with torch.no_grad():
        for batch in data:
            model(batch)
    return time.perf_counter() - started


class Reader(quantization.CalibrationDataReader):
    def __init__(self, subject: Subject) -> None:
        self.feeds = iter([{"x": batch.numpy()} for batch in subject.batches("calib")])

    def get_next(self) -> Any:
        return next(self.feeds, None)


def with_onnxruntime(subject: Subject, source: Path, path: Path, reduce_range: bool) -> float:
    reader, started = Reader(subject), time.perf_counter()
    quantization.quant_pre_process(source, path, skip_symbolic_shape=True)
    options = {"per_channel": True, "reduce_range": reduce_range, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(onnx.load(path), path, reader, **options)
    return time.perf_counter() - started


def with_nncf(subject: Subject, source: Path, path: Path) -> float:
    """On the ONNX graph, or on OpenVINO's own if that is what `path` names."""
    import nncf
    import openvino

    samples = [{"x": image[None].numpy()} for batch in subject.batches("calib") for image in batch]
    kind = nncf.ModelType.TRANSFORMER if subject.is_transformer else None
    started, is_onnx = time.perf_counter(), path.suffix == ".onnx"
    model = onnx.load(source) if is_onnx else openvino.convert_model(source)
    result = nncf.quantize(model, nncf.Dataset(samples), subset_size=len(samples), model_type=kind)
    onnx.save(result, path) if is_onnx else openvino.save_model(result, path, compress_to_fp16=False)
    return time.perf_counter() - started


RIVALS: dict[str, Callable[[Subject, Path, Path], float]] = {
    "float": write_float,
    "quantize_static": partial(with_onnxruntime, reduce_range=False),
    "quantize_static-reduce_range": partial(with_onnxruntime, reduce_range=True),
    "nncf": with_nncf,
    "nncf-openvino": with_nncf,
}
