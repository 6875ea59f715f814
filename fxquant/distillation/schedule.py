"""Takes each graph of a student through a schedule, in the order in which the graphs run."""

from collections.abc import Callable, Iterator
from contextlib import closing

import torch

from fxquant.distillation.blocks import chosen_blocks
from fxquant.distillation.fast import fast
from fxquant.distillation.job import Distillation
from fxquant.distillation.options import DistillOptions
from fxquant.distillation.resume import ResumeFolder
from fxquant.distillation.sources import sources_of
from fxquant.distillation.undone import untrainable_layers, warn_of_undone
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured
from fxquant.nn.quantizers import quantizers_in
from fxquant.running.batches import Batches
from fxquant.running.cache import Cache
from fxquant.running.paired import PairedRun, Teacher
from fxquant.running.replay import inputs_by_graph

Schedule = Callable[[Distillation], list[str] | None]
"""The work on one graph. It may return a line for each part that it has left untrained."""


def distill_in_place(
    student: Captured, teacher: Captured | Teacher, data: Batches, options: DistillOptions, schedule: Schedule
) -> None:
    """`teacher` has the student's graph, and computes in float. It may be the student itself."""
    run = PairedRun(student, teacher)
    undone: list[str] = []
    with closing(Cache(_memory_budget(student, options.memory))) as cache, torch.no_grad(), run.restoring_state():
        for job in jobs_of(run, data, options, cache):
            if job.layers:
                undone += schedule(job) or []
            elif job.solvable:
                fast(job)  # The graph has only recurrent layers, which are solved and never trained.
                undone += untrainable_layers(job)
        data.ranks.follow_first(*(x for each in quantizers_in(student) for x in (*each.parameters(), *each.buffers())))
    info_of(student).is_distilled = True
    if options.effort == "thorough" and data.ranks.rank == 0:
        warn_of_undone(student, options, undone)


def jobs_of(run: PairedRun, data: Batches, options: DistillOptions, cache: Cache) -> Iterator[Distillation]:
    """A job for each graph that the data reaches. The caller finishes each before it asks for the next."""
    chosen = chosen_blocks(run.student.model, options.blocks)
    resume = ResumeFolder(options.checkpoint, data.ranks, lambda: sources_of(run, data, options, chosen))
    for number, inputs in enumerate(inputs_by_graph(run, data, cache)):
        job = Distillation(f"graph{number}", run.of_graph(inputs.path), inputs, cache, options, resume, chosen)
        if job.total_batches:
            yield job


def _memory_budget(student: Captured, memory: int) -> int:
    """A snapshot of the quantizers goes into the cache first. If that alone would spill, the cache starts on disk."""
    snapshot_bytes = sum(x.nbytes for quantizer in quantizers_in(student) for x in quantizer.buffers())
    if snapshot_bytes >= memory:
        return 0
    return memory
