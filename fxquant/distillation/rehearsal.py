"""Tells one training method from another by what it does, so that a resumed run reuses only its own stages.

Code alone cannot: `lambda parameters: Adam(parameters, rate)` is the same code for every rate.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fxquant.algorithms.learned_rounding import LayerCodes, SoftCodes
from fxquant.distillation.asking import asked_by_loss, loss_at
from fxquant.distillation.descent import Descent, adam, requiring_gradients
from fxquant.distillation.rates import trained_tensors
from fxquant.distillation.soft_layer import codes_of, penalty_of, started
from fxquant.distillation.trainer import Task, Trainer, takes_a_rounding
from fxquant.graph.trees import fingerprint
from fxquant.running.evaluation import Evaluator
from fxquant.running.ranks import Ranks

_ROWS = 2  # This many rows of each layer are enough to show a difference, and cost little.


def rehearsed(trainer: Trainer, task: Task) -> list[object]:
    """What the trainer's method does at each of its steps. The student stays as it is."""
    return [_rehearsed_descent(trainer, task), _losses_by_step(trainer, task)]


def _rehearsed_descent(trainer: Trainer, task: Task) -> list[str]:
    """The optimizer and the rounding go through all steps, on a few rows of each layer and with a made-up loss."""
    is_stock = trainer.optimizer is adam and vars(trainer.rounding).get("rate") is None
    if not task.layers or (is_stock and type(trainer.rounding) is SoftCodes):
        return []
    roundings = {
        name: started(trainer.rounding, _first_rows(codes_of(layer, layer.float_rows()[0])), name)
        for name, layer in task.layers.items()
        if takes_a_rounding(layer)
    }
    of_roundings = {parameter for rounding in roundings.values() for parameter in rounding.parameters()}
    trained = [
        each if each.tensor in of_roundings else each._replace(tensor=_first_rows_of(each.tensor))
        for each in trained_tensors(task.ranges, task.layers, roundings, task.biases(), trainer.rate)
    ]
    tensors = [each.tensor for each in trained]

    def objective(step: int) -> Tensor:
        moved = [*tensors, *(rounding() for rounding in roundings.values())]
        return torch.stack([(x + step).sin().mean() for x in moved]).mean() + penalty_of(roundings, step, trainer.steps)

    with requiring_gradients(tensors):
        descent = Descent.of(trainer.optimizer, trained, trainer.steps, task.name, Ranks())
        for step in range(trainer.steps):
            descent.step(partial(objective, step))
            for rounding in roundings.values():
                rounding.after_step(step, trainer.steps)
    results = [tensors, [rounding.commit() for rounding in roundings.values()]]
    return [type(descent.optimizer).__qualname__, type(trainer.rounding).__qualname__, fingerprint(results)]


def _first_rows(codes: LayerCodes) -> LayerCodes:
    parts = {name: _first_rows_of(getattr(codes, name)) for name in ("exact", "solved", "zero_points")}
    return replace(codes, **parts)  # type: ignore[arg-type]


def _first_rows_of(x: Tensor) -> Tensor:
    return (x[:_ROWS] if x.dim() > 1 else x).detach().clone()


def _losses_by_step(trainer: Trainer, task: Task) -> list[float]:
    """The values that a loss has at each step on one batch, if it depends on the step or the block."""
    loss = task.loss
    if loss is None or not asked_by_loss(loss):
        return []
    values = []

    def at_each_step(student: Tensor, teacher: Tensor) -> Tensor:
        for step in range(trainer.steps):
            values.append(float(loss_at(loss, step, trainer.steps, task.name)(student, teacher)))
        return torch.zeros(())

    for batch in trainer.training[:1]:
        task.loss_on(at_each_step, batch, Evaluator())
    return values
