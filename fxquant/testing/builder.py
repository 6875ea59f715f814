"""The layers, groups and blocks of which generated networks are made."""

from collections.abc import Callable, Collection, Sequence

from hypothesis import strategies as st

from fxquant.testing.network import Network
from fxquant.testing.writer import FEATURES, Value, Writer, keywords

RANKS = (2, 1, 3, 0)
"""The numbers of axes that a tensor may have after its channels."""
_BLOCK_SHARES = {
    "group": 1,
    "usual_group": 4,
    "stack": 6,
    "residuals": 1,
    "branches": 1,
    "concats": 1,
    "pools": 1,
    "products": 1,
    "layer_norms": 1,
    "reshapes": 1,
    "embeddings": 1,
}
"""How often each kind of block is drawn. The kinds that are not among the `FEATURES` cannot be left out."""
_POSITIONS = 64
"""The rows of a position embedding. Positions wrap around, since transposed convs can make an axis of any length."""
_OUTLIER_GAIN = 16
"""It takes a channel well past the ends of ReLU6 and Hardswish, which freshly initialized layers never reach."""

# Each activation is given as a module, as a function, and as an in-place statement if it has one.
_RELU = ("nn.ReLU({})", "{}.relu()", "{}.relu_()")
_ACTIVATIONS = [
    _RELU,
    ("nn.ReLU6({})", "F.relu6({})", "F.relu6({}, inplace=True)"),
    ("nn.LeakyReLU(0.1, {})", "F.leaky_relu({}, 0.1)", "F.leaky_relu_({}, 0.1)"),
    ("nn.SiLU({})", "F.silu({})", "F.silu({}, inplace=True)"),
    ("nn.Hardswish({})", "F.hardswish({})", "F.hardswish({}, inplace=True)"),
    ("nn.Hardsigmoid({})", "F.hardsigmoid({})", None),
    ("nn.Sigmoid()", "torch.sigmoid({})", None),
    ("nn.GELU()", "F.gelu({})", None),
]
_MOSTLY_RELU = [_RELU] * 2 * len(_ACTIVATIONS) + _ACTIVATIONS


