"""The writers of elementwise ops, clips, softmaxes and matrix products."""

import math
from typing import Any

import torch
from torch import Tensor

from fxquant.graph.dataflow import readers
from fxquant.graph.op_table import Trait, kinds_with
from fxquant.nn import ChannelClip
from fxquant.runtimes.litert import builtin
from fxquant.runtimes.litert.layout import Value, aligned, largest
from fxquant.runtimes.litert.lookups import tabulated
from fxquant.runtimes.litert.step import Step, Writer, is_summed_square, refusal
from fxquant.runtimes.litert.table import BINARY, LITERT, LOG_SOFTMAXES, UNARY, Elementwise
from fxquant.runtimes.litert.tensors import BOOL, INT32, Grid
from fxquant.targets import FixedRange

_FUSED_CLIPS: dict[tuple[float, float], str] = {(0, math.inf): "RELU", (0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}
_FINEST_TERM = 1 / 256
"""The least scale of a number in a sum, as a share of the sum's scale. XNNPACK takes no term that is far finer."""
_SMOOTH_CODES = 256
"""From this code up, the table of LiteRT's int16 `RSQRT` is within 0.3% of the function. It has a knot every 128."""


def clipped(x: Value, low: Tensor, high: Tensor) -> Value:
    """Clamp `x` between two values, or between two values for each channel."""
    widest = x.grid.codes_of(torch.tensor([-math.inf, math.inf]))
    for operator, bound, end in zip((builtin.MAXIMUM, builtin.MINIMUM), (low, high), widest, strict=True):
        if (x.grid.codes_of(bound) != end).any():
            x = x.through(operator, x.constant(bound).read())
    return x


def stored_number(like: Value, number: float, least_scale: float = 0) -> Value:
    """A constant whose scale holds `number` exactly, and is no less than `least_scale`."""
    if like.is_float:
        return like.constant(torch.tensor(number))
    steps = like.grid.highest if number else 0
    if least_scale:
        steps = min(int(abs(number) / least_scale), like.grid.highest)
    scale = abs(number) / steps if steps else (least_scale or 1.0)
    return like.constant(torch.tensor(math.copysign(steps * scale, number)), Grid(scale, 0, like.grid.dtype))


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
    return clipped(x, low / factors, high / factors)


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
    for kernel in LITERT.kernels[step.op.kind]:
        fixed = kernel.output
        has_its_type = str(kernel.inputs.format.storage) == f"torch.{step.grid.dtype}"
        if isinstance(fixed, FixedRange) and has_its_type and step.grid[:2] != fixed:
            raise refusal(step.op, f"its result must have the scale {fixed.scale} and zero point {fixed.zero_point}")
    return step.grid


def _operand(step: Step, entry: Elementwise, tensor: Tensor) -> Value:
    value = step.value_of(tensor)
    return value.requantized(step.grid) if entry.kernel.output == "same" else value


def _unary(step: Step) -> Value:
    entry = UNARY[step.op.kind]
    x = _operand(step, entry, step.operands[0])
    if not step.file.dialect.has(entry.builtin, x.grid):
        return tabulated(step)
    return x.through(entry.builtin, grid=_checked_grid(step), **step.resolve(entry.options(step.op)))


def _inverse_root(step: Step) -> Value:
    """The operator fails on zero, which a small variance may have been rounded to, and on int16 it is rough."""
    x = step.x
    if x.grid.dtype == "int8":
        return _unary(step)
    least = max(getattr(step.op.module, "least", 0.0), x.grid.scale)
    x = clipped(x, torch.tensor(least or -math.inf), torch.tensor(math.inf))
    return x.through(builtin.RSQRT) if x.is_float else _refined_inverse_root(x, step.grid)


def _refined_inverse_root(x: Value, grid: Grid) -> Value:
    """For any guess `g`, `rsqrt(x) = g * rsqrt(x * g * g)`. A rough guess moves `x` to where the table is good."""
    highest = x.grid.highest

    def reaching(peak: float) -> Grid:
        return Grid(peak / highest, 0, "int16")

    floor = _SMOOTH_CODES * x.grid.scale
    largest_guess, margin = floor**-0.5, 1.125  # The margin holds the error of the guess.
    raised = clipped(x, torch.tensor(floor), torch.tensor(math.inf))
    guess = raised.through(builtin.RSQRT, grid=reaching(margin * largest_guess))
    square = guess.through(builtin.MUL, guess.read(), grid=reaching(margin * largest_guess**2))
    near_one = x.through(builtin.MUL, square.read(), grid=reaching(margin))
    correction = near_one.through(builtin.RSQRT, grid=reaching(margin * _SMOOTH_CODES**0.5))
    return guess.through(builtin.MUL, correction.read(), grid=grid)


def _binary(step: Step) -> Value:
    if is_summed_square(step.op):
        return step.x
    return _combined(step, BINARY[step.op.kind], step.operands)


def _divide(step: Step) -> Value:
    x, divisor = step.operands
    if not isinstance(divisor, Tensor):
        return _combined(step, BINARY["mul"], [x, 1 / divisor])
    below = step.value_of(divisor)
    above = step.value_of(x) if isinstance(x, Tensor) else stored_number(below, x)
    above, below = aligned([above, _without_zeros(below)], len(step.shape))
    return above.through(builtin.DIV, below.read(), shape=step.shape, grid=step.grid)


def _without_zeros(x: Value) -> Value:
    """On integers, a division by zero would end the run with an error. So zero becomes the value next to it."""
    if x.is_float:
        return x
    codes = x.through(builtin.CAST, grid=INT32)
    is_zero = codes.through(builtin.EQUAL, codes.constant(torch.tensor(x.grid.zero_point)).read(), grid=BOOL)
    nearest = x.grid.scale if x.grid.zero_point < x.grid.highest else -x.grid.scale
    return is_zero.through(builtin.SELECT_V2, x.constant(torch.tensor(nearest)).read(), x.read(), grid=x.grid)


def _negate(step: Step) -> Value:
    return _combined(step, BINARY["mul"], [step.operands[0], -1])


def _combined(step: Step, entry: Elementwise, operands: list[Any]) -> Value:
    """Apply a binary operator to two tensors, or to a tensor and a number."""
    grid, rank = _checked_grid(step), len(step.shape)
    values = [_operand(step, entry, x).with_rank(rank) if isinstance(x, Tensor) else x for x in operands]
    like = largest([x for x in values if isinstance(x, Value)])
    least_scale = grid.scale * _FINEST_TERM if step.op.kind in ("add", "sub") else 0
    first, second = (
        x.arranged(like.order) if isinstance(x, Value) else stored_number(like, x, least_scale) for x in values
    )
    options = dict(step.resolve(entry.options(step.op)))
    if grid.dtype == "int16" and entry.builtin in (builtin.ADD, builtin.SUB):
        options["potScaleInt16"] = False  # By default, these take only scales that are powers of two.
    return first.through(entry.builtin, second.read(), shape=step.shape, grid=grid, **options)


def _softmax(step: Step) -> Value:
    return step.x.with_last(step.axes[0]).through(builtin.SOFTMAX, grid=_checked_grid(step), beta=1.0)


def _log_softmax(step: Step) -> Value:
    return step.x.with_last(step.axes[0]).through(builtin.LOG_SOFTMAX, grid=_checked_grid(step))


def _prelu(step: Step) -> Value:
    x = step.x
    slopes = step.value_of(step.option("weight"))
    slopes = slopes.reshaped((*slopes.shape, *[1] * (len(x.shape) - 2))).with_rank(len(x.shape))
    if x.grid.dtype != "int16":
        return x.through(builtin.PRELU, slopes.read(x.order), grid=step.grid)
    # LiteRT's own kernel gives wrong results on int16.
    zero, infinity = torch.tensor(0.0), torch.tensor(math.inf)
    below = clipped(x, -infinity, zero).through(builtin.MUL, slopes.read(x.order), grid=step.grid)
    return below.through(builtin.ADD, clipped(x, zero, infinity).read(), potScaleInt16=False)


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
    "rsqrt": _inverse_root,
    "div": _divide,
    "neg": _negate,
    "prelu": _prelu,
    "matmul": _matmul,
}
