"""Swaps layers for QAT nodes, and decides each one's precision."""

import glob
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import fx, nn

from fxquant.accuracy.evidence import OutputKinds, check_output_kinds, decide_output_kinds
from fxquant.errors import ConfigError, ModelError, nearest
from fxquant.formats import IntFormat, Precision
from fxquant.graph.module import Captured, opaque_modules, regions
from fxquant.graph.ops import Op, all_ops, ops
from fxquant.graph.routers import WHY_FLOAT, routers_among
from fxquant.graph.state import require_module
from fxquant.internals.torch import is_quantized_by_torch
from fxquant.nn import ActivationQuantizer, QuantLayer
from fxquant.nn.layer import is_pruned
from fxquant.passes.base import Pass
from fxquant.passes.rewrite import explain_kept_norms
from fxquant.passes.stored_weights import Stored, find_stored, lift_tables
from fxquant.patterns import Replace, Skip, layer_group, refusals, residual_group, rewrite, rule, why_not_absorbable
from fxquant.running.long_rows import is_causal_language_model
from fxquant.targets import DEFAULT_TARGET, Target, as_target
from fxquant.targets.recurrent import ASKED, RECURRENT, Request

Overrides = Mapping[Any, str | Precision]
"""By name glob or by module type."""
_MOST_LISTED = 5
"""An error lists no more reasons than this, so that it stays readable."""


def default_for_language_models(target: str | Target) -> str | None:
    """A few huge inputs ruin one range for a whole tensor. The default runtime has a kernel that rounds by groups."""
    return "w8g32" if as_target(target).name == DEFAULT_TARGET.name else None


def check_quantizable(model: nn.Module) -> None:
    require_module(model)
    if any(isinstance(module, ActivationQuantizer) or is_quantized_by_torch(module) for module in model.modules()):
        raise ModelError("the model is already quantized; pass the float model, or use fxquant.distill to go on")
    statistics = [(name, buffer) for name, buffer in model.named_buffers() if "running_" in name]
    for name, tensor in (*model.named_parameters(), *statistics):
        if tensor.is_meta:
            raise ModelError(f"`{name}` is on the meta device; load the model's weights first")
        if not nn.parameter.is_lazy(tensor) and not tensor.detach().isfinite().all():
            raise ModelError(f"`{name}` holds NaN or Inf; the model's weights must be finite")


class InsertQAT(Pass, tends_shapes=True):
    """Replace each conv or Linear, with its BatchNorm, by a `QuantLayer` whose quantizer is still off.

    Args:
        precision: as for `quantize`. Below 8 bits, the first and last layers stay at 8 unless overridden.
        overrides: maps name globs or module types to a precision or to `"float"`. A later entry wins.
        output_kinds: what each output holds, such as logits, as for `quantize`. By default the pass infers that.
        for_language_models: a precision that takes the place of `precision` if the model is a causal language model.
    """

    def __init__(
        self,
        precision: str | Precision = "w8a8",
        overrides: Overrides | None = None,
        output_kinds: OutputKinds = None,
        *,
        for_language_models: str | None = None,
    ) -> None:
        self._is_name = isinstance(precision, str)
        self._for_language_models = Precision.of(for_language_models or precision)
        self.output_kinds = check_output_kinds(output_kinds)
        self.precision = Precision.of(precision)
        if not isinstance(overrides, Mapping | None):
            raise ConfigError(f"overrides must be a dict such as {{'fc': 'float'}}, not a {type(overrides).__name__}")
        self.overrides = {
            key: None if text == "float" else Precision.of(text) for key, text in (overrides or {}).items()
        }

    def apply(self, model: Captured) -> Captured:
        check_quantizable(model)
        lift_tables(model)
        decide_output_kinds(model, self.output_kinds)
        is_language_model = is_causal_language_model(model)
        usual = self._for_language_models if is_language_model else self.precision
        layers = [op for op in all_ops(model) if op.is_layer]
        stored = find_stored(model)
        recurrent = [op for op in all_ops(model) if op.spelling in RECURRENT]
        stored_modules = {each.module for each in stored}
        chosen = self._overridden([*layers, *(op for op in recurrent if op.module not in stored_modules)], stored)
        for each in stored:
            override = chosen.get(each.name)
            is_too_wide = override is not None and override.weights.bits > 8
            each.ask(None if is_too_wide else chosen.get(each.name, usual))
        precisions: dict[str, Precision | None] = {op.name: usual for op in layers}
        at_ends = _for_end_layers(usual)
        precisions.update({op.name: at_ends for op in end_layers(model, lambda op: op.is_layer)})
        precisions.update(chosen)
        routers = routers_among(all_ops(model))
        is_default = usual.is_named and usual == Precision.of("w8a8")
        for op in recurrent:  # A target may unroll it into layers.
            op.node.meta[ASKED] = Request(chosen.get(op.name, usual), op.name in chosen or not is_default)
        leaves_room = is_default or (is_language_model and self._is_name and usual.is_weight_only_in_groups)
        keeps_zeros = any(is_pruned(op.module.weight) for op in layers if op.module is not None)

        @rule(layer_group.pattern)
        def quantize_layer(layer: Op, norm: Op | None, act: Op | None) -> Replace | Skip:
            precision = precisions[layer.name]
            if layer.node in routers and layer.name not in chosen:
                return Skip(WHY_FLOAT)
            if precision is None:
                return Skip("an override keeps it float")
            if skip := why_not_absorbable(layer, norm):
                return skip
            quantized = QuantLayer(layer.module, norm.module if norm else None, precision)
            quantized.is_chosen = layer.name in chosen or not leaves_room
            if keeps_zeros:  # Pruning a whole model by one threshold leaves some layers only a few zeros.
                quantized.keep_zeros()
            return Replace(quantized, [layer, norm])

        for prefix, graph in regions(model):
            rewrite(graph, [quantize_layer, residual_group], prefix)
            explain_kept_norms(graph)
        if not stored and not recurrent and not any(isinstance(module, QuantLayer) for module in model.modules()):
            raise nothing_to_quantize(model)
        return model

    def _overridden(self, layers: list[Op], stored: list[Stored]) -> dict[str, Precision | None]:
        """The precision of each layer that an override selects, by name. None stands for float."""
        chosen: dict[str, Precision | None] = {}
        for key, precision in self.overrides.items():
            chosen.update(dict.fromkeys(_selected(key, [*layers, *stored]), precision))
        for key, precision in self.overrides.items():
            _require_stored_width(key, precision, layers, stored)
        return chosen

    def __repr__(self) -> str:
        if not self.overrides:
            return f"InsertQAT('{self.precision}')"
        overrides = {getattr(key, "__name__", key): str(value or "float") for key, value in self.overrides.items()}
        return f"InsertQAT('{self.precision}', {overrides})"


