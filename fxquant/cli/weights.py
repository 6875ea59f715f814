"""Weights as training leaves them."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from fxquant.graph.layers import WEIGHTED

_HOLDERS = ("state_dict_ema", "state_dict", "model", "model_state_dict")  # timm, too, takes its averaged weights first


class Checkpoint(NamedTuple):
    state: dict[str, Tensor]
    arguments: dict[str, Any]
    """Of the training script."""


def read_checkpoint(path: Path) -> Checkpoint:
    with torch.serialization.safe_globals([argparse.Namespace]):
        is_safetensors = path.suffix.lower() == ".safetensors"
        content = safetensors.torch.load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    state: Any = next((content[key] for key in _HOLDERS if isinstance(content.get(key), Mapping)), content)
    for wrapper in ("_orig_mod.", "module.", "_orig_mod."):
        nn.modules.utils.consume_prefix_in_state_dict_if_present(state, wrapper)
    return Checkpoint(state, getattr(content.get("args"), "__dict__", {}) if state is not content else {})


def load_fine_tuned(model: nn.Module, state: dict[str, Tensor]) -> None:
    """A head may have another number of classes, and an auxiliary one may be on one side only."""
    stored = {key.partition(".")[0] for key in state}
    for name in [name for name, _ in model.named_children() if name.lower().startswith("aux") and name not in stored]:
        setattr(model, name, None)
    for key in [
        key for key in state if key.lower().startswith("aux") and getattr(model, key.partition(".")[0], 0) is None
    ]:
        del state[key]
    for path, layer in model.named_modules():
        weight = state.get(f"{path}.weight")
        if isinstance(layer, WEIGHTED) and weight is not None and weight.shape[1:] == layer.weight.shape[1:]:
            for own in layer.parameters(recurse=False) if len(weight) != len(layer.weight) else ():
                own.data = own.new_empty(len(weight), *own.shape[1:])
                setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", len(weight))
    model.load_state_dict(state)
