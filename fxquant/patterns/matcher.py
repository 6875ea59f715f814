"""Finds where rules apply, without changing the graph.

Second readers, shared modules, hooks and in-place writes are dealt with here, so that no rule has to.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor, fx, nn

from fxquant.errors import Error, PassError, summary
from fxquant.graph.dataflow import is_mode_flag, readers, reads_only_size, writes_in_place
from fxquant.graph.module import Captured, fetch, regions
from fxquant.graph.ops import Op, ops
from fxquant.patterns.core import Capture, Found, Search
from fxquant.patterns.inner_sizes import inner_sizes
from fxquant.patterns.ordering import inputs_of, insertion_point, late_sources, why_not_movable
from fxquant.patterns.rules import Decompose, Outcome, Replace, Rule, Skip, accept, as_rules
from fxquant.patterns.snapshot import Snapshot


@dataclass
class Match:
    """One place where a pattern matched. `match["name"]` gives a capture, or None if an optional part is absent.

    Attributes:
        rule: the rule that matched.
        ops: the matched ops, in graph order.
        captures: each capture by name. Inside `siblings` or `repeat`, a capture is a list of ops.
        replacements: what the rule would put in place of the ops.
    """

    rule: Rule
    ops: list[Op]
    captures: dict[str, Capture]
    replacements: list[Replace]
    arguments: list[fx.Node] = field(default_factory=list)
    """If the pattern is an example, the values of its arguments."""
    decomposition: Decompose | None = None

    def __getitem__(self, name: str) -> Any:
        return self.captures[name]

    @property
    def names(self) -> list[str]:
        """The names of the matched ops in the model."""
        return [op.name for op in self.ops]

    @property
    def kind(self) -> str:
        """The kinds of the matched ops, such as `"conv+batch_norm+relu"`."""
        return "+".join(op.kind for op in self.ops)

    def __repr__(self) -> str:
        return f"{self.kind}: {', '.join(self.names)}"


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

    def find(self, rule: Rule, is_done: Callable[[set[fx.Node]], bool] | None = None) -> list[Match]:
        """A match whose nodes pass `is_done` is not given to the rule."""
        matches = []
        search = Search(claimed=self._claimed)
        for end in reversed(self.ops):
            if end.node in self._claimed:
                continue
            for found in search.start(rule.pattern, end):
                nodes = {op.node for op in found.ops}
                if found.misses or not nodes or not self._claimed.isdisjoint(nodes):
                    continue
                outcome = None if is_done and is_done(nodes) else self._try(rule, found)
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
        members = sorted({op.node: op for op in found.ops}.values(), key=lambda op: op.node)
        is_bare = rule.function is accept
        if hazard := self._hazard(members, found.results, is_only_finding=is_bare):
            return hazard
        if is_bare:
            return Match(rule, members, _captures(rule, found, members), [])
        return self._call(rule, found, members, tied=set())

    def _call(self, rule: Rule, found: Found, members: list[Op], tied: set[Tensor]) -> Match | Skip:
        """A rule may edit what it gets. So it gets fresh ops, with a copy of any module that is also used elsewhere.

        A module whose weight is only tied to another's stays tied, unless the rule turns out to edit that weight.
        """
        own = [op.at(op.node) for op in members]
        for op in own:
            is_tied = bool(tied) and not tied.isdisjoint(_tensors_of(op))
            if op.module is not None and (self._uses[op.node.target] > 1 or is_tied):
                op.module = copy.deepcopy(op.module)
        captures = _captures(rule, found, own)
        # No built-in rule edits and then declines, and the rules of this package never edit.
        is_trusted = rule.comes_from("fxquant" if self.keeps_edits else "fxquant.patterns")
        snapshot = Snapshot([] if is_trusted else [*own, *_ops_in(list(captures.values()))])
        try:
            outcome = rule.function(**{name: captures[name] for name in rule.parameter_names})
        except Exception as error:
            snapshot.restore()
            if isinstance(error, Error):
                raise
            problem = f"rule `{rule}` failed on {own}: {summary(error)}"
            raise PassError(problem + about_functions(own, error)) from error
        if isinstance(outcome, Skip) or not self.keeps_edits:
            snapshot.restore()
        elif not tied and (edited := {x for x in snapshot.edited_tensors() if self._holders[x] > 1}):
            snapshot.restore()
            return self._call(rule, found, members, tied=edited)
        if isinstance(outcome, Skip):
            return outcome
        if isinstance(outcome, Decompose):
            return Match(rule, own, captures, [], decomposition=outcome)
        return Match(rule, own, captures, _replacements(rule, outcome, own), list(found.arguments))

    @cached_property
    def _holders(self) -> Counter[Tensor]:
        """For each parameter and buffer, under how many names the graph's nodes reach it."""
        by_target = {op.node.target: op for op in self.ops if op.node.op in ("call_module", "get_attr")}
        return Counter(x for op in by_target.values() for x in _tensors_of(op))

    def _hazard(self, members: list[Op], results: tuple[fx.Node, ...], *, is_only_finding: bool) -> Skip | None:
        """Other ops may read the last member and the `results`, but no other member."""
        last = members[-1]
        readable = {last.node, *results}
        sizes = inner_sizes(members, readable)
        for op in members:
            if op.has_hooks:
                return Skip(f"`{op.name}` has hooks; use fxquant.capture, which traces them", op)
            if op.node in readable:
                continue
            users = readers(op.node) if is_only_finding else op.node.users
            if outside := [user for user in users if not sizes.serves(user)]:
                follower = next((other for other in members if other.node in op.node.users), op)
                reader = "the model's output" if outside[0].op == "output" else f"`{op.at(outside[0]).name}`"
                if reads_only_size(outside[0]):
                    reason = f"{reader} reads a size of `{op.name}` that no input or result of the group has"
                    return Skip(reason, follower)
                return Skip(f"the output of `{op.name}` also feeds {reader}", follower)
        if len(readable) > 1 and not is_only_finding:
            late = late_sources(sizes.nodes, inputs_of(sizes.nodes))
            if problem := why_not_movable(self.graph, late, sizes.nodes):
                return Skip(problem, last)
        return self._write_hazard(members, insertion_point(sizes.nodes)) if len(members) > 1 else None

    def _write_hazard(self, members: list[Op], anchor: fx.Node) -> Skip | None:
        """A replacement reads all its inputs at one moment, and writes to none."""
        nodes = [op.node for op in members]
        node = nodes[0]
        while node <= anchor:
            if writes_in_place(self.graph, node):
                writer = members[0].at(node)
                inputs = set(inputs_of(nodes))
                memory = frozenset().union(*(writer.at(source).bases for source in inputs))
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


