"""The schedule of `effort="thorough"`: search each block's rounding, train the block, and beat the fast schedule."""

from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from fxquant.algorithms import Annealing, SoftCodes
from fxquant.algorithms.solvers import ByScheme
from fxquant.distillation.descent import adam
from fxquant.distillation.fast import fast
from fxquant.distillation.job import Distillation
from fxquant.distillation.options import USUAL_STEPS
from fxquant.distillation.snapshot import Snapshot
from fxquant.distillation.solving import LAVISH, USUAL
from fxquant.distillation.trainer import Trainer
from fxquant.distillation.undone import untrainable_layers
from fxquant.errors import DataError
from fxquant.formats import Precision
from fxquant.nn.quantizers import quantizers_in
from fxquant.running.cache import SpillList

# A few uncertain samples decide a KL divergence, so the held-out samples are varied until they are half as many as all.
_JUDGING_SHARE = 0.5
_FEWEST_VARIATIONS = 3
_FEWEST_STEPS_PER_EPOCH = 14  # A step on a larger share of little data would only see the same samples more often.


class _Plan(NamedTuple):
    """How long each block trains. This is all that the coarseness of activations changes."""

    steps: int
    variations: int
    """The number of variations of each training batch."""
    most_batches_per_step: int
    positions_per_step: int | None = None
    """If set, a step takes only as many batches as it needs to see this many pixels or tokens."""

    def batches_per_step(self, positions_per_batch: int) -> float:
        if self.positions_per_step is None:
            return self.most_batches_per_step
        return min(self.positions_per_step / positions_per_batch, self.most_batches_per_step)


_SHORT = _Plan(steps=USUAL_STEPS, variations=1, most_batches_per_step=2)
# Late layers have few positions in a batch, and on a coarse grid their gradient is then mostly noise.
# At W2A4 this plan took twice the time for no gain, and at W4A8 steps so large do harm.
_LONG = _Plan(steps=400, variations=2, most_batches_per_step=8, positions_per_step=1000)


def thorough(job: Distillation) -> list[str]:
    """Returns a line for each part of the graph that has stayed untrained."""
    if job.total_batches < 2:
        raise DataError("effort='thorough' holds data out, so it needs at least two samples or batches")
    plan = _LONG if any(_gains_by_long_training(op.module.precision) for op in job.layers) else _SHORT
    plan = plan._replace(steps=job.options.steps or plan.steps)
    job.options = replace(job.options, steps=plan.steps)  # A loss may ask for the steps.
    pool = SpillList(job.cache, job.calls)
    training = job.with_variations(pool, job.training, plan.variations)
    held_out = job.with_variations(pool, job.held_out, _held_out_variations(job))
    error = job.error_on(pool, held_out)
    trainer = _trainer(job, plan, training, held_out)

    # The result must beat both the student as it came, and a closed-form solve that has not seen the held-out batches.
    start = Snapshot(quantizers_in(job.student), job.cache)
    error_at_start = error()
    with closing(job.sweep(job.calls)) as sweep:
        job.solve("start", sweep, job.solvable, job.training, ByScheme(), USUAL)
    error_to_beat = min(error_at_start, error())

    undone = untrainable_layers(job)
    with closing(job.sweep(pool)) as sweep:
        for block in job.blocks(sweep, range(len(pool))):
            called_once = [op for op in block.ops if job.layer_calls[op.module] == 1]
            with closing(sweep.fork(block.start)) as fork:
                job.solve(block.name, fork, called_once, training, ByScheme(Annealing), LAVISH)
            if reason := job.train_block(block, sweep, trainer):
                undone.append(f"`{job.name_of(block)}`: {reason}")

    trained_error = error()
    start.finish(keep=trained_error < error_to_beat)
    if trained_error < error_to_beat:
        return undone
    fast(job)
    whole = f"all from `{job.layers[0].name}` to `{job.layers[-1].name}`"
    return [f"{whole}: the held-out loss is {trained_error:.4g} with training and {error_to_beat:.4g} without", *undone]


def _gains_by_long_training(precision: Precision) -> bool:
    """A solver cannot see what rounding the inputs does. Where weights are the coarser, it leaves little to learn."""
    inputs = precision.activations
    return inputs is not None and inputs.bits < 8 and inputs.bits <= precision.weights.bits


def _held_out_variations(job: Distillation) -> int:
    versions = _JUDGING_SHARE * job.total_batches / job.ranks.total(len(job.held_out))
    return max(_FEWEST_VARIATIONS, round(versions) - 1)


def _trainer(job: Distillation, plan: _Plan, training: list[int], held_out: list[int]) -> Trainer:
    most_batches = job.ranks.total(len(training)) / _FEWEST_STEPS_PER_EPOCH
    return Trainer(
        training,
        held_out,
        job.ranks,
        job.cache,
        steps=plan.steps,
        batches_per_step=lambda positions: min(most_batches, plan.batches_per_step(positions)),
        optimizer=job.options.optimizer or adam,
        rounding=job.options.rounding or SoftCodes(),
    )
