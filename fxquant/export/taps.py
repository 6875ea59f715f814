"""Checks a model whose Python selects among its layers' results, as a detector's does.

There one rounding that falls otherwise changes which boxes come out, and an example may show no box at all. So a draft
of the file also returns what each graph gave. The student goes on from those values, and each step is compared alone.
Quantized scores are often equal, and any order of them is right, so the draft also moves them apart.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor, nn

from fxquant.graph.calls import Call
from fxquant.graph.module import Captured, regions
from fxquant.graph.trees import tensors_in, with_tensors

_SPREAD = 0.01
_PRIME, _STRIDE = 1_000_003, 618_034
_SWAPPED_ROWS = 0.02


@contextmanager
def _hooked(model: Captured, hook: Any) -> Iterator[None]:
    paths = [path for path, _ in regions(model) if path]
    with ExitStack() as stack:
        for path in (path for path in paths if not any(path.startswith(f"{other}.") for other in paths)):
            stack.enter_context(model.get_submodule(path).register_forward_hook(hook))
        yield


def _without_ties(x: Tensor) -> Tensor:
    """By cubes: a softmax sees only differences of neighbours, which even steps or squares would leave tied."""
    places = torch.arange(x.numel()) % _PRIME
    places = places * places % _PRIME * places % _PRIME * _STRIDE % _PRIME  # integers are the same in any runtime
    return x + places.float().reshape(x.shape) * (_SPREAD / _PRIME)


class _Tapped(nn.Module):
    def __init__(self, model: Captured, are_last: list[bool], outputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.model, self.are_last = model, are_last
        self.results, self.given = outputs[: -len(are_last)], outputs[-len(are_last) :]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        taps: list[Tensor] = []

        def tap(x: Tensor) -> Tensor:
            x = _without_ties(x) if self.are_last[len(taps)] else x
            given = self.given[len(taps)] if self.given else None
            taps.append(x.clone() if given is None or given.shape != x.shape else _but_for_swaps(x, given))
            return x if given is None or given.shape != x.shape else given.clone()

        with _hooked(self.model, lambda _, __, y: with_tensors(y, list(map(tap, tensors_in(y))))):
            result = self.model(*args, **kwargs)
        if self.results and isinstance(result, list) and all(isinstance(each, dict) for each in result):
            found = with_tensors(result, list(self.results))
            result = [_in_order_of(*pair) for pair in zip(result, found, strict=True)]
        return result, taps


def _in_order_of(own: dict[str, Tensor], given: dict[str, Tensor]) -> dict[str, Tensor]:
    """One picture's detections. Those whose scores differ in the last digits may come in either order."""
    keys = ("boxes", "labels", "scores")
    if not own.keys() >= {*keys} or len(own["boxes"]) != len(given["boxes"]) or not len(own["boxes"]):
        return own
    wanted, at_hand = (
        torch.cat([side[key].double().reshape(len(side[key]), -1) for key in keys], 1) for side in (given, own)
    )
    distances, nearest = torch.cdist(wanted, at_hand).min(1)
    strays = distances.topk(int(_SWAPPED_ROWS * len(nearest))).indices  # at the end of the list, others come in
    if len(nearest.unique()) < len(nearest) - len(strays):
        return own
    return {key: x[nearest].index_copy(0, strays, given[key][strays].to(x.dtype)) for key, x in own.items()}


def _but_for_swaps(own: Tensor, given: Tensor) -> Tensor:
    """Of many proposals, a few are so near in score that they change places."""
    if own.dim() < 2 or not (count := int(_SWAPPED_ROWS * len(own))):
        return own.clone()
    worst = (own - given).flatten(1).norm(dim=1).topk(count).indices
    return own.index_copy(0, worst, given[worst])


class Taps:
    """With no model, there are none."""

    def __init__(self, model: Captured | None = None, example: Call | None = None) -> None:
        results: list[Tensor] = []
        read: list[Tensor] = []
        if model is not None and example:
            with _hooked(model, lambda _, x, y: read.extend(tensors_in(x)) or results.extend(tensors_in(y))):  # type: ignore[func-returns-value]
                example.dry_run(model)
        self.dtypes = [y.dtype for y in results]
        self.names = [f"fxquant_tap_{index}" for index in range(len(results))]
        self._are_last = [y.is_floating_point() and not any(y is x for x in read) for y in results]

    def around(self, model: Captured, outputs: Sequence[Tensor] = ()) -> nn.Module:
        """`model`, also returning its taps. Given the `outputs` of the draft, it goes on from those."""
        return _Tapped(model, self._are_last, outputs) if self.names else model

    def remove_from(self, draft: ir.Model) -> None:
        for is_last in reversed(self._are_last):
            value: Any = draft.graph.outputs.pop()
            while is_last and value.producer().op_type != "Add":
                value = value.producer().inputs[0]
            if is_last:
                ir.convenience.replace_all_uses_with(value, value.producer().inputs[0], replace_graph_outputs=True)
        RemoveUnusedNodesPass()(draft)
