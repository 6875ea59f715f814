"""Compares a file's outputs with the student's, and looks for state that a file could not keep."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fxquant.algorithms.metrics import without_offset
from fxquant.formats import IntFormat, Scheme
from fxquant.formats.floats import FLOAT32
from fxquant.graph.calls import Call
from fxquant.graph.comparing import difference
from fxquant.graph.module import Captured
from fxquant.graph.state import isolated, preserved
from fxquant.graph.trees import tensors_in
from fxquant.nn import ActivationQuantizer, QuantLayer, quantizers_off

# An output this near to the student's, relative to its norm, passes with no further run of the student.
_NEGLIGIBLE_ERROR = 1e-4
# A half-precision output cannot be that near, so it may be off by this many of its type's epsilons.
_NEGLIGIBLE_EPSILONS = 2

# Values move by these shares before they are rounded, which shows how far flipped roundings carry. The close share
# stands for float32 sums in another order, and the rough share for the rewrites of a runtime's optimizer.
_CLOSE_NUDGE = 3e-6
_ROUGH_NUDGE = 2e-4
# The file flips other roundings than the nudged student does, so its squared error may be this many times as large.
_TIMES_FLIP_NOISE = 4

# In the rough check, the file's squared error may be this many times that of quantization. The file is then clearly
# nearer to the student than the float model is.
_TIMES_QUANTIZATION_NOISE = 0.5
# In an output of fewer values than this, a single flip is no longer small beside the whole, and the limit is looser.
_FEW_VALUES = 64
_TIMES_QUANTIZATION_NOISE_OF_FEW = 8
# By chance, one draw of flips may hardly move so few values, and a right file would be refused.
_DRAWS_FOR_FEW = 8

# Kernels that round a float input may add this share of the output's energy, which is -30 dB.
_ADDED_NOISE = 1e-3
# They may add up to -20 dB, if the student shows as much when its own inputs are rounded in that way.
_EXPLAINED_NOISE = 1e-2
_INT8 = IntFormat(8, signed=True, narrow=True)


def mismatch(
    student: nn.Module,
    call: Call,
    expected: list[Tensor],
    actual: list[Tensor],
    closely: bool,
    rounds_float_inputs: bool = False,
    meaningful: Callable[[list[Tensor]], list[Tensor]] = list,
) -> str | None:
    """Why the file's outputs are not the student's, or None.

    One rounding that falls the other way changes others in the next layer, so the two need not be equal. The file may
    be no farther than such flips are seen to carry. Unless `closely`, being clearly nearer than float will do too.
    A file that `rounds_float_inputs` may also add a slight noise, or as much as the student has.
    """
    # Each of these runs the student once more, so it runs only if an output fails the checks before it.
    nudge = _CLOSE_NUDGE if closely else _ROUGH_NUDGE
    with_flips = functools.cache(lambda seed: meaningful(_outputs_with_flips(student, call, nudge, seed)))
    with_rounded_inputs = functools.cache(lambda: meaningful(_outputs_with_rounded_inputs(student, call)))
    in_float = functools.cache(lambda: meaningful(_float_outputs(student, call)))

    for index, (want, got) in enumerate(zip(meaningful(expected), meaningful(actual), strict=True)):
        # A model's `squeeze()` drops a batch of one, but a file's ranks are fixed.
        if want.squeeze().shape != got.squeeze().shape:
            return f"output {index} has shape {list(got.shape)} instead of {list(want.shape)}"
        got = got.reshape(want.shape)
        error = _squared_error(want, got)
        if error <= _negligible_error(want, got):
            continue
        if rounds_float_inputs and _adds_slight_noise(want, got, in_float()[index], _ADDED_NOISE):
            continue
        if rounds_float_inputs and _adds_slight_noise(want, got, in_float()[index], _EXPLAINED_NOISE):
            explained = _TIMES_FLIP_NOISE * _squared_error(want, with_rounded_inputs()[index])
            if error <= explained:
                continue
        seeds = range(1, 1 + (_DRAWS_FOR_FEW if want.numel() < _FEW_VALUES else 1))
        if any(error <= _TIMES_FLIP_NOISE * _squared_error(want, with_flips(seed)[index]) for seed in seeds):
            continue
        if not closely and error <= _rough_limit(want, in_float()[index]):
            continue
        return (
            f"output {index} is off by {error**0.5:.3g} in {_energy(want) ** 0.5:.3g}, more than rounding accounts for"
        )
    return None


def _squared_error(expected: Tensor, actual: Tensor) -> float:
    """For integers it is the number of values that differ. NaN and Inf count only where the other side lacks them."""
    if expected.shape != actual.shape:
        return float("inf")
    if not expected.is_floating_point():
        return float((expected != actual).sum())
    same = (expected == actual) | (expected.isnan() & actual.isnan())
    errors = (expected.double() - actual.double()).where(~same, 0)
    return float(errors.square().sum().nan_to_num(nan=float("inf"), posinf=float("inf")))


def _energy(x: Tensor) -> float:
    """The sum of the squares of the finite values."""
    return _squared_error(x.nan_to_num(0, 0, 0), torch.zeros_like(x))


def _negligible_error(want: Tensor, got: Tensor) -> float:
    if not want.is_floating_point():
        return 0
    relative = max(_NEGLIGIBLE_ERROR, _NEGLIGIBLE_EPSILONS * torch.finfo(got.dtype).eps)
    return relative**2 * _energy(want)


def _rough_limit(want: Tensor, in_float: Tensor) -> float:
    times = _TIMES_QUANTIZATION_NOISE_OF_FEW if want.numel() < _FEW_VALUES else _TIMES_QUANTIZATION_NOISE
    return times * _squared_error(want, in_float)


def _adds_slight_noise(want: Tensor, got: Tensor, in_float: Tensor, share: float) -> bool:
    """The noise must be slight without each row's offset too, since that offset dominates a language model's logits."""

    def is_slight(want: Tensor, got: Tensor, in_float: Tensor) -> bool:
        return _squared_error(want, got) <= max(share * _energy(want), _squared_error(want, in_float))

    if not is_slight(want, got, in_float):
        return False
    may_be_logits = want.is_floating_point() and want.dim() > 2
    return not may_be_logits or is_slight(*(without_offset(x, -1, 1) for x in (want, got, in_float)))


def _outputs_with_flips(student: nn.Module, call: Call, share: float, seed: int) -> list[Tensor]:
    """The student's outputs when values near a tie round the other way, as they may in any runtime."""
    factors = torch.ones(0)

    def nudge(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        nonlocal factors
        (x,) = inputs
        # The factors are used again, because a new draw for each tensor would take longer than the model does.
        if len(factors) < x.numel():
            factors = 1 + share * torch.randn(x.numel())
        return x * factors[: x.numel()].view(x.shape).to(x.dtype)

    quantizers = [module for module in student.modules() if isinstance(module, ActivationQuantizer)]
    with isolated(seed=seed), preserved(student.modules()), torch.no_grad():
        for quantizer in quantizers:
            quantizer.register_forward_pre_hook(nudge)
        return tensors_in(call.on(student))


def _outputs_with_rounded_inputs(student: nn.Module, call: Call) -> list[Tensor]:
    """The student's outputs when each Linear with grouped weights rounds its input to int8, by the same groups."""

    def rounded(layer: QuantLayer, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        scheme = Scheme(_INT8, layer.precision.weight_scheme.per, scale_format=FLOAT32)
        return scheme.round(inputs[0]), *inputs[1:]

    with isolated(seed=1), preserved(student.modules()), torch.no_grad():
        for layer in student.modules():
            if isinstance(layer, QuantLayer) and layer.precision.is_weight_only_in_groups and not layer.geometry.kernel:
                layer.register_forward_pre_hook(rounded)
        return tensors_in(call.on(student))


def _float_outputs(student: nn.Module, call: Call) -> list[Tensor]:
    with quantizers_off(student):
        return tensors_in(call.dry_run(student))


def remembers_calls(student: Captured, example: Call) -> bool:
    """Whether the same input gives another result after other calls, for a reason other than chance."""
    results = []
    with preserved(student.modules()), torch.no_grad():
        for call in (example, _another_input(student, example), example):
            with isolated(seed=0):
                results.append([y.clone() for y in tensors_in(call.on(student))])
    return difference(results[0], results[-1]) is not None


def forget_last_call(student: Captured, example: Call) -> None:
    """Zero each buffer that a call overwrites and the result does not depend on. It may hold the last input."""
    before = {name: buffer.clone() for name, buffer in student.named_buffers()}
    expected = example.dry_run(student)
    with preserved(student.modules()), torch.no_grad():
        _another_input(student, example).on(student)
        overwritten = [
            name for name, buffer in student.named_buffers() if name in before and difference(before[name], buffer, 0)
        ]
    for name in overwritten:
        student.get_buffer(name).zero_()
        if difference(expected, example.dry_run(student), 0):
            student.get_buffer(name).copy_(before[name])


def _another_input(student: Captured, example: Call) -> Call:
    other = example.perturbed()
    return other if other.is_accepted_by(student) else example
