"""The passes that fit quantizers to data."""

import os
from collections.abc import Iterable
from typing import Any

import torch

from fxquant.distillation import Batches, Plan, calibrate, distill_in_place
from fxquant.distillation.cache import MEMORY_BUDGET
from fxquant.distillation.losses import output_error
from fxquant.distillation.plan import STEPS, Loss
from fxquant.distillation.streams import stateless
from fxquant.errors import PassError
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
        effort: `"fast"` is closed form; `"thorough"` adds a search and gradient training.
        blocks: layers to train together, each a name glob, a list of globs or a pattern. The rest is cut automatically.
        loss: `loss(student_output, teacher_output)`, summed over the float outputs of each block and of the model.
        steps: gradient steps per block.
        memory: bytes of cached activations to hold in memory; the rest goes to a temporary file.
        checkpoint: a folder that keeps each finished stage, and from which a run that was cut short goes on.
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
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> None:
        self.data, self.plan = Batches.of(data), Plan(effort, blocks, loss, steps, memory, checkpoint)

    def apply(self, model: Captured, teacher: Captured | None = None) -> Captured:
        if not any(isinstance(module, Quantizer) and module.enabled for module in model.modules()):
            raise PassError("Distill needs a calibrated student: run Calibrate before it")
        self.data.calls(model)
        teacher = teacher or float_twin(model)
        distill_in_place(model, teacher, self.data, self.plan)
        return model

    def error(self, student: Captured, teacher: Captured) -> float:
        """The loss of the student's outputs on all the data."""
        with torch.no_grad(), stateless(student), stateless(teacher):
            results = ((call.on(student), call.on(teacher)) for call in self.data.calls(student))
            return self.data.team.total(output_error(results, self.plan.loss))

    def __repr__(self) -> str:
        return f"Distill('{self.plan.effort}')"


def float_twin(student: Captured) -> Captured:
    """A copy with its quantizers off for good."""
    twin = clone(student)
    for module in twin.modules():
        if isinstance(module, Quantizer):
            module.enabled = False
    return twin
