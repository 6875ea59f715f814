"""Runs each graph of a student beside its float self, on the calls that the float model makes to it.

The teacher leads, since after a decision the two sides' tensors no longer correspond. Where a graph is handed another
graph's result, the student gets its own version of that result, and only the later graph is compared.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from fxquant.algorithms.kinds import Kind
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.module import OPAQUE, Captured, join, regions
from fxquant.graph.ops import all_ops
from fxquant.graph.trees import map_tensors, tensors_in
from fxquant.internals.torch import version_of
from fxquant.nn import QuantLayer
from fxquant.running.float_runs import redirected
from fxquant.running.outputs import Outputs
from fxquant.running.overwriting import OverwritingEvaluator
from fxquant.running.paired import PairedRun
from fxquant.running.ties import TiedEvaluator, ties_by_graph


class OutputPair(NamedTuple):
    """One output on one batch, from the student and from the teacher."""

    name: str
    kind: Kind
    actual: Tensor
    expected: Tensor
    skip: Tensor | None = None
    """A term of `expected` that no layer has a part in."""

    @property
    def has_one_shape(self) -> bool:
        return self.actual.shape == self.expected.shape

    def sampled(self) -> "OutputPair":
        """With only some of the positions, if these are the logits of long texts."""
        return self._replace(actual=self.kind.sampled(self.actual), expected=self.kind.sampled(self.expected))


def pairs_of_each_graph(
    student: Captured, calls: Iterable[Call], in_full: bool, model: Captured | None = None
) -> Iterator[tuple[Call, list[OutputPair]]]:
    """Each call, and the judged tensors of the graphs that it ran. Unless `in_full`, long texts are sampled.

    The tensors that are tied are compared with those of `model`.
    """
    pairing = _Pairing(student, model, in_full)
    with redirected(student, pairing.run_both):
        for call in calls:
            call.on(student)
            yield call, pairing.finish_batch()


class _Pairing:
    def __init__(self, student: Captured, model: Captured | None, in_full: bool) -> None:
        self._in_full = in_full
        self._run = PairedRun(student)
        self._paths = {graph: path for path, graph in regions(student)}
        # The student has turns of its own below an opaque module, so that module's quantizers must stay on.
        plain = [op for op in all_ops(student) if op.module is None or OPAQUE not in vars(op.module)]
        ties = {} if model is None else ties_by_graph(student, model)
        self._outputs = {graph: Outputs(graph) for graph in self._paths}
        kept = {node for outputs in self._outputs.values() for node in (*outputs.nodes, *outputs.skips.values())}
        in_float = {op.node for op in plain}
        self._student_evaluator = self._run.student.evaluator(kept=kept)
        self._teacher_evaluator = TiedEvaluator(ties, in_float) if ties else OverwritingEvaluator(kept, in_float)
        self._is_students_turn = False
        self._student_versions: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        """By `_key`: a result of the teacher, which is held so that its id stays its own, and the student's result."""
        self._pairs: list[tuple[OutputPair, Tensor]] = []
        """Each pair with the teacher's own tensor. The pair holds a copy, which later code cannot write to."""

    def run_both(self, graph: Captured, call: Call) -> Any:
        """In place of a graph's forward. The model's Python gets the teacher's result."""
        if self._is_students_turn:  # The student has reached a graph within a graph.
            return analysis.run(graph, call, evaluate=self._student_evaluator)
        handed_on = {_key(x) for x in tensors_in(call)} & self._student_versions.keys()
        self._pairs = [(pair, x) for pair, x in self._pairs if _key(x) not in handed_on]

        outputs = self._outputs[graph]
        actual = self._students_turn(graph, map_tensors(self._student_version, call).copy())
        with self._run.teacher.turn():
            expected = outputs.values(graph, call, self._teacher_evaluator)

        result = graph.graph.output_node().name
        if outputs.is_direct:
            for x, version in zip(tensors_in(expected[result]), tensors_in(actual[result]), strict=False):
                if x.shape == version.shape:
                    self._student_versions[_key(x)] = x, version
        if any(isinstance(module, QuantLayer) for module in graph.modules()):
            self._add_pairs(graph, actual, expected)
        return expected[result]

    def finish_batch(self) -> list[OutputPair]:
        pairs = [pair for pair, _ in self._pairs]
        self._pairs = []
        self._student_versions = {}
        return pairs

    def _students_turn(self, graph: Captured, call: Call) -> analysis.Values:
        """The teacher goes next, and must find the graph's state as the student found it."""
        self._is_students_turn = True
        with PairedRun(graph).restoring_state(), self._run.student.turn():
            values = self._outputs[graph].values(graph, call, self._student_evaluator)
        self._is_students_turn = False
        return values

    def _student_version(self, x: Tensor) -> Tensor:
        if _key(x) not in self._student_versions:
            return x
        _, version = self._student_versions[_key(x)]
        return version

    def _add_pairs(self, graph: Captured, actual: analysis.Values, expected: analysis.Values) -> None:
        outputs, path = self._outputs[graph], self._paths[graph]
        students = outputs.among(actual, self._in_full)
        for name, x in outputs.among(expected, self._in_full).items():
            has_skip = not path and name in outputs.skips  # Only the whole model's input counts as a skip.
            skip = expected.get(outputs.skips[name].name) if has_skip else None
            self._pairs.append((OutputPair(join(path, name), outputs.kind(name), students[name], x.clone(), skip), x))


def _key(x: Tensor) -> tuple[int, int]:
    """The key changes when Python writes to the tensor, which the student's version then no longer stands for."""
    return id(x), version_of(x)
