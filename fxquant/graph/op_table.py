"""What fxquant knows of torch's ops: one row for each, with its spellings, its traits and its arguments.

An op needs a row only if it has several spellings, a trait, or an argument that some code reads by name.
"""

import enum
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from fxquant.graph.nodes import FrozenBatchNorm


class Trait(enum.Flag):
    """What an op does in eval mode. All rows of one kind have the same traits."""

    NONE = 0

    ACTIVATION = enum.auto()
    CLIP = enum.auto()
    """It clamps its input to an interval. `Op.bounds` gives the interval."""
    HOMOGENEOUS = enum.auto()
    """It is elementwise, and `f(a * x) == a * f(x)` for `a > 0`. So a scale for each channel can pass through it."""
    SPATIAL = enum.auto()
    """It pools or resizes each channel on its own."""

    BINARY = enum.auto()
    """Its first two arguments are both operands."""
    ARITHMETIC = enum.auto()
    """It is one of `+`, `-`, `*` and `/`."""
    COMMUTATIVE = enum.auto()

    PURE_MODULE = enum.auto()
    """Torch's module for it has no state that changes, so the module maps a constant to a constant."""
    RANDOM = enum.auto()
    """It draws random numbers in both modes."""
    IGNORES_VALUES_OF_OTHER = enum.auto()
    """It reads only the shape or the dtype of its second tensor."""

    IDENTITY = enum.auto()
    """Its result equals its input, and export may leave it out."""
    CAST = enum.auto()
    RESHAPE = enum.auto()
    TRANSPOSE = enum.auto()
    SLICE = enum.auto()
    SPLIT = enum.auto()
    """It returns a tuple of slices."""
    REPEAT = enum.auto()
    OTHER_MOVE = enum.auto()
    """It picks, moves or zeroes values in a way that none of the seven traits above describes."""

    MOVES_VALUES = IDENTITY | CAST | RESHAPE | TRANSPOSE | SLICE | SPLIT | REPEAT | OTHER_MOVE
    """Each value of its result is zero or a value of its first operand, unless the op changes the dtype."""


@dataclass(frozen=True)
class Row:
    kinds: tuple[str, ...]
    """The values of `Op.kind` that the row describes."""
    spellings: tuple[Any, ...]
    """The module types, functions and method names that all take the row's one kind. It is empty for `_by_name`."""
    traits: Trait
    options: Mapping[str, Any]
    """The arguments that follow the input, in torch's order, with their defaults. A required argument has None."""


def _op(kind: str, *spellings: Any, traits: Trait = Trait.NONE, options: Mapping[str, Any] | None = None) -> Row:
    """A row whose spellings all have one kind. A pattern that names any of the spellings matches them all."""
    return Row((kind,), spellings, traits, options or {})


def _by_name(*names: str, traits: Trait = Trait.NONE, options: Mapping[str, Any] | None = None) -> Row:
    """A row for ops whose kind is the name of their function, method or module class."""
    return Row(names, (), traits, options or {})


_PURE = Trait.PURE_MODULE
_ACTIVATION = Trait.ACTIVATION | _PURE
_CLIP = Trait.CLIP | _ACTIVATION
_ARITHMETIC = Trait.ARITHMETIC | Trait.BINARY
_IDENTITY = Trait.IDENTITY | Trait.HOMOGENEOUS
_RESHAPE = Trait.RESHAPE | _PURE
_SPATIAL = Trait.SPATIAL | _PURE

# fmt: off
_CONV = {"weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_CONV_TRANSPOSE = {
    "weight": None, "bias": None, "stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1,
}
_MAX_POOL = {"kernel_size": None, "stride": None, "padding": 0, "dilation": 1, "ceil_mode": False}
_AVG_POOL = {
    "kernel_size": None, "stride": None, "padding": 0, "ceil_mode": False, "count_include_pad": True,
    "divisor_override": None,
}
_ADAPTIVE = {"output_size": None}
_DROPOUT = {"p": 0.5, "training": True}
_REDUCTION = {"dim": None, "keepdim": False}

