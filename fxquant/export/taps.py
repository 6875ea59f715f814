"""Checks a model whose Python selects among its layers' results, as a detector's does.

There one rounding that falls otherwise changes which boxes come out, and an example may show no box at all. So a draft
of the file also returns what each graph gave. The student goes on from those values, and each step is compared alone.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.export.forms import Forms
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured, regions
from fxquant.graph.trees import tensors_in, with_tensors


class _TiesByIndex(Forms):
    """Quantized scores are often equal. torch leaves their order open, and ONNX takes the earlier one first."""

    def __init__(self) -> None:
        super().__init__()
        self.table = {torch.topk: self._topk, Tensor.topk: self._topk}

    @staticmethod
    def _topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
        ordered = input.sort(stable=True, dim=dim, descending=largest)
        return torch.return_types.topk((ordered.values.narrow(dim, 0, k), ordered.indices.narrow(dim, 0, k)))


class _Tapped(nn.Module):
    def __init__(self, model: Captured, given: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.model, self.given = model, given

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        taps: list[Tensor] = []

        def tap(_: nn.Module, __: Any, result: Any) -> Any:
            own = tensors_in(result)
            given = self.given[len(taps) : len(taps) + len(own)]
            taps.extend(x.clone() for x in own)
            fits = [x.shape for x in given] == [x.shape for x in own] if given else False
            return with_tensors(result, [x.clone() for x in given]) if fits else result

        paths = [path for path, _ in regions(self.model) if path]
        outermost = [path for path in paths if not any(path.startswith(f"{other}.") for other in paths)]
        hooks = [self.model.get_submodule(path).register_forward_hook(tap) for path in outermost]
        try:
            if torch.jit.is_tracing():
                return self.model(*args, **kwargs), taps
            with _TiesByIndex():
                return self.model(*args, **kwargs), taps
        finally:
            for hook in hooks:
                hook.remove()


class Taps:
    """With no model, there are none."""

    def __init__(self, model: Captured | None = None, example: Call | None = None) -> None:
        found = example.dry_run(_Tapped(model))[1] if model and example else []
        self.dtypes = [x.dtype for x in found]
        self.names = [f"fxquant_tap_{index}" for index in range(len(found))]

    def around(self, model: Captured, outputs: Sequence[Tensor] = ()) -> nn.Module:
        """`model`, also returning its taps. Given the `outputs` of the draft, it goes on from those."""
        return _Tapped(model, outputs[-len(self.names) :]) if self.names else model
