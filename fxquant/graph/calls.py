"""The arguments of one call to a model, and other calls like it."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.errors import DataError, unless_out_of_memory
from fxquant.graph.state import isolated, preserved
from fxquant.graph.trees import map_tensors, tensors_in, with_tensors

BatchAxes = tuple[int | None, ...]
"""For each tensor of a call, the axis that counts samples."""


@dataclass
class Call:
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(example_inputs: Any) -> "Call":
        """Read a tensor, a tuple of positional arguments or a dict of keyword arguments."""
        if isinstance(example_inputs, Call):
            return example_inputs
        if isinstance(example_inputs, Mapping):
            call = Call((), dict(example_inputs))
        elif isinstance(example_inputs, (tuple, list)):
            call = Call(tuple(example_inputs))
        else:
            call = Call((example_inputs,))
        if not tensors_in(call):
            raise DataError(
                f"example_inputs holds no tensor (it is a {type(example_inputs).__name__}): "
                "pass a tensor, a tuple of positional arguments or a dict of keyword arguments"
            )
        return call.copy()

    def copy(self) -> "Call":
        """A call with fresh tensors, since a model may write to its inputs."""
        return map_tensors(lambda tensor: tensor.detach().clone(), self)

    def on(self, function: Any) -> Any:
        """Call `function` with a copy of these arguments."""
        fresh = self.copy()
        return function(*fresh.args, **fresh.kwargs)

    def dry_run(self, module: nn.Module, function: Any = None) -> Any:
        """Run `module`, or a `function` that uses it, with a fixed seed and without changing its state."""
        if function is None and isinstance(module, fx.GraphModule):
            # fx's own __call__ prints a traceback when it fails, even if the error is caught.
            function = functools.partial(nn.Module.__call__, module)
        with isolated(seed=0), preserved(module.modules()), torch.no_grad():
            return map_tensors(torch.clone, self.on(function or module))

    def batch_sizes(self, axes: BatchAxes) -> list[int]:
        return [x.shape[axis] for x, axis in zip(tensors_in(self), axes, strict=True) if axis is not None]

    def batch_size(self, axes: BatchAxes) -> int:
        return self.batch_sizes(axes)[0]

    def rows(self, axes: BatchAxes, indices: Tensor) -> "Call":
        """The samples at `indices`."""
        pairs = zip(tensors_in(self), axes, strict=True)
        picked = [x if axis is None else x.index_select(axis, indices.to(x.device)) for x, axis in pairs]
        return with_tensors(self, picked)

    def first(self, axes: BatchAxes, count: int) -> "Call":
        """The first `count` samples, or all if there are fewer, in the same memory format."""
        pairs = zip(tensors_in(self), axes, strict=True)
        picked = [x if axis is None else x.narrow(axis, 0, min(count, x.shape[axis])).clone() for x, axis in pairs]
        return with_tensors(self, picked)

    def resized(self, axes: BatchAxes, size: int) -> "Call":
        """A batch of `size` samples, which repeat if there are too few."""
        return self.rows(axes, torch.arange(size) % self.batch_size(axes))

    def perturbed(self, sign: float = 1.0) -> "Call":
        """A call with other float values of the same magnitude."""

        def perturb(x: Tensor) -> Tensor:
            if not x.is_floating_point():
                return x
            if not x.any():
                return torch.rand_like(x) * sign
            return x * (torch.rand_like(x) + 0.5) * sign

        return map_tensors(perturb, self)

    def is_accepted_by(self, model: nn.Module) -> bool:
        with unless_out_of_memory():
            self.dry_run(model)
            return True
        return False
