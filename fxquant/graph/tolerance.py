"""Whether two graphs that compute the same in other orders agree as well as float32 lets them."""

from typing import Any

import torch
from torch import Tensor, nn

from fxquant.graph.calls import Call
from fxquant.graph.comparing import difference
from fxquant.graph.state import isolated
from fxquant.graph.trees import map_tensors

_TOLERANCE = 1e-3
"""Graphs that differ by less than this share of the largest output agree, with no further question."""
_SENSITIVITY_MARGIN = 4
"""Graphs may differ by this many times what a nudge of the input does to the output."""
_WIDER_TOLERANCES = (4e-3, 1.6e-2, 6.4e-2)
"""The steps in which a larger difference is measured. A difference beyond the last is never excused."""
_NUDGE = 1e-6
"""A relative change in the last digits of a float32."""
_NUDGES_TRIED = 3
"""One random nudge may happen to change little. Each further one costs a run."""


def real_difference(expected: Any, actual: Any, graph: nn.Module, call: Call) -> str | None:
    """Why `actual`, which `graph` gave for `call`, is not `expected`.

    Some trained models, such as DETR, magnify float error a thousandfold. So a larger difference is excused if the
    output moves nearly as much when the input moves in its last digits.
    """
    problem = difference(expected, actual, _TOLERANCE)
    if problem is None:
        return None
    needed = next((tolerance for tolerance in _WIDER_TOLERANCES if not difference(expected, actual, tolerance)), None)
    if needed is None:
        return problem
    for seed in range(_NUDGES_TRIED):
        with isolated(seed):
            nudged = map_tensors(_nudged, call)
        if difference(actual, nudged.dry_run(graph, graph.forward), needed / _SENSITIVITY_MARGIN):
            return None
    return problem


def _nudged(x: Tensor) -> Tensor:
    return x * (1 + _NUDGE * torch.randn_like(x)) if x.is_floating_point() else x
