"""ExecuTorch with XNNPACK. An integer kernel gives integers, and all else computes in float."""

from torch import nn

from fxquant.errors import ConfigError
from fxquant.formats import IntFormat, Precision, Scheme
from fxquant.graph.dataflow import ancestors
from fxquant.graph.fixed import is_fixed
from fxquant.graph.ops import Op
from fxquant.nn import QuantLayer
from fxquant.patterns import Replace, op, rule
from fxquant.patterns.language import OpPattern
from fxquant.patterns.rules import Outcome
from fxquant.runtimes.executorch.portable import missing_kernel
from fxquant.targets.affine import affine_as_conv
from fxquant.targets.device_rules import DEVICE_RULES
from fxquant.targets.gates import GATE_RULES
from fxquant.targets.int8 import INT8_ACTIVATIONS, INT8_WEIGHTS
from fxquant.targets.kernel import Kernel
from fxquant.targets.kinds import LAYER_KINDS
from fxquant.targets.target import Target

_LAYER = Kernel(INT8_ACTIVATIONS, INT8_WEIGHTS)
_BY_TOKEN = [Scheme(IntFormat(8, signed), "token", symmetric=False, dynamic=True) for signed in (True, False)]
"""With a zero point, signed and unsigned codes give the same values."""
_DYNAMIC_LINEARS = [Kernel(inputs, INT8_WEIGHTS, "float") for inputs in _BY_TOKEN]
_LAYER_IN_FLOAT = Kernel(output="float")
"""Only a repair takes this kernel."""
_ON_INTEGERS = ("add", "sub", "mul", "adaptive_avg_pool", "mean", "sigmoid", "tanh", "hardswish", "gelu", "leaky_relu")
FLOAT_BETWEEN = ("avg_pool", "resize")
"""These ops compute in float. With a quantizer behind them, a concat that follows stays on integers."""


@rule(op(nn.BatchNorm2d).where(lambda norm: norm.module is not None and norm.module.running_mean is not None)("norm"))
def _lone_norm_as_conv(norm: Op) -> Outcome:
    """A BatchNorm that follows no layer, as in a DenseNet, would take five passes over floats."""
    is_lone = norm.shape and not norm.is_constant and not norm.at(norm.operands[0]).is_layer
    return affine_as_conv.function(norm, None) if is_lone else None


def _is_default_linear_over_text(found: Op) -> bool:
    layer = found.module
    if not isinstance(layer, QuantLayer) or layer.geometry.kernel or layer.is_chosen or len(found.shape or ()) != 3:
        return False
    is_plain_int8 = layer.precision.weights.bits == 8 and layer.precision.input_scheme == INT8_ACTIVATIONS
    embeddings = (op for op in map(found.at, ancestors(found.node)) if isinstance(op.module, nn.Embedding))
    return is_plain_int8 and not all(map(is_fixed, embeddings))


@rule(OpPattern(_is_default_linear_over_text, "a Linear over embedded tokens")("linear"))
def _dynamic_scales_for_text(linear: Op) -> Replace:
    """Float ops surround such a layer, so its fixed grids save no time. And texts differ too much for fixed ranges."""
    linear.module.precision = Precision(linear.module.precision.weight_scheme, _BY_TOKEN[0])
    return Replace(linear.module)


def is_by_token(precision: Precision) -> bool:
    """Whether the inputs are rounded as XNNPACK does at run time: with a scale and a zero point for each token."""
    return precision.input_scheme in _BY_TOKEN


def _why_not(found: Op) -> str | None:
    if not isinstance(found.module, QuantLayer):
        if missing := missing_kernel(found):
            raise ConfigError(f"the target 'executorch' cannot run `{found.name}`, even in float: it has no {missing}")
        return None
    if found.module.geometry.is_transposed and len(found.module.geometry.kernel) == 3:
        return "it has no transposed 3-D conv"
    precision = found.module.precision
    kernels = _DYNAMIC_LINEARS if is_by_token(precision) and not found.module.geometry.kernel else [_LAYER]
    if not any(kernel.completed(precision) for kernel in kernels):
        return (
            f"it takes {_LAYER}, or for a Linear 'w8a8-dynamic-token-asymmetric', and not {precision}. "
            "An override can keep a layer 'float'"
        )
    return None


EXECUTORCH = Target(
    "executorch",
    runtime="executorch",
    rules=(*DEVICE_RULES, *GATE_RULES, _lone_norm_as_conv, _dynamic_scales_for_text),
    kernels={
        **dict.fromkeys(LAYER_KINDS, (_LAYER, _LAYER_IN_FLOAT)),
        "linear": (_LAYER, *_DYNAMIC_LINEARS, _LAYER_IN_FLOAT),
        **dict.fromkeys(_ON_INTEGERS + FLOAT_BETWEEN, Kernel(INT8_ACTIVATIONS, optional=True)),
        "concat": Kernel(INT8_ACTIVATIONS, output="same", optional=True),
    },
    scales_channels_freely=False,
    stores_integers=True,
    why_not=_why_not,
)
"""The target `"executorch"`: ExecuTorch with XNNPACK, on int8. Ops without an integer kernel run in float."""
