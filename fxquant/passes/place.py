"""The passes that a target's table steers."""

import math
from dataclasses import replace

from fxquant.errors import ConfigError
from fxquant.formats import PairLimit
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, opaque_modules
from fxquant.graph.nodes import Assemble
from fxquant.graph.ops import Op, ops
from fxquant.nn import Quantizer, QuantLayer
from fxquant.passes.base import TargetPass
from fxquant.passes.insert_qat import nothing_to_quantize
from fxquant.passes.stored_weights import find_stored, quantize_stored
from fxquant.patterns import rewrite
from fxquant.placement import Planner, float_ops, insert_quantizers
from fxquant.placement.boxes import widen_box_decoding
from fxquant.placement.grids import computes, keeps_grid
from fxquant.placement.planning import BY_TARGET, why_no_kernel
from fxquant.targets import Kernel
from fxquant.targets.recurrent import RECURRENT
from fxquant.targets.size_guards import guard_growing_constants

_MOST_LISTED = 8
"""An error lists no more float ops than this, so that it stays readable."""


class FitTarget(TargetPass, tends_shapes=True):
    """Give each `QuantLayer` the schemes and limits of its kernel in the target, and apply the target's rules."""

    def apply(self, model: Captured) -> Captured:
        widen_box_decoding(model, self.target)
        super().apply(model)
        if self.target.stores_integers:
            quantize_stored(model)
        stays_float = find_stored(model) or any(type(module) in RECURRENT for module in model.modules())
        if stays_float and not any(isinstance(module, Quantizer) for module in model.modules()):
            raise nothing_to_quantize(model)
        return model

    def edit(self, graph: Captured, prefix: str) -> None:
        self._choose_kernels(graph, prefix)
        rewrite(graph, self.target.rules, prefix)
        self._choose_kernels(graph, prefix)

    def _choose_kernels(self, graph: Captured, prefix: str) -> None:
        for op in ops(graph, prefix):
            if isinstance(op.module, QuantLayer):
                kernel, op.module.precision = self.target.kernel_of(op)
                op.module.weight_quantizer.pair_limit = _pair_limit(op.module, kernel)


def _pair_limit(layer: QuantLayer, kernel: Kernel) -> PairLimit | None:
    if not kernel.pair_limit:
        return None
    geometry, grid = layer.geometry, layer.weight_quantizer.grid
    # With one input channel to a group, there is nothing else to pair with.
    spans_positions = kernel.pairs_span_positions or 1 < geometry.groups == geometry.in_channels
    run = geometry.in_channels // geometry.groups
    if spans_positions:
        run *= math.prod(geometry.kernel)
    return PairLimit(kernel.pair_limit, run, None if grid.is_uniform else grid)


def _computes_tuple(op: Op) -> bool:
    """Whether the op makes several tensors, as an LSTM does. No kernel can, and they would pass for inputs."""
    allocates = op.node.name in op.bases
    return allocates and op.shape is None and computes(op) and not isinstance(op.module, Assemble)


class PlaceQuantizers(TargetPass, tends_shapes=True):
    """Add activation quantizers to the inputs and outputs of each op for which the target has a quantized kernel."""

    def apply(self, model: Captured) -> Captured:
        info_of(model).target = replace(self.target, rules=(), why_not=None)  # A saved student holds no code.
        opaque = opaque_modules(model)
        if opaque and not self.target.allows_float:
            path, reason = next(iter(opaque.items()))
            raise self._refusal([f"`{path or 'the model'}` runs its own Python, because {reason}"])
        return super().apply(model)

    def edit(self, graph: Captured, prefix: str) -> None:
        planner = Planner(graph, self.target, prefix)
        found = list(planner.ops.values())
        varying = [op for op in found if op.node not in planner.fixed]
        declined = self._ask_target(varying)
        if not any(op.kind == "quantize" for op in found):
            for op in found:
                if isinstance(op.module, QuantLayer):
                    _, op.module.precision = self.target.kernel_of(op)
            insert_quantizers(graph, planner.place(), self.target)
            if not self.target.allows_float:
                guard_growing_constants(ops(graph, prefix))
        if not self.target.allows_float:
            tuples = [op for op in varying if _computes_tuple(op)]
            self._refuse_float_ops(declined, tuples + float_ops(ops(graph, prefix)))

    def _ask_target(self, found: list[Op]) -> list[Op]:
        """The ops that the target's `why_not` declines. Each keeps the reason, for the report and for a repair."""
        if not self.target.why_not:
            return []
        declined = []
        for op in found:
            reason = None if op.kind == "quantize" else self.target.why_not(op)
            if not reason:
                continue
            if isinstance(op.module, QuantLayer):
                raise ConfigError(f"the target '{self.target.name}' cannot run `{op.name}`: {reason}")
            op.decline(BY_TARGET, reason)
            declined.append(op)
        return declined

    def _refuse_float_ops(self, declined: list[Op], in_float: list[Op]) -> None:
        # An op that only moves values is float because an op before it is, so it is named only if no other op is.
        culprits = declined + [op for op in in_float if not keeps_grid(op)] or in_float
        first_with_reason: dict[str, Op] = {}
        for op in culprits:
            first_with_reason.setdefault(why_no_kernel(op, self.target) or "its input is float", op)
        if first_with_reason:
            in_order = sorted(first_with_reason.items(), key=lambda item: item[1].node)
            raise self._refusal([f"`{op.name}`: {reason}" for reason, op in in_order])

    def _refusal(self, reasons: list[str]) -> ConfigError:
        details = "".join(f"\n  {reason}" for reason in reasons[:_MOST_LISTED])
        return ConfigError(f"the target '{self.target.name}' allows no float op, but these would be:{details}")
