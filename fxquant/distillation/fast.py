"""The schedule of `effort="fast"`: solve each layer once, and keep the result if it is better on held-out batches."""

import math
from collections.abc import Iterator
from contextlib import closing

from torch import Tensor

from fxquant.algorithms.solvers import ByScheme
from fxquant.distillation.job import Distillation
from fxquant.distillation.snapshot import Snapshot
from fxquant.distillation.solving import FRUGAL, USUAL
from fxquant.nn import QuantLayer
from fxquant.nn.quantizers import quantizers_in
from fxquant.running.batches import share_of
from fxquant.running.cache import SpillList
from fxquant.running.long_rows import has_learned_positions
from fxquant.running.outputs import predicts_tokens
from fxquant.running.portions import Portion
from fxquant.running.progress import progress

_JUDGED_BATCHES = 16  # Each of these batches costs three runs, and only decides between two students.
_FIRST_JUDGED = Portion(positions=500, samples=8, sequences=2)  # This much shows a clear gain.
_CLEAR_GAIN = 0.7  # If solving has cut the error on the first batches to this share, the others need not run.
_SHARE_OF_JOINED_ROWS = 1 / 8  # Long rows only repeat the tokens of the short rows, and double the time.


def fast(job: Distillation) -> None:
    layers = job.solvable
    solver = ByScheme.for_layers([op.module.precision for op in job.layers], predicts_tokens(job.student))
    if solver.for_any_text and not job.options.solver:
        # At 8 bits in groups, rounding to nearest leaves less noise than the runtime adds by rounding the inputs.
        layers = [op for op in layers if not isinstance(op.module, QuantLayer) or op.module.precision.is_narrow]
        if not layers:
            return
    # A solver that the user chose is taken at its word, so that its result can be compared with others.
    judged = [] if job.options.solver else job.held_out[:_JUDGED_BATCHES]
    if _are_long_rows_spare(job):
        judged = [batch for batch in judged if batch not in job.joined] or judged
    first = job.sizes.portion(judged, _FIRST_JUDGED)
    others = [batch for batch in judged if batch not in first]
    outputs_before = SpillList(job.cache, job.student_outputs(job.calls, first))
    start = Snapshot(quantizers_in(job.student), job.cache)
    is_narrow = any(op.module.precision.is_narrow for op in job.layers)

    with closing(job.sweep(job.calls)) as sweep:
        for stream in sweep:
            stream.unfinished = set(job.training) - set(judged)
        job.solve("fast", sweep, layers, _to_solve_on(job), solver, USUAL if is_narrow else FRUGAL)

        def expected(batches: list[int]) -> Iterator[dict[str, Tensor]]:
            return sweep.teacher.outputs(progress(batches, "checking the solved layers"))

        # If a shared layer ran in float at its earlier calls, the sweep's values are not those of the solved student.
        solved = job.sweep(job.calls).student if sweep.student.in_float else sweep.student
        error_before = job.error(outputs_before.drain(), expected(first))
        error_after = job.error(solved.outputs(first), expected(first))
        if error_after <= _CLEAR_GAIN * error_before or not job.ranks.total(len(others)):
            start.finish(keep=error_after <= error_before)
            return

        error_after += job.error(solved.outputs(others), expected(others))
        end = Snapshot(quantizers_in(job.student), job.cache)
        start.finish(keep=False)
        error_before += job.error(job.student_outputs(job.calls, others), expected(others))
        is_solved_better = error_after <= error_before
        end.finish(keep=not is_solved_better)


def _are_long_rows_spare(job: Distillation) -> bool:
    """With relative positions and float activations, a late token is much like an early one, so few long rows do."""
    if not job.joined or has_learned_positions(job.student):
        return False
    return not any(op.module.precision.activations for op in job.layers)


def _to_solve_on(job: Distillation) -> list[int]:
    if not _are_long_rows_spare(job):
        return job.training
    joined = share_of([batch for batch in job.training if batch in job.joined])
    spare = joined[math.ceil(_SHARE_OF_JOINED_ROWS * len(joined)) :]
    return sorted(set(job.training) - set(spare))
