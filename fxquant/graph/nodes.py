"""What a captured graph calls besides torch's own operators."""

import json
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.node import has_side_effect

from fxquant.errors import GuardError
from fxquant.graph.trees import Place, describe, map_places, parts_of, tensors_in, with_tensors
from fxquant.graph.unread import Unread
from fxquant.internals.torch import impure_module


class Leaf(nn.Module):
    """Subclass this in place of `nn.Module`, and capture records your module as one node without tracing into it."""


class Wrapper(nn.Module):
    """A module that also has the attributes of its child `wraps`, such as `weight`, since a parent may read them."""

    wraps: str

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == self.wraps:
                raise
            return getattr(getattr(self, self.wraps), name)


BROKEN_GUARDS: ContextVar[list[str] | None] = ContextVar("broken_guards", default=None)
"""While this is a list, a guard that is broken adds its message to it, and lets the call go on."""


def _traced_call(function: Callable[..., Any], proxy: fx.Proxy, *rest: Any) -> Any:
    """Keeps a call as one node when torch.fx traces a plain GraphModule that was made of a captured graph."""
    return proxy.tracer.create_proxy("call_function", function, (proxy, *rest), {})


def guard(holds: bool, message: str) -> None:
    if isinstance(holds, fx.Proxy):
        _traced_call(guard, holds, message)
    elif not holds:
        broken = BROKEN_GUARDS.get()
        if broken is None:
            raise GuardError(message)
        broken.append(message)


def guard_eval_mode(training: bool, message: str) -> None:
    guard(not training, message)


def unpack(value: Any, expected: str, name: str, unread: str = "[]") -> list[Tensor]:
    """The tensors in `value`, once it is seen to have the structure, ranks and literals that were traced.

    `unread` lists, in JSON, the places where only the type counts.
    """
    if isinstance(value, fx.Proxy):
        return _traced_call(unpack, value, expected, name, unread)
    if unread != "[]":
        value = map_places(Unread, value, [tuple(place) for place in json.loads(unread)])
    found = describe(value)
    guard(found == expected, f"{name} is {found}, but the graph was captured for {expected}; capture it again")
    return tensors_in(value)


def part_of(value: Any, place: Place) -> Any:
    """What the model hands on from an argument. The graph reads it from each call, and so need not hold it."""
    if isinstance(value, fx.Proxy):
        return _traced_call(part_of, value, place)
    for index in place:
        value = list((parts_of(value) or {}).values())[index]
    return value


def by_mode(training: bool, in_training: Any, in_eval: Any) -> Any:
    return in_training if training else in_eval


def when_training(training: bool, method: str, state: Tensor, *args: Any) -> None:
    """Bookkeeping that only train mode does, such as counting batches."""
    if training:
        getattr(state, method)(*args)


def run_python(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The one operation in the graph of a model that is opaque as a whole."""
    return forward(*args, **kwargs)


SIDE_EFFECTS = (guard, guard_eval_mode, unpack, when_training, run_python)
for _function in SIDE_EFFECTS:
    has_side_effect(_function)  # type: ignore[arg-type]


class Assemble(Leaf):
    """Puts tensors into a result of the model's own type: a named tuple, a dataclass, a `ModelOutput`."""

    def __init__(self, template: Any) -> None:
        super().__init__()
        self.template = (template,)

    def forward(self, *values: Any) -> Any:
        return with_tensors(self.template[0], values)


@impure_module
class Observer(Leaf):
    """A forward hook that only watches. It sees what it saw in the model.

    `place` says whether it ran `"before"` or `"after"` its module, and as which of those hooks.
    """

    def __init__(self, hook: Callable[..., None], module: nn.Module, place: tuple[str, int]) -> None:
        super().__init__()
        self.place = place
        self.watch = (hook, module)  # In a tuple, the module is not registered a second time.

    def forward(self, *arguments: Any) -> None:
        hook, module = self.watch
        guard(
            hook(module, *arguments) is None,
            "a forward hook changes values for this input, but changed none for the example; "
            "capture the model with an example like this input",
        )


class FrozenBatchNorm(Leaf):
    """BatchNorm of any rank that uses its running statistics in both modes."""

    running_mean: Tensor
    running_var: Tensor
    weight: Tensor | None
    bias: Tensor | None

    def __init__(self, mean: Tensor, var: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> None:
        super().__init__()
        self.eps = eps
        for name, value in {"running_mean": mean, "running_var": var, "weight": weight, "bias": bias}.items():
            if isinstance(value, nn.Parameter):
                self.register_parameter(name, value)
            else:
                self.register_buffer(name, value)

    @property
    def num_features(self) -> int:
        """As in torch's BatchNorms, since a user's rule gets this module in their place."""
        return len(self.running_mean)

    def forward(self, x: Tensor) -> Tensor:
        return torch.nn.functional.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
        )
