"""Whether two graphs that compute the same in other orders agree as well as float32 lets them."""

from typing import Any

import torch
from torch import nn

from fxquant.graph.calls import Call
from fxquant.graph.state import isolated
from fxquant.graph.trees import difference, map_tensors

_USUAL, _WIDER = 1e-3, (4e-3, 1.6e-2, 6.4e-2)
_NUDGE = 1e-6
_DRAWS = 3


def real_difference(expected: Any, actual: Any, graph: nn.Module, call: Call) -> str | None:
    """Why `actual`, which `graph` gave for `call`, is not `expected`.

    Some trained models, such as DETR, magnify float error a thousandfold. They may differ by up to four times what
    they show when their input moves in its last digits.
    """
    if (problem := difference(expected, actual, _USUAL)) is None:
        return None
    needed = next((tolerance for tolerance in _WIDER if not difference(expected, actual, tolerance)), None)
    if needed is None:
        return problem
    for seed in range(_DRAWS):
        with isolated(seed):
            nudged = map_tensors(lambda x: x * (1 + _NUDGE * torch.randn_like(x)) if x.is_floating_point() else x, call)
        if difference(actual, nudged.dry_run(graph, graph.forward), needed / 4):
            return None
    return problem
