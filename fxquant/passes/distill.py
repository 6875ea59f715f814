"""The passes that fit quantizers to data."""

from collections.abc import Iterable
from typing import Any

import torch

from fxquant.distillation import EFFORTS, Batches, calibrate, distill_in_place
from fxquant.distillation.cache import MEMORY_BUDGET
from fxquant.distillation.engine import STEPS, output_error
from fxquant.distillation.streams import stateless
from fxquant.distillation.trainer import Loss
from fxquant.errors import ConfigError, PassError
from fxquant.graph.module import Captured
from fxquant.graph.state import clone
from fxquant.nn import Quantizer
from fxquant.passes.base import Pass


class Calibrate(Pass):
    """Choose ranges and steps, round to nearest, and turn the quantizers on."""

    def __init__(self, data: Any) -> None:
        self.data = Batches.of(data)

    def apply(self, model: Captured) -> Captured:
        calibrate(model, self.data)
        return model


class Distill(Pass):
    """Fit a calibrated student to its own float self, block by block. The result is kept only if it is better.

    Args:
        effort: `"fast"` is closed form; `"thorough"` adds gradient training.
        blocks: layers to train together, each a name glob, a list of globs or a pattern. The rest is cut automatically.
        loss: `loss(student_output, teacher_output)`, summed over the float outputs of each block and of the model.
        steps: gradient steps per block.
        memory: bytes of cached activations to hold in memory; the rest goes to a temporary folder.
    """

    def __init__(
        self,
        data: Any,
        effort: str = "fast",
        *,
        blocks: Iterable[Any] = (),
        loss: Loss | None = None,
        steps: int = STEPS,
        memory: int = MEMORY_BUDGET,
    ) -> None:
        if effort not in EFFORTS:
            raise ConfigError(f"unknown effort {effort!r}: choose one of {list(EFFORTS)}")
        if effort == "fast" and (blocks or loss):
            raise ConfigError("blocks= and loss= steer gradient training, so they need effort='thorough'")
        if not isinstance(steps, int) or steps < 1:
            raise ConfigError(f"steps must be a positive whole number, not {steps!r}")
        self.data, self.effort, self.blocks, self.loss = Batches.of(data), effort, blocks, loss
        self.steps, self.memory = steps, memory

    def apply(self, model: Captured, teacher: Captured | None = None) -> Captured:
        if not any(isinstance(module, Quantizer) and module.enabled for module in model.modules()):
            raise PassError("Distill needs a calibrated student: run Calibrate before it")
        self.data.calls(model)
        teacher = teacher or float_twin(model)
        distill_in_place(model, teacher, self.data, self.effort, self.blocks, self.loss, self.steps, self.memory)
        return model

    def error(self, student: Captured, teacher: Captured) -> float:
        """The loss, or the squared error, of the student's outputs on all the data."""
        with torch.no_grad(), stateless(student), stateless(teacher):
            return output_error(student, teacher, self.data.calls(student), self.loss)

    def __repr__(self) -> str:
        return f"Distill('{self.effort}')"


def float_twin(student: Captured) -> Captured:
    """A copy with its quantizers off for good."""
    twin = clone(student)
    for module in twin.modules():
        if isinstance(module, Quantizer):
            module.enabled = False
    return twin
