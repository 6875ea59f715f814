"""Puts a student's preprocessing into its graph, so that it takes uint8 frames `[batch, height, width, channels]`.

Where that is exact, the pixels become the codes that the first layers read, and those layers take up the gain and the
shift. Otherwise one step ahead of the student's own input quantizer computes `pixel * gain + shift`.
"""

import copy
from collections import Counter
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.formats import Precision, Rounded
from fxquant.graph import dataflow
from fxquant.graph.editing import Editor
from fxquant.graph.module import Captured
from fxquant.graph.nodes import unpack
from fxquant.graph.ops import Op, ops
from fxquant.graph.preprocessing import WHITE, Preprocessing
from fxquant.nn import ActivationQuantizer, QuantLayer, WeightQuantizer
from fxquant.targets import target_of

_MOST_PIXELS_TOGETHER = 32
"""Kernels are vectorized along the channels, of which a pixel has few. So up to this many pixels count as one."""
_GAIN_CODE = 127


@torch.no_grad()
def take_frames(
    student: Captured, preprocessing: Preprocessing, shape: torch.Size, has_fixed_width: bool, prefers_integers: bool
) -> None:
    """Edit a float32 student on the CPU, whose one input is a picture of `shape`. It then needs a new example."""
    editor = Editor(student)
    picture = _picture_of(student)
    users = list(picture.node.users)
    quantizer = _only_quantizer_of(picture)
    is_quicker_on_integers = prefers_integers and has_fixed_width and quantizer and _can_cover_pixels(quantizer.module)
    gain, shift = preprocessing.gain_and_shift(shape[1])
    tracer = fx.proxy.GraphAppendingTracer(student.graph)
    frames = fx.Proxy(picture.node, tracer)

    with student.graph.inserting_before(min(users)):
        if quantizer and _can_fold(quantizer, gain, shift):
            for layer in _readers_of(quantizer):
                _fold_into(layer.module, float(gain[0]), shift)
            _cover_pixels(quantizer.module)
            result = _call(tracer, quantizer.path, frames.float())
        elif quantizer and (is_quicker_on_integers or not target_of(student).allows_float):
            pixels = _pixels_together(shape[3]) if has_fixed_width else 1
            result = _on_integers(editor, frames, quantizer, gain, shift, pixels)
        else:
            result = _in_float(student, frames, gain, shift, shape[3] if has_fixed_width else frames.size(2))
        result = result.permute(0, 3, 1, 2)
        if not quantizer:
            result = result.contiguous()  # The model may go on with a `view`.
    for user in users:
        user.replace_input_with(picture.node, result.node)
    editor.finish(annotate=False)


def _picture_of(student: Captured) -> Op:
    """The first tensor is the input. If the model takes `**kwargs`, it is no placeholder."""
    return next(op for op in ops(student) if op.is_float and op.shape and not op.is_constant)


def _readers_of(op: Op) -> list[Op]:
    """`unpack` only checks the rank."""
    return [op.at(node) for node in dataflow.readers(op.node) if node.target is not unpack]


def _only_quantizer_of(picture: Op) -> Op | None:
    """The quantizer with one fixed range through which alone the picture is read, if there is one."""
    readers = _readers_of(picture)
    if len(readers) != 1 or type(readers[0].module) is not ActivationQuantizer:
        return None
    module = readers[0].module
    return readers[0] if module.enabled and module.scheme.is_one_grid else None


def _call(tracer: fx.proxy.TracerBase, target: str, *args: fx.Proxy) -> fx.Proxy:
    return tracer.create_proxy("call_module", target, args, {})


# Folding


def _can_fold(quantizer: Op, gain: Tensor, shift: Tensor) -> bool:
    """Gains that differ by channel would take the weights off their grid."""
    calls = Counter(op.module for op in ops(quantizer.graph))
    readers = _readers_of(quantizer)
    if (gain != gain[0]).any() or any(calls[op.module] > 1 for op in (quantizer, *readers)):
        return False
    return _can_cover_pixels(quantizer.module) and all(_takes_fold(op, bool(shift.any())) for op in readers)


def _takes_fold(op: Op, is_shifted: bool) -> bool:
    layer = op.module
    if type(layer) is not QuantLayer or len(layer.geometry.kernel) != 2 or layer.rotation or op.has_hooks:
        return False
    weights = layer.weight_quantizer
    if type(weights) is not WeightQuantizer or not weights.enabled or not weights.scheme.takes_any_scale:
        return False
    # The model pads with zeros after its shift, and a bias cannot shift the picture but leave the padding.
    geometry = layer.geometry
    adds_zeros = geometry.is_transposed or (any(geometry.padding) and geometry.padding_mode == "zeros")
    return not (is_shifted and adds_zeros)


