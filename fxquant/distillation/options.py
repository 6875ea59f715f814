"""The settings of one distillation."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fxquant.algorithms.learned_rounding import as_rounding
from fxquant.algorithms.metrics import Loss
from fxquant.algorithms.solvers import as_solver
from fxquant.distillation.asking import WHOLE_MODEL, asked_by_optimizer, loss_at
from fxquant.distillation.descent import MakeOptimizer
from fxquant.errors import ConfigError
from fxquant.running.cache import MEMORY_BUDGET

EFFORTS = ("fast", "thorough")
USUAL_STEPS = 150  # Training starts from solved weights, so a block needs few steps.


def training_settings(settings: Mapping[str, Any]) -> list[str]:
    """The names of those among the settings that steer gradient training."""
    given = [name for name in ("loss", "steps", "optimizer", "rounding") if settings.get(name) is not None]
    if settings.get("blocks"):
        given.append("blocks")
    if callable(settings.get("augment")):
        given.append("augment")
    return given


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
    optimizer: MakeOptimizer | None = None
    rounding: Any = None

    def __post_init__(self) -> None:
        if not callable(self.augment) and not isinstance(self.augment, bool):
            raise ConfigError(f"augment must be True, False or a function of the model's inputs, not {self.augment!r}")
        if self.effort not in EFFORTS:
            raise ConfigError(f"unknown effort {self.effort!r}: choose one of {list(EFFORTS)}")
        if self.steps is not None and (not isinstance(self.steps, int) or self.steps < 1):
            raise ConfigError(f"steps must be a positive whole number, not {self.steps!r}")
        if self.effort == "fast" and (given := training_settings(vars(self))):
            raise ConfigError(f"{given[0]}= is an option of gradient training, so it needs effort='thorough'")
        if not isinstance(self.checkpoint, str | os.PathLike | None):
            raise ConfigError(f"checkpoint must be the path of a folder, not {self.checkpoint!r}")
        if isinstance(self.optimizer, torch.optim.Optimizer):
            raise ConfigError(
                "each block has parameters of its own, so optimizer= takes a function that makes an optimizer, "
                "such as `lambda parameters: torch.optim.Adam(parameters, 1e-3)`"
            )
        if self.optimizer is not None:
            asked_by_optimizer(self.optimizer)

        # A frozen dataclass refuses plain assignment.
        if self.solver is not None:
            object.__setattr__(self, "solver", as_solver(self.solver))
        if self.rounding is not None:
            object.__setattr__(self, "rounding", as_rounding(self.rounding))
        if self.loss is not None:
            steps = self.steps or USUAL_STEPS
            object.__setattr__(self, "loss", loss_at(self.loss, steps - 1, steps, WHOLE_MODEL))

    @property
    def has_chosen_method(self) -> bool:
        """Whether the user wants to see the result of a certain method, and not just the best result."""
        return any(method is not None for method in (self.solver, self.optimizer, self.rounding))
