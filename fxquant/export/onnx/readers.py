"""For each target that reads ONNX: how its file is spelled, and how that file is checked against the student."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from fxquant.export.job import ExportJob
from fxquant.export.onnx.decompositions import OnnxForms
from fxquant.export.onnx.gathers import gather_codes
from fxquant.export.onnx.qdq import QuantizeDequantize
from fxquant.graph.info import info_of
from fxquant.runtimes.onnxruntime import write as onnxruntime
from fxquant.runtimes.onnxruntime.attention import CpuForms
from fxquant.runtimes.onnxruntime.products import CpuKernels
from fxquant.runtimes.onnxruntime.tuning import CPU_TUNINGS
from fxquant.runtimes.openvino import write as openvino
from fxquant.runtimes.qnn import write as qnn
from fxquant.runtimes.tensorrt import write as tensorrt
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
    for check in runtime_of(info_of(job.model).target).checks:
        check(job, path)
