"""All that the stages of a distillation are computed from, in a form that can be compared between runs."""

import itertools
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.algorithms.metrics import Loss
from fxquant.distillation.options import DistillOptions
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, regions
from fxquant.graph.ops import all_ops
from fxquant.graph.state import own_attributes
from fxquant.graph.trees import describe, fingerprint, tensors_in
from fxquant.nn.quantizers import quantizers_in, quantizers_off
from fxquant.running.batches import Batches
from fxquant.running.paired import PairedRun


def sources_of(run: PairedRun, data: Batches, options: DistillOptions, chosen: dict[fx.Node, int]) -> dict[str, Any]:
    """By the name that a message gives it. Results on one batch stand for the code of leaves, hooks and formats."""

    def behaviour(model: Captured) -> list[str]:
        tensors = [*model.parameters(), *model.buffers()]
        results = [call.dry_run(model) for call in itertools.islice(data.calls(student), 1)]
        return data.ranks.gather(fingerprint([tensors, results]))

    student, teacher = run.student.model, run.teacher.model
    with quantizers_off(teacher):
        model: list[Any] = behaviour(teacher)
    if run.tied_to is not None:
        model += [behaviour(run.tied_to), [info_of(graph).ties for _, graph in regions(teacher)]]
    settings = [describe(own_attributes(quantizer)) for quantizer in quantizers_in(student)]
    return {
        "data": data.ranks.gather(fingerprint(data.calls(student))),
        "model": model,
        "student": [behaviour(student), settings],
        "graph": [f"{op} {op.node.all_input_nodes}" for op in all_ops(student)],
        "effort": [options.effort, _code_of(options.augment)],
        "blocks": [[node.name, number] for node, number in chosen.items()],
        "loss": _code_of(options.loss),
        "solver": _members_of(options.solver) if options.solver else None,
        "steps": options.steps,
        "output kinds": [info_of(graph).output_kinds for _, graph in regions(student)],
    }


def _members_of(solver: Any) -> list[Any]:
    members = {name: getattr(solver, name) for name in dir(solver) if name == "__call__" or not name.startswith("__")}
    return [
        *([name, _code_of(member)] for name, member in members.items()),
        _code_of(solver),
        fingerprint(tensors_in(members)),
    ]


def _code_of(function: Any) -> Any:
    """What a function, a partial, a method or a module runs, with the plain settings that it holds."""
    if isinstance(function, CodeType):
        return [function.co_code.hex(), function.co_names, [_code_of(constant) for constant in function.co_consts]]
    if isinstance(function, partial):
        return [_code_of(function.func), describe((function.args, function.keywords))]
    if isinstance(function, torch.nn.Module):
        return [_code_of(function.forward), repr(function)]
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if code:
        return _code_of(code)
    return getattr(function, "__qualname__", None) or describe(function)


@torch.enable_grad()
def value_and_slope(loss: Loss, student: Tensor, teacher: Tensor) -> Tensor:
    """The loss plus the norm of its gradient. This tells apart two losses that have the same value."""
    student = student.detach().requires_grad_()
    value = loss(student, teacher)
    if not value.requires_grad:
        return value
    (slope,) = torch.autograd.grad(value, student, materialize_grads=True)
    return value.detach() + slope.norm()
