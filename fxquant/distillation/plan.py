"""The settings of one distillation."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.distillation.cache import MEMORY_BUDGET
from fxquant.errors import ConfigError

EFFORTS = ("fast", "thorough")
STEPS = 150

Loss = Callable[[Tensor, Tensor], Tensor]
"""Takes one of the student's float outputs and the teacher's."""


@dataclass(frozen=True)
class Plan:
    """The first six fields are the options of `Distill`."""

    effort: str = "fast"
    blocks: Iterable[Any] = ()
    loss: Loss | None = None
    steps: int = STEPS
    memory: int = MEMORY_BUDGET
    checkpoint: str | os.PathLike[str] | None = None
    only_blocks: bool = False
    """Fit the layers of `blocks` alone, on the data as it is, and leave out the end-to-end stage."""
    batches_per_step: int | None = None
    rate: float = 1.0
    """A factor on the trainer's own learning rates."""
    optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer] | None = None
    """Given a block's parameters, the optimizer that trains them in place of the trainer's own."""

    def __post_init__(self) -> None:
        if self.effort not in EFFORTS:
            raise ConfigError(f"unknown effort {self.effort!r}: choose one of {list(EFFORTS)}")
        if self.effort == "fast" and (self.blocks or self.loss):
            raise ConfigError("blocks= and loss= steer gradient training, so they need effort='thorough'")
        if not isinstance(self.steps, int) or self.steps < 1:
            raise ConfigError(f"steps must be a positive whole number, not {self.steps!r}")
        if not isinstance(self.checkpoint, str | os.PathLike | None):
            raise ConfigError(f"checkpoint must be the path of a folder, not {self.checkpoint!r}")
