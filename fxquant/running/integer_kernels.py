"""Runs large layers on oneDNN's 8-bit kernels, which are two to four times as fast as its float kernels."""

import functools
import math
from collections.abc import Container
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.algorithms.histogram import in_memory_order
from fxquant.formats.format import SMALLEST_SCALE
from fxquant.graph import analysis
from fxquant.graph.layers import Geometry
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op
from fxquant.nn import ActivationQuantizer, QuantLayer
from fxquant.nn.quantizers import FixedQuantizer
from fxquant.nn.weights import WeightQuantizer
from fxquant.running.evaluation import EVERY_NODE, MOST_HELD_BYTES
from fxquant.running.overwriting import OverwritingEvaluator

_LEAST_PRODUCTS_PER_VALUE = 256  # With fewer, turning an input into codes takes longer than the kernel saves.
_LEAST_PRODUCTS = 20_000_000  # With fewer in a call, packing the weights takes longer than the kernel saves.
_HIGHEST_INPUT = 255
_LOWEST_WEIGHT, _HIGHEST_WEIGHT = -128, 127
_FLOAT_RESULT: Any = (1.0, 0, torch.float32, "none", [], "")
"""The output's scale, zero point and type, and no fused activation."""


class IntegerKernel:
    """A layer whose weights are `codes * scales`, with a scale for each row."""

    def __init__(self, geometry: Geometry, codes: Tensor, scales: Tensor, bias: Tensor) -> None:
        self._geometry, self._bias = geometry, bias
        self._scales = scales.expand(len(codes)).contiguous()
        self._zero_points = torch.zeros_like(self._scales, dtype=torch.int64)
        filters = geometry.to_filters(codes.to(torch.int8))
        if geometry.kernel:
            self._packed = torch.ops.onednn.qconv_prepack(filters, self._scales, 1.0, 0, *geometry.conv_options, None)
        else:
            self._packed = torch.ops.onednn.qlinear_prepack(filters, None)

    def __call__(self, x: Tensor, scale: float, zero_point: int) -> Tensor:
        """The result for `x`, rounded to the uint8 grid with this scale and zero point."""
        if self._geometry.pads_first:
            x = self._geometry.pad(x)
        codes = torch.add(x.new_tensor(zero_point + 0.5), x, alpha=1 / scale).clamp_(0, _HIGHEST_INPUT)
        codes = codes.to(torch.int16).to(torch.uint8)  # torch has no vectorized cast from float to uint8.
        operands = (codes, scale, zero_point, self._packed, self._scales, self._zero_points, self._bias)
        if self._geometry.kernel:
            return torch.ops.onednn.qconv_pointwise(*operands, *self._geometry.conv_options, *_FLOAT_RESULT)
        return torch.ops.onednn.qlinear_pointwise(*operands, *_FLOAT_RESULT)


@functools.cache
def has_exact_kernels() -> bool:
    """Without VNNI, x86 adds pairs of products in 16 bits, which overflow. Other CPUs may have only slow kernels."""
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    width = 64
    with suppress(AttributeError, RuntimeError), torch.device("cpu"):  # torch may be built without these kernels.
        ones = torch.ones(width, dtype=torch.float32)
        kernel = IntegerKernel(Geometry(width, width), _HIGHEST_WEIGHT * ones.repeat(width, 1), ones, 0 * ones)
        sums = kernel(_HIGHEST_INPUT * ones.repeat(width, 1), 1.0, 0)
        return bool((sums == _HIGHEST_INPUT * _HIGHEST_WEIGHT * width).all())
    return False


def gains_by_integers(layer: QuantLayer) -> bool:
    geometry = layer.geometry
    if type(layer) is not QuantLayer or len(geometry.kernel) not in (0, 2):
        return False
    is_dense = geometry.groups == 1 and not geometry.is_transposed
    return is_dense and _products_per_value(geometry) >= _LEAST_PRODUCTS_PER_VALUE


def _products_per_value(geometry: Geometry) -> float:
    return geometry.out_channels * math.prod(geometry.kernel) / math.prod(geometry.stride)