def _tensors_of(op: Op) -> Iterator[Tensor]:
    """The parameters and buffers of the module that `op` calls, or the tensor that it fetches."""
    if op.module is not None:
        yield from op.module.parameters()
        yield from op.module.buffers()
    elif op.node.op == "get_attr" and isinstance(stored := fetch(op.graph, str(op.node.target)), Tensor):
        yield stored


def _captures(rule: Rule, found: Found, members: list[Op]) -> dict[str, Capture]:
    own = {op.node: op for op in members}
    captures: dict[str, Capture] = dict.fromkeys(rule.all_names)
    for name, capture in (found.offered | found.captures).items():
        captures[name] = _with_own_ops(capture, own)
    return captures


def _with_own_ops(capture: Capture, own: dict[fx.Node, Op]) -> Capture:
    if isinstance(capture, list):
        return [_with_own_ops(item, own) for item in capture]
    return None if capture is None else own.get(capture.node, capture)


def _ops_in(capture: Capture) -> list[Op]:
    if isinstance(capture, list):
        return [op for item in capture for op in _ops_in(item)]
    return [] if capture is None else [capture]


def _replacements(rule: Rule, outcome: Outcome, members: list[Op]) -> list[Replace]:
    if outcome is None:
        return []
    items: list[Any] = outcome if isinstance(outcome, list) else [outcome]
    items = [Replace(item) if isinstance(item, nn.Module) else item for item in items]
    if not all(isinstance(item, Replace) for item in items):
        raise PassError(f"rule `{rule}` returned {outcome!r}; it must return a module, Replace, Skip or None")
    for item in items:
        if not isinstance(item.module, nn.Module):
            raise PassError(f"rule `{rule}` must give Replace an nn.Module, not {item.module!r}")
        is_list = isinstance(item.ops, (list, tuple))
        if item.ops is not None and not (is_list and all(op is None or isinstance(op, Op) for op in item.ops)):
            raise PassError(f"rule `{rule}` must give Replace a flat list of ops from {members}, not {item.ops!r}")
    return items


def matchers(graph: fx.GraphModule) -> list[Matcher]:
    found = regions(graph) if isinstance(graph, Captured) else [("", graph)]
    return [Matcher(region, prefix) for prefix, region in found]


def find_matches(graph: fx.GraphModule, rules: Any) -> list[Match]:
    """The matches of `rules` in `graph`, also inside its opaque modules. The graph is not changed.

    Each node joins at most one match: an earlier rule wins, and then a longer match. Unlike `fxquant.find_groups`,
    this function does not normalize the graph first.

    Args:
        graph: a captured graph or a student.
        rules: a rule, a pattern, or a list of rules and patterns.
    """
    matches = []
    for matcher in matchers(graph):
        in_region = [match for rule in as_rules(rules) for match in matcher.find(rule)]
        matches += sorted(in_region, key=lambda match: match.ops[0].node)
    return matches


def about_functions(matched: list[Op], error: Exception) -> str:
    """A pattern that names a module's type also matches its function, which surprises a rule that reads `module`."""
    calls = [op for op in matched if op.module is None]
    if calls and "NoneType" in str(error):
        return f". {calls[0]} is a function call, so its `module` is None. Read its settings with `option(name)`"
    return ""
