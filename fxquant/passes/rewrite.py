"""Passes that apply rules."""

import warnings
from typing import Any

from fxquant.graph.module import Captured
from fxquant.graph.ops import ops
from fxquant.passes.base import Pass
from fxquant.patterns import fold_norm, rewrite
from fxquant.patterns.misses import nearest_miss
from fxquant.patterns.rewriter import settle
from fxquant.patterns.rules import accept, as_rules


class Rewrite(Pass, tends_shapes=True):
    """Apply rules in order, and start over until no rule finds a new match.

    A rule sees its own results again where they join other ops, so a rule that merges two Linears merges a whole row.
    A rule is not applied again to one result alone, so it may return the module that it matched, or a wrapper of it.
    The exception is a rule that replaces ops by a greater number of new ops: it is tried on the new ops too.
    A `PassError` names rules that keep matching without shrinking the graph.

    Args:
        rules: a rule or a list of rules.
        warn: whether to give an `UnmatchedRuleWarning` for each of your rules that matched nowhere.
    """

    def __init__(self, rules: Any, *, warn: bool = True) -> None:
        self.rules, self.warn = as_rules(rules), warn
        self.exact = all(rule.exact for rule in self.rules)

    def apply(self, model: Captured) -> Captured:
        matched = settle(model, self.rules)
        for rule in self.rules:
            is_callers = rule.function is accept or not rule.comes_from("fxquant")
            if self.warn and is_callers and rule not in matched:
                warning = nearest_miss(model, rule)
                if warning:
                    warnings.warn(warning, stacklevel=2)
        return model

    def __repr__(self) -> str:
        return f"Rewrite({self.rules})"


class FoldBatchNorm(Pass, tends_shapes=True):
    """Fold each BatchNorm into the conv or Linear before it. `refusals` tells why any other was kept."""

    def edit(self, graph: Captured, prefix: str) -> None:
        rewrite(graph, fold_norm, prefix)
        explain_kept_norms(graph)


def explain_kept_norms(graph: Captured) -> None:
    for op in ops(graph):
        if op.kind == "batch_norm" and not op.declined:
            op.decline(fold_norm.name, "no conv or Linear comes directly before it")
