"""Passes that apply rules."""

from typing import Any

from fxquant.graph.module import Captured
from fxquant.graph.ops import ops
from fxquant.passes.base import Pass
from fxquant.patterns import fold_norm, rewrite
from fxquant.patterns.rules import as_rules


class Rewrite(Pass):
    """Apply rules in order, each until it finds nothing new."""

    def __init__(self, rules: Any) -> None:
        self.rules = as_rules(rules)
        self.exact = all(rule.exact for rule in self.rules)

    def edit(self, graph: Captured, prefix: str) -> None:
        rewrite(graph, self.rules, prefix)

    def __repr__(self) -> str:
        return f"Rewrite({self.rules})"


class FoldBatchNorm(Pass):
    """Fold each BatchNorm into the conv or Linear before it. `refusals` tells why any other was kept."""

    def edit(self, graph: Captured, prefix: str) -> None:
        rewrite(graph, fold_norm, prefix)
        explain_kept_norms(graph)


def explain_kept_norms(graph: Captured) -> None:
    for op in ops(graph):
        if op.kind == "batch_norm" and not op.node.meta.get("declined"):
            op.node.meta["declined"] = {"fold_norm": "no conv or Linear comes directly before it"}
