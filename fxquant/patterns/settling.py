"""Decides which matches are new to a rule, and when rules are taken never to settle."""

from collections import defaultdict
from dataclasses import dataclass

from torch import fx

from fxquant.errors import PassError
from fxquant.graph.ops import Op
from fxquant.patterns.matcher import Match
from fxquant.patterns.rules import Rule

_MOST_ROUNDS = 32
"""Rules get this many rounds that do not shrink the graph."""
_MOST_GROWTH = 32
"""The graph may grow to this many times its size after the first round. Doubling would soon exhaust the memory."""


@dataclass(eq=False)
class Application:
    has_shrunk: bool


class History:
    """For each rule, the nodes that it has matched or made, and in which application."""

    def __init__(self) -> None:
        self._seen: dict[Rule, dict[fx.Node, Application]] = defaultdict(dict)

    @property
    def matched_rules(self) -> list[Rule]:
        return list(self._seen)

    def is_done(self, rule: Rule, nodes: set[fx.Node]) -> bool:
        """A match is new if it has a node that the rule has not seen, or joins a merged result to another."""
        seen = self._seen.get(rule, {})
        if not all(node in seen for node in nodes):
            return False
        applications = {seen[node] for node in nodes}
        return len(applications) == 1 or not any(application.has_shrunk for application in applications)

    def record(self, match: Match, removed: list[Op], made: list[Op]) -> None:
        # Rules that each edit the same layer would otherwise take turns at it for ever.
        predecessors = {op.spelling: op.node for op in removed}
        for seen in self._seen.values():
            for op in made:
                if predecessors.get(op.spelling) in seen:
                    seen[op.node] = seen[predecessors[op.spelling]]
        application = Application(has_shrunk=len(made) < len(removed))
        own = self._seen[match.rule]
        own.update((op.node, application) for op in match.ops)
        is_open = _is_expansion(match, removed, made)
        for op in made:
            if is_open:
                own.pop(op.node, None)
            else:
                own[op.node] = application


def _is_expansion(match: Match, removed: list[Op], made: list[Op]) -> bool:
    """Whether a user's rule put more ops, all of them new, in place of fewer. The rule is then tried on them too."""
    if len(made) <= len(removed) or match.rule.comes_from("fxquant"):
        return False
    modules = {op.module for op in match.ops if op.module is not None}
    return all(op.module not in modules for op in made)


class Patience:
    """Counts the rounds in which rules changed a graph."""

    def __init__(self) -> None:
        self._rounds = self._idle_rounds = self._first_size = self._least_size = 0

    def spend(self, rules: list[Rule], size: int) -> None:
        """Note a round in which `rules` made changes that left `size` nodes."""
        self._rounds += 1
        if self._rounds == 1:
            self._first_size = self._least_size = size
        if size >= self._least_size:
            self._idle_rounds += 1
        self._least_size = min(size, self._least_size)
        if self._idle_rounds > _MOST_ROUNDS or size > _MOST_GROWTH * self._first_size:
            names = " and ".join(f"`{rule}`" for rule in rules)
            subject = f"rule {names} never settles" if len(rules) == 1 else f"rules {names} never settle"
            raise PassError(
                f"{subject}: there are still new matches after {self._rounds} rounds, in {size} nodes; "
                "use `.where` or `Skip` to leave out what was already rewritten"
            )
