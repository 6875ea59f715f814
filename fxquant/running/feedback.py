"""Which outputs of a streaming model are its inputs at the next step, and a run of a model over one sequence."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.errors import ConfigError, DataError, summary
from fxquant.graph.batch_axes import find_batch_axes
from fxquant.graph.calls import BatchAxes, Call
from fxquant.graph.module import Captured
from fxquant.graph.state import isolated, preserved, unwrap
from fxquant.graph.trees import describe, map_tensors, named_tensors, tensors_in, with_tensors
from fxquant.running.arguments import as_call

OutputKey = int | str | tuple[int | str, ...]
"""An index, key or field of the model's result, or several of them that lead into it."""

Step = tuple[Call, dict[str, Tensor]]
"""One call of a model, and what it returned, by name."""


@dataclass(frozen=True)
class Feedback:
    """The user's `state`, as it applies to one model and its example."""

    example: Call
    input_names: list[str]
    """The name of each of the example's arguments, the positional ones first."""
    fed_by: dict[str, list[str]]
    """By the name of a state input, the name of the output that gives each of its tensors."""
    output_names: list[str]
    axes: BatchAxes | None

    @staticmethod
    def of(model: nn.Module, example: Call, state: Mapping[str, OutputKey]) -> "Feedback":
        inputs = _named_arguments(model, example)
        result = example.dry_run(model)
        outputs = named_tensors(result, "output")
        names_by_id = {id(y): name for name, y in outputs.items()}
        fed_by = {}
        for name, key in state.items():
            if not tensors_in(inputs.get(name)):
                tensor_inputs = [each for each, value in inputs.items() if tensors_in(value)]
                raise ConfigError(f"state= names `{name}`, but example_inputs gives tensors for {tensor_inputs}")
            given = _part_of(result, key)
            found, wanted = _layout(given), _layout(inputs[name])
            if found != wanted:
                raise ConfigError(f"the output {key!r} is {found}, and cannot feed `{name}`, which is {wanted}")
            fed_by[name] = [names_by_id[id(y)] for y in tensors_in(given)]
        if not any(tensors_in(value) for name, value in inputs.items() if name not in state):
            raise ConfigError("state= names every input; at least one input must come from the sequences")
        axes = model.batch_axes if isinstance(model, Captured) else find_batch_axes(model, example)
        return Feedback(example, list(inputs), fed_by, list(outputs), axes)

    @property
    def judged_outputs(self) -> list[str]:
        """A state matters only through the other outputs, unless there are none."""
        states = {name for names in self.fed_by.values() for name in names}
        return [name for name in self.output_names if name not in states] or self.output_names

    def states_in(self, call: Call) -> list[Tensor]:
        arguments = self._arguments(call)
        return tensors_in([arguments[name] for name in self.fed_by])

    def run(self, model: nn.Module, sequence: Sequence[Any], number: int) -> list[Step]:
        """Run `model` over the sequence of this number. Each step gets the state that the step before it returned."""
        steps: list[Step] = []
        with isolated(seed=number), preserved(model.modules()), torch.no_grad():
            for index, given in enumerate(sequence):
                try:
                    call = self._later_call(given, index, steps[-1][1]) if steps else self.first_call(given)
                    result = call.on(model)
                except (DataError, RuntimeError, ValueError, IndexError) as error:
                    if isinstance(error, torch.OutOfMemoryError):
                        raise
                    raise DataError(f"step {index} of sequence {number} does not fit: {summary(error)}") from error
                steps.append((call, named_tensors(map_tensors(torch.clone, result), "output")))
        return steps

    def first_call(self, step: Any) -> Call:
        """The state is zero, unless the step is a dict that gives it."""
        missing = [name for name in self.fed_by if not (isinstance(step, Mapping) and name in step)]
        given = self._inputs_in(step, missing, 0)
        like = self._arguments(self._at_batch_size_of(given))
        return self._call({name: map_tensors(torch.zeros_like, like[name]) for name in missing} | given)

    def _later_call(self, step: Any, index: int, outputs: Mapping[str, Tensor]) -> Call:
        like = self._arguments(self.example)
        state = {name: with_tensors(like[name], [outputs[y] for y in fed]) for name, fed in self.fed_by.items()}
        return self._call(self._inputs_in(step, list(state), index) | state)

    def _inputs_in(self, step: Any, without: list[str], index: int) -> dict[str, Any]:
        wanted = {name: value for name, value in self._arguments(self.example).items() if name not in without}
        return as_call(step, Call((), wanted), [], index).kwargs

    def _at_batch_size_of(self, given: dict[str, Any]) -> Call:
        """The example, with as many samples as these inputs have."""
        if self.axes is None:
            return self.example
        own = {id(x) for x in tensors_in(given)}
        tensors = tensors_in(self._call(self._arguments(self.example) | given))
        sizes = [x.shape[axis] for x, axis in zip(tensors, self.axes, strict=True) if id(x) in own and axis is not None]
        return self.example.resized(self.axes, sizes[0]) if sizes else self.example

    def _arguments(self, call: Call) -> dict[str, Any]:
        return dict(zip(self.input_names, (*call.args, *call.kwargs.values()), strict=True))

    def _call(self, arguments: Mapping[str, Any]) -> Call:
        positional = self.input_names[: len(self.example.args)]
        return Call(tuple(arguments[name] for name in positional), {key: arguments[key] for key in self.example.kwargs})


def _named_arguments(model: nn.Module, example: Call) -> dict[str, Any]:
    model = unwrap(model)
    forward = model.python_forward if isinstance(model, Captured) and model.is_opaque else model.forward
    parameters = inspect.signature(forward).parameters.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    names += [f"input{index}" for index in range(len(names), len(example.args))]
    return dict(zip(names, example.args, strict=False)) | example.kwargs


def _part_of(result: Any, key: OutputKey) -> Any:
    """A lone tensor counts as a tuple of one."""
    part: Any = (result,) if isinstance(result, Tensor) else result
    for step in key if isinstance(key, tuple) else (key,):
        try:
            if isinstance(part, Tensor):
                raise IndexError(step)
            part = getattr(part, step) if isinstance(step, str) and not isinstance(part, Mapping) else part[step]
        except (AttributeError, LookupError, TypeError):
            raise ConfigError(f"state= names the output {key!r}, but the model returns {describe(result)}") from None
    return part


def _layout(value: Any) -> str:
    parts = [f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in tensors_in(value)]
    return " and ".join(parts) or "no tensor"
