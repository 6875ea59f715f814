"""Checks a written file against the student."""

import functools

import torch
from torch import Tensor, nn

from fxquant.algorithms.metrics import without_offset
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured
from fxquant.graph.state import isolated, preserved
from fxquant.graph.trees import difference, tensors_in
from fxquant.nn import ActivationQuantizer, quantizers_off

# The share by which values are moved before they are rounded, to see how far roundings that fall otherwise carry.
_FLOAT_ERROR = 3e-6
_ROUGH_ERROR = 2e-4
_ADDED_NOISE = 1e-3


def remembers_calls(student: Captured, example: Call) -> bool:
    """Whether the same input gives another result after other calls, for a reason other than chance."""
    results = []
    with preserved(student.modules()), torch.no_grad():
        for call in (example, _other(student, example), example):
            with isolated(seed=0):
                results.append([y.clone() for y in tensors_in(call.on(student))])
    return difference(results[0], results[2]) is not None


def forget_last_call(student: Captured, example: Call) -> None:
    """Zero each buffer that a call overwrites and the result does not depend on. It may hold the last input."""
    before, expected = {name: buffer.clone() for name, buffer in student.named_buffers()}, example.dry_run(student)
    with preserved(student.modules()), torch.no_grad():
        _other(student, example).on(student)
        names = [
            name for name, buffer in student.named_buffers() if name in before and difference(before[name], buffer, 0)
        ]
    for name in names:
        student.get_buffer(name).zero_()
        if difference(expected, example.dry_run(student), 0):
            student.get_buffer(name).copy_(before[name])


def _other(student: Captured, example: Call) -> Call:
    return other if (other := example.perturbed()).is_accepted_by(student) else example


def _energy(expected: Tensor, actual: Tensor) -> float:
    if expected.shape != actual.shape:
        return float("inf")
    if not expected.is_floating_point():
        return float((expected != actual).sum())
    same = (expected == actual) | (expected.isnan() & actual.isnan())
    return float(
        (expected.double() - actual.double()).where(~same, 0).square().sum().nan_to_num(float("inf"), float("inf"))
    )


def _with_other_ties(student: nn.Module, call: Call, share: float) -> list[Tensor]:
    """The student's outputs when values near a tie round the other way, as they may in any runtime."""

    factors = torch.ones(0)

    def nudge(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        nonlocal factors  # drawing them anew for each tensor would take longer than the model does
        (x,) = inputs
        factors = factors if len(factors) >= x.numel() else 1 + share * torch.randn(x.numel())
        return x * factors[: x.numel()].view(x.shape).to(x.dtype)

    quantizers = [module for module in student.modules() if isinstance(module, ActivationQuantizer)]
    with isolated(seed=1), preserved(student.modules()), torch.no_grad():
        for quantizer in quantizers:
            quantizer.register_forward_pre_hook(nudge)
        return tensors_in(call.on(student))


def _in_float(student: nn.Module, call: Call) -> list[Tensor]:
    with quantizers_off(student):
        return tensors_in(call.dry_run(student))


def _is_slight(want: Tensor, got: Tensor, in_float: Tensor) -> bool:
    """It must be so without each row's offset too, which in a language model's logits dwarfs what counts."""
    readings = [[want, got, in_float]]
    if want.is_floating_point() and want.dim() > 2:
        readings.append([without_offset(x, -1, 1) for x in readings[0]])
    return all(
        _energy(own, found)
        <= max(_ADDED_NOISE * _energy(own.nan_to_num(0, 0, 0), torch.zeros_like(own)), _energy(own, exact))
        for own, found, exact in readings
    )


def mismatch(
    student: nn.Module,
    call: Call,
    expected: list[Tensor],
    actual: list[Tensor],
    closely: bool,
    rounds_more: bool = False,
) -> str | None:
    """Why the file's outputs are not the student's, or None.

    One rounding that falls the other way changes others in the next layer, so the two need not be equal. The file may
    be no farther than such flips are seen to carry. Unless `closely`, being clearly nearer than float will do too.
    A file that `rounds_more` may add a noise of -30 dB, or as much as the student has.
    """
    flipped = functools.cache(lambda: _with_other_ties(student, call, _FLOAT_ERROR if closely else _ROUGH_ERROR))
    in_float = functools.cache(lambda: _in_float(student, call))
    for index, (want, got) in enumerate(zip(expected, actual, strict=True)):
        if want.squeeze().shape != got.squeeze().shape:  # squeeze() drops a batch of one, but a file's ranks are fixed
            return f"output {index} has shape {list(got.shape)} instead of {list(want.shape)}"
        error, size = _energy(want, got.reshape(want.shape)), _energy(want.nan_to_num(0, 0, 0), torch.zeros_like(want))
        floor = max(1e-4, 2 * torch.finfo(got.dtype).eps) ** 2 * size if want.is_floating_point() else 0
        if error <= floor or (rounds_more and _is_slight(want, got.reshape(want.shape), in_float()[index])):
            continue
        if error <= 4 * _energy(want, flipped()[index]):
            continue
        # Among a handful of outputs a single flip is no longer small beside the whole.
        if closely or not error <= (0.5 if want.numel() >= 64 else 8) * _energy(want, in_float()[index]):
            return f"output {index} is off by {error**0.5:.3g} in {size**0.5:.3g}, more than rounding accounts for"
    return None
