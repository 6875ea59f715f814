"""Checks a written file against the student."""

from collections.abc import Callable

import torch
from torch import Tensor

from fxquant.graph.calls import Call
from fxquant.graph.module import Captured
from fxquant.graph.state import isolated, preserved
from fxquant.graph.trees import difference, tensors_in
from fxquant.nn import ActivationQuantizer, quantizers_off


def remembers_calls(student: Captured, example: Call) -> bool:
    """Whether the same input gives another result the second time, for a reason other than chance."""
    results = []
    with preserved(student.modules()), torch.no_grad():
        for _ in range(2):
            with isolated(seed=0):
                results.append([y.clone() for y in tensors_in(example.on(student))])
    return difference(results[0], results[1]) is not None


def _energy(expected: Tensor, actual: Tensor) -> float:
    if expected.shape != actual.shape:
        return float("inf")
    if not expected.is_floating_point():
        return float((expected != actual).sum())
    same = (expected == actual) | (expected.isnan() & actual.isnan())
    return float(
        (expected.double() - actual.double()).where(~same, 0).square().sum().nan_to_num(float("inf"), float("inf"))
    )


def _with_other_ties(student: Captured, call: Call) -> list[Tensor]:
    """The student's outputs when values near a tie round the other way, as they may in any runtime."""

    def nudge(_: torch.nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0] * (1 + 2e-4 * torch.randn_like(inputs[0]))

    quantizers = [module for module in student.modules() if isinstance(module, ActivationQuantizer)]
    with isolated(seed=1), preserved(student.modules()), torch.no_grad():
        for quantizer in quantizers:
            quantizer.register_forward_pre_hook(nudge)
        return tensors_in(call.on(student))


def mismatch(student: Captured, call: Call, run_file: Callable[[list[Tensor]], list[Tensor]]) -> str | None:
    """Why the file's outputs are not the student's, or None.

    One rounding that falls the other way changes others in the next layer, so the two are never equal. The file must be
    clearly nearer to the student than the student is to float, or no farther than such flips are seen to carry.
    """
    expected, actual = tensors_in(call.rehearse(student)), run_file(tensors_in(call))
    with quantizers_off(student):
        in_float = tensors_in(call.rehearse(student))
    flipped = _with_other_ties(student, call)
    for index, (want, got, exact, other) in enumerate(zip(expected, actual, in_float, flipped, strict=True)):
        if want.squeeze().shape != got.squeeze().shape:  # squeeze() drops a batch of one, but a file's ranks are fixed
            return f"output {index} has shape {list(got.shape)} instead of {list(want.shape)}"
        error, quantization = _energy(want, got.reshape(want.shape)), _energy(want, exact)
        is_float = want.is_floating_point()
        floor = (
            max(1e-4, 2 * torch.finfo(got.dtype).eps) ** 2 * _energy(want.nan_to_num(0, 0, 0), torch.zeros_like(want))
            if is_float
            else 0
        )
        # Among a handful of outputs a single flip is no longer small beside the whole.
        share = 0.5 if want.numel() >= 64 else 8.0
        if not error <= max(share * quantization, 4 * _energy(want, other), floor):
            return f"output {index} is off by {error**0.5:.3g}, where quantization accounts for {quantization**0.5:.3g}"
    return None