def _fold_into(layer: QuantLayer, gain: float, shift: Tensor) -> None:
    """The layer keeps its codes. Their scales take up the gain, and its bias takes up the shift."""
    layer.refold()
    weights = layer.weight_quantizer
    if shift.any():
        in_float = layer.geometry.scale_inputs(layer.float_rows()[0], shift).sum(1)
        rounded_rows = layer.geometry.to_rows(layer.geometry.to_weight(layer.weights()[0]))
        weights.bias_corrections += layer.geometry.scale_inputs(rounded_rows, shift).sum(1) - in_float
        layer.shift_outputs(in_float * layer.output_factors)
    layer.input_factors *= gain
    weights.base_steps *= gain


def _cover_pixels(quantizer: ActivationQuantizer) -> None:
    quantizer.limits = (0.0, float(WHITE))
    quantizer.set_range(*map(torch.tensor, quantizer.limits))
    quantizer.enabled = True


def _can_cover_pixels(quantizer: ActivationQuantizer) -> bool:
    """Whether each of its codes can stand for one value of a pixel."""
    trial = copy.deepcopy(quantizer)
    _cover_pixels(trial)
    return trial.grid.is_uniform and trial.grid.bits == 8 and trial.ends() == (0, WHITE)


# One step ahead of the student


def _in_float(student: Captured, frames: fx.Proxy, gain: Tensor, shift: Tensor, width: Any) -> fx.Proxy:
    """It works on whole rows, since runtimes are slow to broadcast along a last axis of three.

    `width` is a number, or the node that reads it from the frames.
    """

    def row_of(values: Tensor, name: str) -> Any:
        is_fixed = isinstance(width, int)
        student.register_buffer(name, values.repeat(width) if is_fixed else values.clone())
        stored = frames.tracer.create_proxy("get_attr", name, (), {})
        return stored if is_fixed else stored.repeat(width)

    rows = frames.flatten(2).float() * row_of(gain, "preprocessing_gain")
    if shift.any():
        rows = rows + row_of(shift, "preprocessing_shift")
    return rows.unflatten(2, (width, len(gain)))


def _pixels_together(width: int) -> int:
    return max(count for count in range(1, _MOST_PIXELS_TOGETHER + 1) if width % count == 0)


def _on_integers(editor: Editor, frames: fx.Proxy, quantizer: Op, gain: Tensor, shift: Tensor, pixels: int) -> fx.Proxy:
    """A depthwise conv from the pixels to the codes of the student's `quantizer`. It rounds once, as that does."""
    tracer = frames.tracer
    precision = Precision.of("w8a8")
    source = editor.add(_quantizer_of_pixels(precision), "preprocessing.pixels")
    batch, height = frames.size(0), frames.size(1)
    x = _call(tracer, source, frames.float()).reshape(batch, height, -1, pixels * len(gain)).permute(0, 3, 1, 2)
    is_wide = quantizer.module.grid.bits > 8
    if is_wide:  # An integer conv reads as many bits as it writes.
        precision = Precision(precision.weights, quantizer.module.scheme)
        source = editor.add(_quantizer_of_pixels(precision), "preprocessing.wide_pixels")
        x = _call(tracer, source, x)

    layer = editor.add(_depthwise_layer(gain.repeat(pixels), shift.repeat(pixels), precision), "preprocessing.layer")
    # A layer that is given its output's quantizer moves its scales by up to 0.1% to avoid ties, which 16 bits show.
    paths = [source] if is_wide else [source, quantizer.path]
    quantizers = [tracer.create_proxy("get_attr", path, (), {}) for path in paths]
    y = _call(tracer, quantizer.path, _call(tracer, layer, x, *quantizers))
    return y.permute(0, 2, 3, 1).reshape(batch, height, -1, len(gain))


def _quantizer_of_pixels(precision: Precision) -> ActivationQuantizer:
    assert precision.input_scheme is not None
    quantizer = ActivationQuantizer(precision.input_scheme)
    _cover_pixels(quantizer)
    return quantizer


def _depthwise_layer(gain: Tensor, shift: Tensor, precision: Precision) -> QuantLayer:
    conv = nn.Conv2d(len(gain), len(gain), 1, groups=len(gain))
    conv.weight.copy_(gain.view_as(conv.weight))
    conv.bias = nn.Parameter(shift.clone())
    layer = QuantLayer(conv, None, precision)
    scales = gain[:, None] / _GAIN_CODE
    layer.store(Rounded(torch.full_like(scales, _GAIN_CODE), scales, torch.zeros_like(scales), shift))
    return layer
