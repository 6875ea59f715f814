"""A loss or an optimizer of the user's asks for further arguments by naming them."""

import inspect
import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from fxquant.algorithms.metrics import Loss
from fxquant.errors import ConfigError

WHOLE_MODEL = ""
"""What a loss gets as `block` when it judges the model's outputs. torch gives the root module this name too."""


def asked_by(option: str, function: Any, given: Sequence[str], offered: Sequence[str]) -> list[str]:
    """Which of the `offered` arguments `function` names. It gets the `given` ones first, by position."""
    usage = f"{option} must be a function of ({', '.join(given)}), which may also name {list(offered)}"
    if not callable(function):
        raise ConfigError(f"{usage}, not a {type(function).__name__}")
    try:
        signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    except (TypeError, ValueError):  # A function that is written in C may have no signature.
        return []
    bound_by_user = function.keywords if isinstance(function, partial) else {}
    later_names = list(signature.parameters)[len(given) :]
    asked = [name for name in offered if name in later_names and name not in bound_by_user]
    try:
        signature.bind(*given, **dict.fromkeys(asked))
    except TypeError as error:
        raise ConfigError(f"{usage}, but it takes {signature}: {error}") from None
    return asked


class _BoundLoss(partial[Any]):
    """A loss of two tensors, whose other arguments have values for now."""

    asked: list[str]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        value = super().__call__(*args, **kwargs)
        if problem := why_not_a_number(value):
            raise ConfigError(f"the loss returned {problem}")
        return value


def why_not_a_number(value: Any) -> str | None:
    if isinstance(value, Tensor):
        return None if value.numel() == 1 else f"a tensor of shape {list(value.shape)}, and not one number"
    return None if isinstance(value, numbers.Real) else f"a {type(value).__name__}, and not a number"


def loss_at(loss: Loss, step: int, steps: int, block: str) -> Loss:
    """`loss` as a function of two tensors alone. The result can be given again, for another step or block."""
    offered = {"step": step, "steps": steps, "block": block}
    asked = asked_by_loss(loss)
    result = _BoundLoss(loss, **{name: offered[name] for name in asked})
    result.asked = asked
    return result


def asked_by_loss(loss: Loss) -> list[str]:
    if isinstance(loss, _BoundLoss):
        return loss.asked
    if isinstance(loss, type) and issubclass(loss, nn.Module):
        raise ConfigError(f"loss is the class {loss.__name__}; pass an instance, as in `loss={loss.__name__}()`")
    return asked_by("loss", loss, ("student_output", "teacher_output"), ("step", "steps", "block"))


def asked_by_optimizer(make_optimizer: Callable[..., Any]) -> list[str]:
    return asked_by("optimizer", make_optimizer, ("parameters",), ("rates", "names", "steps", "block"))
