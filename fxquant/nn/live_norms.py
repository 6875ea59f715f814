"""BatchNorms that normalize by each batch while a student trains, although they are folded into its weights."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.errors import ModelError
from fxquant.graph.calls import Call
from fxquant.graph.layers import norm_gain
from fxquant.nn.layer import QuantLayer

_REMEMBERED_BATCHES = 16  # The final statistics come from so many batches, of which copies stay in memory.


class _LiveNorm(nn.Module):
    """A new BatchNorm on a layer's output, in units of the mean and deviation that the folded one gives it."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, layer: QuantLayer) -> None:
        super().__init__()
        old: Any = layer.norm
        deviation = norm_gain(old).abs() * old.running_var.sqrt() / layer.output_factors
        self.register_buffer("deviation", deviation.detach().clamp(min=1e-12))
        self.register_buffer("mean", ((old.bias + layer.output_shift) / layer.output_factors).detach())
        self.norm = nn.BatchNorm1d(len(deviation), device=deviation.device, dtype=deviation.dtype)
        self.momentum = 0.1
        self.train(layer.training)

    def forward(self, y: Tensor) -> Tensor:
        new = self.norm
        per_channel = (-1, *[1] * (y.dim() - 2))
        standardized = (y - self.mean.view(per_channel)) / self.deviation.view(per_channel)
        gain = new.weight.abs() * self.deviation  # The gain ends up in the weights' scales, which have no sign.
        shift = self.mean + new.bias * self.deviation
        result = F.batch_norm(
            standardized, new.running_mean, new.running_var, gain, shift, self.training, self.momentum
        )
        return result.to(y.dtype)

    @torch.no_grad()
    def fold_into(self, layer: QuantLayer) -> None:
        """Gamma and the scales take the gain together, so that no code changes."""
        old, new = layer.norm, self.norm
        quantizer = layer.weight_quantizer
        assert old is not None and new.running_mean is not None
        gain = norm_gain(new).abs().clamp(min=1e-6)
        offset = self.mean * (1 - gain) + self.deviation * (new.bias - gain * new.running_mean)
        wanted = gain * layer.float_rows()[1] + offset
        old.get_parameter("weight").mul_(gain)
        quantizer.base_steps *= gain
        quantizer.bias_corrections *= gain
        old.get_parameter("bias").add_((wanted - layer.float_rows()[1]) * layer.output_factors)


def _can_go_live(layer: nn.Module) -> bool:
    if not isinstance(layer, QuantLayer) or not isinstance(getattr(layer.norm, "bias", None), nn.Parameter):
        return False
    scheme = layer.weight_quantizer.scheme
    return scheme.per == "channel" and scheme.takes_any_scale and not hasattr(layer, "live_norm")


def refuse_live_norms(student: nn.Module) -> None:
    if any(isinstance(module, _LiveNorm) for module in student.modules()):
        raise ModelError("the student is inside `live_norms`, whose end folds in what was learned; do this after it")


@contextmanager
def live_norms(student: nn.Module) -> Iterator[nn.Module]:
    """Inside, layers that took a BatchNorm in normalize by each batch in train mode. At the end that is folded in.

    Each code that training flips moves a channel's mean, which frozen statistics would pass on to all later layers.
    Make the optimizer inside, since the student has other parameters there, and save or export it outside.
    """
    layers: list[Any] = list(filter(_can_go_live, student.modules()))
    if not layers:
        raise ModelError(
            "no quantized layer has a frozen BatchNorm and a free scale for each channel; train without this"
        )
    latest: deque[Call] = deque(maxlen=_REMEMBERED_BATCHES)

    def remember(_: nn.Module, args: Any, kwargs: Any) -> None:
        if student.training:
            latest.append(Call(args, kwargs).copy())

    with ExitStack() as stack:
        for layer in layers:
            layer.live_norm = _LiveNorm(layer)
            stack.callback(delattr, layer, "live_norm")
            stack.callback(layer.live_norm.fold_into, layer)
            stack.enter_context(layer.register_forward_hook(lambda layer, _, y: layer.live_norm(y)))
            # The new norm undoes these parameters, so their gradients are noise.
            for idle in (layer.norm.weight, layer.norm.bias, layer.layer.bias):
                if idle is not None:
                    stack.callback(idle.requires_grad_, idle.requires_grad)
                    idle.requires_grad_(False)
        stack.enter_context(student.register_forward_pre_hook(remember, with_kwargs=True))
        yield student
        _measure_again(student, [layer.live_norm for layer in layers], list(latest))


@torch.no_grad()
def _measure_again(student: nn.Module, norms: list[_LiveNorm], calls: list[Call]) -> None:
    """Codes flip up to the last step however low the rate, so a running mean belongs to other weights."""
    was_training = student.training
    student.eval()
    for count, call in enumerate(calls, 1):
        for norm in norms:
            norm.train()
            norm.momentum = 1 / count  # The running statistics then are the plain mean over the calls.
        call.on(student)
    student.train(was_training)
