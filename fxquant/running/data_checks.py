"""Signs that the data cannot calibrate the model."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.errors import AccuracyWarning, DataError
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, ops
from fxquant.graph.trees import tensors_in
from fxquant.nn import QuantLayer
from fxquant.running.batches import Batches, share_of
from fxquant.running.evaluation import EVERY_NODE, Evaluator
from fxquant.running.paired import stateless

# A rough mean and deviation are enough for a warning, so little of the data is looked at.
_BATCHES = 8
_POSITIONS_PER_BATCH = 2000
_FEWEST_VALUES = 32  # With fewer values in a channel, its mean and deviation are mostly chance.
_FAR = 3.0  # Data is far if its deviation is off by this factor, or its mean by this many deviations.
_LIVE_VARIANCE = 100  # A channel counts if its variance is this many times the norm's epsilon, which blurs the others.


def require_variation(model: Captured, data: Batches) -> None:
    """Refuse data in which each input has one value throughout, on all ranks."""
    first_values: dict[int, float] = {}

    def varies(call: Call) -> bool:
        for place, x in enumerate(x for x in tensors_in(call) if x.numel()):
            # Adding 0 turns a bool into a number, and -0.0 into 0.0.
            first_values.setdefault(place, x.flatten()[0].item() + 0)
            if (x != first_values[place]).any():
                return True
        return False

    varies_here = any(map(varies, data.calls(model)))
    if not any(data.ranks.gather(varies_here)):
        values = ", ".join(map(str, first_values.values()))
        raise DataError(
            f"the data is constant: every value is {values}. Activation ranges come from the data, so give real samples"
        )


def trained_norms(model: nn.Module) -> list[Any]:
    """Frozen BatchNorms count too, whatever their class. An InstanceNorm remembers nothing of how samples differ."""
    norms = []
    for module in model.modules():
        variance = getattr(module, "running_var", None)
        if isinstance(variance, Tensor) and (variance != 1).any() and "InstanceNorm" not in type(module).__name__:
            norms.append(module)
    return norms


def warn_if_unlike_training(model: Captured, data: Batches) -> None:
    """The first BatchNorm remembers the mean and the deviation that it was trained on."""
    first = _first_trained_norm(model)
    if first is None:
        return
    op, norm = first
    calls = data.calls(model)
    seen = _inputs_of_norm(model, op, (calls[index] for index in share_of(range(len(calls)))[:_BATCHES]))
    if sum(map(len, seen)) < _FEWEST_VALUES:
        return

    mean, variance = norm.running_mean.float().cpu(), norm.running_var.float().cpu()
    standardized = (torch.cat(seen) - mean) / (variance + norm.eps).sqrt()
    is_live = variance > _LIVE_VARIANCE * norm.eps
    spread = float(standardized.std(0)[is_live].median())
    offset = float(standardized.mean(0).abs()[is_live].median())
    if spread > _FAR or spread < 1 / _FAR or offset > _FAR:
        warnings.warn(
            f"the data is far from what the first BatchNorm, at `{op.name}`, was trained on: it varies {spread:.2g} "
            f"times as much there, and its mean is {offset:.2g} deviations off. Is it normalized as in training?",
            AccuracyWarning,
            stacklevel=2,
        )


def _first_trained_norm(model: Captured) -> tuple[Op, Any] | None:
    """The op that is or holds the norm, and the norm."""
    if model.is_opaque:
        return None
    for op in ops(model):
        may_hold_norm = op.module is not None and (isinstance(op.module, QuantLayer) or op.kind == "batch_norm")
        if may_hold_norm and (norms := trained_norms(op.module)):
            return op, norms[0]
    return None


def _inputs_of_norm(model: Captured, op: Op, calls: Iterable[Call]) -> list[Tensor]:
    """For each call, some of what the norm of `op` receives in float, as `[positions, channels]`."""
    nodes = list(model.graph.nodes)
    before_op = analysis.Segment(nodes[: nodes.index(op.node)])
    evaluator = Evaluator(in_float=EVERY_NODE)
    seen = []
    with stateless(model):
        for call in calls:
            values = before_op.run(model, analysis.bind(model, call), evaluate=evaluator)
            args, _ = analysis.arguments(model, op.node, values)
            x = args[0]
            if isinstance(op.module, QuantLayer):
                x = op.module.layer(x * op.module.geometry.per_channel(op.module.input_factors).to(x.dtype))
            rows = x.float().movedim(1, -1).flatten(0, -2)
            odd_step = len(rows) // _POSITIONS_PER_BATCH | 1  # An even step could skip every other column of pixels.
            seen.append(rows[::odd_step].cpu())
    return seen
