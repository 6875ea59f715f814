"""Which of a block's tensors are trained, and the learning rate that suits each under Adam."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fxquant.algorithms.learned_rounding import Rounding, StraightThrough
from fxquant.distillation.descent import Trained
from fxquant.formats import Format, Scheme
from fxquant.nn import ActivationQuantizer, Quantizer, QuantLayer

# These rates are relative to a tensor's size, and to the coarseness of the grids. A fixed rate would drown a fine grid
# in Adam's noise.
_RANGE_RATE = 0.16
_SCALE_AND_BIAS_RATE = 0.05
_STOCK_PARAMETERS = ("acts_clip_min", "acts_clip_max", "wts_scales", "wts_offsets")


def trained_tensors(
    ranges: Mapping[str, ActivationQuantizer],
    layers: Mapping[str, QuantLayer],
    roundings: Mapping[str, Rounding],
    biases: Mapping[str, Tensor],
    factor: float,
) -> list[Trained]:
    """All four are by name, and a layer's bias sets the size of its corrections.

    Each rate is multiplied by `factor`, and a tensor that is shared comes once.
    """
    found = [each for name, quantizer in ranges.items() for each in _of_range(name, quantizer)]
    for name, layer in layers.items():
        found += _of_layer(name, layer, roundings.get(name), biases[name])
    return list({each.tensor: each._replace(rate=each.rate * factor) for each in found}.values())


def _of_range(name: str, quantizer: ActivationQuantizer) -> Iterator[Trained]:
    rate = _RANGE_RATE * _step_over_range(quantizer.grid)
    if quantizer.clips:
        low, high = quantizer.clips[:2]
        width = float((high - low).mean())
        yield Trained(f"{name}.acts_clip_min", low, rate * width)
        yield Trained(f"{name}.acts_clip_max", high, rate * width)
    yield from _users_own(name, quantizer, rate)


def _of_layer(name: str, layer: QuantLayer, rounding: Rounding | None, bias: Tensor) -> Iterator[Trained]:
    quantizer, prefix = layer.weight_quantizer, f"{name}.weight_quantizer"
    noise = math.hypot(_step_over_range(quantizer.grid), 2 * _step_over_range(layer.precision.activations))
    rate = _SCALE_AND_BIAS_RATE * noise
    yield Trained(f"{prefix}.bias_corrections", quantizer.bias_corrections, rate * float(bias.abs().mean()))
    if quantizer.learns_steps:
        yield Trained(f"{prefix}.wts_scales", quantizer.wts_scales, rate)
    yield from _users_own(prefix, quantizer, rate)
    if rounding is None:
        yield Trained(f"{prefix}.corrections", quantizer.corrections, StraightThrough.rate)
        return
    for key, parameter in rounding.named_parameters():
        if parameter.requires_grad:
            yield Trained(f"{name}.rounding.{key}", parameter, rounding.rate)


def _users_own(name: str, quantizer: Quantizer, relative_rate: float) -> Iterator[Trained]:
    """Nothing is known of such a parameter but its size. One that starts at zero is taken to be of size one."""
    for key, parameter in _own_parameters(quantizer):
        size = float(parameter.abs().mean()) or 1.0
        plain_key = key.replace("parametrizations.", "").removesuffix(".original")
        yield Trained(f"{name}.{plain_key}", parameter, relative_rate * size)


def _own_parameters(quantizer: Quantizer) -> list[tuple[str, nn.Parameter]]:
    found = quantizer.named_parameters(remove_duplicate=False)
    return [(key, parameter) for key, parameter in found if parameter.requires_grad and key not in _STOCK_PARAMETERS]


def frozen_with_layers(layers: Iterable[QuantLayer], quantizers: Iterable[Quantizer]) -> list[Tensor]:
    """A frozen layer's quantizers are frozen whole. Distillation leaves the master weights alone, and so fits those."""
    if all(layer.layer.weight.requires_grad for layer in layers):
        return []
    frozen = [each for each in quantizers if not any(x.requires_grad for x in each.parameters())]
    return [x for quantizer in frozen for x in quantizer.parameters() if x.is_floating_point()]


class _TimesStart(nn.Module):
    """A tensor as its starting value times `exp` of what is trained."""

    def __init__(self, start: Tensor) -> None:
        super().__init__()
        self.start = start.detach().clone()

    def forward(self, exponent: Tensor) -> Tensor:
        return self.start * exponent.exp()

    def right_inverse(self, value: Tensor) -> Tensor:
        return torch.log(value / self.start)


@contextmanager
def scales_as_exponents(quantizers: Iterable[Quantizer]) -> Iterator[None]:
    """Inside, a user's parameter of several positive numbers holds the logs of their ratios to what they were.

    The steps of a layer's channels can differ a hundredfold, and one rate for all would take the smallest below zero.
    """
    found = [(quantizer, *named) for quantizer in quantizers for named in _own_parameters(quantizer)]
    holders = Counter(parameter for *_, parameter in found)
    with ExitStack() as stack:
        for quantizer, key, parameter in found:
            path, _, name = key.rpartition(".")
            is_plain = holders[parameter] == 1 and "parametrizations" not in path
            if is_plain and parameter.numel() > 1 and (parameter > 0).all():
                holder = quantizer.get_submodule(path)
                parametrize.register_parametrization(holder, name, _TimesStart(parameter))
                stack.callback(parametrize.remove_parametrizations, holder, name)
        yield


def _step_over_range(grid: Scheme | Format | None) -> float:
    return 2.0**-grid.bits if grid else 0.0
