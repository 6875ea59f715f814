"""What one runtime runs, as a table."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from fxquant.errors import ConfigError
from fxquant.formats import Precision
from fxquant.graph.ops import Op
from fxquant.patterns import Rule
from fxquant.patterns.rules import as_rules
from fxquant.targets.kernel import BETWEEN_KERNELS, X86_PAIR_LIMIT, Kernel, layer_kernels
from fxquant.targets.kinds import LAYER_KINDS, checked_kinds, kind_of

if TYPE_CHECKING:
    from fxquant.export import Runtime

_AS_IT_IS: Any = ...
# With the pair limit, the file is right on any x86 CPU, whose runtime may run these layers on integers.
_INPUTS_ONLY = dict.fromkeys(LAYER_KINDS, layer_kernels()) | dict.fromkeys(
    ("conv", "linear"), layer_kernels(pair_limit=X86_PAIR_LIMIT)
)


@dataclass(frozen=True)
class Target:
    """A table of the ops that a runtime computes on integers. `quantize` places the quantizers from this table.

    With the defaults, only the inputs of convs and Linears are quantized, as in most papers. The last five arguments
    are shortcuts that edit the table. They also work in `dataclasses.replace`.

    Args:
        name: what messages and reports call the target.
        kernels: the table. It maps each kind of op, such as `"conv"` or `"add"`, to a `Kernel`, or to a list of which
            the first that fits is used.
        runtime: what writes and checks the files: a built-in target's name, or a `Runtime` of your own. With None,
            the file is standard ONNX with QuantizeLinear and DequantizeLinear.
        allows_float: with False, the model's inputs are quantized first, and an op without a kernel is a
            `ConfigError` before calibration.
        why_not: a function for limits that the table cannot express, such as ranks and modes. It takes an `Op`, and
            returns why the runtime cannot run that op, or None. A declined op has no kernel, and a declined conv or
            Linear is a `ConfigError`.
        rules: rewrites that turn other ops into ops of the table. They run on the graph of `QuantLayer`s.
        joins_outputs_in_float: with `allows_float=False`, a final concat may still be float if its parts have very
            different ranges, as a detector's boxes and scores do.
        stores_integers: the weights of embeddings, LSTMs and GRUs are stored in 8 bits.
        widens_ops: ops other than layers have both 8-bit and 16-bit kernels, and all the ops between two layers take
            one width. That is 16 bits beside a 16-bit layer, or where a repair finds that those ops cause the noise.
        scales_channels_freely: whether equalization may put a per-channel product ahead of a quantizer. With None it
            may where the tensor is float anyway, with True also behind a kernel, and with False only ahead of a
            Linear over a sequence. It never does with `allows_float=False`.
        noise_for_speed: `GATE_RULES` give each SiLU a depthwise conv, so that equalization can pass through the SiLU.
            The least useful of these convs are removed until the estimated noise has grown by this share. The
            estimate errs high. The default of 0 keeps all the convs.
        layers_own_quantizers: each layer has an `input_quantizer` of its own, even if layers share an input.
        quantizes_conv_outputs: sets `output="own"` on the kernels of convs, or with False `output="float"`.
        integer_ops: the kinds of op that get an optional kernel, and so run on integers between other kernels.
        pair_limit: sets `Kernel.pair_limit` for `"conv"` and `"linear"`. The default table has 128.
        pairs_span_positions: sets `Kernel.pairs_span_positions` for `"conv"` and `"linear"`.
        symmetric_weights: weights have no zero point, even below 8 bits.
    """

    name: str
    rules: Sequence[Rule] = ()
    quantizes_conv_outputs: InitVar[bool] = _AS_IT_IS
    integer_ops: InitVar[Collection[str]] = _AS_IT_IS
    pair_limit: InitVar[int | None] = _AS_IT_IS
    pairs_span_positions: InitVar[bool] = _AS_IT_IS
    scales_channels_freely: bool | None = None
    symmetric_weights: InitVar[bool] = _AS_IT_IS
    layers_own_quantizers: bool = False
    _: KW_ONLY
    runtime: "str | Runtime | None" = field(default=None, hash=False)
    kernels: Mapping[str, Any] = field(default_factory=_INPUTS_ONLY.copy, hash=False, repr=False)
    allows_float: bool = True
    joins_outputs_in_float: bool = False
    noise_for_speed: float = 0.0
    stores_integers: bool = False
    widens_ops: bool = False
    why_not: Callable[[Op], str | None] | None = field(default=None, repr=False)

    def __post_init__(self, own_outputs: Any, integer_ops: Any, limit: Any, spans: Any, symmetric: Any) -> None:
        table = {kind: _checked(kind, self.kernels[kind]) for kind in checked_kinds(self.kernels)}

        def edit(kinds: Sequence[str], change: Callable[[Any], Kernel]) -> None:
            """Changes the integer kernels of these layers."""
            for kind in table.keys() & kinds:
                table[kind] = tuple(change(kernel) if kernel.weights else kernel for kernel in table[kind])

        if own_outputs is not _AS_IT_IS:
            edit(("conv", "depthwise_conv"), lambda kernel: replace(kernel, output="own" if own_outputs else "float"))
        if limit is not _AS_IT_IS:
            edit(("conv", "linear"), lambda kernel: replace(kernel, pair_limit=limit))
        if spans is not _AS_IT_IS:
            edit(("conv", "linear"), lambda kernel: replace(kernel, pairs_span_positions=spans))
        if symmetric is not _AS_IT_IS and symmetric:
            edit(LAYER_KINDS, lambda kernel: replace(kernel, weights=replace(kernel.weights, symmetric=True)))
        if integer_ops is not _AS_IT_IS:
            others = {kind: kernels for kind, kernels in table.items() if kernels != BETWEEN_KERNELS}
            table = dict.fromkeys(checked_kinds(integer_ops), BETWEEN_KERNELS) | others
        vars(self).update(kernels=table, rules=tuple(as_rules(self.rules)))

    @property
    def requantizes(self) -> bool:
        """Whether any conv or Linear kernel has a quantized output."""
        return any(kernel.output != "float" for kind in LAYER_KINDS for kernel in self.kernels.get(kind, ()))

    def kernel_of(self, layer: Op, asked: Precision | None = None) -> tuple[Kernel, Precision]:
        """The first kernel that can run a `QuantLayer`, and the full precision at which that kernel runs it."""
        kind = kind_of(layer)
        asked = asked or layer.module.precision
        kernels = self.kernels.get(kind) or self.kernels.get(kind.removeprefix("depthwise_"), ())
        for kernel in kernels:
            if precision := kernel.completed(asked):
                return kernel, precision
        wanted = str(asked)
        if not asked.is_named:
            wanted = f"weights of {asked.weight_scheme} on inputs of {asked.input_scheme or 'float'}"
        raise ConfigError(
            f"the target '{self.name}' cannot run `{layer.name}` with {wanted}. For a {kind} it has "
            f"{'; or '.join(map(str, kernels)) or 'no kernel'}. "
            "Choose a precision that fits, or set this layer's precision in overrides=. "
            "The first and last layers keep at least 8 bits unless an override names them"
        )


def _checked(kind: str, entry: Any) -> tuple[Kernel, ...]:
    kernels = tuple(entry) if isinstance(entry, (tuple, list)) else (entry,)
    for kernel in kernels:
        if not isinstance(kernel, Kernel):
            raise ConfigError(f"the table's entry for {kind!r} must be a Kernel or a list of them, not {kernel!r}")
        if kind not in LAYER_KINDS and (kernel.weights or not (kernel.inputs and kernel.inputs.is_one_grid)):
            raise ConfigError(f"a kernel for {kind!r} has no weights, and needs inputs with one static scale")
    return kernels
