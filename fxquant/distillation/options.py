"""The settings of one distillation."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from fxquant.algorithms.metrics import Loss
from fxquant.algorithms.solvers import as_solver
from fxquant.errors import ConfigError
from fxquant.running.cache import MEMORY_BUDGET

EFFORTS = ("fast", "thorough")


@dataclass(frozen=True)
class DistillOptions:
    """`Distill` says what each setting means."""

    effort: str = "fast"
    blocks: Iterable[Any] = ()
    loss: Loss | None = None
    steps: int | None = None
    memory: int = MEMORY_BUDGET
    checkpoint: str | os.PathLike[str] | None = None
    solver: Any = None
    augment: Callable[..., Any] | bool = True

    def __post_init__(self) -> None:
        if self.solver is not None:
            object.__setattr__(self, "solver", as_solver(self.solver))  # A frozen dataclass refuses plain assignment.
        if not callable(self.augment) and not isinstance(self.augment, bool):
            raise ConfigError(f"augment must be True, False or a function of the model's inputs, not {self.augment!r}")
        if self.effort not in EFFORTS:
            raise ConfigError(f"unknown effort {self.effort!r}: choose one of {list(EFFORTS)}")
        if self.steps is not None and (not isinstance(self.steps, int) or self.steps < 1):
            raise ConfigError(f"steps must be a positive whole number, not {self.steps!r}")
        if self.effort == "fast" and (self.blocks or self.loss or self.steps or callable(self.augment)):
            raise ConfigError(
                "blocks=, loss=, steps= and augment= steer gradient training, so they need effort='thorough'"
            )
        if not isinstance(self.checkpoint, str | os.PathLike | None):
            raise ConfigError(f"checkpoint must be the path of a folder, not {self.checkpoint!r}")
