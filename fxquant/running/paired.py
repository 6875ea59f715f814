"""A student beside its teacher, set up so that quantization is the only difference between them.

Whatever runs the two together starts from a `PairedRun`, which sees to three things:

- Both sides draw the same random numbers.
- The teacher computes in float. It is the user's model, or the student itself with its quantizers off, or
  the student with the model's tensors at its tied nodes (`ties.py`).
- The buffers and attributes that the model's own Python changes are put back.

The order in which the data goes through the two is up to the caller. It may call a side whole (`Side.outputs`), run
part of a side without a break (`Side.turn`), or stop and go on at any node (`seeded`).
"""

import zlib
from collections.abc import Container, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, fx, nn

from fxquant.graph import analysis, dataflow
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured, fetch
from fxquant.graph.nodes import Observer
from fxquant.graph.state import ORIGIN, isolated, preserved
from fxquant.graph.trees import named_tensors, without_caches
from fxquant.nn import quantizers_off
from fxquant.running.evaluation import EVERY_NODE, Evaluate, Evaluator
from fxquant.running.integer_kernels import StudentEvaluator
from fxquant.running.overwriting import OverwritingEvaluator
from fxquant.running.ties import GraphTies, TiedEvaluator, ties_by_graph

Model = TypeVar("Model", bound=nn.Module)
_NEVER_DRAWING = ("torch.nn.", "fxquant.nn.")  # In eval mode, the modules of these packages draw no random numbers.


class Teacher(NamedTuple):
    """What a student is fitted to and judged against."""

    graph: Captured
    """The student's graph, to be run in float. If it records ties, its tied nodes give the tensors of `model`."""
    model: Captured | None = None
    """The user's model, which every verdict is against. None if `graph` computes the same."""


@dataclass(frozen=True)
class Side(Generic[Model]):
    """The student or the teacher."""

    model: Model
    is_teacher: bool
    ties: Mapping[Captured, GraphTies] = field(default_factory=dict)
    """For a teacher that runs node by node, where its graphs take the tensors of the user's model."""

    def outputs(self, call: Call) -> dict[str, Tensor]:
        """What the model returns, by name and without a KV cache. The call has a fixed seed, and leaves no state."""
        with self._mode():
            return named_tensors(without_caches(call.dry_run(self.model)), "output")

    def evaluator(self, in_float: Container[fx.Node] = (), kept: Container[fx.Node] | None = None) -> Evaluator:
        """For this side's nodes. The teacher's all run in float, and the student's do if they are in `in_float`.

        If `kept` is given, it is quicker, and the value of any other node may be overwritten by its reader.
        """
        if self.ties:
            return TiedEvaluator(self.ties)
        if kept is None:
            return Evaluator(in_float=EVERY_NODE if self.is_teacher else in_float)
        return OverwritingEvaluator(kept, EVERY_NODE) if self.is_teacher else StudentEvaluator(kept, in_float)

    @contextmanager
    def turn(self, batch: int = 0) -> Iterator[None]:
        """Inside, code draws the random numbers that it draws in the other side's turn on the same batch."""
        with isolated(seed=batch), torch.no_grad():
            yield

    def _mode(self) -> AbstractContextManager[Any]:
        return quantizers_off(self.model) if self.is_teacher else nullcontext()


class PairedRun:
    """Without a `teacher`, the student is its own. To run node by node, a teacher needs the student's graph."""

    def __init__(self, student: Captured, teacher: nn.Module | Teacher | None = None) -> None:
        ties = {}
        self.tied_to: Captured | None = None
        """The user's model, if the teacher takes tensors from it."""
        if isinstance(teacher, Teacher):
            teacher, model = teacher
            ties = {} if model is None else ties_by_graph(teacher, model)
            self.tied_to = model if ties else None
        self.student: Side[Captured] = Side(student, is_teacher=False)
        self.teacher: Side[Any] = Side(student if teacher is None else teacher, is_teacher=True, ties=ties)

    def of_graph(self, path: str) -> "PairedRun":
        """The run of one graph within the two models, such as a child of an opaque module."""
        run = PairedRun(fetch(self.student.model, path), fetch(self.teacher.model, path))
        run.teacher = replace(run.teacher, ties=self.teacher.ties)
        return run

    @contextmanager
    def restoring_state(self) -> Iterator[None]:
        """Afterwards, both models are as they were, but for what was done to their layers and quantizers."""
        with ExitStack() as stack:
            stack.enter_context(stateless(self.student.model))
            if self.teacher.model is not self.student.model:
                stack.enter_context(stateless(self.teacher.model))
            if self.tied_to is not None:
                stack.enter_context(stateless(self.tied_to))
            yield


def seeded(evaluate: Evaluate, batch: int) -> Evaluate:
    """Gives each node that may draw random numbers a seed of its own, from its name and the batch's number.

    The node then draws alike on both sides, whichever nodes and batches ran before it.
    """

    def evaluate_with_seed(graph: Captured, node: fx.Node, values: analysis.Values) -> Any:
        if not may_draw(graph, node):
            return evaluate(graph, node, values)
        wants_gradients = torch.is_grad_enabled()  # `isolated` turns them on.
        with isolated(zlib.crc32(node.name.encode()) + batch), torch.set_grad_enabled(wants_gradients):
            return evaluate(graph, node, values)

    return evaluate_with_seed


def may_draw(graph: Captured, node: fx.Node) -> bool:
    if node.op == "get_attr":
        return False
    if node.op == "call_module":
        return not type(fetch(graph, str(node.target))).__module__.startswith(_NEVER_DRAWING)
    name = dataflow.target_name(node)
    return dataflow.is_random(name) or "dropout" in name


def stateless(model: nn.Module) -> AbstractContextManager[None]:
    """Undoes what the model's own Python changes. Opaque modules, leaves and hooks may count calls or keep tensors."""
    return preserved(module for module in model.modules() if ORIGIN in vars(module) or isinstance(module, Observer))
