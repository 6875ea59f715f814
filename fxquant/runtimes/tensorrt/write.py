"""The Q/DQ that TensorRT reads. The file is checked against TensorRT's rules, and run in ONNX Runtime."""

from torch import Tensor

from fxquant.export import Draft, IntegerLayer, Primitives
from fxquant.export.onnx.primitives import DirectWeights
from fxquant.export.onnx.writing import Dialect
from fxquant.runtimes.onnxruntime.write import RunInOnnxRuntime
from fxquant.runtimes.tensorrt.check import violations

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


class TensorRT(RunInOnnxRuntime):
    name = "TensorRT"
    runs_natively = False
    dialect = Dialect(TensorRtPrimitives)

    def check(self, draft: Draft) -> str | None:
        if broken := violations(draft.path):
            lines = "".join(f"\n  {each}" for each in broken[:_LISTED_VIOLATIONS])
            raise draft.job.refusal(f"it breaks TensorRT's rules:{lines}")
        return super().check(draft)


RUNTIME = TensorRT()
