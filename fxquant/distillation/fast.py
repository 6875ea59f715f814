"""The schedule of `effort="fast"`: solve each layer once, and keep the result if it is better on held-out batches."""

from contextlib import closing

from fxquant.algorithms.solvers import ByScheme
from fxquant.distillation.job import Distillation
from fxquant.distillation.snapshot import Snapshot
from fxquant.distillation.solving import FRUGAL, USUAL
from fxquant.nn.quantizers import quantizers_in
from fxquant.running.cache import SpillList

_JUDGED_BATCHES = 16  # Each of these batches costs three runs, and only decides between two students.


def fast(job: Distillation) -> None:
    # A solver that the user chose is taken at its word, so that its result can be compared with others.
    judged = [] if job.options.solver else job.held_out[:_JUDGED_BATCHES]
    outputs_before = SpillList(job.cache, job.student_outputs(job.calls, judged))
    start = Snapshot(quantizers_in(job.student), job.cache)
    is_narrow = any(op.module.precision.is_narrow for op in job.layers)

    with closing(job.sweep(job.calls)) as sweep:
        for stream in sweep:
            stream.unfinished = set(job.training) - set(judged)
        job.solve("fast", sweep, job.solvable, job.training, ByScheme(), USUAL if is_narrow else FRUGAL)

        # If a shared layer ran in float at its earlier calls, the sweep's values are not those of the solved student.
        solved = job.sweep(job.calls).student if sweep.student.in_float else sweep.student
        error_before = job.error(outputs_before.drain(), sweep.teacher.outputs(judged))
        error_after = job.error(solved.outputs(judged), sweep.teacher.outputs(judged))
        start.finish(keep=error_after <= error_before)