def _suits(geometry: Geometry, x: Any) -> bool:
    """A conv's kernel gives its result with the channels last, so the input must have them last too."""
    if type(x) is not Tensor or not x.is_cpu or x.dtype != torch.float32 or torch.is_grad_enabled():
        return False
    has_layout = x.dim() == 4 and x.stride(1) < x.stride(3) if geometry.kernel else x.dim() >= 2
    return has_layout and x.numel() * _products_per_value(geometry) >= _LEAST_PRODUCTS and has_exact_kernels()


class _KernelEvaluator(OverwritingEvaluator):
    """Gives each large layer to the function that `_function_for` makes at its first call."""

    def __init__(self, kept: Container[fx.Node], in_float: Container[fx.Node] = ()) -> None:
        super().__init__(kept, in_float)
        self._functions: dict[fx.Node, Any] = {}
        self._packed_bytes = 0

    def _layer(self, graph: Captured, node: fx.Node, layer: QuantLayer, x: Tensor, values: analysis.Values) -> Tensor:
        if self._functions.get(node, True) is None or not (gains_by_integers(layer) and _suits(layer.geometry, x)):
            return super()._layer(graph, node, layer, x, values)
        if node not in self._functions:
            self._packed_bytes += layer.layer.weight.numel()
            has_room = self._packed_bytes <= MOST_HELD_BYTES
            self._functions[node] = self._function_for(Op(graph, node), x, values) if has_room else None
        result = self._functions[node] and self._functions[node](x)
        return super()._layer(graph, node, layer, x, values) if result is None else result

    def _function_for(self, op: Op, x: Tensor, values: analysis.Values) -> Any:
        """A function from the layer's input to its result. Either may be None, and the layer then runs as usual."""
        raise NotImplementedError


class StudentEvaluator(_KernelEvaluator):
    """A layer whose input and weights are 8-bit integers computes on those, as it does in a runtime."""

    def _function_for(self, op: Op, x: Tensor, values: analysis.Values) -> Any:
        (_, *quantizers), _ = analysis.arguments(op.graph, op.node, values)
        source: Any = quantizers[0] if quantizers else None
        if self._in_float or not _has_integers(op.module, source) or not torch.equal(source(x[:1]), x[:1]):
            return None
        codes, scales, bias, bias_scales = op.module.integers(*quantizers)
        if codes.min() < _LOWEST_WEIGHT or codes.max() > _HIGHEST_WEIGHT:
            return None
        kernel = IntegerKernel(op.module.geometry, codes, scales, bias * bias_scales)
        scale, zero_point = source.scale_and_zero_point()
        return functools.partial(kernel, scale=float(scale), zero_point=int(zero_point - source.grid.lowest))


def _has_integers(layer: QuantLayer, source: Any) -> bool:
    weights = layer.weight_quantizer
    if type(weights) is not WeightQuantizer or type(source) not in (ActivationQuantizer, FixedQuantizer):
        return False
    has_one_range = source.enabled and not source.range_shape and source.scheme.bits <= 8
    return has_one_range and weights.enabled and layer.precision.is_integer and not weights.scheme.group_size


class RoughEvaluator(_KernelEvaluator):
    """Nearly the float model: large layers round their weights, and each input on its own range, to 8 bits."""

    def __init__(self) -> None:
        super().__init__(kept=(), in_float=EVERY_NODE)

    def _function_for(self, op: Op, x: Tensor, values: analysis.Values) -> Any:
        rows, bias = op.module.float_rows()
        scales = (rows.abs().amax(1) / _HIGHEST_WEIGHT).clamp(min=torch.finfo(rows.dtype).tiny)
        kernel = IntegerKernel(op.module.geometry, rows.div_(scales[:, None]).round_(), scales, bias)
        return functools.partial(_on_own_range, kernel)


def _on_own_range(kernel: IntegerKernel, x: Tensor) -> Tensor | None:
    lowest, highest = map(float, torch.aminmax(in_memory_order(x)))
    low, high = min(lowest, 0), max(highest, 0)
    scale = (high - low) / _HIGHEST_INPUT
    if not SMALLEST_SCALE < scale < math.inf:  # NaN fails this too.
        return None
    return kernel(x, scale, round(-low / scale))
