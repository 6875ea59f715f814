"""Switching between train and eval mode. A wrapper, such as Ultralytics' `YOLO`, may use `train` for a training run."""

import inspect
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from fxquant.graph.state import AnyModule


def set_mode(model: AnyModule, training: bool) -> AnyModule:
    """As `model.train(training)`, but the only overrides that run are those that switch the mode."""
    with only_switching(model):
        model.train(training)
    return model


@contextmanager
def only_switching(model: nn.Module) -> Iterator[None]:
    """Inside, each `train` that has another job is torch's own, also for a parent that calls it on its children."""
    with ExitStack() as stack:
        for module in model.modules():
            if not switches_mode(module.train):
                fields = vars(module)
                if "train" in fields:
                    stack.callback(fields.update, train=fields["train"])
                else:
                    stack.callback(fields.pop, "train")
                fields["train"] = types.MethodType(nn.Module.train, module)
        yield


def switches_mode(train: Callable[..., Any]) -> bool:
    """Whether the method `train` switches the mode, as an override that keeps some norms frozen does."""
    if getattr(train, "__func__", train) is nn.Module.train:
        return True
    if not callable(train):
        return False
    parameters = [each for each in inspect.signature(train).parameters.values() if each.name != "self"]
    if not parameters:
        return False
    first = parameters[0]
    if first.name == "mode":
        return first.default is first.empty or isinstance(first.default, bool)
    # Under another name the flag could mean anything, so the method must also hand on to its base class.
    takes_flag = first.default is True or first.annotation in (bool, "bool") or first.kind is first.VAR_POSITIONAL
    code = getattr(inspect.unwrap(train), "__code__", None)
    names = code.co_names if code else ()
    return takes_flag and "train" in names and ("super" in names or "Module" in names)
