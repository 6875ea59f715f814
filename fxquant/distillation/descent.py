"""The optimizer of one block, and its steps on all ranks."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, MultiplicativeLR, ReduceLROnPlateau

from fxquant.distillation.asking import asked_by_optimizer
from fxquant.errors import ConfigError
from fxquant.running.backward import backward_on_all_ranks
from fxquant.running.ranks import Ranks

MakeOptimizer = Callable[..., Optimizer | tuple[Optimizer, LRScheduler]]
"""It is given a list of parameters, and may also name `rates`, `names`, `steps` and `block`."""


class Trained(NamedTuple):
    """A tensor that an optimizer is given, with the learning rate that suits it under Adam."""

    name: str
    tensor: Tensor
    rate: float


def adam(parameters: list[Tensor], rates: list[float], steps: int) -> tuple[Optimizer, LRScheduler]:
    """The stock optimizer. Its rates fall to zero in a straight line."""
    groups = [{"params": [parameter], "lr": rate} for parameter, rate in zip(parameters, rates, strict=True)]
    optimizer = torch.optim.Adam(groups, fused=True)
    return optimizer, MultiplicativeLR(optimizer, lambda done: 1 - 1 / (steps - done + 1))


class Descent:
    """Steps of an optimizer, which all ranks take alike."""

    def __init__(
        self, optimizer: Optimizer, scheduler: LRScheduler | None, tensors: Sequence[Tensor], ranks: Ranks
    ) -> None:
        self.optimizer, self._scheduler = optimizer, scheduler
        self._tensors, self._ranks = tensors, ranks
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is closure.empty
        self._latest_value = torch.zeros(())

    @staticmethod
    def of(make_optimizer: MakeOptimizer, trained: list[Trained], steps: int, block: str, ranks: Ranks) -> "Descent":
        tensors = [each.tensor for each in trained]
        offered = {
            "rates": [each.rate for each in trained],
            "names": [each.name for each in trained],
            "steps": steps,
            "block": block,
        }
        asked = {name: offered[name] for name in asked_by_optimizer(make_optimizer)}
        optimizer, scheduler = _checked(make_optimizer(list(tensors), **asked), tensors)
        return Descent(optimizer, scheduler, tensors, ranks)

    def step(self, objective: Callable[[], Tensor]) -> None:
        """`objective` gives this rank's term of the sum that is minimized."""
        if self._needs_closure:  # L-BFGS evaluates the objective several times, and reads its value.
            self.optimizer.step(lambda: self._ranks.total(float(self._backward(objective))))
        else:
            self._backward(objective)
            self.optimizer.step()
        if isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step(self._ranks.total(float(self._latest_value)))
        elif self._scheduler is not None:
            self._scheduler.step()
        self._drop_gradients()

    def _backward(self, objective: Callable[[], Tensor]) -> Tensor:
        with torch.enable_grad():
            value = objective()
            backward_on_all_ranks(value, self._tensors, self._ranks)
        self._latest_value = value.detach()
        return self._latest_value

    def _drop_gradients(self) -> None:
        for tensor in self._tensors:
            tensor.grad = None


def _checked(made: Any, tensors: list[Tensor]) -> tuple[Optimizer, LRScheduler | None]:
    optimizer, scheduler = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(optimizer, Optimizer) or not isinstance(scheduler, LRScheduler | None):
        raise ConfigError(
            f"optimizer= must return a torch optimizer, or a pair of an optimizer and its scheduler, not {made!r}"
        )
    if scheduler is not None and scheduler.optimizer is not optimizer:
        raise ConfigError("optimizer= returned the scheduler of another optimizer")
    held = {tensor for group in optimizer.param_groups for tensor in group["params"]}
    if not held <= set(tensors):
        raise ConfigError(
            "optimizer= returned an optimizer of other tensors than the parameters that it was given. "
            "Each block has new parameters, and no other tensor gets a gradient"
        )
    return optimizer, scheduler


@contextmanager
def requiring_gradients(tensors: Iterable[Tensor]) -> Iterator[None]:
    with ExitStack() as stack:
        for tensor in tensors:
            stack.callback(tensor.requires_grad_, tensor.requires_grad)
            tensor.requires_grad_()
        yield
