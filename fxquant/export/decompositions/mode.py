"""The tables of decompositions, and the mode that applies them while an exporter runs the model."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxquant.graph.branches import conditions_as
from fxquant.graph.trees import tensors_in, with_tensors
from fxquant.internals.patching import holding

Table = dict[Any, Callable[..., Any]]
_FOR_EVERY_FORMAT: Table = {}
ONNX_DECOMPOSITIONS: Table = {}
"""Both ONNX exporters add these. torch's own formats keep these functions, and so are exact."""
_CONDITIONS: ContextVar[list[Tensor]] = ContextVar("conditions")


def decomposes(*functions: Any, table: Table = _FOR_EVERY_FORMAT) -> Callable[[Any], Any]:
    """A decorator that registers the decomposition of these functions."""

    def register(decomposition: Any) -> Any:
        table.update(dict.fromkeys(functions, decomposition))
        return decomposition

    return register


decomposes_for_onnx = functools.partial(decomposes, table=ONNX_DECOMPOSITIONS)


def require(holds: Any) -> None:
    """Make the file raise an error unless this condition on dynamic sizes holds."""
    _CONDITIONS.get().append(torch.scalar_tensor(holds, dtype=torch.bool))


@contextmanager
def collecting(conditions: list[Tensor]) -> Iterator[None]:
    """Inside, `require` adds to this list."""
    with holding(_CONDITIONS, conditions):
        yield


class Decompositions(TorchFunctionMode):
    """Decomposes each call that `table` lists, in graphs and in the model's own Python. A subclass may list more."""

    def __init__(self) -> None:
        super().__init__()
        self.table = dict(_FOR_EVERY_FORMAT)

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self.table:
            result = self.table[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        return func(*args, **kwargs)

    @classmethod
    def prepare(cls, lowered: nn.Module) -> None:
        """A subclass may replace modules of the lowered copy here, before an exporter first runs it."""

    @classmethod
    @contextmanager
    def applied(cls, model: nn.Module) -> Iterator[Any]:
        """Inside, the decompositions apply to `model`."""
        with cls() as mode, conditions_as(mode._cond):
            yield mode

    def _cond(self, predicate: Any, if_true: Any, if_false: Any, operands: Any = ()) -> Any:
        true_result = if_true(*operands)
        false_result = if_false(*operands)
        holds = predicate if isinstance(predicate, Tensor) else torch.scalar_tensor(predicate, dtype=torch.bool)
        chosen = self.choose(holds.reshape(()).bool(), tensors_in(true_result), tensors_in(false_result))
        return with_tensors(true_result, chosen)

    def choose(self, holds: Tensor, if_true: list[Tensor], if_false: list[Tensor]) -> list[Tensor]:
        """The result of a `torch.cond`, from the results of both its branches."""
        return [torch.where(holds, *pair) for pair in zip(if_true, if_false, strict=True)]
