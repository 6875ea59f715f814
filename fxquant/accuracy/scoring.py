"""Calls the user's `evaluate`, and keeps what it said of a student."""

import math
import numbers
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fxquant.errors import ConfigError, unless_out_of_memory
from fxquant.graph.copying import clone
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured
from fxquant.graph.state import isolated, rounding_once
from fxquant.internals.torch import is_scripted
from fxquant.nn.quantizers import quantizers_in
from fxquant.running.ranks import Ranks

Evaluate = Callable[[Any], float]
"""It takes a model or a student, and gives a number that is higher for a better one."""

_ROUNDING_SLACK = 1e-9  # In floats, 0.9 - 0.89 is more than 0.01.
_CLEAR_LEAD = 0.1  # Chance can put a ruined model a little above a poor one, but hardly by this share of its score.


@dataclass(frozen=True)
class Scores:
    """What `evaluate` gave when `quantize` made a student. A saved student stores these fields by name."""

    model: float
    student: float
    max_drop: float
    calls: int
    """The calls of `evaluate`, with the float model's."""
    unwidened: float | None = None
    """The score before layers were widened for `max_drop`. None if none were."""
    time_ratio: float = 1.0
    """The time of the student's file, over its time with no layer widened."""
    is_timed: bool = False
    """Whether `time_ratio` was measured in the runtime. Otherwise it is an estimate."""
    in_float: float | None = None
    """The student's score with its quantizers off, if passes had changed the model and `max_drop` was missed."""

    @staticmethod
    def of(student: Captured) -> "Scores | None":
        stored = info_of(student).scores
        return None if stored is None else Scores(**stored)

    @property
    def drop(self) -> float:
        return self.model - self.student

    @property
    def is_met(self) -> bool:
        return is_within(self.drop, self.max_drop)

    def __str__(self) -> str:
        text = f"`evaluate` gave {self.model:z.6g} for the float model and {self.student:z.6g} for the student"
        if self.drop <= 0:
            text += ", which is no drop"
        elif math.isfinite(self.drop):
            text += f", a drop of {self.drop:.3g}"
        if self.is_met:
            text += f". That meets max_drop={self.max_drop:g}"
        if self.time_ratio != 1:
            how = "as measured in the runtime" if self.is_timed else "by an estimate"
            text += f". Widening makes the file take {self.time_ratio:.2f} times as long, {how}"
        return text


def is_within(drop: float, max_drop: float) -> bool:
    """A drop of NaN never is."""
    return drop <= max_drop * (1 + _ROUNDING_SLACK)


def check_bound(evaluate: Any, max_drop: Any) -> None:
    """Both arguments are given, or neither is."""
    if evaluate is None and max_drop is None:
        return
    if evaluate is None:
        raise ConfigError("max_drop needs evaluate=, a function from a model to a number that is higher if better")
    if isinstance(evaluate, (nn.Module, type)) or not callable(evaluate):
        raise ConfigError(f"evaluate must be a function from a model to a number, not a {type(evaluate).__name__}")
    if max_drop is None:
        raise ConfigError("evaluate needs max_drop=, the most that it may fall, such as 0.01 for one point of accuracy")
    if isinstance(max_drop, bool) or not isinstance(max_drop, numbers.Real) or not 0 <= float(max_drop) < math.inf:
        raise ConfigError(f"max_drop must be a number of 0 or more, in the units of evaluate, not {max_drop!r}")


def score(evaluate: Evaluate, model: nn.Module, ranks: Ranks) -> float:
    """The mean over the ranks. `evaluate` gets a copy in eval mode, which it may move or change.

    Each call draws the same random numbers, so that a shuffled subset is the same for every student.
    """
    copy = clone(model).eval()
    with isolated(seed=0), torch.no_grad(), rounding_once(copy):
        result = evaluate(copy)
    return ranks.total(_as_number(result)) / ranks.size


def _as_number(result: Any) -> float:
    if isinstance(result, dict):
        raise ConfigError(f"evaluate must return one number, not a dict; return one of {list(result)}")
    try:
        if not isinstance(result, (str, bytes)):
            return float(result.item() if hasattr(result, "item") else result)
    except (TypeError, ValueError, RuntimeError):
        pass
    shape = f" of shape {list(result.shape)}" if hasattr(result, "shape") else ""
    raise ConfigError(f"evaluate must return one number, not a {type(result).__name__}{shape}")


def float_score(evaluate: Evaluate, model: nn.Module, ranks: Ranks) -> float:
    result = score(evaluate, model, ranks)
    if not math.isfinite(result):
        raise ConfigError(f"evaluate gave {result} for the float model, so no drop from it can be measured")
    return result


def score_or_nan(evaluate: Evaluate, model: nn.Module, ranks: Ranks) -> float:
    """For a model that the user did not expect `evaluate` to get, and on which it may therefore fail."""

    def tolerant(copy: nn.Module) -> float:
        with unless_out_of_memory():
            return _as_number(evaluate(copy))
        return math.nan

    return score(tolerant, model, ranks)


def ruined_score(evaluate: Evaluate, student: nn.Module, ranks: Ranks) -> float:
    """The score of a copy whose weights have random signs. It keeps their sizes, so that its outputs stay finite."""

    def of_ruined(copy: nn.Module) -> float:
        of_quantizers = {x for quantizer in quantizers_in(copy) for x in quantizer.parameters()}
        for x in copy.parameters():
            if x.dim() > 1 and x.is_floating_point() and x not in of_quantizers:
                x.mul_(2 * torch.randint_like(x, 2, dtype=torch.int8) - 1)
        return evaluate(copy)

    return score_or_nan(of_ruined, student, ranks)


def is_clearly_above(one: float, other: float) -> bool:
    """It is false if either is NaN."""
    return one - other > _CLEAR_LEAD * abs(other)


def require_higher_is_better(ruined: float, intact: float) -> None:
    """A loss or an error rate in place of a score would pass just the students that were harmed."""
    if is_clearly_above(ruined, intact):
        raise ConfigError(
            f"evaluate must be higher for a better model, but it gave {intact:z.6g} for yours, and {ruined:z.6g} for a "
            "copy that was ruined with random weights. If lower is better, as for a loss, return its negative"
        )


@dataclass(frozen=True)
class ScoredEvaluate:
    """An `evaluate` that has scored the user's own model, which a pass never sees."""

    evaluate: Evaluate
    model_score: float

    @staticmethod
    def on(model: nn.Module, evaluate: Evaluate, ranks: Ranks) -> "ScoredEvaluate":
        return ScoredEvaluate(evaluate, float_score(watched(evaluate, model, "model"), model, ranks))

    def __call__(self, model: nn.Module) -> float:
        return self.evaluate(model)


def watched(evaluate: Evaluate, original: nn.Module, name: str) -> Evaluate:
    """An `evaluate` that runs the user's `original` in place of its argument would pass every student."""

    def checked(argument: nn.Module) -> float:
        of_original, of_argument = _Witness(), _Witness()
        with of_original.watching(original), of_argument.watching(argument):
            result = evaluate(argument)
        if of_original.has_run and not of_argument.has_run:
            raise ConfigError(f"evaluate ran your {name} itself, and not the {name} that it was given as its argument")
        return result

    return checked


class _Witness:
    """A hook that notes whether any module of a model has run. Unlike a closure, it can be pickled with the model."""

    has_run = False

    def __call__(self, *_: Any) -> None:
        self.has_run = True

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Witness":
        """A run of a copy counts too."""
        return self

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for module in model.modules():
                if not is_scripted(module):
                    stack.enter_context(module.register_forward_pre_hook(self))
            yield
