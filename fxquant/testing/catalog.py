"""The ops from which a pattern is planted. Each is source code, with the op that it becomes in a graph."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from fxquant.graph.module import Captured
from fxquant.graph.ops import Op
from fxquant.passes import Normalize
from fxquant.testing.network import Network
from fxquant.tracing import capture

WIDTH = 4
"""The size of every axis but the batch in the catalog's graph, on which a pattern's tests are tried."""

_ACTIVATIONS = (
    "ReLU ReLU6 LeakyReLU SiLU GELU Hardswish Hardsigmoid Hardtanh Sigmoid Tanh ELU SELU CELU Mish Softplus Softsign "
    "LogSigmoid PReLU"
)
_METHODS = "abs erf square exp sin sqrt rsqrt"
_FACTORS = (0.5, math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715)
"""The constants of the decompositions of GELU."""
_LAST_AXIS_NORMS = (
    ("LayerNorm", ""),
    ("LayerNorm", ", bias=False"),
    ("LayerNorm", ", elementwise_affine=False"),
    ("RMSNorm", ""),
    ("RMSNorm", ", elementwise_affine=False"),
)


class Entry(NamedTuple):
    """An op as source code.

    In `call`, `{0}`, `{1}` and `{2}` are the operands, and `{module}` is what `constructor` makes. In `constructor`,
    `{C}` is the number of channels of the operand, and `{K}` and `{L}` are the lengths of its last two axes.
    """

    call: str
    constructor: str = ""

    @property
    def arity(self) -> int:
        return sum(f"{{{index}}}" in self.call for index in range(3))

    @property
    def is_functional(self) -> bool:
        """Whether it hands the module's weights to a function, and does not call the module."""
        return "{module}." in self.call

    def constructor_for(self, shape: Sequence[int]) -> str:
        return self.constructor.format(C=shape[1], K=shape[-2], L=shape[-1])


def _spatial_modules(rank: int) -> list[str]:
    sizes = ["1", "3, padding=1", "3", "3, padding=2, dilation=2", "1, stride=2"]
    sizes += ["1, groups={C}", "3, padding=1, groups={C}"]
    layers = [f"nn.{layer}{rank}d({{C}}, {{C}}, {size}" for size in sizes for layer in ("Conv", "ConvTranspose")]
    layers += [f"nn.{layer}{rank}d({{C}}, 2 * {{C}}, 1" for layer in ("Conv", "ConvTranspose")]
    modules = [layer + ending for layer in layers for ending in (")", ", bias=False)")]
    modules += [f"nn.Conv{rank}d({{C}}, {{C}}, {size}, padding={size // 2})" for size in (5, 7)]
    modules += [f"nn.{kind}Pool{rank}d(3, 1, 1)" for kind in ("Max", "Avg")]
    modules += [f"nn.AdaptiveAvgPool{rank}d(1)", "nn.Upsample(scale_factor=2)", "nn.GroupNorm(1, {C}, 0.1)"]
    return [*modules, f"nn.InstanceNorm{rank}d({{C}}, 0.1)", "trained(nn.LayerNorm(({K}, {L}), 0.1))"]


def _entries(rank: int) -> list[Entry]:
    modules = [f"trained(nn.{norm}({{L}}, 0.1{rest}))" for norm, rest in _LAST_AXIS_NORMS]
    modules += _spatial_modules(rank) if rank else []
    # Square weights alone would hide a mix-up of the two axes, or of the sizes of several layers.
    modules += ["nn.Linear({L}, {L})", "nn.Linear({L}, {L}, bias=False)", "nn.Linear({L}, 2 * {L})"]
    modules += [f"trained(nn.BatchNorm{max(rank, 1)}d({{C}}{rest}))" for rest in ("", ", eps=0.1", ", affine=False")]
    modules += [f"nn.{name}()" for name in _ACTIVATIONS.split()]
    modules += ["nn.Softmax(1)", "nn.Softmax(-1)", "nn.Dropout()", "nn.Flatten()"]
    calls = ["{0} + {1}", "{0} - {1}", "{0} * {1}", "{0} / {1}", "torch.maximum({0}, {1})", "torch.minimum({0}, {1})"]
    calls += ["{0} + 1", "{0} + 0.01", "{0}.pow(2)", "{0}.pow(3)", *(f"{{0}} * {factor}" for factor in _FACTORS)]
    calls += ["torch.cat([{0}, {1}], 1)", "-{0}", "{0}.clamp(-1, 1)", *(f"{{0}}.{name}()" for name in _METHODS.split())]
    calls += ["{0}.flip(1)", "{0}.mean(-1, keepdim=True)", "{0}.sum(-1, keepdim=True)", "{0}.reshape({0}.shape)"]
    if rank:
        calls += ["F.scaled_dot_product_attention({0}, {1}, {2})", "{0} @ {1}", "{0}.transpose(-2, -1)"]
        calls += ["F.pad({0}, (1, 1))", f"{{0}}.permute{(0, *range(2, rank + 2), 1)}"]
    embedding = Entry("{module}({0}.argmax(-1))", "nn.Embedding({L}, {L})")
    # A subclass of nn.LayerNorm, such as timm's, is captured as this call, which has no module.
    functional_norm = Entry(
        "F.layer_norm({0}, {module}.normalized_shape, {module}.weight, {module}.bias, {module}.eps)",
        "trained(nn.LayerNorm({L}, 0.1))",
    )
    return [*(Entry("{module}({0})", module) for module in modules), embedding, functional_norm, *map(Entry, calls)]


def graph_of(network: Network) -> Captured:
    return Normalize()(capture(network.model, network.inputs))


class Catalog(NamedTuple):
    ops: dict[Entry, Op]
    input: Op
    parameter: Op


@functools.cache
def catalog(rank: int) -> Catalog:
    """The catalog for tensors with `rank` axes after the channels."""
    shape = (2, *[WIDTH] * (rank + 1))
    entries = _entries(rank)
    init = [f"self.weight = nn.Parameter(torch.ones({WIDTH}))"]
    calls = []
    for index, entry in enumerate(entries):
        if entry.constructor:
            init.append(f"self.op{index} = {entry.constructor_for(shape)}")
        calls.append(entry.call.format("x", "y", "z", module=f"self.op{index}"))
    forward = ["y, z = x.cosh(), x.cos()", f"return x, self.weight, {', '.join(calls)}"]
    graph = graph_of(Network.from_lines(init, forward, shape))
    x, parameter, *ops = (Op(graph, node) for node in graph.graph.output_node().all_input_nodes)
    return Catalog(dict(zip(entries, ops, strict=True)), x, parameter)
