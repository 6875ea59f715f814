"""The description of a runtime."""

from dataclasses import dataclass

from fxquant.patterns import Rule


@dataclass(frozen=True)
class Target:
    """Where a runtime wants quantizers. With the defaults, only the inputs of layers are quantized."""

    name: str
    rules: tuple[Rule, ...] = ()
    """Rewrites of a graph of `QuantLayer`s into the form that the runtime's integer kernels run."""
    quantizes_conv_outputs: bool = False
    """Whether a conv runs on integers only if a quantizer follows it."""
    integer_ops: frozenset[str] = frozenset()
    """Kinds of op that run on quantized inputs and give an output with a range of its own."""
    pair_limit: int | None = None
    """The largest sum of two neighbouring weight codes that never saturates."""
    pairs_span_positions: bool = True
    """Whether, with an odd number of input channels, a pair reaches from one kernel position into the next."""
    scales_channels_freely: bool = False
    """Whether a per-channel product ahead of a quantizer costs next to nothing."""
    symmetric_weights: bool = False
    """Whether weights must be symmetric below 8 bits too."""
    layers_own_quantizers: bool = False
    """Whether each layer has an input quantizer of its own, which stands below its name."""
