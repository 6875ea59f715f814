"""The passes that a file of format 1 names, as they decided then."""

from dataclasses import replace
from typing import Any

from torch import fx, nn

from fxquant.errors import CheckpointError
from fxquant.formats import E5M2, Format, IntFormat, Precision, Scheme
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, regions
from fxquant.graph.ops import Op, constant_nodes, ops
from fxquant.nn import QuantLayer
from fxquant.passes import Equalize, FitTarget, FoldBatchNorm, InsertQAT, Normalize, Pass, Rewrite, UseDelayedScaling
from fxquant.passes.base import TargetPass, as_pass
from fxquant.passes.insert_qat import by_exact_name
from fxquant.patterns import GROUPS, Match, Rule, fold_norm, rewrite
from fxquant.patterns.settling import Application, History
from fxquant.placement import insert_quantizers
from fxquant.saving.format1.planner import FrozenPlanner
from fxquant.saving.values import built_in_format
from fxquant.targets import TARGETS, Target
from fxquant.targets.kernel import layer_kernels
from fxquant.targets.kinds import LAYER_KINDS

_ANY_SIGNED = Scheme(IntFormat(32, signed=True), "channel")
_LAYER_KERNELS = tuple(
    replace(kernel, weights=_ANY_SIGNED) if kernel.weights else kernel for kernel in layer_kernels(symmetric=True)
)
"""Signed weights of any width had an integer kernel."""


class _LiftFewer(Normalize, tends_shapes=True):
    def decompose_contractions(self, graph: Captured) -> None:
        """An einsum or a batched product made no layer."""

    def constants(self, graph: Captured) -> set[fx.Node]:
        """A weight that came from a module or from `F.normalize` made no layer."""
        found: set[fx.Node] = set()
        for node in sorted(constant_nodes(graph)):
            was_constant = node.op != "call_module" and node.target is not nn.functional.normalize
            if was_constant and found.issuperset(node.all_input_nodes):
                found.add(node)
        return found


class _SeenOnce(History):
    """A match was new only if it had a node that the rule had neither matched nor made."""

    def is_done(self, rule: Rule, nodes: set[fx.Node]) -> bool:
        return nodes <= self._seen.get(rule, {}).keys()

    def record(self, match: Match, removed: list[Op], made: list[Op]) -> None:
        self._seen[match.rule].update((op.node, Application(has_shrunk=False)) for op in (*match.ops, *made))


class _RewriteInTurn(Rewrite, tends_shapes=True):
    """Each rule had one turn, and did not see what later rules made."""

    def apply(self, model: Captured) -> Captured:
        for rule in self.rules:
            for prefix, graph in regions(model):
                rewrite(graph, rule, prefix, _SeenOnce())
        return model


class _PlaceFrozen(TargetPass, tends_shapes=True):
    def apply(self, model: Captured) -> Captured:
        info_of(model).target = replace(self.target, rules=())
        return super().apply(model)

    def edit(self, graph: Captured, prefix: str) -> None:
        found = ops(graph, prefix)
        if any(op.kind == "quantize" for op in found):
            return
        for op in found:
            if isinstance(op.module, QuantLayer):
                _, op.module.precision = self.target.kernel_of(op)
        insert_quantizers(graph, FrozenPlanner(graph, self.target, prefix).place(), self.target)


class Known:
    """Finds what a file names among the built-in things and the caller's own."""

    def __init__(self, rules: list[Rule], extensions: list[Any]) -> None:
        targets = [*TARGETS.values(), *(item for item in extensions if isinstance(item, Target))]
        rules = [fold_norm, *GROUPS, *(rule for target in targets for rule in target.rules), *rules]
        steps = [as_pass(item) for item in extensions if callable(item) and not isinstance(item, type)]
        formats = [item for item in extensions if isinstance(item, Format)]
        self.by_kind: dict[str, list[Any]] = {"rule": rules, "pass": steps, "format": formats}
        self.missing: list[str] = []

    def find(self, kind: str, name: str) -> Any:
        """The last item of this name. Without one it is None, and `require_all` will raise."""
        for item in reversed(self.by_kind[kind]):
            if item.name == name:
                return item
        self.missing.append(f"the {kind} `{name}`")
        return None

    def format(self, name: str) -> Any:
        """A subclass of a built-in format was stored under the name of the built-in format."""
        if any(item.name == name for item in self.by_kind["format"]):
            return self.find("format", name)
        return built_in_format(name) or self.find("format", name)

    def rules(self, names: list[str]) -> tuple[Rule, ...]:
        """Rules that share a name, as lambdas do, are taken in the order given."""
        last_given = self.by_kind["rule"][-len(names) :]
        if len(set(names)) < len(names) and [rule.name for rule in last_given] == names:
            return tuple(last_given)
        found = [self.find("rule", name) for name in names]
        return tuple(rule for rule in found if rule is not None)

    def step(self, record: dict[str, Any]) -> Pass | None:
        """The pass that builds the same graph, or None for a pass that only sets values."""
        name = record["pass"]
        if not record["is_built_in"]:
            return self.find("pass", name)
        if name == "Normalize":
            return _LiftFewer()
        if name == "FoldBatchNorm":
            return FoldBatchNorm()
        if name == "Rewrite":
            return _RewriteInTurn(self.rules(record["rules"]))
        if name == "InsertQAT":
            precisions = {layer: self._precision(formats) for layer, formats in record["formats"].items()}
            return InsertQAT(overrides=by_exact_name(precisions))
        if name == "FitTarget":
            return FitTarget(self._target(record["target"]))
        if name == "PlaceQuantizers":
            return _PlaceFrozen(self._target(record["target"]))
        if name == "Equalize":
            return Equalize(None, self._target(record["target"]))
        if name == "UseDelayedScaling":
            return UseDelayedScaling(**record["options"])
        return None

    def _target(self, fields: dict[str, Any]) -> Target:
        fields = fields | {"rules": self.rules(fields["rules"])}
        return Target(**fields, kernels=dict.fromkeys(LAYER_KINDS, _LAYER_KERNELS))

    def _precision(self, formats: list[str] | None) -> Precision | str:
        if not formats:
            return "float"
        weights, activations = map(self.format, formats)
        if weights is None or weights.lowest == 0:
            # Unsigned weights had no integer kernel, and neither has E5M2. The file gives them their format afterwards.
            weights = E5M2
        return Precision(weights, activations)

    def require_all(self) -> None:
        if self.missing:
            raise CheckpointError(
                f"the student was made with {', '.join(dict.fromkeys(self.missing))}; "
                "pass your rules as rules=, and your passes, targets and formats as extensions="
            )
