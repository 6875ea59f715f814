"""Writes the source of a network from Hypothesis's choices. Every choice shrinks toward leaving something out."""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from fxquant.testing.network import Network

FEATURES = frozenset(
    {"residuals", "branches", "concats", "pools", "shared_modules", "second_readers", "in_place", "functional"}
    | {"transposed", "odd_gammas", "dead_channels", "products", "layer_norms", "reshapes", "embeddings"}
)
"""What a network may contain. Pass `without=` to leave some out."""

# A kind of block is listed as often as it should be drawn. The kinds that are no features cannot be left out.
_BLOCKS = ["group"] * 2 + ["norm_relu"] * 3 + ["relu_between"] * 4 + ["residuals", "branches", "concats", "pools"]
_BLOCKS += ["products", "layer_norms", "layer_norms", "reshapes", "embeddings"]
_POSITIONS = 64
"""The rows of a position embedding. Positions wrap around, since transposed convs can make an axis of any length."""

# Each activation is given as a module, as a function, and as an in-place statement if it has one.
_ACTIVATIONS = [
    ("nn.ReLU({})", "{}.relu()", "{}.relu_()"),
    ("nn.ReLU6({})", "F.relu6({})", "F.relu6({}, inplace=True)"),
    ("nn.LeakyReLU(0.1, {})", "F.leaky_relu({}, 0.1)", "F.leaky_relu_({}, 0.1)"),
    ("nn.SiLU({})", "F.silu({})", "F.silu({}, inplace=True)"),
    ("nn.Hardswish({})", "F.hardswish({})", "F.hardswish({}, inplace=True)"),
    ("nn.Hardsigmoid({})", "F.hardsigmoid({})", None),
    ("nn.Sigmoid()", "torch.sigmoid({})", None),
    ("nn.GELU()", "F.gelu({})", None),
]


def check_features(without: Collection[str]) -> None:
    unknown = set(without) - FEATURES
    if unknown:
        raise InvalidArgument(f"without={sorted(unknown)!r} is not among {sorted(FEATURES)}")


class Value(NamedTuple):
    """A tensor in the generated `forward`."""

    name: str
    channels: int


