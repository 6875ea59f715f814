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
