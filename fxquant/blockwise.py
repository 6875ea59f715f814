"""`blocks`: hands a student to a training loop of the user's own, one block at a time."""

import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from fxquant.distillation.block_module import BlockFunction, BlockModule
from fxquant.distillation.blocks import find_narrow_blocks
from fxquant.distillation.job import Distillation
from fxquant.distillation.options import DistillOptions
from fxquant.distillation.schedule import jobs_of
from fxquant.errors import ModelError
from fxquant.graph.module import Captured
from fxquant.graph.state import isolated
from fxquant.nn.quantizers import why_uncalibrated
from fxquant.running.batches import Batches
from fxquant.running.cache import MEMORY_BUDGET, Cache, Cached
from fxquant.running.paired import PairedRun, Teacher
from fxquant.workflow import require_student, teacher_of, working_student


class BlockBatches(Sequence[Any]):
    """Pairs of a block's input and its target. Each reading gives fresh tensors, and their space goes with the list."""

    def __init__(self, cache: Cache, pairs: Iterable[tuple[Any, Any]]) -> None:
        self._cache = cache
        self._entries: list[Cached] = []
        weakref.finalize(self, _release, cache, self._entries)
        self._entries.extend(map(cache.put, pairs))

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self._cache.get(entry) for entry in self._entries[index]]
        return self._cache.get(self._entries[index])


def _release(cache: Cache, entries: list[Cached]) -> None:
    for entry in entries:
        cache.release(entry)


@dataclass(frozen=True)
class Block:
    """A few layers of a student, with their inputs and the float model's outputs. `fxquant.blocks` yields these."""

    name: str
    """The module that holds just these layers, such as `"layer1.0"`, or else `"first_layer..last_layer"`."""
    module: nn.Module
    """The student's own modules, and no copies. It takes an input of `batches`, whole or unpacked.

    Gradients reach the float master weights straight through the rounding. What was frozen in the model stays frozen.
    """
    batches: Sequence[tuple[Any, Any]]
    """`(input, expected output)` pairs, to read as often as you like. Each part is a tensor, or a tuple of several.

    An attention block may also read a mask, positions and sizes. The last block's expected outputs are the model's
    float outputs, or the last float tensors before a decision such as an argmax.
    """


def blocks(
    model: nn.Module, student: fx.GraphModule, data: Any, *, blocks: Iterable[Any] = (), memory: int = MEMORY_BUDGET
) -> Iterator[Block]:
    """Yield each `Block` of a student in turn, for your own loop to train in place.

    No sample is held out, and nothing is undone. A transformer is cut on its residual stream, so each attention and
    each MLP is a block. The graphs inside an opaque module have blocks of their own. You may leave the loop at any
    time. Under `torchrun`, each process works alone, on all the data that it passes.

    Args:
        model: the float model, which gives each block's expected outputs.
        student: a calibrated student. A block's inputs come from the student as trained so far.
        data: batches of inputs, as for `quantize`.
        blocks: layers to train together, each a name glob, a list of globs or a pattern. The rest is cut automatically.
        memory: bytes of cached activations to hold in memory. Past it, they go to a temporary file.
    """
    own = require_student(student)
    if problem := why_uncalibrated(own):
        raise ModelError(f"blocks needs a calibrated student, but {problem}")
    if not any(parameter.requires_grad for parameter in own.parameters()):
        warnings.warn(
            "no parameter of the student requires a gradient, so `backward` will fail. What is frozen in the model is "
            "frozen in its student: call model.requires_grad_() before quantize",
            stacklevel=2,
        )
    return _blocks(model, own, data, DistillOptions("thorough", blocks, memory=memory))


def _blocks(model: nn.Module, student: Captured, data: Any, options: DistillOptions) -> Iterator[Block]:
    # A block may outlive the loop, so the pairs have a cache of their own, which closes when the last block goes.
    of_pairs, of_sweeps = Cache(options.memory // 2), Cache(options.memory // 2)
    with Batches.opened(data, split=False, only_judges=True) as batches, closing(of_sweeps):
        with isolated(seed=0):
            run = PairedRun(student, _teacher(model, student, batches))
        jobs = (job for job in jobs_of(run, batches, options, of_sweeps) if job.layers)
        found = (block for job in jobs for block in _blocks_of(job, of_pairs))
        while block := _next_block(found, run):
            with _keeping_modes(student):  # `block.module.train()` would leave a part of the student in train mode.
                yield block


def _teacher(model: nn.Module, student: Captured, batches: Batches) -> Teacher:
    working = working_student(student, batches)
    teacher = teacher_of(model, working, data=batches)
    batches.read_for(working)  # This copy has a real example, which a student that was pickled lacks.
    return teacher


def _next_block(found: Iterator[Block], run: PairedRun) -> Block | None:
    """Our settings hold only in here, so that the user's loop has its own gradients and random numbers."""
    student = run.student.model
    with _keeping_modes(student), isolated(seed=0), torch.no_grad(), run.restoring_state():
        student.eval()
        return next(found, None)


@contextmanager
def _keeping_modes(student: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in student.modules()}
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _blocks_of(job: Distillation, cache: Cache) -> Iterator[Block]:
    with closing(job.sweep(job.calls)) as sweep:
        for block in job.blocks(sweep, job.all_batches, find_narrow_blocks):
            function = BlockFunction(job.student, block, job.outputs, sweep.student.one(block.start, 0))
            inputs = map(function.inputs_among, sweep.student.at(block.start, job.all_batches))
            targets = map(function.results_among, sweep.teacher.at(block.end, job.all_batches))
            batches = BlockBatches(cache, zip(inputs, targets, strict=True))
            yield Block(job.name_of(block), BlockModule(function), batches)
