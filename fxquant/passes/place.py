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
from fxquant.placement.grids import computes, fixed_by_sizes, keeps_grid
from fxquant.placement.planning import BY_TARGET, why_no_kernel
from fxquant.targets import Kernel


class FitTarget(TargetPass):
    """Put a graph of `QuantLayer`s in the form that the target's kernels run exactly."""

    def apply(self, model: Captured) -> Captured:
        super().apply(model)
        if self.target.stores_integers:
            quantize_stored(model)
        if not any(isinstance(module, Quantizer) for module in model.modules()) and find_stored(model):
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
    geometry, grid = layer.geometry, layer.weight_quantizer.grid
    if not kernel.pair_limit:
        return None
    # With one input channel to a group, there is nothing else to pair with.
    spans_positions = kernel.pairs_span_positions or 1 < geometry.groups == geometry.in_channels
    run = geometry.in_channels // geometry.groups * (math.prod(geometry.kernel) if spans_positions else 1)
    return PairLimit(kernel.pair_limit, run, None if grid.is_uniform else grid)


def _making_tuples(found: list[Op]) -> list[Op]:
    """Those that compute several tensors, as an LSTM does. No kernel can, and its results would pass for inputs."""
    fixed = fixed_by_sizes(found)
    fresh = (op for op in found if op.node.name in op.node.meta.get("bases", ()) and op.node not in fixed)
    return [op for op in fresh if op.shape is None and computes(op) and not isinstance(op.module, Assemble)]


class PlaceQuantizers(TargetPass):
    """Quantize the inputs and outputs of all that the target's table has a kernel for."""

    planner = Planner

    def apply(self, model: Captured) -> Captured:
        info_of(model).target = replace(self.target, rules=(), why_not=None)  # a saved student holds no code
        for path, reason in () if self.target.allows_float else opaque_modules(model).items():
            self._refuse([f"`{path or 'the model'}` runs its own Python, because {reason}"])
        return super().apply(model)

    def edit(self, graph: Captured, prefix: str) -> None:
        found = ops(graph, prefix)
        declined = self._ask_target(found)
        if not any(op.kind == "quantize" for op in found):
            for op in (op for op in found if isinstance(op.module, QuantLayer)):
                op.module.precision = self.target.kernel_of(op)[1]
            insert_quantizers(graph, self.planner(graph, self.target, prefix).place(), self.target)
        if not self.target.allows_float and (left := declined + _making_tuples(found) + float_ops(ops(graph, prefix))):
            left = [op for op in left if op in declined or not keeps_grid(op)] or left  # those only follow the others
            reasons = {why_no_kernel(op, self.target) or "its input is float": op for op in reversed(left)}
            self._refuse([f"`{op.name}`: {reason}" for reason, op in sorted(reasons.items(), key=lambda x: x[1].node)])

    def _ask_target(self, found: list[Op]) -> list[Op]:
        """The ops that its `why_not` declines. The reason stays on the node, for the report and for a repair."""
        if not self.target.why_not:
            return []
        fixed, declined = fixed_by_sizes(found), []
        for op in (op for op in found if op.node not in fixed and op.kind != "quantize"):
            if reason := self.target.why_not(op):
                if isinstance(op.module, QuantLayer):
                    raise ConfigError(f"the target '{self.target.name}' cannot run `{op.name}`: {reason}")
                op.node.meta["declined"] = op.node.meta.get("declined", {}) | {BY_TARGET: reason}
                declined.append(op)
        return declined

    def _refuse(self, reasons: list[str]) -> None:
        details = "".join(f"\n  {reason}" for reason in reasons[:8])
        raise ConfigError(f"the target '{self.target.name}' allows no float op, but these would be:{details}")