OP_TABLE = (
    # Layers and norms
    _op("conv", nn.Conv1d, F.conv1d, traits=_PURE, options=_CONV),
    _op("conv", nn.Conv2d, F.conv2d, traits=_PURE, options=_CONV),
    _op("conv", nn.Conv3d, F.conv3d, traits=_PURE, options=_CONV),
    _op("conv", nn.ConvTranspose1d, F.conv_transpose1d, traits=_PURE, options=_CONV_TRANSPOSE),
    _op("conv", nn.ConvTranspose2d, F.conv_transpose2d, traits=_PURE, options=_CONV_TRANSPOSE),
    _op("conv", nn.ConvTranspose3d, F.conv_transpose3d, traits=_PURE, options=_CONV_TRANSPOSE),
    _op("linear", nn.Linear, NonDynamicallyQuantizableLinear, F.linear,
        traits=_PURE, options={"weight": None, "bias": None}),
    _op("embedding", F.embedding, options={"weight": None}),
    _by_name("Embedding", traits=_PURE),
    _op("batch_norm", nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, FrozenBatchNorm, F.batch_norm,
        options={"running_mean": None, "running_var": None, "weight": None, "bias": None, "training": False,
                 "momentum": 0.1, "eps": 1e-5}),
    _op("batch_norm", torch.batch_norm,
        options=dict.fromkeys(("weight", "bias", "running_mean", "running_var", "training", "momentum", "eps"))),
    _op("layer_norm", nn.LayerNorm, F.layer_norm,
        traits=_PURE, options={"normalized_shape": None, "weight": None, "bias": None, "eps": 1e-5}),
    _by_name("group_norm", "GroupNorm",
        traits=_PURE, options={"num_groups": None, "weight": None, "bias": None, "eps": 1e-5}),
    _by_name("rms_norm", "RMSNorm", traits=_PURE, options={"normalized_shape": None, "weight": None, "eps": None}),
    _by_name("normalize", options={"p": 2.0, "dim": 1, "eps": 1e-12}),

    # Activations
    _op("relu", nn.ReLU, F.relu, torch.relu, torch.relu_, "relu", "relu_",
        traits=_CLIP | Trait.HOMOGENEOUS | Trait.OTHER_MOVE),
    _op("relu6", nn.ReLU6, F.relu6, traits=_CLIP),
    _op("hardtanh", nn.Hardtanh, F.hardtanh, F.hardtanh_, traits=_CLIP, options={"min_val": -1.0, "max_val": 1.0}),
    _op("clamp", torch.clamp, torch.clamp_, torch.clip, "clamp", "clamp_", "clip", "clip_",
        traits=_CLIP, options={"min": None, "max": None}),
    _op("leaky_relu", nn.LeakyReLU, F.leaky_relu, F.leaky_relu_,
        traits=_ACTIVATION | Trait.HOMOGENEOUS, options={"negative_slope": 0.01}),
    _op("prelu", nn.PReLU, F.prelu, traits=_ACTIVATION, options={"weight": None}),
    _op("elu", nn.ELU, F.elu, F.elu_, traits=_ACTIVATION, options={"alpha": 1.0}),
    _op("selu", nn.SELU, F.selu, torch.selu, traits=_ACTIVATION),
    _op("gelu", nn.GELU, F.gelu, traits=_ACTIVATION, options={"approximate": "none"}),
    _op("silu", nn.SiLU, F.silu, traits=_ACTIVATION),
    _op("mish", nn.Mish, F.mish, traits=_ACTIVATION),
    _op("softplus", nn.Softplus, F.softplus, traits=_ACTIVATION),
    _op("hardswish", nn.Hardswish, F.hardswish, traits=_ACTIVATION),
    _op("hardsigmoid", nn.Hardsigmoid, F.hardsigmoid, traits=_ACTIVATION),
    _op("sigmoid", nn.Sigmoid, F.sigmoid, torch.sigmoid, torch.sigmoid_, "sigmoid", "sigmoid_", traits=_ACTIVATION),
    _op("tanh", nn.Tanh, F.tanh, torch.tanh, torch.tanh_, "tanh", "tanh_", traits=_ACTIVATION),
    _op("softmax", nn.Softmax, F.softmax, torch.softmax, "softmax", traits=_PURE, options={"dim": None}),
    _by_name("log_softmax", "LogSoftmax", options={"dim": None}),

    # Arithmetic
    _op("add", operator.add, operator.iadd, torch.add, "add", "add_", traits=_ARITHMETIC | Trait.COMMUTATIVE),
    _op("sub", operator.sub, operator.isub, torch.sub, "sub", "sub_", traits=_ARITHMETIC),
    _op("mul", operator.mul, operator.imul, torch.mul, "mul", "mul_", traits=_ARITHMETIC | Trait.COMMUTATIVE),
    _op("div", operator.truediv, operator.itruediv, torch.div, "div", "div_", traits=_ARITHMETIC),
    _op("matmul", operator.matmul, torch.matmul, torch.mm, "matmul", "mm", traits=Trait.BINARY),
    _by_name("maximum", "minimum", traits=Trait.BINARY),
    _by_name("pow", options={"exponent": None}),

    # Reductions and rankings
    _op("mean", torch.mean, "mean", options=_REDUCTION),
    _by_name("sum", "amax", "max", "min", "argmax", "argmin", options=_REDUCTION),
    _by_name("sort", "argsort", options={"dim": -1}),
    _by_name("topk", options={"k": None, "dim": -1}),

    # Pools and resizing
    _op("max_pool", nn.MaxPool1d, F.max_pool1d, traits=_SPATIAL | Trait.OTHER_MOVE, options=_MAX_POOL),
    _op("max_pool", nn.MaxPool2d, F.max_pool2d, traits=_SPATIAL | Trait.OTHER_MOVE, options=_MAX_POOL),
    _op("max_pool", nn.MaxPool3d, F.max_pool3d, traits=_SPATIAL | Trait.OTHER_MOVE, options=_MAX_POOL),
    _op("avg_pool", nn.AvgPool1d, F.avg_pool1d, traits=_SPATIAL, options=_AVG_POOL),
    _op("avg_pool", nn.AvgPool2d, F.avg_pool2d, traits=_SPATIAL, options=_AVG_POOL),
    _op("avg_pool", nn.AvgPool3d, F.avg_pool3d, traits=_SPATIAL, options=_AVG_POOL),
    _op("adaptive_avg_pool", nn.AdaptiveAvgPool1d, F.adaptive_avg_pool1d, traits=_SPATIAL, options=_ADAPTIVE),
    _op("adaptive_avg_pool", nn.AdaptiveAvgPool2d, F.adaptive_avg_pool2d, traits=_SPATIAL, options=_ADAPTIVE),
    _op("adaptive_avg_pool", nn.AdaptiveAvgPool3d, F.adaptive_avg_pool3d, traits=_SPATIAL, options=_ADAPTIVE),
    _op("resize", nn.Upsample, nn.UpsamplingNearest2d, nn.UpsamplingBilinear2d, F.interpolate,
        traits=_SPATIAL,
        options={"size": None, "scale_factor": None, "mode": "nearest", "align_corners": None,
                 "recompute_scale_factor": None, "antialias": False}),

    # Ops that pad or join tensors
    _op("pad", F.pad, options={"pad": None, "mode": "constant", "value": None}),
    _op("concat", torch.cat, torch.concat, torch.concatenate, options={"dim": 0}),
    _by_name("stack", options={"dim": 0}),

    # Ops that only move values
    _op("identity", nn.Identity, torch.clone, "clone", "contiguous", traits=_IDENTITY | _PURE),
    _op("dropout", nn.Dropout, F.dropout, traits=_IDENTITY, options=_DROPOUT),
    _op("dropout", nn.Dropout1d, F.dropout1d, traits=_IDENTITY, options=_DROPOUT),
    _op("dropout", nn.Dropout2d, F.dropout2d, traits=_IDENTITY, options=_DROPOUT),
    _op("dropout", nn.Dropout3d, F.dropout3d, traits=_IDENTITY, options=_DROPOUT),
    _by_name("StochasticDepth", "DropPath", traits=Trait.OTHER_MOVE | Trait.HOMOGENEOUS),  # from torchvision and timm
    _by_name("detach", traits=Trait.OTHER_MOVE),
    _by_name("float", traits=Trait.CAST),
    _by_name("to", "type_as", traits=Trait.CAST | Trait.IGNORES_VALUES_OF_OTHER),
    _op("reshape", nn.Flatten, torch.flatten, "flatten", traits=_RESHAPE),
    _op("reshape", torch.reshape, "reshape", "view", traits=_RESHAPE),
    _op("reshape", torch.squeeze, "squeeze", traits=_RESHAPE),
    _op("reshape", torch.unsqueeze, "unsqueeze", traits=_RESHAPE),
    _by_name("unflatten", "Unflatten", traits=_RESHAPE),
    _by_name("view_as", "reshape_as", traits=Trait.RESHAPE | Trait.IGNORES_VALUES_OF_OTHER),
    _op("transpose", torch.transpose, "transpose", traits=Trait.TRANSPOSE),
    _op("transpose", torch.permute, "permute", traits=Trait.TRANSPOSE),
    _by_name("movedim", "swapaxes", traits=Trait.TRANSPOSE),
    _by_name("getitem", traits=Trait.SLICE, options={"index": None}),
    _by_name("narrow", "select", traits=Trait.SLICE),
    _by_name("split", "chunk", "unbind", "tensor_split", "split_with_sizes", traits=Trait.SPLIT),
    _by_name("expand", "repeat", "tile", traits=Trait.REPEAT),
    _by_name("expand_as", traits=Trait.REPEAT | Trait.IGNORES_VALUES_OF_OTHER),
    _by_name("pixel_shuffle", "PixelShuffle", "pixel_unshuffle", "PixelUnshuffle", traits=Trait.OTHER_MOVE),
    _by_name("channel_shuffle", "ChannelShuffle", traits=Trait.OTHER_MOVE, options={"groups": None}),

    # Random numbers
    _by_name(
        "rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "randperm", "random", "random_",
        "normal", "normal_", "normal_functional", "uniform", "uniform_", "bernoulli", "bernoulli_", "multinomial",
        "poisson", "exponential", "exponential_", "gumbel_softmax", "binomial", "cauchy", "cauchy_", "geometric",
        "geometric_", "log_normal", "log_normal_",
        traits=Trait.RANDOM,
    ),
)

