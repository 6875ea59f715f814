"""For each target that reads ONNX: how its file is spelled, and how that file is checked against the student."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from fxquant.export.job import ExportJob
from fxquant.export.onnx_forms import OnnxForms
from fxquant.export.onnx_graph import QuantizeDequantize
from fxquant.export.onnx_runtimes import onnxruntime, openvino, qnn, tensorrt
from fxquant.export.onnx_runtimes.attention import CpuForms
from fxquant.export.onnx_runtimes.products import CpuKernels
from fxquant.export.onnx_tuning import CPU_TUNINGS
from fxquant.export.onnx_tuning.gathers import gather_codes
from fxquant.targets import ONNXRUNTIME, OPENVINO, QNN, TENSORRT, Target


class Runtime(NamedTuple):
    checks: tuple[Callable[[ExportJob, Path], None], ...]
    primitives: type[QuantizeDequantize] = QuantizeDequantize
    takes_free_sizes: bool = True
    forms: type[OnnxForms] = OnnxForms
    tunings: tuple[Callable[[ir.Graph], None], ...] = ()
    """Last edits to the graph that only this runtime needs, or gains by."""


_RUNTIMES = {
    ONNXRUNTIME.name: Runtime((onnxruntime.verify_optimized,), CpuKernels, forms=CpuForms, tunings=CPU_TUNINGS),
    OPENVINO.name: Runtime((onnxruntime.verify_as_written, openvino.verify), tunings=(openvino.pad_depth_apart,)),
    QNN.name: Runtime(
        (onnxruntime.verify_as_written, qnn.verify),
        qnn.HtpPrimitives,
        takes_free_sizes=False,
        forms=qnn.HtpForms,
        tunings=(gather_codes,),
    ),
    TENSORRT.name: Runtime((tensorrt.verify_rules, onnxruntime.verify_optimized), tensorrt.TensorRtPrimitives),
}
_ANY_OTHER = Runtime((onnxruntime.verify_for_another_target,))


def runtime_of(target: Target | None) -> Runtime:
    """A graph without a target, such as a float one, has only standard operators."""
    return (
        _RUNTIMES.get(target.name, _ANY_OTHER)
        if target
        else _RUNTIMES[ONNXRUNTIME.name]._replace(forms=OnnxForms, tunings=())
    )


def verify_file(job: ExportJob, path: Path) -> None:
    for check in runtime_of(job.model.meta.get("target")).checks:
        check(job, path)
