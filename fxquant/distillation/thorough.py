"""The schedule of `effort="thorough"`."""

from contextlib import closing

from fxquant.algorithms import Annealing, Ridge
from fxquant.distillation.cache import SpillList
from fxquant.distillation.schedule import Distillation, fast, is_coarse
from fxquant.distillation.solving import LAVISH, USUAL
from fxquant.distillation.trainer import Snapshot, Trainer
from fxquant.errors import DataError
from fxquant.nn.quantizers import quantizers_in

_HELD_OUT_VARIATIONS = 3  # a few uncertain samples decide a KL divergence, so it needs many draws of the noise
_COARSE_POSITIONS = 1000  # late layers have few in a batch, and on a coarse grid their gradient is then mostly noise


def thorough(job: Distillation) -> None:
    if job.count < 2:
        raise DataError("effort='thorough' holds data out, so it needs at least two samples or batches")
    pool = SpillList(job.cache, job.calls)
    variations, positions = (2, _COARSE_POSITIONS) if any(map(is_coarse, job.layer_calls)) else (1, None)
    training = job.varied(pool, job.training, variations)
    unseen = job.varied(pool, job.held_out, _HELD_OUT_VARIATIONS)
    error = job.judge(pool, unseen)
    trainer = Trainer(training, unseen, job.ranks, job.cache, positions_per_step=positions)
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
