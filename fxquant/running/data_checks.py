"""Signs that the data cannot calibrate the model."""

import warnings
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.errors import AccuracyWarning, DataError
from fxquant.graph import analysis
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, ops
from fxquant.graph.trees import tensors_in
from fxquant.nn import QuantLayer
from fxquant.running.batches import Batches, share_of
from fxquant.running.evaluator import Evaluator, stateless

_BATCHES = 8
_FEWEST_VALUES = 32  # of a channel
_FAR = 3.0


def require_variation(model: Captured, data: Batches) -> None:
    firsts: dict[int, float] = {}
    varies = False
    for call in data.calls(model):
        tensors = [x for x in tensors_in(call) if x.numel()]
        if varies := any(
            (x != firsts.setdefault(place, x.flatten()[0].item() + 0)).any() for place, x in enumerate(tensors)
        ):
            break
    if not any(data.ranks.gather(varies)):
        values = ", ".join(map(str, firsts.values()))
        raise DataError(f"the data is constant: every value is {values}. Ranges come from it, so give real samples")


def trained_norms(model: nn.Module) -> list[Any]:
    """Frozen ones count too, whatever their class. An InstanceNorm remembers nothing of how samples differ."""
    found = ((module, getattr(module, "running_var", None)) for module in model.modules())
    return [
        module
        for module, variance in found
        if isinstance(variance, Tensor) and (variance != 1).any() and "InstanceNorm" not in type(module).__name__
    ]


def _norm_of(op: Op) -> Any:
    has_norm = op.module is not None and (isinstance(op.module, QuantLayer) or op.kind == "batch_norm")
    return next(iter(trained_norms(op.module)), None) if has_norm else None


def warn_if_unlike_training(model: Captured, data: Batches) -> None:
    """The first BatchNorm remembers the mean and the deviation that it was trained on."""
    found = [] if model.is_opaque else ops(model)
    position = next((index for index, op in enumerate(found) if _norm_of(op)), None)
    if position is None:
        return
    op, calls, evaluator = found[position], data.calls(model), Evaluator(in_float=set(model.graph.nodes))
    segment, norm, seen = analysis.Segment(each.node for each in found[:position]), _norm_of(op), []
    with stateless(model):
        for call in (calls[index] for index in islice(share_of(range(len(calls))), _BATCHES)):
            x = analysis.arguments(model, op.node, segment.run(model, analysis.bind(model, call), evaluate=evaluator))[
                0
            ][0]
            if isinstance(op.module, QuantLayer):
                x = op.module.layer(x * op.module.geometry.per_channel(op.module.input_factors).to(x.dtype))
            rows = x.float().movedim(1, -1).flatten(0, -2)
            seen.append(rows[:: len(rows) // 2000 | 1].cpu())
    if sum(map(len, seen)) < _FEWEST_VALUES:
        return
    mean, variance = (getattr(norm, name).float().cpu() for name in ("running_mean", "running_var"))
    scores = (torch.cat(seen) - mean) / (variance + norm.eps).sqrt()
    is_live = variance > 100 * norm.eps
    spread, offset = float(scores.std(0)[is_live].median()), float(scores.mean(0).abs()[is_live].median())
    if spread > _FAR or spread < 1 / _FAR or offset > _FAR:
        warnings.warn(
            f"the data is far from what the first BatchNorm, at `{op.name}`, was trained on: it varies {spread:.2g} "
            f"times as much there, and its mean is {offset:.2g} deviations off. Is it normalized as in training?",
            AccuracyWarning,
            stacklevel=2,
        )
