"""Finds a low rung of the ladder that the metric accepts, in a few trials.

A metric is noisy, and need not improve from rung to rung. So the order only says what to try, and a rung counts as good
only once it has been tried.
"""

from collections.abc import Callable

from fxquant.accuracy.repair.ladder import Ladder, Rung

Trial = Callable[[Rung], float | None]
"""Builds and evaluates a rung's student. It gives None if the student is good, or else `max_drop` over its drop."""

_TRIALS_FOR_DESCENT = 2  # The top rung is tried while this many trials are left, so that a way down remains.
_GENTLEST_STEP = 0.8  # A step that leaves more of the noise would be lost in the noise of the metric.
_BOLDEST_STEP = 0.2  # A drop that is many times too large often has one cause, so a small step may be enough.
_NEAR_MISS = 0.25  # A drop of up to four times the bound may be a few unlucky answers.
_FIRST_STEP_IN_TIME = 0.05  # After a near miss, a step adds at most this share of the time, and then twice that.
_WORTH_A_TRIAL = 0.02  # A trial solves the student again, so it must be able to save this share of the file's time.


def climb(ladder: Ladder, trial: Trial, trials: int, allowed_share: float, start_time: float) -> None:
    """Go up in growing steps until a rung is good, and then bisect the time between it and the last bad rung.

    Args:
        allowed_share: `max_drop` over the drop of the student as it is.
        start_time: the estimated time of that student.
    """
    rungs = ladder.rungs
    bad, good = -1, None
    steps = 0
    while good is None:
        if bad == len(rungs) - 1:
            return
        if trials <= _TRIALS_FOR_DESCENT + 1:
            index = len(rungs) - 1
        else:
            index = _next_up(rungs, bad, allowed_share, steps, start_time)
        trials, steps = trials - 1, steps + 1
        missed = trial(rungs[index])
        if missed is None:
            good = index
        else:
            bad, allowed_share = index, missed

    def is_worth_a_trial(rung: Rung, best: Rung) -> bool:
        return best.added_time - rung.added_time >= _WORTH_A_TRIAL * (start_time + best.added_time)

    while trials and (between := [i for i in range(bad + 1, good) if is_worth_a_trial(rungs[i], rungs[good])]):
        middle = (_added_time(rungs, bad) + rungs[good].added_time) / 2
        index = min(between, key=lambda i: abs(rungs[i].added_time - middle))
        trials -= 1
        if trial(rungs[index]) is None:
            good = index
        else:
            bad = index

    # The metric may not care for the noise that the lower rungs took away.
    if trials and bad >= 0 and is_worth_a_trial(last_step := ladder.part_of(rungs[good], rungs[bad]), rungs[good]):
        trial(last_step)


def _next_up(rungs: list[Rung], bad: int, allowed_share: float, steps: int, start_time: float) -> int:
    """The drop is taken to grow with the noise. Each miss shows that to be less true, so the step grows."""
    above = range(bad + 1, len(rungs))

    def first_that_leaves(share: float) -> int:
        most_noise = share * (rungs[bad].plan.noise_left if bad >= 0 else 1)
        return next((index for index in above if rungs[index].plan.noise_left <= most_noise), above[-1])

    share = min(max(allowed_share, _BOLDEST_STEP ** (steps + 1)), _GENTLEST_STEP ** (2**steps))
    enough = first_that_leaves(share)
    if allowed_share < _NEAR_MISS:
        return enough
    most_time = _added_time(rungs, bad) + 2**steps * _FIRST_STEP_IN_TIME * start_time
    affordable = max((index for index in above if rungs[index].added_time <= most_time), default=above[0])
    return min(enough, max(affordable, first_that_leaves(_GENTLEST_STEP)))


def _added_time(rungs: list[Rung], index: int) -> float:
    """The index -1 stands for the student as it is."""
    return rungs[index].added_time if index >= 0 else 0.0
