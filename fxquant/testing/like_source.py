"""Turns the steps of a `like` pattern back into source code."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.graph import magic_methods

from fxquant.graph.ops import Op
from fxquant.patterns.example import ExampleStep, ExampleValue
from fxquant.patterns.sizes import SHAPE, SIZE, Size
from fxquant.patterns.spelling import arguments_of

NameOf = Callable[[ExampleStep | ExampleValue], str]
"""Gives the variable that holds a tensor of the example."""


def operands_of(step: ExampleStep) -> dict[Any, Any]:
    """The tensors that a step takes, and the number in `x * 0.5`, by name. The input comes first."""
    operands = {}
    for name in sorted(step.arguments, key=lambda name: name != "input"):
        argument = step.arguments[name]
        is_number = name in ("input", "other") and isinstance(argument, (int, float))
        if is_number or isinstance(argument, (ExampleStep, ExampleValue)):
            operands[name] = argument
    return operands


def has_settings_of(op: Op, step: ExampleStep) -> bool:
    """Whether `op` has the step's other arguments, such as its axis or its slope."""
    wanted = {name: each for name, each in step.arguments.items() if name not in operands_of(step)}
    given = {name: each for name, each in arguments_of(op, step.operation).items() if not isinstance(each, fx.Node)}
    return wanted == given


def text_of(argument: Any, name_of: NameOf) -> str:
    if isinstance(argument, (ExampleStep, ExampleValue)):
        return name_of(argument)
    if isinstance(argument, (tuple, list)):
        return f"({''.join(text_of(item, name_of) + ', ' for item in argument)})"
    if isinstance(argument, slice):
        return "slice" + text_of((argument.start, argument.stop, argument.step), name_of)
    if isinstance(argument, Size):
        operation = getattr(argument.operation, "__name__", argument.operation)
        form = ({SHAPE: "{}.shape", SIZE: "{}.shape[{}]"} | magic_methods).get(operation, f"{{}}.{operation}()")
        return f"({form.format(*(text_of(item, name_of) for item in argument.arguments))})"
    if type(argument) is object:  # It stands for any dtype that the example reads from a tensor.
        return "x.dtype"
    if isinstance(argument, float) and not math.isfinite(argument):
        return f"float('{argument}')"
    return repr(argument)


@functools.cache
def call_forms(operation: Any) -> list[str]:
    """The ways to call `operation`, with a `{}` for the input and another for the rest. A module of a user has none."""
    if operation == "getitem":
        return ["{}[{}]"]
    forms = []
    for namespace, form in ((Tensor, "{{}}.{}({{}})"), (F, "F.{}({{}}, {{}})"), (torch, "torch.{}({{}}, {{}})")):
        names = [name for name in dir(namespace) if name == name.strip("_") and name.replace("_", "") == operation]
        forms += [form.format(name) for name in names]
    return forms


def calls_of(step: ExampleStep, name_of: NameOf) -> list[str]:
    """Expressions that may compute the step. Its arguments may not have torch's names, so not all of them run."""
    texts = {name: text_of(argument, name_of) for name, argument in step.arguments.items()}
    first = texts.pop("input", "")
    positional = [text for name, text in texts.items() if isinstance(name, int)]
    named = [f"{name}={text}" for name, text in texts.items() if isinstance(name, str)]
    rests = [", ".join(positional + named), ", ".join(texts.values())]
    return [form.format(first, rest) for rest in rests for form in call_forms(step.operation)]
