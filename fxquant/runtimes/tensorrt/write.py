"""The Q/DQ that TensorRT reads. The file is checked against TensorRT's rules, and run in ONNX Runtime."""

import json
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass
from torch import Tensor

from fxquant.errors import ExportError
from fxquant.export import Draft, ExportJob, IntegerLayer, Primitives
from fxquant.export.onnx.primitives import DirectWeights
from fxquant.export.onnx.reader import OnnxReader
from fxquant.export.onnx.saving import save
from fxquant.export.onnx.writing import Dialect
from fxquant.export.own_noise import beyond_own_noise
from fxquant.runtimes.onnxruntime.check import NAME, load_as_written
from fxquant.runtimes.onnxruntime.write import ForAnAccelerator
from fxquant.runtimes.tensorrt.check import violations
from fxquant.runtimes.tensorrt.decompositions import TensorRtDecompositions
from fxquant.runtimes.tensorrt.float16 import to_float16
from fxquant.runtimes.tensorrt.releases import need_of, suit_older_releases
from fxquant.runtimes.tensorrt.trials import load_with_float16_rounding, measure_peaks
from fxquant.tracing.source_lines import warn

_LISTED_VIOLATIONS = 8


class TensorRtPrimitives(DirectWeights):
    def prepare(self, layer: IntegerLayer) -> None:
        """The bias becomes floats. So do the weights, where a repair has left the input float."""
        if layer.input_grid:
            super().prepare(layer)
        else:
            layer.weight = Primitives().dequantize(layer.weight, layer.weight_scale, layer.weight_zero_point)
        layer.bias = layer.float_bias()
        layer.bias_scale = None

    def compute(self, x: Tensor, layer: IntegerLayer) -> Tensor:
        if layer.input_grid:
            return self.apply(x, layer, layer.bias)
        return layer.geometry.apply(x, layer.weight, layer.bias)


class TensorRT(ForAnAccelerator):
    name = "TensorRT"
    dialect = Dialect(TensorRtPrimitives, TensorRtDecompositions, (suit_older_releases,))

    def in_float16(self) -> OnnxReader:
        return _InFloat16()

    def produce(self, job: ExportJob, path: Path, verify: bool) -> ir.Model:
        model = super().produce(job, path, verify)
        need = need_of(model.graph)
        model.metadata_props["needs"] = json.dumps(f"{self.name} {need.number}")
        save(model, path)
        if need.cause:
            warn(f"the file needs {self.name} {need.number} or later, for its {need.cause}")
        return model

    def check(self, draft: Draft) -> str | None:
        _require_rules(draft)
        return super().check(draft)


class _InFloat16(TensorRT):
    """The float32 file comes first, since the runs of that file show where float16 is safe."""

    def produce(self, job: ExportJob, path: Path, verify: bool) -> ir.Model:
        model = super().produce(job, path, verify)
        ShapeInferencePass(check_type=False, strict_mode=False)(model)
        to_float16(model, measure_peaks(model, job))
        save(model, path)
        if verify:
            draft = Draft(job, path)
            _require_rules(draft)
            # The optimizer of ONNX Runtime fails on some signed grids beside float16, and TensorRT has its own.
            for load in (load_as_written, load_with_float16_rounding):
                if problem := draft.find_problem(NAME, load, beyond_own_noise):
                    raise ExportError(f"the file is right in float32, but with float16=True {problem}")
        return model


def _require_rules(draft: Draft) -> None:
    if broken := violations(draft.path):
        lines = "".join(f"\n  {each}" for each in broken[:_LISTED_VIOLATIONS])
        raise draft.job.refusal(f"it breaks TensorRT's rules:{lines}")


RUNTIME = TensorRT()