def nothing_to_quantize(model: Captured) -> ModelError:
    reasons = [*refusals(model), *opaque_modules(model).items()]
    details = "".join(f"\n  `{name or 'the model'}`: {reason}" for name, reason in reasons[:_MOST_LISTED])
    return ModelError(f"nothing to quantize: the model runs no conv or Linear layer that can be quantized{details}")


def by_exact_name(precisions: Mapping[str, Any]) -> dict[Any, Any]:
    """Overrides for layers with these very names. A name also selects what lies below it, so it sorts first."""
    return {glob.escape(name): precisions[name] for name in sorted(precisions)}


def _selected(key: Any, layers: list[Op | Stored]) -> list[str]:
    if isinstance(key, type):
        names = [op.name for op in layers if isinstance(op.module, key)]
    elif isinstance(key, str):
        names = [op.name for op in layers if op.lies_under(key)]
    else:
        raise ConfigError(f"an override's key must be a name pattern or a module type, not {key!r}")
    if not names:
        near = nearest(key, (op.name for op in layers))
        raise ConfigError(f"the override {key!r} matches no conv, Linear, embedding or recurrent layer; {near}")
    return names


def _require_stored_width(key: Any, precision: Precision | None, layers: list[Op], stored: list[Stored]) -> None:
    """An override that also selects layers is meant for the layers."""
    names = _selected(key, [*layers, *stored])
    is_storable = precision is None or precision.weights.bits > 8 or precision.weights == IntFormat(8, signed=True)
    if not is_storable and {op.name for op in layers}.isdisjoint(names):
        raise ConfigError(
            f"the override {key!r} asks for {precision}, but `{names[0]}` is an embedding or a recurrent layer. "
            "Those are stored as 8-bit integers, or stay 'float'"
        )


def end_layers(model: Captured, is_layer: Callable[[Op], bool]) -> list[Op]:
    """The layers with no layer before them, and those with none after."""
    graphs = [ops(graph, prefix) for prefix, graph in regions(model)]
    graphs = [found for found in graphs if any(map(is_layer, found))]
    if not graphs:
        return []
    first = graphs[0]
    last = graphs[-1] if model.is_opaque else first
    first_layers = _outermost_layers(first, is_layer, lambda node: node.all_input_nodes)
    last_layers = _outermost_layers(last[::-1], is_layer, lambda node: node.users)
    return first_layers + last_layers


def _outermost_layers(
    found: list[Op], is_layer: Callable[[Op], bool], earlier: Callable[[fx.Node], Iterable[fx.Node]]
) -> list[Op]:
    """The layers that a walk over `found` reaches through no other layer. `earlier` gives a node's predecessors."""
    outermost = []
    behind_a_layer: set[fx.Node] = set()
    for op in found:
        is_behind = not behind_a_layer.isdisjoint(earlier(op.node))
        if is_layer(op) and not is_behind:
            outermost.append(op)
        if is_behind or is_layer(op):
            behind_a_layer.add(op.node)
    return outermost


def _for_end_layers(precision: Precision) -> Precision:
    """At least 8 bits. Beside FP4 that would be MXFP8, whose three fraction bits are too few for logits."""
    if precision.is_narrow and precision.has_one_block_format:
        return Precision(precision.weights, None).at_least(8)
    return precision.at_least(8)
