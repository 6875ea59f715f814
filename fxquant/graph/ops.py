"""One name for the module, function and method spellings of an operation."""

import math
import operator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from fxquant.graph.analysis import constant_value, is_impure, overwritten_nodes, target_name
from fxquant.graph.module import fetch, join, regions
from fxquant.graph.nodes import FrozenBatchNorm
from fxquant.graph.trees import map_tensors

# fmt: off
SPELLINGS: list[tuple[Any, ...]] = [
    ("conv", nn.Conv1d, F.conv1d),
    ("conv", nn.Conv2d, F.conv2d),
    ("conv", nn.Conv3d, F.conv3d),
    ("conv", nn.ConvTranspose1d, F.conv_transpose1d),
    ("conv", nn.ConvTranspose2d, F.conv_transpose2d),
    ("conv", nn.ConvTranspose3d, F.conv_transpose3d),
    ("linear", nn.Linear, NonDynamicallyQuantizableLinear, F.linear),
    ("batch_norm", nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, FrozenBatchNorm, F.batch_norm),
    ("layer_norm", nn.LayerNorm, F.layer_norm),
    ("relu", nn.ReLU, F.relu, torch.relu, torch.relu_, "relu", "relu_"),
    ("relu6", nn.ReLU6, F.relu6),
    ("hardtanh", nn.Hardtanh, F.hardtanh, F.hardtanh_),
    ("clamp", torch.clamp, torch.clamp_, torch.clip, "clamp", "clamp_", "clip", "clip_"),
    ("leaky_relu", nn.LeakyReLU, F.leaky_relu, F.leaky_relu_),
    ("prelu", nn.PReLU, F.prelu),
    ("elu", nn.ELU, F.elu, F.elu_),
    ("selu", nn.SELU, F.selu, torch.selu),
    ("gelu", nn.GELU, F.gelu),
    ("silu", nn.SiLU, F.silu),
    ("mish", nn.Mish, F.mish),
    ("softplus", nn.Softplus, F.softplus),
    ("hardswish", nn.Hardswish, F.hardswish),
    ("hardsigmoid", nn.Hardsigmoid, F.hardsigmoid),
    ("sigmoid", nn.Sigmoid, F.sigmoid, torch.sigmoid, torch.sigmoid_, "sigmoid", "sigmoid_"),
    ("tanh", nn.Tanh, F.tanh, torch.tanh, torch.tanh_, "tanh", "tanh_"),
    ("softmax", nn.Softmax, F.softmax, torch.softmax, "softmax"),
    ("add", operator.add, operator.iadd, torch.add, "add", "add_"),
    ("sub", operator.sub, operator.isub, torch.sub, "sub", "sub_"),
    ("mul", operator.mul, operator.imul, torch.mul, "mul", "mul_"),
    ("div", operator.truediv, operator.itruediv, torch.div, "div", "div_"),
    ("matmul", operator.matmul, torch.matmul, torch.mm, "matmul", "mm"),
    ("concat", torch.cat, torch.concat, torch.concatenate),
    ("mean", torch.mean, "mean"),
    ("max_pool", nn.MaxPool1d, F.max_pool1d),
    ("max_pool", nn.MaxPool2d, F.max_pool2d),
    ("max_pool", nn.MaxPool3d, F.max_pool3d),
    ("avg_pool", nn.AvgPool1d, F.avg_pool1d),
    ("avg_pool", nn.AvgPool2d, F.avg_pool2d),
    ("avg_pool", nn.AvgPool3d, F.avg_pool3d),
    ("adaptive_avg_pool", nn.AdaptiveAvgPool1d, F.adaptive_avg_pool1d),
    ("adaptive_avg_pool", nn.AdaptiveAvgPool2d, F.adaptive_avg_pool2d),
    ("adaptive_avg_pool", nn.AdaptiveAvgPool3d, F.adaptive_avg_pool3d),
    ("resize", nn.Upsample, nn.UpsamplingNearest2d, nn.UpsamplingBilinear2d, F.interpolate),
    ("pad", F.pad),
    ("identity", nn.Identity, torch.clone, "clone", "contiguous"),
    ("dropout", nn.Dropout, F.dropout),
    ("dropout", nn.Dropout1d, F.dropout1d),
    ("dropout", nn.Dropout2d, F.dropout2d),
    ("dropout", nn.Dropout3d, F.dropout3d),
    ("reshape", nn.Flatten, torch.flatten, "flatten"),
    ("reshape", torch.reshape, "reshape", "view"),
    ("reshape", torch.squeeze, "squeeze"),
    ("reshape", torch.unsqueeze, "unsqueeze"),
    ("transpose", torch.transpose, "transpose"),
    ("transpose", torch.permute, "permute"),
]
ACTIVATIONS = frozenset({
    "relu", "relu6", "hardtanh", "clamp", "leaky_relu", "prelu", "elu", "selu", "gelu", "silu", "mish", "softplus",
    "hardswish", "hardsigmoid", "sigmoid", "tanh",
})
DROPS_PATHS = frozenset({"StochasticDepth", "DropPath"})
"""torchvision's and timm's modules, which do nothing in eval mode."""
_PURE_KINDS = ACTIVATIONS | {
    "conv", "linear", "layer_norm", "GroupNorm", "RMSNorm", "Embedding", "softmax", "identity", "reshape", "Unflatten",
    "resize", "max_pool", "avg_pool", "adaptive_avg_pool",
}
# fmt: on
_ROWS = {spelling: row for row in SPELLINGS for spelling in row[1:]}


