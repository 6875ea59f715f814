"""Checks a model whose Python selects among its layers' results, as a detector's does.

In such a model, one flipped rounding changes which boxes come out, and an example may show no box at all. So a draft
of the file also returns what each traced graph gave. These extra outputs are the *taps*. The student goes on from the
draft's taps, so that each step is compared alone. Quantized scores are often equal, and then any order of them is
right, so the draft also moves them apart.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fxquant.graph.calls import Call
from fxquant.graph.module import regions
from fxquant.graph.trees import tensors_in, with_tensors

if TYPE_CHECKING:
    import onnx_ir as ir

# The most that is added to a value to break a tie. The offsets must outweigh a runtime's float error.
_LARGEST_OFFSET = 0.01
# Offsets come from a hash of each position. A stride of the golden ratio times the prime scatters neighbours.
_PRIME = 1_000_003
_STRIDE = 618_034
# This share of the rows may differ, since some proposals are still so near in score that they change places.
_SWAPPED_ROWS = 0.02

_DETECTION_KEYS = ("boxes", "labels", "scores")


class IntermediateOutputs:
    """The outputs of the outermost traced graphs inside a model. Without a model, there are no taps."""

    def __init__(self, model: nn.Module | None = None, example: Call | None = None) -> None:
        inputs: list[Tensor] = []
        outputs: list[Tensor] = []

        def record(_: nn.Module, args: Any, result: Any) -> None:
            inputs.extend(tensors_in(args))
            outputs.extend(tensors_in(result))

        if model is not None and example:
            with _hooked(model, record):
                example.dry_run(model)
        self.dtypes = [y.dtype for y in outputs]
        self.names = [f"fxquant_tap_{index}" for index in range(len(outputs))]
        # Ties matter only in floats that go to the model's Python, and not straight into another graph.
        self._breaks_ties = [y.is_floating_point() and not any(y is x for x in inputs) for y in outputs]

    def wrap(self, model: nn.Module, outputs: Sequence[Tensor] = ()) -> nn.Module:
        """A module that returns the result of `model` and its taps. It goes on from the draft's `outputs`, if given."""
        return _Tapped(model, self._breaks_ties, outputs) if self.names else model

    def remove_from(self, draft: "ir.Model") -> None:
        """Turn an ONNX draft into the final model, which has no taps and does not break ties."""
        # Every export imports this file, and only ONNX exports may load ONNX.
        from onnx_ir.convenience import replace_all_uses_with
        from onnx_ir.passes.common import RemoveUnusedNodesPass

        for breaks_ties in reversed(self._breaks_ties):
            value: Any = draft.graph.outputs.pop()
            if breaks_ties:
                while value.producer().op_type != "Add":
                    value = value.producer().inputs[0]
                replace_all_uses_with(value, value.producer().inputs[0], replace_graph_outputs=True)
        RemoveUnusedNodesPass()(draft)


class _Tapped(nn.Module):
    def __init__(self, model: nn.Module, breaks_ties: list[bool], draft_outputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.model = model
        self.breaks_ties = breaks_ties
        self.draft_results = draft_outputs[: -len(breaks_ties)]
        self.draft_taps = draft_outputs[-len(breaks_ties) :]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        taps: list[Tensor] = []

        def tap(x: Tensor) -> Tensor:
            index = len(taps)
            if self.breaks_ties[index]:
                x = _without_ties(x)
            if not self.draft_taps or self.draft_taps[index].shape != x.shape:
                taps.append(x.clone())
                return x
            taps.append(_forgiving_swaps(x, self.draft_taps[index]))
            return self.draft_taps[index].clone()

        def tap_all(module: nn.Module, inputs: Any, output: Any) -> Any:
            return with_tensors(output, [tap(y) for y in tensors_in(output)])

        with _hooked(self.model, tap_all):
            result = self.model(*args, **kwargs)
        if self.draft_results and isinstance(result, list) and all(isinstance(each, dict) for each in result):
            of_draft = with_tensors(result, list(self.draft_results))
            result = [_in_order_of(own, given) for own, given in zip(result, of_draft, strict=True)]
        return result, taps


@contextmanager
def _hooked(model: nn.Module, hook: Callable[[nn.Module, Any, Any], Any]) -> Iterator[None]:
    """Put a forward hook on each traced graph inside `model` that lies in no other such graph."""
    paths = [path for path, _ in regions(model) if path]
    outermost = [path for path in paths if not any(path.startswith(f"{other}.") for other in paths)]
    with ExitStack() as stack:
        for path in outermost:
            stack.enter_context(model.get_submodule(path).register_forward_hook(hook))
        yield


def _without_ties(x: Tensor) -> Tensor:
    """Add a small offset to each value. The offsets are computed in integers, which are the same in any runtime.

    They follow the cube of the position. A softmax sees only differences between neighbours, which would still tie
    with linear or quadratic offsets.
    """
    positions = torch.arange(x.numel()) % _PRIME
    cubes = positions * positions % _PRIME * positions % _PRIME
    hashes = cubes * _STRIDE % _PRIME
    return x + hashes.float().reshape(x.shape) * (_LARGEST_OFFSET / _PRIME)


def _in_order_of(own: dict[str, Tensor], given: dict[str, Tensor]) -> dict[str, Tensor]:
    """One image's `own` detections, in the order of the `given` ones, if the two match one to one.

    Detections whose scores differ only in the last digits may come in either order.
    """
    if not own.keys() >= set(_DETECTION_KEYS) or len(own["boxes"]) != len(given["boxes"]) or not len(own["boxes"]):
        return own
    distances, nearest = torch.cdist(_as_rows(given), _as_rows(own)).min(1)
    # Where the list is cut off, a swap lets another detection in, and that detection has no match.
    unmatched = distances.topk(int(_SWAPPED_ROWS * len(nearest))).indices
    if len(nearest.unique()) < len(nearest) - len(unmatched):
        return own
    return {key: x[nearest].index_copy(0, unmatched, given[key][unmatched].to(x.dtype)) for key, x in own.items()}


def _as_rows(detections: dict[str, Tensor]) -> Tensor:
    return torch.cat([detections[key].double().reshape(len(detections[key]), -1) for key in _DETECTION_KEYS], 1)


def _forgiving_swaps(own: Tensor, given: Tensor) -> Tensor:
    """A copy of `own` in which the few rows that differ most from `given` are taken from `given`."""
    count = int(_SWAPPED_ROWS * len(own)) if own.dim() >= 2 else 0
    if not count:
        return own.clone()
    worst = (own - given).flatten(1).norm(dim=1).topk(count).indices
    return own.index_copy(0, worst, given[worst])