class Builder:
    """Writes a network line by line. A rank of zero means Linear layers."""

    def __init__(self, draw: st.DrawFn, ranks: Sequence[int], max_channels: int, without: Collection[str]) -> None:
        self.draw = draw
        self.features = FEATURES - set(without)
        self.channels = st.integers(1, max_channels)
        self.rank = self.pick(*ranks)
        self.init: list[str] = []
        self.forward: list[str] = []
        self.extra_outputs: list[str] = []
        self.input = Value("x", draw(self.channels))
        self._numbers = itertools.count(1)

    def pick(self, *choices: Any) -> Any:
        """A choice that is listed twice is twice as likely. Hypothesis shrinks toward the first."""
        return self.draw(st.sampled_from(choices))

    def number(self, low: int, high: int) -> int:
        return self.draw(st.integers(low, high))

    def maybe(self, feature: str, one_in: int = 4) -> bool:
        return feature in self.features and self.draw(st.integers(1, one_in)) == one_in

    def module(self, stem: str, constructor: str) -> str:
        """Add a line to `__init__`, and return the new module's name."""
        name = f"self.{stem}{next(self._numbers)}"
        self.init.append(f"{name} = {constructor}")
        return name

    def assign(self, expression: str, channels: int) -> Value:
        """Add a line to `forward`."""
        name = f"y{next(self._numbers)}"
        self.forward.append(f"{name} = {expression}")
        return Value(name, channels)

    def layer(self, x: Value, channels: int, may_resize: bool) -> str:
        """Declare a layer, and return its call with a `{}` for the input."""
        if self.rank:
            is_transposed = self.maybe("transposed")
            module = f"ConvTranspose{self.rank}d" if is_transposed else f"Conv{self.rank}d"
            function = f"conv_transpose{self.rank}d" if is_transposed else f"conv{self.rank}d"
            kernel_size = self.pick(1, 3)
            sizes = f"{x.channels}, {channels}, {kernel_size}"
            options = self._conv_options(x.channels, channels, kernel_size, may_resize)
        else:
            module = "Linear"
            function = "linear"
            sizes = f"{x.channels}, {channels}"
            options = ""
        bias = self.pick("", ", bias=False")
        name = self.module("layer", f"nn.{module}({sizes}{options}{bias})")
        if self.maybe("dead_channels", 6):
            self.init.append(f"{name}.weight.data[0] = 0.0")
        if self.maybe("functional"):
            return f"F.{function}({{}}, {name}.weight, {name}.bias{options})"
        return name + "({})"

    def _conv_options(self, in_channels: int, out_channels: int, kernel_size: int, may_resize: bool) -> str:
        """The keyword arguments that differ from torch's defaults, each after a comma."""
        dilation = self.pick(1, 1, 2) if kernel_size > 1 else 1
        stride = self.pick(1, 1, 2) if may_resize else 1
        groups = self.pick(*(n for n in range(1, out_channels + 1) if in_channels % n == out_channels % n == 0))
        drawn = {"stride": stride, "dilation": dilation, "groups": groups}
        options = {key: value for key, value in drawn.items() if value > 1}
        if kernel_size > 1:
            options["padding"] = kernel_size // 2 * dilation
        return "".join(f", {key}={value}" for key, value in options.items())

    def norm(self, x: Value) -> Value:
        settings = self.pick("", ", eps=0.1", ", eps=0.01", ", affine=False")
        name = self.module("norm", f"trained(nn.BatchNorm{max(self.rank, 1)}d({x.channels}{settings}))")
        if "affine" not in settings:
            self.maybe_odd_gamma(name)
        if self.maybe("functional"):
            tensors = ", ".join(f"{name}.{part}" for part in ("running_mean", "running_var", "weight", "bias"))
            return self.assign(f"F.batch_norm({x.name}, {tensors}, eps={name}.eps)", x.channels)
        return self.assign(f"{name}({x.name})", x.channels)

    def maybe_odd_gamma(self, norm: str) -> None:
        if self.maybe("odd_gammas", 2):
            self.init.append(f"{norm}.weight.data[0] = {self.pick(-1.0, 0.0)}")

    def channel_norm(self, kind: str, x: Value, eps: float) -> str:
        """Declare a LayerNorm or an RMSNorm of the last axis, and return its name."""
        name = self.module("norm", f"trained(nn.{kind}({x.channels}, eps={eps}))")
        self.maybe_odd_gamma(name)
        return name

    def relu(self, x: Value) -> Value:
        return self.activation(x, _ACTIVATIONS[:1])

    def activation(self, x: Value, choices: Sequence[tuple[str, str, str | None]] = _ACTIVATIONS) -> Value:
        module, function, statement = self.pick(*choices)
        in_place = self.maybe("in_place")
        if not self.maybe("functional", 2):
            name = self.module("act", module.format("inplace=True" if in_place else "").replace(", )", ")"))
            return self.assign(f"{name}({x.name})", x.channels)
        if in_place and statement:
            self.forward.append(statement.format(x.name))
            return x
        return self.assign(function.format(x.name), x.channels)

    def tail(self, y: Value) -> Value:
        """An optional norm and an optional activation, whose inputs may have second readers."""
        has_norm = self.pick(False, True, True)
        has_activation = self.pick(False, True)
        if has_norm:
            y = self.norm(self.maybe_read_twice(y))
        if has_activation:
            y = self.activation(self.maybe_read_twice(y))
        return y

    def maybe_read_twice(self, y: Value) -> Value:
        if self.maybe("second_readers", 5):
            self.extra_outputs.append(y.name)
        return y

    def _norm_and_relu(self, y: Value) -> Value:
        if self.maybe("second_readers", 8):
            self.extra_outputs.append(y.name)
        return self.relu(self.norm(y))

    def _usual_group(self, x: Value, channels: int | None = None) -> Value:
        """A group that is most often a layer, a BatchNorm and a ReLU, as in real networks."""
        return self.group(x, channels, tail=self.pick(self.tail, self._norm_and_relu, self._norm_and_relu))

    def _bare_layer(self, x: Value, channels: int | None = None) -> Value:
        return self.group(x, channels, tail=lambda y: y)

    def group(
        self,
        x: Value,
        channels: int | None = None,
        may_resize: bool = False,
        tail: Callable[[Value], Value] | None = None,
    ) -> Value:
        """A layer, and what `tail` puts after it."""
        tail = tail or self.tail
        channels = channels or self.draw(self.channels)
        call = self.layer(x, channels, may_resize)
        if self.maybe("shared_modules", 5):
            other_call = self.assign(call.format(f"-{x.name}"), channels)
            self.extra_outputs.append(tail(other_call).name)
        return tail(self.assign(call.format(x.name), channels))

    def block(self, x: Value) -> Value:
        kind = self.pick(*(kind for kind in _BLOCKS if kind in self.features or kind not in FEATURES))
        if kind == "group":
            return self.group(x, may_resize=True)
        if kind == "norm_relu":
            return self.group(x, may_resize=True, tail=self._norm_and_relu)
        if kind == "relu_between":
            return self._bare_layer(self.maybe_read_twice(self.relu(self._bare_layer(x))))
        if kind == "residuals":
            return self._sum(self._usual_group(x, x.channels), x)
        if kind == "products":
            return self._gated(x)
        if kind == "layer_norms":
            return self._layer_norm(self._bare_layer(x))
        first = self._usual_group(x)
        if kind == "reshapes":
            return self._shuffled(first)
        if kind == "embeddings":
            return self._with_positions(first)
        if kind == "pools":
            pool = f"F.{self.pick('max', 'avg')}_pool{self.rank}d({first.name}, 1 + ({first.name}.shape[-1] > 1))"
            return self.assign(pool, first.channels) if self.rank else first
        if kind == "branches":
            return self._sum(first, self.group(x, first.channels))
        second = self.group(x)
        return self.assign(f"torch.cat([{first.name}, {second.name}], 1)", first.channels + second.channels)

    def _gated(self, x: Value) -> Value:
        """A gate for each value, or for each channel as in squeeze-excite."""
        source = x
        if self.rank and self.pick(False, True):
            source = self.assign(f"{x.name}.mean({tuple(range(2, 2 + self.rank))}, keepdim=True)", x.channels)
        gate = self._bare_layer(source, x.channels)
        return self.assign(f"{x.name} * {gate.name}.sigmoid()", x.channels)

    def _layer_norm(self, x: Value) -> Value:
        # With so few channels, the default epsilon would magnify rounding errors hundreds of times.
        norm = self.channel_norm("LayerNorm", x, eps=self.pick(0.1, 0.01))
        if not self.rank:
            return self.assign(f"{norm}({x.name})", x.channels)
        return self.assign(f"{norm}({x.name}.transpose(1, -1)).transpose(1, -1)", x.channels)

    def _shuffled(self, x: Value) -> Value:
        """ShuffleNet's channel shuffle."""
        groups = self.pick(*(n for n in range(1, x.channels + 1) if x.channels % n == 0))
        sizes = [f"{x.name}.shape[0]", groups, x.channels // groups]
        sizes += [f"{x.name}.shape[{axis}]" for axis in range(2, 2 + self.rank)]
        split = self.assign(f"{x.name}.reshape({', '.join(map(str, sizes))})", groups)
        return self.assign(f"{split.name}.transpose(1, 2).flatten(1, 2)", x.channels)

    def _with_positions(self, x: Value) -> Value:
        """Add an embedding of the position along the last axis. The output of a Linear has no such axis."""
        if not self.rank:
            return x
        embedding = self.module("embedding", f"nn.Embedding({_POSITIONS}, {x.channels})")
        rows = self.assign(f"{embedding}(torch.arange({x.name}.shape[-1]) % {_POSITIONS})", x.channels)
        index = ", ".join([":", *["None"] * (self.rank - 1), ":"])
        return self.assign(f"{x.name} + {rows.name}.transpose(0, 1)[{index}]", x.channels)

    def _sum(self, first: Value, second: Value) -> Value:
        total = self.assign(f"{first.name} + {second.name}", first.channels)
        if self.maybe("in_place"):
            total = self.assign(f"{first.name}.clone()", first.channels)
            self.forward.append(f"{total.name} += {second.name}")
        return self.activation(total) if self.pick(False, True) else total

    def return_outputs(self, y: Value) -> None:
        self.forward.append(f"return {', '.join([y.name, *self.extra_outputs])}")

    def finish(self, y: Value) -> Network:
        self.return_outputs(y)
        shape = (2, self.input.channels, *[self.pick(3, 4, 5)] * self.rank)
        return Network.from_lines(self.init, self.forward, shape, self.draw(st.integers(0, 99)))
