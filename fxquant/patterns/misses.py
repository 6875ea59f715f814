"""Tells why a rule matches nowhere."""

import math
from contextlib import suppress
from itertools import islice

from torch import fx

from fxquant.graph.op_table import same_operation
from fxquant.graph.ops import Op
from fxquant.patterns.core import Found, Pattern, Search
from fxquant.patterns.matcher import matchers
from fxquant.patterns.rules import Rule, as_rules, module_types

_ATTEMPTS_FOR_EACH_OP = 200
"""A pattern with many branches can miss in countless ways, and the longest ways come first."""
_MOST_LISTED = 5
"""A longer list of the ops that a pattern wants says less than the pattern itself."""


class UnmatchedRuleWarning(UserWarning):
    """A rule matched nowhere in the model. The message names the nearest miss, and `progress` ranks such misses."""

    def __init__(self, message: str, progress: float = 0) -> None:
        super().__init__(message)
        self.progress = progress


def why_unmatched(graph: fx.GraphModule, rule: Rule | Pattern) -> str | None:
    """Explain where a rule or a pattern came nearest to matching in `graph`, and what failed. None if it matches."""
    warning = nearest_miss(graph, *as_rules(rule))
    return str(warning) if warning else None


def nearest_miss(graph: fx.GraphModule, rule: Rule) -> UnmatchedRuleWarning | None:
    found = matchers(graph)
    if any(matcher.find(rule) for matcher in found):
        return None
    start = f"rule `{rule}` matched nowhere"
    ops = [op for matcher in found for op in matcher.ops]
    declined = {node: reason for matcher in found for node, reason in matcher.declined.items()}
    if culprit := next((op for op in ops if op.node in declined), None):
        return UnmatchedRuleWarning(f"{start}: it was declined at {culprit}: {declined[culprit.node]}", math.inf)
    attempts: list[Found] = []
    search = Search(is_tolerant=True)
    for op in ops:
        with suppress(Exception):  # A `.where` test now meets ops that it was not written for.
            ways = islice(search.start(rule.pattern, op), _ATTEMPTS_FOR_EACH_OP)
            attempts += (attempt for attempt in ways if attempt.ops and attempt.misses)
    best = max(attempts, key=_progress, default=Found())
    cause = _first_miss(best) if attempts else _nothing_fits(rule)
    return UnmatchedRuleWarning(f"{start}: {cause}{_traced_through(rule, ops)}", _progress(best))


def _progress(attempt: Found) -> float:
    """The number of ops that fit. The misses take off less than one, so they only break ties."""
    return len(attempt.ops) - len(attempt.misses) / (1 + len(attempt.misses))


def _nothing_fits(rule: Rule) -> str:
    wanted = dict.fromkeys(atom.wanted for atom in rule.pattern.atoms() if atom.is_consumed)
    if len(wanted) > _MOST_LISTED:
        return f"no op fits any part of `{rule.pattern}`"
    return f"no op is {' or '.join(wanted)}" if wanted else "its pattern holds no operation"


def _first_miss(attempt: Found) -> str:
    for op, atom, problem in attempt.misses:
        if problem or atom is None:
            return f"{op} {problem}"
        if earlier := [other for other in attempt.ops if op.node in other.node.users]:
            return f"expected {atom.wanted} after {earlier[-1]}, but found {op}"
        if later := [other for other in attempt.ops if other.node in op.node.users]:
            return f"expected {atom.wanted} before {later[0]}, but found {op}"
    return f"{op} does not fit"


def _traced_through(rule: Rule, ops: list[Op]) -> str:
    for cls in module_types([rule]):
        if len(same_operation(cls)) == 1 and not any(isinstance(op.module, cls) for op in ops):
            name = cls.__name__
            return f". No {name} is a leaf of the graph; if one was traced through, capture with leaves=[{name}]"
    return ""
