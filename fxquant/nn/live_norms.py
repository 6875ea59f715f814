"""The switch that makes a student's BatchNorms normalize by each batch in train mode, although they are folded in."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from fxquant.errors import ModelError
from fxquant.graph.calls import Call
from fxquant.graph.state import require_module
from fxquant.nn.layer import QuantLayer

_REMEMBERED_BATCHES = 16  # The final statistics come from so many batches, of which copies stay in memory.


def live_norms(student: nn.Module, live: bool = True) -> "_Switched":
    """Make the BatchNorms that are folded into a student's layers use each batch's statistics in train mode.

    By default their statistics are frozen. Each weight that training moves to another integer shifts a channel's
    mean, and frozen statistics pass that shift on to all later layers. Layers that you froze are not switched.
    The student keeps its parameters, and can be copied, averaged, saved and exported at any step.

    In a `with` statement, the switch holds only inside, and the statistics are measured again on the last batches at
    the end.

    Args:
        student: the quantized model, which is changed in place.
        live: False freezes the statistics again.
    """
    require_module(student)
    layers = [module for module in student.modules() if isinstance(module, QuantLayer) and module.can_go_live]
    if live and not layers:
        raise ModelError(
            "no quantized layer has a frozen BatchNorm and per-channel weight scales that can take any value, "
            "so live_norms has nothing to switch; train without live_norms"
        )
    switched = _Switched(student, layers)
    for layer in layers:
        layer.is_live = live and not layer.is_frozen
        layer.weight_quantizer.never_writes_buffers = False  # A live layer lets its bias corrections fade.
    return switched


class _LatestCalls:
    """A hook that remembers the last batches of train mode. The hook of a copy of the student remembers none."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.calls: list[Call] = []  # A dry run puts a hook's lists back as they were, but not a deque.

    def __call__(self, student: nn.Module, args: Any, kwargs: Any) -> None:
        if student.training and self._count:
            self.calls.append(Call(args, kwargs).copy())
            del self.calls[: -self._count]

    def __reduce__(self) -> tuple[Any, ...]:
        return _LatestCalls, (0,)


class _Switched:
    """The context that takes a switch back."""

    def __init__(self, student: nn.Module, layers: list[QuantLayer]) -> None:
        self._student = student
        self._before = {layer: layer.is_live for layer in layers}
        self._latest = _LatestCalls(_REMEMBERED_BATCHES)

    def __enter__(self) -> nn.Module:
        self._hook = self._student.register_forward_pre_hook(self._latest, with_kwargs=True)
        return self._student

    def __exit__(self, error_type: type | None, *_: Any) -> None:
        self._hook.remove()
        try:
            if error_type is None:
                _measure_again(self._student, [layer for layer in self._before if layer.is_live], self._latest.calls)
        finally:
            self._latest.calls.clear()
            for layer, was_live in self._before.items():
                layer.is_live = was_live


@torch.no_grad()
def _measure_again(student: nn.Module, layers: list[Any], calls: Iterable[Call]) -> None:
    """Codes flip up to the last step however low the rate, so a running mean belongs to other weights."""
    # In a student that is in train mode, a norm in eval mode is one that the user has frozen.
    norms = [layer.norm for layer in layers if layer.norm.training or not student.training]
    with ExitStack() as stack:
        for module in student.modules():
            stack.callback(setattr, module, "training", module.training)
        student.eval()
        for norm in norms:
            stack.callback(setattr, norm, "momentum", norm.momentum)
            norm.train()
        for count, call in enumerate(calls if norms else (), 1):
            for norm in norms:
                norm.momentum = 1 / count  # The running statistics then are the plain mean over the calls.
            call.on(student)
