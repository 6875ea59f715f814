"""What a student gives on made-up inputs. It shows when the code that a file relies on computes something else."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from fxquant.errors import CheckpointError, summary
from fxquant.formats import Format
from fxquant.graph import analysis
from fxquant.graph.arguments import without_unread
from fxquant.graph.calls import Call
from fxquant.graph.devices import copy_on_cpu
from fxquant.graph.module import OPAQUE, Captured, join, opaque_modules
from fxquant.graph.ops import Op
from fxquant.graph.redaction import with_made_up_values
from fxquant.graph.state import isolated
from fxquant.graph.trees import map_tensors, tensors_in
from fxquant.nn import Quantizer, quantizers_off
from fxquant.tracing.capture import KEEPS_STATE

Answers = dict[str, Tensor]
"""A few values under the name of what gave them."""

_VALUES = 32  # A file holds this many values of each answer, so the number is part of the format.
_TOLERANCE = 1e-3  # It is relative to an answer's largest value, and allows for another machine's kernels.
_MISMATCHES_ALLOWED = 2  # Another machine may round a value the other way.
_NUDGE = 1e-5  # A relative change of the inputs, which stands for the float error of another machine.
_NUDGE_TOLERANCE = _TOLERANCE / 4  # An answer is stored only if the nudge leaves it well within the tolerance.


def reliable_answers(student: Captured) -> Answers:
    """The answers that neither chance nor the last bits of the inputs change, so that they hold on any machine."""
    copy = copy_on_cpu(student)
    for graph in copy.modules():
        if isinstance(graph, Captured) and graph.example:
            graph.set_example(with_made_up_values(without_unread(graph, graph.example)))
    copy.float()
    found, _ = _answers(copy)
    nudged, _ = _answers(copy, _NUDGE)
    return {
        name: x for name, x in found.items() if name in nudged and _mismatches(x, nudged[name], _NUDGE_TOLERANCE) == 0
    }


def require_answers(student: Captured, description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Compare the student's answers with a file's. Its graphs must still have the examples that were stored."""
    stored = dict(zip(description["answers"], tensors.get("answers", ()), strict=True))
    found, failures = _answers(copy_on_cpu(student).float())
    is_on_cpu = all(x.is_cpu for x in student.parameters())  # Otherwise the model's code may need its own device.
    for name, x in stored.items():
        if name not in found and is_on_cpu:
            cause = f" ({summary(failures[0])})" if failures else ""
            raise CheckpointError(f"{name} can no longer be computed{cause}")
        if name in found and _mismatches(x, found[name], _TOLERANCE) > _MISMATCHES_ALLOWED:
            raise CheckpointError(
                f"{name} gives other values than when it was saved; restore its code and settings, or quantize again"
            )


def _mismatches(expected: Tensor, actual: Tensor, tolerance: float) -> int:
    allowed = tolerance * float(expected.nan_to_num(0, 0, 0).abs().max())
    return int((~torch.isclose(expected, actual, rtol=0, atol=allowed, equal_nan=True)).sum())


def _sample(result: Any) -> Tensor:
    values = torch.cat([torch.zeros(0), *(x.flatten().real.float() for x in tensors_in(result))])
    if len(values) == 0:
        return torch.zeros(_VALUES)
    return values[np.random.RandomState(0).randint(len(values), size=_VALUES)]


def _answers(student: Captured, nudge: float = 0.0) -> tuple[Answers, list[Exception]]:
    def nudged(x: Tensor) -> Tensor:
        return x * (1 + nudge * torch.randn_like(x)) if x.is_floating_point() else x.clone()

    answers: Answers = {}
    failures = []
    seed = 1 if nudge else 0  # A second seed shows which answers depend on chance.
    with isolated(seed), torch.no_grad():
        for module in student.modules():
            if isinstance(module, Quantizer) and not type(module.grid).__module__.startswith("fxquant."):
                answers |= _of_format(module.grid)
        for prefix, graph in list(student.named_modules())[::-1]:  # Inner graphs name a fault most exactly.
            if isinstance(graph, Captured) and graph.example:
                try:
                    _run(graph, prefix, map_tensors(nudged, graph.example), answers)
                except Exception as error:  # Made-up values do not suit every model. Earlier answers still count.
                    failures.append(error)
    return answers, failures


def _of_format(grid: Format) -> Iterator[tuple[str, Tensor]]:
    """The answers of a number format of the user's own."""
    name = f"the format {type(grid).__name__} `{grid.name}`"
    ramp = torch.from_numpy(np.random.RandomState(0).uniform(-1, 1, _VALUES)).float()
    for reach in (2.0, float(grid.highest)):
        yield f"{name}, up to {reach}", grid.snap(ramp * reach, torch.zeros(()))
    yield f"{name}, in its fit", grid.fit(-ramp.abs(), ramp.abs().flip(0))[0]


def _run(graph: Captured, prefix: str, call: Call, answers: Answers) -> None:
    """Each module works on the float values before it, so that one rounding that falls otherwise cannot spread."""

    def step(graph: Captured, node: fx.Node, values: analysis.Values) -> Any:
        module = graph if graph.is_opaque else Op(graph, node).module
        if module is not None and KEEPS_STATE in opaque_modules(module).values():
            raise ValueError("what follows depends on earlier calls")
        with nullcontext() if module is None else quantizers_off(module):
            result = analysis.evaluate(graph, node, values)
        if node.op == "output":
            label = f"`{prefix}`" if prefix else "the model"
            answers.update({f"output {index} of {label}": _sample(y) for index, y in enumerate(tensors_in(result))})
        elif node.op == "call_module":
            shown = analysis.evaluate(graph, node, values) if _quantizes(module) else result
            answers[f"`{join(prefix, str(node.target))}`, at {node.name}"] = _sample(shown)
        return result

    analysis.run(graph, call, evaluate=step)


def _quantizes(module: nn.Module) -> bool:
    return OPAQUE not in vars(module) and any(isinstance(inner, Quantizer) for inner in module.modules())
