"""The table of forms, and what applies it."""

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

Table = dict[Any, Callable[..., Any]]
_FORMS: Table = {}
ONNX_FORMS: Table = {}
"""What both ONNX exporters add. torch's own formats keep these functions, and so are exact."""
_CONDITIONS: ContextVar[list[Tensor]] = ContextVar("conditions")


def form_of(*functions: Any, table: Table = _FORMS) -> Callable[[Any], Any]:
    def register(form: Any) -> Any:
        table.update(dict.fromkeys(functions, form))
        return form

    return register


onnx_form_of = functools.partial(form_of, table=ONNX_FORMS)


def require(holds: Any) -> None:
    """Make the file raise an error unless this condition on dynamic sizes holds."""
    _CONDITIONS.get().append(torch.scalar_tensor(holds, dtype=torch.bool))


@contextmanager
def collecting(conditions: list[Tensor]) -> Iterator[None]:
    """For the time in which `require` adds to this list."""
    token = _CONDITIONS.set(conditions)
    try:
        yield
    finally:
        _CONDITIONS.reset(token)


class Forms(TorchFunctionMode):
    """Swaps each call for its form, in graphs and in the model's own Python alike. A file format may add more."""

    def __init__(self) -> None:
        super().__init__()
        self.table = dict(_FORMS)

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.table[func](*args, **kwargs or {}) if func in self.table else NotImplemented
        return func(*args, **kwargs or {}) if result is NotImplemented else result

    @classmethod
    @contextmanager
    def applied(cls, model: nn.Module) -> Iterator[Any]:
        """For the time in which an exporter runs `model`."""
        with cls() as forms, conditions_as(forms._cond):
            yield forms

    def _cond(self, predicate: Any, if_true: Any, if_false: Any, operands: Any = ()) -> Any:
        sides = [branch(*operands) for branch in (if_true, if_false)]
        holds = predicate if isinstance(predicate, Tensor) else torch.scalar_tensor(predicate, dtype=torch.bool)
        return with_tensors(sides[0], self.choose(holds.reshape(()).bool(), *map(tensors_in, sides)))

    def choose(self, holds: Tensor, if_true: list[Tensor], if_false: list[Tensor]) -> list[Tensor]:
        """The result of a `torch.cond`, from those of both its branches."""
        return [torch.where(holds, *pair) for pair in zip(if_true, if_false, strict=True)]
