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
    """What a runtime runs. With the defaults, only the inputs of layers are quantized.

    Args:
        runtime: what writes and checks its files: a built-in target's name, or a `Runtime` of your own. With None,
            the file is plain Q/DQ ONNX.
        kernels: the table. For each kind of op, a `Kernel` or several, of which the first that fits is taken.
        allows_float: False makes it an error that any op stays float.
        joins_outputs_in_float: where no float is allowed, a last concat may be all the same, if its parts need that.
        why_not: for limits that the table cannot hold. It gives the reason why the runtime cannot run an op, or None.
        noise_for_speed: the share by which equalization's estimate of the noise may grow, so that SiLUs do without
            the conv that lets it pass them. The estimate goes by peaks, and errs high.
        stores_integers: embeddings, LSTMs and GRUs are stored in 8 bits.
        widens_ops: the other ops have kernels of 8 and of 16 bits, and all those between some layers take the same
            width. They take 16 bits beside a layer that has 16, or if a repair finds that they cause the noise.
        rules: rewrites of a graph of `QuantLayer`s into the form that the kernels run.
        scales_channels_freely: whether equalization may put a per-channel product ahead of a quantizer. By default it
            may where the tensor is float anyway. With False, it may only ahead of a Linear over a sequence.
        layers_own_quantizers: each layer has an input quantizer of its own, which stands below its name.
        quantizes_conv_outputs: edits the table, as the next four do. A conv's output has a range of its own.
        integer_ops: the kinds of op that run on integers between other kernels.
        pair_limit: of convs that are not depthwise or transposed, and of Linears; see `Kernel`.
        pairs_span_positions: likewise.
        symmetric_weights: weights are symmetric below 8 bits too.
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
        """Whether the runtime can take a layer's sums straight to the grid of a quantizer that follows."""
        return any(kernel.output != "float" for kind in LAYER_KINDS for kernel in self.kernels.get(kind, ()))

    def kernel_of(self, layer: Op, asked: Precision | None = None) -> tuple[Kernel, Precision]:
        """The first kernel that runs a `QuantLayer`, and the layer's precision with nothing left open."""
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
            "Choose a precision that fits, or set this layer's in overrides=. "
            "Only those keep the first and last layers under 8 bits"
        )


def _checked(kind: str, entry: Any) -> tuple[Kernel, ...]:
    kernels = tuple(entry) if isinstance(entry, (tuple, list)) else (entry,)
    for kernel in kernels:
        if not isinstance(kernel, Kernel):
            raise ConfigError(f"the table's entry for {kind!r} must be a Kernel or a list of them, not {kernel!r}")
        if kind not in LAYER_KINDS and (kernel.weights or not (kernel.inputs and kernel.inputs.is_one_grid)):
            raise ConfigError(f"a kernel for {kind!r} has no weights, and needs inputs with one static scale")
    return kernels