class Builder(Writer):
    """Writes a network of one of the `ranks`. A rank of zero means Linear layers."""

    def __init__(self, draw: st.DrawFn, ranks: Sequence[int], max_channels: int, without: Collection[str]) -> None:
        super().__init__(draw, without)
        self.rank: int = self.pick(*ranks)
        self.max_channels = max_channels

    def any_channels(self) -> int:
        return self.number(1, self.max_channels)

    def any_sides(self) -> list[int]:
        """The sizes of an input after its channels. The last is the shortest, so a pool need check only that one."""
        return sorted((self.number(3, 5) for _ in range(self.rank)), reverse=True)

    def finish(self, y: Value, sample_shape: Sequence[int]) -> Network:
        return Network.from_lines(self.init, self.forward_returning(y), (2, *sample_shape), self.seed())

    # Layers, norms and activations

    def layer(self, x: Value, channels: int, may_resize: bool = False) -> str:
        """Declare a layer, and return its call with a `{}` for the input."""
        is_functional = self.has("functional")
        if self.rank:
            is_transposed = self.has("transposed")
            module = f"ConvTranspose{self.rank}d" if is_transposed else f"Conv{self.rank}d"
            function = f"conv_transpose{self.rank}d" if is_transposed else f"conv{self.rank}d"
            kernel_size, options = self._conv_options(x.channels, channels, may_resize)
            # Only a plain conv module takes a padding mode.
            if self.has("padding_modes") and "padding" in options and not (is_transposed or is_functional):
                options += keywords(padding_mode="replicate")
            sizes = f"{x.channels}, {channels}, {kernel_size}"
        else:
            module = "Linear"
            function = "linear"
            sizes = f"{x.channels}, {channels}"
            options = ""
        bias = self.pick("", ", bias=False")
        name = self.module("layer", f"nn.{module}({sizes}{options}{bias})")
        self.maybe_odd_weights(name)
        if is_functional:
            return f"F.{function}({{}}, {name}.weight, {name}.bias{options})"
        return name + "({})"

    def _conv_options(self, in_channels: int, out_channels: int, may_resize: bool) -> tuple[object, str]:
        """The kernel size, and the keyword arguments that differ from torch's defaults."""
        kernel = self.pick(1, 1, 1, 3, 3, "lopsided")
        dilation = self.pick(1, 1, 2)
        stride = self.pick(1, 1, 2) if may_resize else 1
        groups = self.pick(*(n for n in range(1, out_channels + 1) if in_channels % n == out_channels % n == 0))
        options = keywords(stride=stride if stride > 1 else None, groups=groups if groups > 1 else None)
        if kernel == 1:
            return 1, options
        options += keywords(dilation=dilation if dilation > 1 else None)
        if kernel == 3:
            return 3, options + keywords(padding=dilation)
        other_axes = self.rank - 1
        return (1,) * other_axes + (3,), options + keywords(padding=(0,) * other_axes + (dilation,))

    def maybe_odd_weights(self, layer: str) -> None:
        if self.has("dead_channels"):
            self.init.append(f"{layer}.weight.data[0] = 0.0")
        if self.has("outliers"):
            self.init.append(f"{layer}.weight.data[-1] *= {_OUTLIER_GAIN}")

    def maybe_odd_gamma(self, norm: str) -> None:
        is_odd = self.has("odd_gammas")
        gamma = self.pick(-1.0, 0.0)
        if is_odd:
            self.init.append(f"{norm}.weight.data[0] = {gamma}")

    def batch_norm(self, x: Value) -> Value:
        settings = self.pick("", ", eps=0.1", ", eps=0.01", ", affine=False")
        name = self.module("norm", f"trained(nn.BatchNorm{max(self.rank, 1)}d({x.channels}{settings}))")
        if "affine" not in settings:
            self.maybe_odd_gamma(name)
        if self.has("functional"):
            tensors = ", ".join(f"{name}.{part}" for part in ("running_mean", "running_var", "weight", "bias"))
            return self.assign(f"F.batch_norm({x.name}, {tensors}, eps={name}.eps)", x.channels)
        return self.assign(f"{name}({x.name})", x.channels)

    def last_axis_norm(self, kind: str, x: Value, eps: float, bias: bool | None = None) -> str:
        """Declare a LayerNorm or an RMSNorm, and return its name."""
        name = self.module("norm", f"trained(nn.{kind}({x.channels}, eps={eps}{keywords(bias=bias)}))")
        self.maybe_odd_gamma(name)
        return name

    def activation(self, x: Value, choices: Sequence[tuple[str, str, str | None]] = _ACTIVATIONS) -> Value:
        module, function, statement = self.pick(*choices)
        in_place = self.has("in_place")
        # Half of all activations are functions, as in real models. A function is the simpler, since it adds no module.
        if self.one_in(2) or "functional" not in self.features:
            name = self.module("act", module.format("inplace=True" if in_place else "").replace(", )", ")"))
            return self.assign(f"{name}({x.name})", x.channels)
        if in_place and statement:
            self.forward.append(statement.format(x.name))
            return x
        return self.assign(function.format(x.name), x.channels)

    # Groups

    def _any_tail(self, y: Value) -> Value:
        y = self.unless_left_out(lambda y: self.batch_norm(self.maybe_read_twice(y)), y, one_in=3)
        return self.unless_left_out(lambda y: self.activation(self.maybe_read_twice(y)), y, one_in=2)

    def _usual_tail(self, y: Value) -> Value:
        """Nearly always a BatchNorm and a ReLU."""
        y = self.unless_left_out(lambda y: self.batch_norm(self.maybe_read_twice(y)), y, one_in=10)
        return self.unless_left_out(lambda y: self.activation(y, [_RELU]), y, one_in=10)

    def _layer_with(self, tail: Callable[[Value], Value], x: Value, channels: int | None, may_resize: bool) -> Value:
        if channels is None:
            drawn = self.any_channels()
            channels = x.channels if self.one_in(3) else drawn  # Equal widths allow grouped and depthwise convs.
        call = self.layer(x, channels, may_resize)
        if self.has("shared_modules"):
            second_call = self.assign(call.format(f"-{x.name}"), channels)
            self.extra_outputs.append(tail(second_call).name)
        return tail(self.assign(call.format(x.name), channels))

    def bare_layer(self, x: Value, channels: int | None = None, may_resize: bool = False) -> Value:
        return self._layer_with(lambda y: y, x, channels, may_resize)

    def group(self, x: Value, channels: int | None = None, may_resize: bool = False) -> Value:
        """A layer, an optional BatchNorm and an optional activation."""
        return self._layer_with(self._any_tail, x, channels, may_resize)

    def _usual_group(self, x: Value, channels: int | None = None, may_resize: bool = False) -> Value:
        return self._layer_with(self._usual_tail, x, channels, may_resize)

    # Blocks

    def blocks(self, x: Value, at_most: int) -> Value:
        """At least one block. Shrinking can remove any of them."""
        y = self.optional_blocks(x, at_most - 1)
        return self.unless_left_out(self.block, y, one_in=3, is_needed=y is x)

    def optional_blocks(self, x: Value, at_most: int) -> Value:
        for _ in range(at_most):
            x = self.unless_left_out(self.block, x, one_in=3)
        return x

    def block(self, x: Value) -> Value:
        kinds = [kind for kind in _BLOCK_SHARES if kind in self.features or kind not in FEATURES]
        match self.pick(*(kind for kind in kinds for _ in range(_BLOCK_SHARES[kind]))):
            case "group":
                return self.group(x, may_resize=True)
            case "usual_group":
                return self._usual_group(x, may_resize=True)
            case "stack":
                return self._stack(x)
            case "residuals":
                return self._sum(self._usual_group(x, x.channels), x)
            case "branches":
                first = self._usual_group(x)
                return self._sum(first, self.group(x, first.channels))
            case "concats":
                first, second = self._usual_group(x), self.group(x)
                return self.assign(f"torch.cat([{first.name}, {second.name}], 1)", first.channels + second.channels)
            case "pools":
                return self._pooled(self._usual_group(x))
            case "products":
                return self._gated(x)
            case "layer_norms":
                return self._layer_norm(self.bare_layer(x))
            case "reshapes":
                return self._shuffled(self._usual_group(x))
            case _:
                return self._with_positions(self._usual_group(x))

    def _stack(self, x: Value) -> Value:
        """Layers with activations between them, as in an MLP or in a CNN whose BatchNorms are folded."""

        def layer_and_activation(x: Value) -> Value:
            y = self.maybe_read_twice(self.bare_layer(x))
            return self.maybe_read_twice(self.activation(y, _MOSTLY_RELU))

        x = self.unless_left_out(layer_and_activation, x, one_in=2)
        return self.bare_layer(layer_and_activation(x))

    def _sum(self, first: Value, second: Value) -> Value:
        if self.has("in_place"):
            total = self.assign(f"{first.name}.clone()", first.channels)
            self.forward.append(f"{total.name} += {second.name}")
        else:
            total = self.assign(f"{first.name} + {second.name}", first.channels)
        return self.unless_left_out(self.activation, total, one_in=2)

    def _pooled(self, x: Value) -> Value:
        if not self.rank:
            return x
        kernel_size = f"1 + ({x.name}.shape[-1] > 1)"
        return self.assign(f"F.{self.pick('max', 'avg')}_pool{self.rank}d({x.name}, {kernel_size})", x.channels)

    def _gated(self, x: Value) -> Value:
        """A gate for each value, or for each channel as in squeeze-excite."""
        source = x
        if self.rank and self.one_in(2):
            source = self.assign(f"{x.name}.mean({tuple(range(2, 2 + self.rank))}, keepdim=True)", x.channels)
        gate = self.bare_layer(source, x.channels)
        return self.assign(f"{x.name} * {gate.name}.sigmoid()", x.channels)

    def _layer_norm(self, x: Value) -> Value:
        # With so few channels, the default epsilon would magnify rounding errors hundreds of times.
        norm = self.last_axis_norm("LayerNorm", x, eps=self.pick(0.1, 0.01))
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
