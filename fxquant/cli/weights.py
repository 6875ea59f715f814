"""Weights as training leaves them."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from fxquant.graph.layers import WEIGHTED

# The keys under which training scripts keep the weights. timm, too, takes its averaged weights first.
_HOLDERS = ("state_dict_ema", "state_dict", "model", "model_state_dict")
_WRAPPERS = ("_orig_mod.", "module.", "_orig_mod.")  # `torch.compile` may lie inside or outside `DataParallel`.


class Checkpoint(NamedTuple):
    state: dict[str, Tensor]
    arguments: dict[str, Any]
    """The arguments of the training script."""


def read_checkpoint(path: Path) -> Checkpoint:
    content: Any
    if path.suffix.lower() == ".safetensors":
        content = safetensors.torch.load_file(path)
    else:
        with torch.serialization.safe_globals([argparse.Namespace]):
            content = torch.load(path, "cpu", weights_only=True)
    checkpoint = Checkpoint(content, {})
    for key in _HOLDERS:
        if isinstance(content.get(key), Mapping):
            checkpoint = Checkpoint(content[key], getattr(content.get("args"), "__dict__", {}))
            break
    for wrapper in _WRAPPERS:
        nn.modules.utils.consume_prefix_in_state_dict_if_present(checkpoint.state, wrapper)
    return checkpoint


def load_fine_tuned(model: nn.Module, state: dict[str, Tensor]) -> None:
    """A head may have another number of classes, and an auxiliary head may be on one side only."""
    _drop_unmatched_auxiliary_heads(model, state)
    for path, layer in model.named_modules():
        weight = state.get(f"{path}.weight")
        if not isinstance(layer, WEIGHTED) or weight is None:
            continue
        if weight.shape[1:] == layer.weight.shape[1:] and len(weight) != len(layer.weight):
            _set_output_count(layer, len(weight))
    model.load_state_dict(state)


def _drop_unmatched_auxiliary_heads(model: nn.Module, state: dict[str, Tensor]) -> None:
    stored = {key.partition(".")[0] for key in state}
    for name, _ in list(model.named_children()):
        if _is_auxiliary(name) and name not in stored:
            setattr(model, name, None)
    for key in list(state):
        name = key.partition(".")[0]
        if _is_auxiliary(name) and hasattr(model, name) and getattr(model, name) is None:
            del state[key]


def _is_auxiliary(name: str) -> bool:
    return name.lower().startswith("aux")


def _set_output_count(layer: nn.Module, count: int) -> None:
    for parameter in layer.parameters(recurse=False):
        parameter.data = parameter.new_empty(count, *parameter.shape[1:])
    setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", count)
