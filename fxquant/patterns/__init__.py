"""A small language for finding groups of operations in a graph, and for replacing them.

Read `language.py` first, which defines patterns, and then `rules.py`. `matcher.py` finds where rules apply, and
`rewriter.py` edits the graph. `misses.py` tells why a rule matched nowhere, and `groups.py` holds the built-in rules.
"""

from fxquant.graph.ops import Op
from fxquant.patterns.groups import GROUPS, fold_norm, layer_group, residual_group, why_not_absorbable
from fxquant.patterns.language import (
    Pattern,
    activation,
    add,
    batch_norm,
    conv,
    layer,
    linear,
    mul,
    op,
    optional,
    relu,
    value,
)
from fxquant.patterns.matcher import Match, find_matches
from fxquant.patterns.misses import UnmatchedRuleWarning, why_unmatched
from fxquant.patterns.rewriter import refusals, rewrite
from fxquant.patterns.rules import Replace, Rule, Skip, rule

__all__ = [
    "GROUPS",
    "Match",
    "Op",
    "Pattern",
    "Replace",
    "Rule",
    "Skip",
    "UnmatchedRuleWarning",
    "activation",
    "add",
    "batch_norm",
    "conv",
    "find_matches",
    "fold_norm",
    "layer",
    "layer_group",
    "linear",
    "mul",
    "op",
    "optional",
    "refusals",
    "relu",
    "residual_group",
    "rewrite",
    "rule",
    "value",
    "why_not_absorbable",
    "why_unmatched",
]
