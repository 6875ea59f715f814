"""A strategy for networks whose options and sizes exporters and runtimes tend to get wrong."""

from collections.abc import Callable, Sequence

from hypothesis import assume
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from fxquant.testing.builder import Builder
from fxquant.testing.network import Network, output_shape
from fxquant.testing.replay import shown
from fxquant.testing.writer import Value, check_positive, keywords

_LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}
# For each rank, the shortest and the longest side of an example. More axes get shorter sides, to stay quick.
_SIDES = {1: (12, 60), 2: (9, 20), 3: (6, 10)}
_MAX_CHANNELS = 6
_WITHOUT = {"second_readers", "shared_modules", "transposed", "outliers"}
"""A network has one output, grows at most once, and keeps its channels in ranges that 8 bits can hold together."""


class _AwkwardBuilder(Builder):
    """Each method that takes `x`, but for `step`, returns an expression in `x`, with as many channels as `x` has."""

    has_grown = False

    def growth(self, factor: float) -> float:
        """A network enlarges its input only once, or it would fill the memory at a large size."""
        if factor >= 2:
            if self.has_grown:
                return 1
            self.has_grown = True
        return min(factor, 2) if self.rank == 3 else factor

    def per_axis(self, low: int, high: int) -> tuple[int, ...]:
        return tuple(self.number(low, high) for _ in range(self.rank))

    def axis(self) -> int:
        return self.number(2, self.rank + 1)

    def call_of_new(self, stem: str, constructor: str, x: Value) -> str:
        return f"{self.module(stem, constructor)}({x.name})"

    def conv(self, x: Value) -> str:
        kernel = self.per_axis(1, 4)
        stride = self.pick(1, 1, 2, 3)
        dilation = self.pick(1, 1, 2)
        options = keywords(
            stride=stride,
            dilation=dilation,
            groups=self.pick(None, x.channels),
            padding=self.pick(0, 1, 2, "same" if stride == 1 else 3),
            padding_mode=self.pick(None, "reflect", "replicate", "circular"),
        )
        return self.call_of_new("conv", f"nn.Conv{self.rank}d({x.channels}, {x.channels}, {kernel}{options})", x)

    def transposed_conv(self, x: Value) -> str:
        stride = int(self.growth(self.number(1, 3)))
        options = keywords(
            stride=stride,
            padding=self.number(0, 1),
            output_padding=self.number(0, stride - 1),
            dilation=self.pick(None, 2),
            groups=self.pick(None, x.channels),
        )
        layer = f"nn.ConvTranspose{self.rank}d({x.channels}, {x.channels}, {self.number(1, 4)}{options})"
        return self.call_of_new("conv", layer, x)

    def pool(self, x: Value) -> str:
        kind = self.pick("Avg", "Max")
        kernel = self.number(1, 4)
        options = keywords(
            stride=self.pick(None, 1, 2, 3), padding=self.number(0, kernel // 2), ceil_mode=self.pick(None, True, True)
        )
        if kind == "Max":
            options += keywords(dilation=self.pick(None, None, 2))
        else:
            options += keywords(count_include_pad=self.pick(None, False))
            if self.rank > 1:
                options += keywords(divisor_override=self.pick(None, None, 3))
        return self.call_of_new("pool", f"nn.{kind}Pool{self.rank}d({kernel}{options})", x)

    def adaptive_pool(self, x: Value) -> str:
        return f"F.adaptive_{self.pick('avg', 'max')}_pool{self.rank}d({x.name}, {self.per_axis(1, 7)})"

    def mode(self) -> str:
        """The keyword arguments that say how `interpolate` resizes."""
        smooth = [_LINEAR_MODES[self.rank]]
        if self.rank == 2:
            smooth.append("bicubic")
        mode = self.pick("nearest", "nearest", "nearest-exact", "area", *smooth)
        if mode not in smooth:
            return keywords(mode=mode)
        antialias = self.pick(None, None, True) if self.rank == 2 else None
        return keywords(mode=mode, align_corners=self.pick(None, True), antialias=antialias)

    def resize(self, x: Value) -> str:
        if self.pick(False, True):
            return f"F.interpolate({x.name}, {self.per_axis(2, 2 * _SIDES[self.rank][1])}{self.mode()})"
        factor = self.growth(self.pick(2, 0.5, 3, 1.5, 0.7, 1.3, 1 / 3))
        options = keywords(scale_factor=factor, recompute_scale_factor=self.pick(None, None, True))
        return f"F.interpolate({x.name}{options}{self.mode()})"

    def skip(self, x: Value) -> str:
        """A skip connection around a change of size, as in a U-Net or a feature pyramid."""
        inner = self.assign(self.pick(self.pool, self.conv)(x), x.channels)
        return f"{x.name} + F.interpolate({inner.name}, {x.name}.shape[2:]{self.mode()})"

    def pad(self, x: Value) -> str:
        widths = tuple(self.pick(0, 1, 2, 3, -1) for _ in range(2 * self.rank))
        options = self.pick("", ", value=0.5", ", 'reflect'", ", 'replicate'", ", 'circular'")
        return f"F.pad({x.name}, {widths}{options})"

    def piece(self, x: Value) -> str:
        axis = self.axis()
        size = f"{x.name}.shape[{axis}]"
        before = ":, " * axis
        return self.pick(
            f"{x.name}.chunk({self.number(2, 4)}, {axis})[{self.pick(0, -1)}]",
            f"{x.name}[{before}{self.pick('::2', '1:-1', '1::3', '-5:', ':7')}]",
            f"{x.name}[{before}: {self.pick(f'int({size} * 0.7)', f'-(-{size} // 3)', f'{size} // 2')}]",
            f"{x.name}.flip({axis})",
            f"{x.name}.roll({self.pick(1, -2)}, {axis})",
            f"{x.name}.transpose(2, -1)",
            f"{x.name}.repeat_interleave(2, {axis})",
        )

    def statistics(self, x: Value) -> str:
        axis = self.axis()
        return self.pick(
            f"{x.name} * {x.name}.mean({axis}, keepdim=True).sigmoid()",
            f"{x.name} - {x.name}.amax({axis}, keepdim=True)",
            f"{x.name} + {x.name}.std({axis}, keepdim=True)",
            f"{x.name}.softmax({self.pick(1, axis)})",
            f"{x.name}.cumsum({axis}) / {x.name}.shape[{axis}]",
            f"F.normalize({x.name}, dim={self.pick(1, axis)})",
            f"F.group_norm({x.name}, {self.pick(1, x.channels)})",
            f"F.instance_norm({x.name})",
        )

    def step(self, x: Value) -> Value:
        steps: list[Callable[[Value], str]] = [self.conv, self.pool, self.resize, self.piece, self.pad, self.skip]
        steps += [self.adaptive_pool, self.transposed_conv, self.statistics, self.pool, self.resize]
        y = self.assign(self.pick(*steps)(x), x.channels)
        return self.unless_left_out(self.group, y, one_in=2)


def awkward_networks(*, max_steps: int = 3, ranks: Sequence[int] = (2, 1, 3)) -> st.SearchStrategy[Network]:
    """A strategy for networks that are hard to export: convs with unusual pools, resizes, pads, slices and norms.

    They take inputs of any size, and shrink toward three 1x1 convs.

    Args:
        max_steps: the most unusual ops between the convs.
        ranks: the numbers of dimensions that the convs may have.
    """
    if not ranks or not set(ranks) <= _SIDES.keys():
        raise InvalidArgument(f"ranks={ranks!r} must hold some of 1, 2 and 3")
    check_positive(max_steps=max_steps)

    @st.composite
    def drawn(draw: st.DrawFn) -> Network:
        builder = _AwkwardBuilder(draw, ranks, _MAX_CHANNELS, _WITHOUT)
        x = Value("x", builder.any_channels())
        y = builder.group(x)
        for _ in range(builder.number(1, max_steps)):
            y = builder.step(y)
        network = builder.finish(builder.bare_layer(y, 2), [x.channels, *builder.per_axis(*_SIDES[builder.rank])])
        assume(output_shape(network) is not None)
        return shown(network)

    return drawn()
