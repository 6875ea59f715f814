"""Knows Ultralytics' classes by their names, and finds the model inside its `YOLO`."""

from typing import Any

from torch import nn

from fxquant.errors import ModelError


def is_instance(value: Any, module: str, name: str) -> bool:
    """Whether the class `ultralytics.MODULE.NAME` is that of `value`, or one of its bases."""
    return any((cls.__module__, cls.__name__) == (f"ultralytics.{module}", name) for cls in type(value).__mro__)


def without_wrapper(model: Any) -> Any:
    """Calling a `YOLO` reads pictures and draws boxes, and its `model` computes. Anything else is returned as it is."""
    if not is_instance(model, "engine.model", "Model"):
        return model
    if not isinstance(model.model, nn.Module):
        raise ModelError(f"this {type(model).__name__} holds an exported file, and no torch model; load it from a .pt")
    return model.model
