"""Trains a student's float weights toward the model, where the closed form has left much of what a pass lost.

A closed form fits each layer alone. So it cannot make a pruned layer give what the next layer now lacks.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial

import torch
from torch import Tensor

from fxquant.algorithms.metrics import squared_error
from fxquant.distillation.augment import augmented, holds_images
from fxquant.distillation.blocks import after_layers
from fxquant.distillation.descent import Descent, Trained, adam, requiring_gradients
from fxquant.distillation.job import Distillation
from fxquant.graph import analysis
from fxquant.graph.dataflow import overwritten_nodes
from fxquant.graph.ops import ops
from fxquant.nn import QuantLayer
from fxquant.running.outputs import Outputs
from fxquant.running.paired import seeded
from fxquant.running.progress import progress
from fxquant.running.ties import is_added, tied_nodes

_MOST_STEPS = 200  # Each step costs about four runs of a batch.
_MOST_EPOCHS = 12  # More passes over little data would only fit its noise.
_RATE = 0.03  # A step changes a layer's output by at most this share. Three times as much undid the closed form.
_BIAS_UNIT = 0.05  # A bias moves by this share of its size for each unit of the rate.
_WARMING_STEPS = 10  # Adam's first steps are its largest, and would lose what the closed form has found.


def retrain(job: Distillation, parameters: Sequence[Tensor], is_whole_model: bool) -> None:
    """Train `parameters` through the whole graph, on its outputs and on the tied tensors between its layers."""
    student, teacher = job.run.student, job.run.teacher
    outputs = Outputs(job.student, trusts_python=True)
    inner = _inner_ties(job)
    whole = analysis.Segment(job.student.graph.nodes, {*outputs.nodes, *inner})
    may_take_images = is_whole_model and any(x.dim() == 4 for x in parameters)
    sweep = job.sweep(job.calls)

    def loss_on(batch: int | None) -> Tensor:
        if batch is None:  # This rank has no data, and only follows the others.
            return torch.zeros(())
        call = job.calls[batch]
        if may_take_images and holds_images(call):
            call = augmented(call)
        with torch.no_grad():
            start = analysis.bind(job.student, call.copy())
            expected = whole.run(teacher.model, start, evaluate=seeded(teacher.evaluator(), batch))
        # Below an opaque module, the student's inputs hold the errors of earlier graphs.
        start = analysis.bind(job.student, call.copy()) if is_whole_model else sweep.student.one(0, batch)
        actual = whole.run(job.student, start, evaluate=seeded(student.evaluator(), batch))
        pairs = [(actual[node.name], expected[node.name]) for node in inner]
        errors = [squared_error(ours, theirs) for ours, theirs in pairs if ours.shape == theirs.shape]
        # A KL divergence would teach the head the few classes that the data shows.
        loss = outputs.loss(outputs.among(actual), outputs.among(expected), squared_error)
        return loss + sum(errors) / max(1, len(errors))

    steps = min(_MOST_STEPS, _MOST_EPOCHS * max(job.ranks.gather(len(job.training))))
    units = [_unit_of(x) for x in parameters]
    with requiring_gradients(parameters), closing(sweep):
        descent = Descent.of(adam, [Trained("", x, _RATE) for x in parameters], steps, job.name, job.ranks)
        for step, batch in zip(progress(range(steps), "retraining"), _shuffled_epochs(job.training), strict=False):
            before = [x.clone() for x in parameters]
            descent.step(partial(loss_on, batch))
            warmth = min(1, (step + 1) / _WARMING_STEPS)
            for x, old, unit in zip(parameters, before, units, strict=True):
                x.copy_(old.lerp_(x, unit * warmth))


def _unit_of(parameter: Tensor) -> Tensor:
    """What Adam's step is multiplied by, so that a step changes each output channel by a like share.

    A filter's weights all move at once, and a BatchNorm may magnify a small filter. Zeros stay, as a pass made them.
    """
    if parameter.dim() == 1:
        return _BIAS_UNIT * parameter.square().mean().sqrt()
    axes = tuple(range(1, parameter.dim()))
    return (parameter.square().mean(axes, keepdim=True) / parameter[0].numel()).sqrt() * (parameter != 0)


def _inner_ties(job: Distillation) -> list[torch.fx.Node]:
    """A layer's own result is left out, since it may make up for the error of the tensor that it is added to."""
    found = ops(job.student)
    usable = (after_layers(found) & (tied_nodes(job.student) or set())) - overwritten_nodes(job.student)
    return [
        op.node
        for op in found
        if op.node in usable and op.is_float and not is_added(op) and not isinstance(op.module, QuantLayer)
    ]


def _shuffled_epochs(batches: Sequence[int]) -> Iterator[int | None]:
    while batches:
        yield from (batches[index] for index in torch.randperm(len(batches)).tolist())
    yield from itertools.repeat(None)