TENSOR_KEYWORDS = (
    "condition", "input", "x", "tensors", "query", "key", "value", "attn_mask", "mask", "index", "other", "mat1",
    "mat2", "batch1", "batch2", "tensor1", "tensor2", "end", "src", "running_mean", "running_var", "weight", "bias",
    "min", "max",
)
"""The keywords under which torch's functions take tensors, in the order in which the functions list them."""
# fmt: on

_BY_SPELLING = {spelling: row for row in OP_TABLE for spelling in row.spellings}
_BY_KIND = {kind: row for row in reversed(OP_TABLE) for kind in row.kinds}
_UNKNOWN = _by_name()


def kind_of_spelling(spelling: Any) -> str | None:
    """None for an op that goes by its own name."""
    row = _BY_SPELLING.get(spelling)
    return row.kinds[0] if row else None


def row_of(kind: str, spelling: Any = None) -> Row:
    """The row that lists `spelling`, or else the first row of `kind`. An unknown op gets an empty row."""
    return _BY_SPELLING.get(spelling) or _BY_KIND.get(kind, _UNKNOWN)


def kinds_with(traits: Trait) -> frozenset[str]:
    """The kinds of op that have any of `traits`."""
    return frozenset(kind for kind, row in _BY_KIND.items() if row.traits & traits)


def same_operation(spelling: Any) -> tuple[Any, ...]:
    """Every known way to write what `spelling` writes."""
    row = _BY_SPELLING.get(spelling)
    return row.spellings if row else (spelling,)
