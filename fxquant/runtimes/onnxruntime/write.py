"""Files for ONNX Runtime, and the plain Q/DQ files that are only checked in it."""

from pathlib import Path

import onnx_ir as ir
from torch import nn

from fxquant.export import Draft
from fxquant.export.job import Run
from fxquant.export.onnx.reader import OnnxReader
from fxquant.export.onnx.writing import Dialect
from fxquant.formats import PairLimit
from fxquant.nn import QuantLayer
from fxquant.runtimes.onnxruntime import check
from fxquant.runtimes.onnxruntime.attention import CpuDecompositions
from fxquant.runtimes.onnxruntime.products import CpuKernels
from fxquant.runtimes.onnxruntime.tuning import CPU_TUNINGS
from fxquant.targets import target_of
from fxquant.targets.kernel import X86_PAIR_LIMIT
from fxquant.tracing.source_lines import warn


def _rounds_float_input(node: ir.Node) -> bool:
    return node.op_type == "DynamicQuantizeLSTM" or bool(node.attributes.get_int("accuracy_level"))


class RunInOnnxRuntime(OnnxReader):
    """Plain Q/DQ, which is loaded and checked in ONNX Runtime."""

    name = check.NAME

    def load(self, path: Path) -> Run:
        return check.load_optimized(path)

    def load_with_threads(self, path: Path, threads: int) -> Run:
        return check.load_optimized(path, threads)

    def check(self, draft: Draft) -> str | None:
        return check.problem_optimized(draft)


class OnnxRuntime(RunInOnnxRuntime):
    """With the runtime's own operators, where those are faster."""

    runs_at_real_speed = True
    scales_frames_on_integers = True
    dialect = Dialect(CpuKernels, CpuDecompositions, CPU_TUNINGS, _rounds_float_input)


class ForAnAccelerator(RunInOnnxRuntime):
    """ONNX Runtime only stands in for the device. Its integer kernels are left out, since they can saturate."""

    runs_natively = False

    def load(self, path: Path) -> Run:
        return check.load_as_written(path)

    def load_with_threads(self, path: Path, threads: int) -> Run:
        return self.load(path)


class WithoutTarget(RunInOnnxRuntime):
    """For a graph whose quantizers were never placed. A float graph then has only standard operators."""

    dialect = Dialect(CpuKernels, rounds_float_input=_rounds_float_input)


class ForAnotherTarget(RunInOnnxRuntime):
    """For a target that names no reader of ONNX. Its weights need not suit ONNX Runtime's integer kernels."""

    def check(self, draft: Draft) -> str | None:
        student = draft.job.model
        target = target_of(student)
        if target.layers_own_quantizers or not any(map(_may_saturate, student.modules())):
            return super().check(draft)
        if problem := check.problem_as_written(draft):
            return problem
        warn(
            f"the file is right for the target '{target.name}', but ONNX Runtime's integer kernels can saturate on it "
            f"on a CPU without VNNI. Run it there with ORT_DISABLE_ALL, or give the kernels pair_limit={X86_PAIR_LIMIT}"
        )
        return None


def _may_saturate(layer: nn.Module) -> bool:
    if not isinstance(layer, QuantLayer) or layer.geometry.is_depthwise or layer.geometry.is_transposed:
        return False
    quantizer = layer.weight_quantizer
    if not layer.precision.is_integer or quantizer.pair_limit:
        return False
    return PairLimit(X86_PAIR_LIMIT, 2).binds(quantizer.grid)


RUNTIME = OnnxRuntime()
