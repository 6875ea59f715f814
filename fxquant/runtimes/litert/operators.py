"""The writers of elementwise ops, clips, softmaxes and matrix products."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fxquant.graph.dataflow import readers
from fxquant.graph.op_table import Trait, kinds_with
from fxquant.nn import ChannelClip
from fxquant.runtimes.litert import builtin
from fxquant.runtimes.litert.flatbuffer import Grid
from fxquant.runtimes.litert.layout import Value, largest
from fxquant.runtimes.litert.step import Step, Writer, codes_of, refusal
from fxquant.runtimes.litert.table import BINARY, LITERT, LOG_SOFTMAXES, UNARY, Elementwise
from fxquant.targets import FixedRange
from fxquant.targets.int8 import HIGHEST_CODE, LOWEST_CODE

_FUSED_CLIPS: dict[tuple[float, float], str] = {(0, math.inf): "RELU", (0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}
_FINEST_TERM = 1 / 256
"""The least scale of a number in a sum, as a share of the sum's scale. XNNPACK takes no term that is far finer."""


def clipped(x: Value, low: Tensor, high: Tensor) -> Value:
    """Clamp `x` between two codes, or between two codes for each channel."""
    if (low != LOWEST_CODE).any():
        x = x.through(builtin.MAXIMUM, _constant(x, low.to(torch.int8), x.grid).read())
    if (high != HIGHEST_CODE).any():
        x = x.through(builtin.MINIMUM, _constant(x, high.to(torch.int8), x.grid).read())
    return x


def _constant(like: Value, codes: Tensor, grid: Grid) -> Value:
    """A constant that broadcasts over `like`."""
    codes = codes.reshape(*[1] * (len(like.shape) - codes.dim()), *codes.shape)
    data = codes.permute(like.order).contiguous().numpy()
    return replace(like, index=like.file.tensor(data.shape, grid, data), shape=tuple(codes.shape), grid=grid)


def _number(like: Value, number: float, least_scale: float) -> Value:
    """A constant whose scale holds `number` exactly, and is no less than `least_scale`."""
    steps = HIGHEST_CODE if number else 0
    if least_scale:
        steps = min(int(abs(number) / least_scale), HIGHEST_CODE)
    scale = abs(number) / steps if steps else (least_scale or 1.0)
    return _constant(like, torch.tensor(math.copysign(steps, number), dtype=torch.int8), Grid(scale, 0))


def _clip(step: Step) -> Value:
    op, x = step.op, step.x
    low, high = op.bounds or step.resolve(op.clamp_range)
    factors = op.module.factors if isinstance(op.module, ChannelClip) else torch.ones(())
    if options := _options_of_fusing_operator(step, x):
        if (low, high) in _FUSED_CLIPS and (factors == 1).all():
            options["fusedActivationFunction"] = _FUSED_CLIPS[low, high]
            return x
        if low == 0:
            options["fusedActivationFunction"] = "RELU"
            low = -math.inf
    x = x.requantized(step.grid)
    return clipped(x, codes_of(low / factors, x.grid), codes_of(high / factors, x.grid))


def _options_of_fusing_operator(clip: Step, x: Value) -> dict[str, Any] | None:
    """The options of the file's last operator, if it made `x` for the clip alone and can take the clip over."""
    source = clip.op.at(clip.op.operands[0])
    is_kernel = source.kind == "IntegerLayer" or source.kind in BINARY
    if not is_kernel or source.node.next is not clip.op.node or len(readers(source.node)) != 1:
        return None
    options = x.file.operators[-1].options
    return options if "fusedActivationFunction" in options else None


def _checked_grid(step: Step) -> Grid:
    """The grid of the result. The student of another target may lack the grid that LiteRT prescribes."""
    fixed = LITERT.kernels[step.op.kind][0].output
    if isinstance(fixed, FixedRange) and step.grid != fixed:
        raise refusal(step.op, f"its result must have the scale {fixed.scale} and the zero point {fixed.zero_point}")
    return step.grid


def _operand(step: Step, entry: Elementwise, tensor: Tensor) -> Value:
    value = step.value_of(tensor)
    return value.requantized(step.grid) if entry.kernel.output == "same" else value


def _unary(step: Step) -> Value:
    entry = UNARY[step.op.kind]
    x = _operand(step, entry, step.operands[0])
    return x.through(entry.builtin, grid=_checked_grid(step), **step.resolve(entry.options(step.op)))


def _binary(step: Step) -> Value:
    return _combined(step, BINARY[step.op.kind], step.operands)


def _divide(step: Step) -> Value:
    x, divisor = step.operands
    return _combined(step, BINARY["mul"], [x, 1 / divisor])


def _negate(step: Step) -> Value:
    return _combined(step, BINARY["mul"], [step.operands[0], -1])


def _combined(step: Step, entry: Elementwise, operands: list[Any]) -> Value:
    """Apply a binary operator to two tensors, or to a tensor and a number."""
    grid, rank = _checked_grid(step), len(step.shape)
    values = [_operand(step, entry, x).with_rank(rank) if isinstance(x, Tensor) else x for x in operands]
    like = largest([x for x in values if isinstance(x, Value)])
    least_scale = grid.scale * _FINEST_TERM if step.op.kind in ("add", "sub") else 0
    first, second = (x.arranged(like.order) if isinstance(x, Value) else _number(like, x, least_scale) for x in values)
    options = step.resolve(entry.options(step.op))
    return first.through(entry.builtin, second.read(), shape=step.shape, grid=grid, **options)


def _softmax(step: Step) -> Value:
    return step.x.with_last(step.axes[0]).through(builtin.SOFTMAX, grid=_checked_grid(step), beta=1.0)


def _log_softmax(step: Step) -> Value:
    return step.x.with_last(step.axes[0]).through(builtin.LOG_SOFTMAX, grid=_checked_grid(step))


def _prelu(step: Step) -> Value:
    x = step.x
    slopes = step.value_of(step.option("weight"))
    slopes = slopes.reshaped((*slopes.shape, *[1] * (len(x.shape) - 2))).with_rank(len(x.shape))
    return x.through(builtin.PRELU, slopes.read(x.order), grid=step.grid)


def _matmul(step: Step) -> Value:
    order = range(len(step.shape))
    first, second = (step.value_of(x).with_rank(len(order)).arranged(order) for x in step.operands)
    return first.through(builtin.BATCH_MATMUL, second.read(), shape=step.shape, grid=step.grid)


OPERATORS: dict[str, Writer] = {
    **dict.fromkeys(UNARY, _unary),
    **dict.fromkeys(BINARY, _binary),
    **dict.fromkeys(kinds_with(Trait.CLIP), _clip),
    **dict.fromkeys(LOG_SOFTMAXES, _log_softmax),
    "softmax": _softmax,
    "div": _divide,
    "neg": _negate,
    "prelu": _prelu,
    "matmul": _matmul,
}
