"""The schedule of `effort="thorough"`."""

from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from fxquant.algorithms import Annealing, Ridge
from fxquant.distillation.schedule import Distillation, fast
from fxquant.distillation.solving import LAVISH, USUAL
from fxquant.distillation.trainer import Snapshot, Trainer
from fxquant.errors import DataError
from fxquant.formats import Precision
from fxquant.nn.quantizers import quantizers_in
from fxquant.running.cache import SpillList

# A few uncertain samples decide a KL divergence, so the held-out ones are varied until they are half as many as all.
_JUDGING_SHARE = 0.5
_FEWEST_VARIATIONS = 3
_STEPS_PER_EPOCH = 14  # at the least


class _Training(NamedTuple):
    steps: int
    variations: int
    batches_per_step: Callable[[int], float]


_SHORT = _Training(150, 1, lambda positions: 2)
# Late layers have few positions in a batch, and on a coarse grid their gradient is then mostly noise.
_LONG = _Training(400, 2, lambda positions: min(1000 / positions, 8))


def _gains_by_long_training(precision: Precision) -> bool:
    """A solver cannot see what rounding the inputs does. Where weights are the coarser, it leaves little to learn."""
    inputs = precision.activations
    return inputs is not None and inputs.bits < 8 and inputs.bits <= precision.weights.bits


def thorough(job: Distillation) -> None:
    if job.count < 2:
        raise DataError("effort='thorough' holds data out, so it needs at least two samples or batches")
    pool = SpillList(job.cache, job.calls)
    plan = _LONG if any(_gains_by_long_training(op.module.precision) for op in job.layers) else _SHORT
    training = job.varied(pool, job.training, plan.variations)
    versions = _JUDGING_SHARE * job.count / job.ranks.total(len(job.held_out))
    unseen = job.varied(pool, job.held_out, max(_FEWEST_VARIATIONS, round(versions) - 1))
    error = job.judge(pool, unseen)
    steps, most = job.options.steps or plan.steps, job.ranks.total(len(training)) / _STEPS_PER_EPOCH
    trainer = Trainer(
        training, unseen, job.ranks, job.cache, steps, lambda positions: min(most, plan.batches_per_step(positions))
    )
    start, rival = Snapshot(quantizers_in(job.student), job.cache), error()
    # The closed form on all the data would have seen the held-out batches; this one is a fair rival.
    with closing(job.sweep(job.calls)) as sweep:
        job.solve("start", sweep, job.solvable, job.training, Ridge(), USUAL)
    rival, sweep = min(rival, error()), job.sweep(pool)
    for stage, first, block in job.blocks(sweep, range(len(pool))):
        own = [op for op in block if job.layer_calls[op.module] == 1]
        with closing(sweep.fork(first)) as fork:
            job.solve(stage, fork, own, training, Annealing(), LAVISH)
        job.train_block(stage, sweep, first, block, trainer)
    sweep.close()
    start.finish(keep=(is_better := error() < rival))
    if not is_better:
        fast(job)
