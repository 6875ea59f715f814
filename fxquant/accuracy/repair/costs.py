"""Estimates the time that a layer takes in a file, at any precision. The unit is one multiply-add in float.

Multiply-adds alone would make an early depthwise conv look free, though moving its activations is most of its time.
"""

import math

from fxquant.accuracy.coverage import runs_in_float
from fxquant.accuracy.repair.freeing import still_stored
from fxquant.accuracy.stored import stored_quantizers
from fxquant.formats import Precision
from fxquant.graph.module import Captured, fetch
from fxquant.graph.ops import Op, all_ops
from fxquant.nn import QuantLayer, QuantRecurrent
from fxquant.running.work import multiply_adds
from fxquant.targets import Target, target_of

_ON_INTEGERS = 0.3  # On a CPU, an 8-bit product is three to four times as fast as a float one.
_PER_WEIGHT_BYTE = 2.5  # A core reads a byte from memory in the time of a few multiply-adds.
_PER_ACTIVATION_BYTE = 4.0  # An activation is also written, converted, and passed through the ops between the layers.
_PER_CALL = 8e4  # A runtime takes about a microsecond to start a layer, whatever its size and precision.
_FLOAT_BYTES = 4
_SHARE_LOOKED_UP = 0.1  # A call reads only some of an embedding's rows.


def layer_time(layer: Op, precision: Precision, target: Target) -> float:
    """For one call of the layer, at the example's sizes."""
    weights = layer.module.weight.numel()
    inputs = math.prod(layer.at(layer.operands[0]).shape or ())
    outputs = math.prod(layer.shape or ())
    products: float = multiply_adds(layer)
    scheme = precision.input_scheme
    weight_bytes = precision.weights.bits / 8
    activation_bytes = scheme.bits / 8 if scheme else _FLOAT_BYTES
    if runs_in_float(precision, target):
        weight_bytes += _FLOAT_BYTES
        activation_bytes = _FLOAT_BYTES
    else:
        products *= _ON_INTEGERS * math.ceil(weight_bytes) * (math.ceil(activation_bytes) if scheme else 1)
    moved = (inputs + outputs) * activation_bytes
    if scheme and scheme.dynamic:
        moved += inputs  # Finding the scales takes one more pass over the input.
    return products + _PER_WEIGHT_BYTE * weights * weight_bytes + _PER_ACTIVATION_BYTE * moved


def stored_time(student: Captured, name: str, in_float: bool) -> float:
    """For all calls of an embedding or a recurrent layer."""
    module = fetch(student, name)
    read = _PER_WEIGHT_BYTE * (_FLOAT_BYTES if in_float else 1)
    if not isinstance(module, QuantRecurrent):
        return _SHARE_LOOKED_UP * read * module.weight.numel()
    weights = sum(layer.weight.numel() for layer in module.layers.values())
    shapes = [op.at(op.operands[0]).shape or () for op in all_ops(student) if op.module is module]
    steps = sum(math.prod(shape[:-1]) for shape in shapes)
    return weights * (read + steps * (1 if in_float else _ON_INTEGERS))


def estimated_time(student: Captured) -> float:
    """The ops between the layers count only through the activations that the layers move."""
    target = target_of(student)
    layers = [op for op in all_ops(student) if isinstance(op.module, QuantLayer)]
    time = sum(layer_time(op, op.module.precision, target) for op in layers)
    is_on = still_stored(student)
    return time + sum(stored_time(student, name, in_float=name not in is_on) for name in stored_quantizers(student))


def estimated_ratio(widened: Captured, unwidened: Captured) -> float:
    """Of the two files' times. No widening changes the time that starts each layer, which is half of a small CNN's."""
    overhead = _PER_CALL * sum(isinstance(op.module, QuantLayer) for op in all_ops(unwidened))
    return (estimated_time(widened) + overhead) / (estimated_time(unwidened) + overhead)
