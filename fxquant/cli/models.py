"""A model by name, with its own preprocessing."""

import argparse
import importlib.util
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torchvision
from PIL import Image
from torch import Tensor, nn
from torchvision import transforms

from fxquant.errors import ConfigError, ModelError, summary

Prepare = Callable[[Image.Image], Tensor]


def load_model(options: argparse.Namespace) -> tuple[nn.Module, Prepare]:
    source, _, name = (
        options.model.rpartition(":") if not options.model.startswith("timm:") else options.model.partition(":")
    )
    try:
        loader = {"": _from_timm, "timm": _from_timm, "torchvision": _from_torchvision}.get(source)
        model, prepare = loader(name, options.weights is None) if loader else _from_function(source, name)
        if options.weights not in (None, "random"):
            model.load_state_dict(_read_weights(Path(options.weights).expanduser()))
    except Exception as error:
        details = " ".join(str(error).split())[:300] if isinstance(error, RuntimeError) else summary(error)
        raise ModelError(f"cannot load `{options.model}`: {details}") from error
    if options.size:
        prepare = _plain_preprocessing(options.size, options.mean, options.std)
    if prepare is None:
        raise ConfigError(
            f"`{options.model}` brings no preprocessing: return (model, transform) from it, "
            "or give --size, --mean and --std"
        )
    return model.eval(), prepare


def _read_weights(path: Path) -> Any:
    is_safetensors = path.suffix == ".safetensors"
    state: Any = safetensors.torch.load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    state = state.get("state_dict", state)
    nn.modules.utils.consume_prefix_in_state_dict_if_present(state, "module.")
    return state


def _from_timm(name: str, pretrained: bool) -> tuple[nn.Module, Prepare | None]:
    if importlib.util.find_spec("timm") is None:
        raise ModelError("timm is not installed; install fxquant with its `timm` extra")
    import timm

    model = timm.create_model(name, pretrained=pretrained)
    return model, _timm_preprocessing(model)


def _timm_preprocessing(model: nn.Module) -> Prepare:
    from timm import data

    config = data.resolve_model_data_config(model)
    prepare: Any = data.create_transform(**config)
    return transforms.Compose([transforms.Grayscale(), prepare]) if config["input_size"][0] == 1 else prepare


def _from_torchvision(name: str, pretrained: bool) -> tuple[nn.Module, Prepare | None]:
    architecture, _, version = name.partition(".")
    weights = torchvision.models.get_model_weights(architecture)[version or "DEFAULT"]
    return torchvision.models.get_model(architecture, weights=weights if pretrained else None), weights.transforms()


def _from_function(source: str, name: str) -> tuple[nn.Module, Prepare | None]:
    is_file = source.endswith(".py")
    sys.path.insert(0, str(Path(source).parent if is_file else Path.cwd()))
    made = pkgutil.resolve_name(f"{Path(source).stem if is_file else source}:{name}")()
    model, prepare = made if isinstance(made, tuple) else (made, None)
    if not isinstance(model, nn.Module):
        raise ModelError(f"it returned a {type(model).__name__}, not a model or (model, transform)")
    return model, prepare or (_timm_preprocessing(model) if hasattr(model, "pretrained_cfg") else None)


def _plain_preprocessing(size: int, mean: list[float], std: list[float]) -> Prepare:
    if len(mean) != len(std) or len(mean) not in (1, 3):
        raise ConfigError("--mean and --std must both have three numbers, or one for a model that takes grey images")
    colour = [transforms.Grayscale()] if len(mean) == 1 else []
    steps = [
        transforms.Resize(size),
        transforms.CenterCrop(size),
        transforms.ToTensor(),
        transforms.Normalize(mean, std),
    ]
    return transforms.Compose([*colour, *steps])
