"""The cheapest repair: scales that are found at run time, for each token or sample.

One scale for a whole input would be quicker, but would make a sample's result depend on the others in its batch.
"""

from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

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
from fxquant.running.evaluator import observe
from fxquant.targets import Target, target_of

_LEAST_GAINS = (3.0, 2.0)  # in noise, of each dynamic scheme over the best that is quicker


def is_dynamic(precision: Precision) -> bool:
    return bool((inputs := precision.input_scheme) and inputs.dynamic)


def as_dynamic(layer: Op, precision: Precision, inputs: Scheme | None, target: Target) -> Precision | None:
    """None unless the target has a kernel for that."""
    with suppress(ConfigError):
        kernel, result = target.kernel_of(layer, Precision(precision.weight_scheme, inputs))
        return result if kernel.inputs else None
    return None


def helpful_schemes(student: Captured, data: Batches) -> dict[str, Scheme]:
    """By the name of a quantizer: a dynamic scheme that would take away most of its noise, if one would."""
    target, layers = target_of(student), layers_at(student)
    found = {op.node: op for op in all_ops(student) if layers.get(op.name) and op.module.scheme.per == "tensor"}
    schemes = {
        op.name: [scheme for scheme in dynamic_schemes(op.module.grid).values() if scheme.per != "tensor"]
        for op in found.values()
    }
    able = {
        name: [all(as_dynamic(op, op.module.precision, each, target) for op in layers[name]) for each in own]
        for name, own in schemes.items()
    }
    noises = {name: torch.zeros(1 + len(_LEAST_GAINS)) for name in schemes if any(able[name])}

    def see(op: Op, x: Tensor) -> None:
        if x.numel():
            x = widened(x).reshape(-1, x.shape[-1])
            errors = [(_rounded(x, op, each) - x).square().sum(1) for each in (op.module.scheme, *schemes[op.name])]
            noises[op.name] += (torch.stack(errors) @ sample_weights(x.square().sum(1))).cpu()

    if noises:
        observe(student, data, {node: partial(see, op) for node, op in found.items() if op.name in noises}, "repairing")
        data.ranks.add_up(*noises.values())
    result: dict[str, Scheme] = {}
    for name, (least, *then) in noises.items():
        for scheme, is_able, noise, gain in zip(schemes[name], able[name], then, _LEAST_GAINS, strict=True):
            if is_able and gain * noise < least:
                result[name], least = scheme, noise
    return result


def _rounded(x: Tensor, quantizer: Op, scheme: Scheme) -> Tensor:
    if scheme.dynamic:
        (trial := DynamicQuantizer(scheme, -1)).enabled = True
        return trial(x)
    scale, zero_point = quantizer.module.scale_and_zero_point()
    return fake_quantize(x, scale, zero_point, scheme.format)
