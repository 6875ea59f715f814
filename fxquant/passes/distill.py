"""The passes that fit quantizers to data."""

import copy
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxquant.algorithms import RangeEstimator, Rounding, WeightSolver
from fxquant.algorithms.metrics import Loss
from fxquant.algorithms.ranges import as_estimator
from fxquant.distillation import DistillOptions, calibrate, distill_in_place
from fxquant.distillation.calibration import calibrate_without_data
from fxquant.distillation.descent import MakeOptimizer
from fxquant.distillation.fast import fast
from fxquant.distillation.thorough import thorough
from fxquant.errors import PassError
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured
from fxquant.graph.state import rounding_once
from fxquant.nn.quantizers import why_uncalibrated
from fxquant.passes.base import Pass
from fxquant.running.batches import Batches
from fxquant.running.cache import MEMORY_BUDGET
from fxquant.running.outputs import losses_by_kind, stored_kind
from fxquant.running.paired import PairedRun, Teacher

_SCHEDULES = {"fast": fast, "thorough": thorough}


class Calibrate(Pass, tends_shapes=True):
    """Choose the range of each activation, round the weights to nearest, and turn the quantizers on.

    A student cannot be distilled or exported without this pass, so replace its estimator and not the pass.

    Args:
        data: batches of inputs, as for `quantize`. To give one generator to several passes, wrap it in `Batches`.
        ranges: the range estimator (observer): `"mse"`, `"minmax"`, `"percentile"`, `"ifmr"` or your own.
    """

    def __init__(self, data: Any, ranges: str | RangeEstimator = "mse") -> None:
        self.data = Batches.of(data)
        self.estimator = as_estimator(ranges)

    def apply(self, model: Captured) -> Captured:
        calibrate(model, self.data.for_ranges(model), self.estimator)
        info_of(model).is_distilled = False
        info_of(model).scores = None
        return model

    def __repr__(self) -> str:
        return f"Calibrate(ranges={type(self.estimator).__name__})"


class RoundToNearest(Pass, tends_shapes=True):
    """Round the weights to nearest, without data. It replaces `Calibrate` where activations are float or dynamic."""

    def apply(self, model: Captured) -> Captured:
        calibrate_without_data(model)
        return model


class Distill(Pass, tends_shapes=True):
    """Fit the rounded weights of a calibrated student, block by block, so that it gives the float model's outputs.

    Args:
        data: batches of inputs, as for `quantize`.
        effort: `"fast"` is closed form; `"thorough"` adds a search and gradient training.
        solver: what rounds each layer. By default that follows `effort`, and the result is kept only if it is better.
        blocks: layers to train together, each a name glob, a list of globs or a pattern. The rest is cut automatically.
        loss: `loss(student_output, teacher_output)`, summed over the float outputs of each block and of the model.
            It may also take `step` (from 0 in each block), `steps` and `block` (the block's name). The loss also
            scores held-out samples: `step` is then the last step, and `block` is `""` for the model's outputs.
        optimizer: a function from a block's parameters to a torch optimizer, or to an optimizer and its scheduler.
            It may also take `steps`, `block`, and two lists with an item for each parameter: `rates`, the default
            learning rates, and `names`, such as `fc.rounding.shift`. A parameter that the optimizer leaves out stays
            fixed, and the float master weights are never among the parameters. If your own quantizer has a parameter
            of several positive numbers, the optimizer gets the logarithms of factors on those numbers. The scheduler
            steps after each step, and `ReduceLROnPlateau` gets that step's loss. Gradients are those of the loss
            divided by its held-out value before training, so that their size is alike in every block.
        rounding: how gradients move a layer's codes: `"soft_codes"`, `"progressive"`, `"straight_through"`, or your
            own `Rounding`.
        augment: a function from the model's inputs to varied ones for training. True mirrors, shifts and zooms
            images. Pass False if that would make them unlike your data.
        steps: gradient steps per block. By default 150, and 400 where activations are the coarsest grid, as at W4A4.
        memory: bytes of cached activations to hold in memory. Past it, they go to a temporary file.
        checkpoint: a folder that keeps each finished stage, and from which an interrupted run resumes. To recognize
            its stages, each block first tries your rounding and your optimizer once on two rows of each layer.
    """

    judges = True

    def __init__(
        self,
        data: Any,
        effort: str = "fast",
        *,
        solver: str | WeightSolver | None = None,
        blocks: Iterable[Any] = (),
        loss: Loss | None = None,
        optimizer: MakeOptimizer | None = None,
        rounding: str | Rounding | None = None,
        augment: Callable[..., Any] | bool = True,
        steps: int | None = None,
        memory: int = MEMORY_BUDGET,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> None:
        self.data = Batches.of(data)
        self.options = DistillOptions(
            effort, blocks, loss, steps, memory, checkpoint, solver, augment, optimizer, rounding
        )

    def apply(self, model: Captured, teacher: Captured | None = None) -> Captured:
        if problem := why_uncalibrated(model):
            raise PassError(f"Distill needs a calibrated student, but {problem}")
        self.data.read_for(model)  # Reading runs the student, so it must come before anything watches the student.
        # `Recover` has solved the float layers against the model already. Training can still come nearer to it.
        tied_to = None if self.options.effort == "fast" else self.original
        schedule = _SCHEDULES[self.options.effort]
        distill_in_place(model, Teacher(teacher or model, tied_to), self.data, self.options, schedule)
        info_of(model).scores = None
        return model

    def in_subfolder(self, name: str) -> "Distill":
        """The same pass for a second fit, whose stages are kept apart from the first fit's."""
        other = copy.copy(self)
        if self.options.checkpoint:
            other.options = replace(self.options, checkpoint=Path(self.options.checkpoint, name))
        return other

    def error(self, student: Captured, model: nn.Module) -> float:
        """The loss of the student's outputs on all the data."""
        run = PairedRun(student, model)
        total = 0.0
        with torch.no_grad(), rounding_once(student):
            for call in self.data.calls(student):
                actual, expected = run.student.outputs(call), run.teacher.outputs(call)
                for loss in losses_by_kind(actual, expected, partial(stored_kind, student), self.options.loss):
                    total += float(loss)
        return self.data.ranks.total(total)

    def __repr__(self) -> str:
        solver = f", solver={type(self.options.solver).__name__}" if self.options.solver else ""
        return f"Distill('{self.options.effort}'{solver})"
