"""Scores files against the user's model, all on the same samples, for which the model runs once."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fxquant.accuracy.decisions import Rankings
from fxquant.accuracy.fading import fading_db
from fxquant.accuracy.file_judge import FileJudge
from fxquant.accuracy.judge import Judgement, judge
from fxquant.accuracy.verdict import all_good
from fxquant.errors import DataError, ExportError
from fxquant.export import Runtime
from fxquant.export.checking import outputs_of
from fxquant.export.deployed import as_files_take, in_pixels
from fxquant.export.interface import Interface
from fxquant.export.job import Run, in_float32
from fxquant.graph.calls import BatchAxes, Call
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured
from fxquant.graph.trees import map_tensors, named_tensors, tensors_in, without_caches
from fxquant.running.batches import Batches, share_of
from fxquant.running.outputs import Outputs
from fxquant.running.regrouping import recut
from fxquant.runtimes.timing import inputs_for

# Where no held-out sample has sizes that the files take, a few of the other samples give a rough score.
_MOST_FITTED_SAMPLES = 16


class _Batch(NamedTuple):
    call: Call
    names: list[str]
    """Of all that the model returns, in the order of a file's outputs."""
    expected: dict[str, Tensor]
    """The model's outputs, without a KV cache."""
    ranked: set[int]


def require_fitting_data(interface: Interface, graph: Captured, calls: Iterable[Call]) -> None:
    """Ahead of the long work. `interface` has the axes that the user declared free, and not the batch."""
    if not any(_fits(call, interface, graph.batch_axes) for call in calls):
        shapes = [list(x.shape) for x in tensors_in(interface.example)]
        raise DataError(
            f"the files would take the example's sizes, {shapes}, and no batch of the data has those, so none could "
            "be scored. Give an example like the data, or name the sizes that vary in free_dims"
        )


def _fits(call: Call, interface: Interface, batch_axes: BatchAxes | None) -> bool:
    """Whether the files take this call, once it has the example's batch size."""
    tensors, examples = tensors_in(call), tensors_in(interface.example)
    if [x.dim() for x in tensors] != [x.dim() for x in examples]:
        return False
    for index, (x, example) in enumerate(zip(tensors, examples, strict=True)):
        for axis, size in enumerate(x.shape):
            label = interface.free[index].get(axis)
            if label is not None:
                is_taken = size % interface.step(label) == 0
            else:
                is_taken = size == example.shape[axis] or bool(batch_axes and axis == batch_axes[index])
            if not is_taken:
                return False
    return True


class Scorer:
    """`graph` is the captured model, and `model` a copy of the user's own, in float32 on the CPU.

    Attributes:
        samples: how many samples a file is scored on. For a model without a batch axis, each call counts as one.
        is_held_out: whether no student was fitted to them.
    """

    def __init__(self, model: nn.Module, graph: Captured, data: Batches, interface: Interface) -> None:
        self._graph = graph
        self._axes = graph.batch_axes
        batches = data.read_for(graph)
        self._indices = [index for index in batches.held_out if _fits(batches.calls[index], interface, self._axes)]
        self.is_held_out = bool(self._indices)
        if not self.is_held_out:
            self._indices = self._some_fitted(data, interface)
        self._data = data.part(graph, self._indices)
        calls = [batches.calls[index] for index in share_of(self._indices)]
        self.samples = sum(map(self._samples_in, calls))
        self._batches = [_with_outputs(model, call) for call in self._like_the_example(calls, interface.example)]

    def _samples_in(self, call: Call) -> int:
        return call.batch_size(self._axes) if self._axes else 1

    def _some_fitted(self, data: Batches, interface: Interface) -> list[int]:
        chosen, samples = [], 0
        for index in share_of(data.fitted(self._graph)):
            call = data.calls(self._graph)[index]
            if _fits(call, interface, self._axes):
                chosen.append(index)
                samples += self._samples_in(call)
            if samples >= _MOST_FITTED_SAMPLES:
                break
        return chosen

    def _like_the_example(self, calls: list[Call], example: Call) -> Iterator[Call]:
        """Some files take only the example's batch size. A batch that is short repeats its samples."""
        if not self._axes:
            yield from calls
            return
        size = example.batch_size(self._axes)
        for call in recut(calls, self._axes, size):
            yield call.resized(self._axes, size)

    @torch.no_grad()
    def judgement(self, student: Captured, runtime: Runtime, run: Run) -> Judgement:
        """`run` is the student's file, as `runtime` has loaded it."""
        file_judge = FileJudge(student, self._axes)
        has_decided = not student.is_opaque and not Outputs(student, trusts_python=True).is_direct
        for batch in self._batches:
            outputs = outputs_of(run, inputs_for(runtime, as_files_take(info_of(student), batch.call.copy())))
            if runtime.normalizes_boxes:
                outputs = in_pixels(info_of(student), outputs, batch.call)
            if len(outputs) != len(batch.names):
                raise ExportError(f"the file gives {len(outputs)} outputs, and the model {len(batch.names)}")
            actual = dict(zip(batch.names, outputs, strict=True))
            file_judge.add(batch.call, actual, batch.expected, batch.ranked)
            if student.is_opaque and not _are_floats_of_one_shape(actual, batch.expected):
                has_decided = True

        result = file_judge.judgement()
        if has_decided:
            # Only the student shows the floats before an argmax or NMS, and the file has been checked against it.
            result = result._replace(outputs=judge(student, self._data, self._graph).outputs)
        elif not all_good(result):
            fading = fading_db(student, self._data)
            result = result._replace(outputs=[replace(row, fading_db=fading) for row in result.outputs])
        return result


@torch.no_grad()
def _with_outputs(model: nn.Module, call: Call) -> _Batch:
    call = map_tensors(Tensor.cpu, call)
    with Rankings() as rankings:
        result = in_float32(call).dry_run(model)
    names = list(named_tensors(result, "output"))
    return _Batch(call, names, named_tensors(without_caches(result), "output"), rankings.lengths)


def _are_floats_of_one_shape(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> bool:
    return all(y.is_floating_point() and y.shape == actual[name].shape for name, y in expected.items())
