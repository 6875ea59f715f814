"""A small language for finding groups of operations in a graph, and for replacing them.

Read `core.py` first, which defines patterns, and then `rules.py`. `language.py`, `several.py`, `example.py` and
`ready.py` hold more patterns. `matcher.py` finds where rules apply, `rewriter.py` edits the graph, and `settling.py`
says when to stop. `ordering.py` and `inner_sizes.py` say whether one call can stand for a match. `misses.py` tells why
a rule matched nowhere, and `groups.py` holds the built-in rules. `building.py` makes rules that decompose one op.
"""

from fxquant.graph.ops import Op
from fxquant.patterns.core import Pattern, optional
from fxquant.patterns.example import like
from fxquant.patterns.groups import GROUPS, fold_norm, layer_group, residual_group, why_not_absorbable
from fxquant.patterns.language import (
    activation,
    add,
    batch_norm,
    conv,
    layer,
    linear,
    mul,
    op,
    relu,
    value,
)
from fxquant.patterns.matcher import Match, find_matches
from fxquant.patterns.misses import UnmatchedRuleWarning, why_unmatched
from fxquant.patterns.ready import (
    attention,
    gated_mlp,
    inverted_residual,
    squeeze_excite,
    written_gelu,
    written_rms_norm,
)
from fxquant.patterns.rewriter import refusals, rewrite
from fxquant.patterns.rules import Replace, Rule, Skip, rule
from fxquant.patterns.several import repeat, siblings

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
    "attention",
    "batch_norm",
    "conv",
    "find_matches",
    "fold_norm",
    "gated_mlp",
    "inverted_residual",
    "layer",
    "layer_group",
    "like",
    "linear",
    "mul",
    "op",
    "optional",
    "refusals",
    "relu",
    "repeat",
    "residual_group",
    "rewrite",
    "rule",
    "siblings",
    "squeeze_excite",
    "value",
    "why_not_absorbable",
    "why_unmatched",
    "written_gelu",
    "written_rms_norm",
]