def same_operation(spelling: Any) -> tuple[Any, ...]:
    """Every known way to write what `spelling` writes."""
    return _ROWS[spelling][1:] if spelling in _ROWS else (spelling,)


def lies_under(name: str, glob: str) -> bool:
    """A name selects what lies below it too, and so the layer of a module that is captured on its own."""
    return fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*")


@dataclass(eq=False)
class Op:
    """A node, read the same way whatever its spelling. `prefix` is the path of its graph in the model."""

    graph: fx.GraphModule
    node: fx.Node
    prefix: str = ""
    _analyses: dict[str, Any] = field(default_factory=dict)  # shared by the ops of one graph
    module: Any = field(init=False)
    """The module that the node calls, or None."""

    def __post_init__(self) -> None:
        self.module = fetch(self.graph, str(self.node.target)) if self.node.op == "call_module" else None

    @property
    def spelling(self) -> Any:
        """The module's exact type, the function or the method's name. A subclass is never taken for its base."""
        if self.node.op in ("call_function", "call_method"):
            return self.node.target
        return None if self.module is None else type(self.module)

    @property
    def kind(self) -> str:
        """`"conv"`, `"relu"` and so on. A module class of your own may set `fx_kind`."""
        if self.spelling in _ROWS:
            return str(_ROWS[self.spelling][0])
        if self.module is not None:
            return getattr(self.module, "fx_kind", type(self.module).__name__)
        return target_name(self.node) if self.spelling else self.node.op

    @property
    def is_layer(self) -> bool:
        """A conv or a Linear, still in float."""
        return self.kind in ("conv", "linear")

    @property
    def path(self) -> str:
        """Where the op stands in its own graph's module tree."""
        if self.module is not None:
            return str(self.node.target)
        return join(self.node.meta.get("owner", ""), self.node.name)

    @property
    def name(self) -> str:
        return join(self.prefix, self.path)

    def lies_under(self, glob: str) -> bool:
        return lies_under(self.name, glob)

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The shape of the result on the example, if it is a tensor and the graph has an example."""
        return self.node.meta.get("shape")

    @property
    def is_float(self) -> bool:
        dtype = self.node.meta.get("dtype")
        return dtype is not None and dtype.is_floating_point

    @property
    def has_hooks(self) -> bool:
        return self.module is not None and bool(self.module._forward_hooks or self.module._forward_pre_hooks)

    @property
    def is_constant(self) -> bool:
        """Whether it is a parameter or a buffer, or is computed from those and from literals alone."""
        if "fixed" not in self._analyses:
            self._analyses["fixed"] = constant_nodes(self.graph)
        return self.node in self._analyses["fixed"]

    @property
    def constant(self) -> Any:
        """A copy of the value, or None if it is not constant."""
        if not self.is_constant:
            return None
        return map_tensors(lambda x: x.detach().clone(), constant_value(self.graph, self.node))

    def at(self, node: fx.Node) -> "Op":
        return Op(self.graph, node, self.prefix, self._analyses)

    @property
    def operands(self) -> list[Any]:
        """What flows in, as opposed to options: nodes, and numbers for arithmetic."""
        args, kwargs = self.node.args, self.node.kwargs
        if self.kind == "concat":
            tensors = args[0] if args else kwargs["tensors"]
            return list(tensors) if isinstance(tensors, (list, tuple)) else [tensors]
        given = [*args, *(kwargs[key] for key in ("input", "x", "other") if key in kwargs)]
        return given[: 2 if self.kind in ("add", "sub", "mul", "div", "matmul") else 1]

    def option(self, name: str, position: int, default: Any = None) -> Any:
        """A setting: the module's attribute, or the call's argument by name or position."""
        if self.module is not None:
            return getattr(self.module, name, default)
        return self.node.args[position] if position < len(self.node.args) else self.node.kwargs.get(name, default)

    @property
    def bounds(self) -> tuple[float, float] | None:
        """The interval, around zero, that a clipping op leaves unchanged. None for any other op."""
        if hasattr(self.module, "fx_bounds"):
            return self.module.fx_bounds
        if self.kind in ("relu", "relu6"):
            return 0.0, math.inf if self.kind == "relu" else 6.0
        if self.kind == "hardtanh":
            low, high = self.option("min_val", 1, -1.0), self.option("max_val", 2, 1.0)
        elif self.kind == "clamp":
            low, high = self.option("min", 1), self.option("max", 2)
            low, high = -math.inf if low is None else low, math.inf if high is None else high
        else:
            return None
        is_literal = isinstance(low, (int, float)) and isinstance(high, (int, float))
        return (float(low), float(high)) if is_literal and low <= 0 < high else None

    def __repr__(self) -> str:
        return f"{self.name} ({self.kind})"


def ops(graph: fx.GraphModule, prefix: str = "") -> list[Op]:
    analyses: dict[str, Any] = {}
    return [Op(graph, node, prefix, analyses) for node in graph.graph.nodes]


def constant_nodes(graph: fx.GraphModule) -> set[fx.Node]:
    """Nodes that pure functions and pure modules compute from parameters and buffers alone."""
    overwritten = overwritten_nodes(graph)
    fixed: set[fx.Node] = set()
    for node in graph.graph.nodes:
        if node not in overwritten and fixed.issuperset(node.all_input_nodes) and _is_pure(Op(graph, node)):
            fixed.add(node)
    return fixed


def _is_pure(op: Op) -> bool:
    if op.node.op == "get_attr":
        return isinstance(fetch(op.graph, str(op.node.target)), torch.Tensor)
    if op.module is not None:
        is_stock = op.spelling.__module__.startswith("torch.nn.")
        if not is_stock or op.kind not in _PURE_KINDS or op.has_hooks:
            return False
    return op.spelling is F.normalize or not is_impure(op.graph, op.node)  # by name, it passes for `normal`


def all_ops(model: nn.Module) -> list[Op]:
    """Those of the model's own graph, and of the graphs below its opaque modules."""
    return [op for prefix, graph in regions(model) for op in ops(graph, prefix)]
