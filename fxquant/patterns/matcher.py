"""Finds where rules apply, without changing the graph.

Second readers, shared modules, hooks and in-place writes are dealt with here, so that no rule has to.
"""

import copy
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import fx, nn

from fxquant.errors import Error, PassError, summary
from fxquant.graph.dataflow import is_mode_flag, readers, reads_only_size, writes_in_place
from fxquant.graph.module import Captured, regions
from fxquant.graph.ops import Op, ops
from fxquant.patterns.language import Found
from fxquant.patterns.rules import Outcome, Replace, Rule, Skip, as_rules
from fxquant.patterns.snapshot import Snapshot


@dataclass
class Match:
    """The ops of one group in graph order. `match["name"]` is a capture, None if it was optional and absent."""

    rule: Rule
    ops: list[Op]
    captures: dict[str, Op | None]
    replacements: list[Replace]

    def __getitem__(self, name: str) -> Op | None:
        return self.captures[name]

    @property
    def names(self) -> list[str]:
        return [op.name for op in self.ops]

    @property
    def kind(self) -> str:
        return "+".join(op.kind for op in self.ops)

    def __repr__(self) -> str:
        return f"{self.kind}: {', '.join(self.names)}"


def insertion_point(nodes: list[fx.Node]) -> fx.Node:
    """The earliest of `nodes` at which all that flows into them has been computed."""
    return max((node for node in nodes if set(node.all_input_nodes) - set(nodes)), default=nodes[0])


class Matcher:
    """Each node joins at most one match: an earlier rule wins, then a longer match.

    What a rule edits is put back, unless the rule accepts the match and the matcher `keeps_edits`.
    """

    def __init__(self, graph: fx.GraphModule, prefix: str = "", *, keeps_edits: bool = False) -> None:
        self.graph, self.keeps_edits = graph, keeps_edits
        self.declined: dict[fx.Node, str] = {}
        self.ops = ops(graph, prefix)
        self._claimed: set[fx.Node] = set()
        self._uses = Counter(op.node.target for op in self.ops if op.module is not None)
        self._uses.update(
            str(node.target).rpartition(".")[0]
            for node in graph.graph.find_nodes(op="get_attr", sort=False)
            if not is_mode_flag(node)
        )

    def find(self, rule: Rule, done: frozenset[fx.Node] | set[fx.Node] = frozenset()) -> list[Match]:
        """Matches made only of nodes that are `done` are passed over."""
        matches = []
        for end in reversed(self.ops):
            for found in rule.pattern.fits(end):
                nodes = {op.node for op in found.ops}
                if found.misses or not nodes or not self._claimed.isdisjoint(nodes):
                    continue
                outcome = None if nodes <= done else self._try(rule, found)
                if isinstance(outcome, Skip):
                    culprits = (outcome.culprit,) if outcome.culprit else found.ops
                    for op in culprits:
                        self.declined[op.node] = outcome.reason
                    continue
                self._claimed |= nodes
                if outcome is not None:
                    matches.append(outcome)
                break
        self.declined = {node: reason for node, reason in self.declined.items() if node not in self._claimed}
        return matches[::-1]

    def _try(self, rule: Rule, found: Found) -> Match | Skip:
        # A rule may edit what it gets. So it gets fresh ops, with a copy of any module that is also used elsewhere.
        own = {op.node: op.at(op.node) for op in sorted(found.ops, key=lambda op: op.node)}
        members = list(own.values())
        if hazard := self._hazard(members):
            return hazard
        for op in members:
            if op.module is not None and self._uses[op.node.target] > 1:
                op.module = copy.deepcopy(op.module)
        captures = dict.fromkeys(rule.capture_names) | {
            name: own.get(op.node, op) for name, op in found.captures.items()
        }
        # No built-in rule edits and then declines, and the rules of this package never edit.
        is_trusted = rule.comes_from("fxquant" if self.keeps_edits else "fxquant.patterns")
        snapshot = Snapshot([] if is_trusted else [*members, *filter(None, captures.values())])
        try:
            outcome = rule.function(**captures)
        except Exception as error:
            snapshot.restore()
            if isinstance(error, Error):
                raise
            raise PassError(f"rule `{rule}` failed on {members}: {summary(error)}") from error
        if isinstance(outcome, Skip) or not self.keeps_edits:
            snapshot.restore()
        if isinstance(outcome, Skip):
            return outcome
        return Match(rule, members, captures, _replacements(rule, outcome))

    def _hazard(self, members: list[Op]) -> Skip | None:
        nodes, last = [op.node for op in members], members[-1]
        anchor = insertion_point(nodes)
        for op in members:
            if op.has_hooks:
                return Skip(f"`{op.name}` has hooks; use fxquant.capture, which traces them", op)
            if op is last:
                continue
            outside = [user for user in op.node.users if user not in nodes]
            if op.shape and op.shape == last.shape:
                # A later reader of the size alone can read it from the replacement.
                outside = [user for user in outside if not (reads_only_size(user) and user > anchor)]
            if outside:
                follower = next(other for other in members if other.node in op.node.users)
                reader = "the model's output" if outside[0].op == "output" else f"`{op.at(outside[0]).name}`"
                return Skip(f"the output of `{op.name}` also feeds {reader}", follower)
        return self._write_hazard(members) if len(members) > 1 else None

    def _write_hazard(self, members: list[Op]) -> Skip | None:
        """A replacement reads all its inputs at one moment, and writes to none."""
        nodes = [op.node for op in members]
        inputs = {source for node in nodes for source in node.all_input_nodes} - set(nodes)
        memory = frozenset().union(*(members[0].at(source).bases for source in inputs))
        anchor = insertion_point(nodes)
        node = nodes[0]
        while node <= anchor:
            if writes_in_place(self.graph, node):
                writer = members[0].at(node)
                if writer.writes_in_place:
                    is_hit = not memory.isdisjoint(writer.written_bases)
                else:  # The graph has no example that tells what the node writes.
                    is_hit = node not in nodes or _has_other_readers(node.args[0], inputs)
                if is_hit:
                    return Skip(f"`{writer.name}` writes in place to an input of the group", members[-1])
            node = node.next
        return None


def _has_other_readers(written: Any, inputs: set[fx.Node]) -> bool:
    return written in inputs and len(readers(written)) > 1


def _replacements(rule: Rule, outcome: Outcome) -> list[Replace]:
    if outcome is None:
        return []
    items: list[Any] = outcome if isinstance(outcome, list) else [outcome]
    items = [Replace(item) if isinstance(item, nn.Module) else item for item in items]
    if not all(isinstance(item, Replace) for item in items):
        raise PassError(f"rule `{rule}` returned {outcome!r}; it must return a module, Replace, Skip or None")
    return items


def matchers(graph: fx.GraphModule) -> list[Matcher]:
    found = regions(graph) if isinstance(graph, Captured) else [("", graph)]
    return [Matcher(region, prefix) for prefix, region in found]


def find_matches(graph: fx.GraphModule, rules: Any) -> list[Match]:
    """Where `rules` (or bare patterns) apply in `graph` and in the graphs below its opaque modules."""
    matches = []
    for matcher in matchers(graph):
        in_region = [match for rule in as_rules(rules) for match in matcher.find(rule)]
        matches += sorted(in_region, key=lambda match: match.ops[0].node)
    return matches
