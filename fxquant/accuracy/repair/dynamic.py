"""The cheapest repair: scales that are found at run time, for each token or sample.

One scale for a whole input would be quicker, but would make a sample's result depend on the others in its batch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.accuracy.blame import layers_at
from fxquant.algorithms.metrics import sample_weights
from fxquant.errors import ConfigError
from fxquant.formats import Precision, Scheme, fake_quantize
from fxquant.formats.precision import dynamic_schemes
from fxquant.graph.layers import widened
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, all_ops
from fxquant.nn import DynamicQuantizer
from fxquant.running.batches import Batches
from fxquant.running.float_runs import observe
from fxquant.targets import Target, target_of

# Each scheme is slower than the one before, so it must divide the noise of the best quicker scheme by this factor.
# The first factor is for a scale for each token, and the second for a zero point besides.
_LEAST_GAINS = (3.0, 2.0)


def is_dynamic(precision: Precision) -> bool:
    inputs = precision.input_scheme
    return inputs is not None and inputs.dynamic


def as_dynamic(layer: Op, precision: Precision, inputs: Scheme | None, target: Target) -> Precision | None:
    """`precision` with these inputs, or None unless the target has a kernel that is made for them."""
    try:
        kernel, completed = target.kernel_of(layer, Precision(precision.weight_scheme, inputs))
    except ConfigError:
        return None
    # A kernel that finds zero points itself would not round as a symmetric scheme does.
    is_made_for_them = kernel.inputs and inputs and kernel.inputs.symmetric == inputs.symmetric
    return completed if is_made_for_them else None


def helpful_schemes(student: Captured, data: Batches) -> dict[str, Scheme]:
    """By the name of a quantizer: a dynamic scheme that would take away most of its noise, if there is one."""
    target, layers = target_of(student), layers_at(student)
    trials: dict[str, _Trial] = {}
    watchers: dict[fx.Node, Callable[[Any], None]] = {}
    for op in all_ops(student):
        if layers.get(op.name) and op.module.scheme.per == "tensor":
            trial = trials.get(op.name) or _Trial(op, layers[op.name], target)
            if trial.runnable:
                trials[op.name] = trial
                watchers[op.node] = trial.see
    if not trials:
        return {}
    observe(student, data, watchers, "repairing")
    data.ranks.add_up(*(trial.noises for trial in trials.values()))
    best = {name: trial.best_scheme() for name, trial in trials.items()}
    return {name: scheme for name, scheme in best.items() if scheme is not None}


class _Trial:
    """Compares the noise of one activation quantizer with the noise that each scheme by token would leave."""

    def __init__(self, quantizer: Op, layers: list[Op], target: Target) -> None:
        self._quantizer = quantizer.module
        self._schemes = [scheme for scheme in dynamic_schemes(self._quantizer.grid).values() if scheme.per != "tensor"]
        self.runnable = [
            scheme
            for scheme in self._schemes
            if all(as_dynamic(layer, layer.module.precision, scheme, target) for layer in layers)
        ]
        self.noises = torch.zeros(1 + len(self._schemes))
        """The noise of the quantizer's own scheme, and then of each scheme by token."""

    def see(self, x: Tensor) -> None:
        if not x.numel():
            return
        tokens = widened(x).reshape(-1, x.shape[-1])
        schemes = [self._quantizer.scheme, *self._schemes]
        errors = [(self._rounded(tokens, scheme) - tokens).square().sum(1) for scheme in schemes]
        self.noises += (torch.stack(errors) @ sample_weights(tokens.square().sum(1))).cpu()

    def _rounded(self, x: Tensor, scheme: Scheme) -> Tensor:
        if scheme.dynamic:
            quantizer = DynamicQuantizer(scheme, -1)
            quantizer.enabled = True
            return quantizer(x)
        scale, zero_point = self._quantizer.scale_and_zero_point()
        return fake_quantize(x, scale, zero_point, scheme.format)

    def best_scheme(self) -> Scheme | None:
        best = None
        least_noise, *noises = self.noises
        for scheme, noise, gain in zip(self._schemes, noises, _LEAST_GAINS, strict=True):
            if scheme in self.runnable and gain * noise < least_noise:
                best, least_noise = scheme, noise
        return best
