"""A model by name, with its own preprocessing."""

import argparse
import importlib.util
import pkgutil
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torchvision
from PIL import Image
from torch import nn
from torchvision import transforms

from fxquant.cli import yolo
from fxquant.cli.preparation import Prepare, ResizeAndCentreCrop, preprocessing_of
from fxquant.cli.weights import load_fine_tuned, read_checkpoint
from fxquant.errors import ConfigError, ModelError, summary
from fxquant.graph.state import WHY_NOT_ONNX, is_onnx, unwrap
from fxquant.graph.train_mode import set_mode
from fxquant.integrations.ultralytics.models import only_predicting, task_of
from fxquant.internals.patching import patched
from fxquant.tracing.programs import as_module, input_shapes

Size = tuple[int, int]

_IMAGENET_MEAN = [0.485, 0.456, 0.406]
_IMAGENET_STD = [0.229, 0.224, 0.225]
_MAX_ERROR_LENGTH = 300  # torch's error for a wrong checkpoint lists every key, and the first few show the cause.


def load_model(options: argparse.Namespace, size_of_file: Size | None = None) -> tuple[nn.Module, Prepare]:
    if is_onnx(options.model):
        raise ModelError(WHY_NOT_ONNX)
    if options.model.endswith(".pt2"):
        return _from_program(options, size_of_file)
    source, name = source_and_name(options.model)
    if not source and name.endswith(".pt"):
        raise ConfigError(f"name a YOLO as {yolo.SOURCE}:{name}, and give the weights of another model with --weights")
    if options.weights == "random" and source not in ("", "timm", "torchvision"):
        raise ConfigError(f"--weights random is for timm and torchvision; `{options.model}` makes its own weights")
    try:
        stored = None if options.weights in (None, "random") else read_checkpoint(Path(options.weights).expanduser())
        if source in ("", "timm"):
            model, prepare = _from_timm(name, options.weights is None, stored.arguments if stored else {})
        elif source == "torchvision":
            model, prepare = _from_torchvision(name, options.weights is None)
        elif source == yolo.SOURCE:
            model, prepare = yolo.from_checkpoint(name), None
        else:
            model, prepare = _from_function(source, name)
        if stored:
            load_fine_tuned(model, stored.state)
    except Exception as error:
        raise ModelError(f"cannot load `{options.model}`: {_details(error)}") from error
    if task_of(model) and prepare is None:
        prepare = yolo.preprocessing_for(model, options, size_of_file)
    else:
        prepare = with_size(prepare, options, size_of_file)
    return only_predicting(set_mode(model, False)), prepare


def _from_program(options: argparse.Namespace, size_of_file: Size | None) -> tuple[nn.Module, Prepare]:
    """A file of `torch.export.save`. It knows the size of its pictures, unless that is dynamic."""
    if options.weights:
        raise ConfigError(f"--weights is not for `{options.model}`, which holds its own")
    path = Path(options.model).expanduser()
    if not path.is_file():
        raise ModelError(f"cannot load `{options.model}`: there is no such file")
    try:
        program = torch.export.load(path)
    except Exception as error:
        raise ModelError(f"cannot load `{options.model}` as a torch.export program: {_details(error)}") from error
    match input_shapes(program):
        case [[_, _, int(height), int(width)]]:
            size_of_file = height, width
        case [[_, _, _, _]]:
            pass
        case shapes:
            raise ModelError(f"`{options.model}` takes inputs of shapes {shapes}, and not one batch of pictures")
    if not (options.size or size_of_file):
        raise ConfigError(f"`{options.model}` takes pictures of any size; give --size")
    return as_module(program), with_size(None, options, size_of_file)


def _details(error: Exception) -> str:
    if isinstance(error, RuntimeError):
        return " ".join(str(error).split())[:_MAX_ERROR_LENGTH]
    return summary(error)


def source_and_name(text: str) -> tuple[str, str]:
    """A colon may also occur in a path, as in `C:/net.py:build`, and in a name of timm's, as in `timm:hf-hub:a/b`."""
    source, colon, name = text.partition(":")
    if colon and source in ("timm", yolo.SOURCE):
        return source, name
    source, _, name = text.rpartition(":")
    return source, name


def _always_gives(prepare: Prepare, size: Size) -> bool:
    """Whether a wide and a tall picture both come out at this size."""
    return all(prepare(Image.new("RGB", shape)).shape[-2:] == size for shape in ((300, 200), (200, 300)))


def with_size(prepare: Prepare | None, options: argparse.Namespace, size_of_file: Size | None) -> Prepare:
    """The model's own preprocessing, unless the options or a file's input size call for another.

    `options.recorded` is the `Preprocessing` of the file that is compared, if that has one.
    """
    recorded = None if options.mean or options.std else getattr(options, "recorded", None)
    if recorded and (size := options.size or size_of_file):
        own = preprocessing_of(prepare) if prepare else None
        if own is None or (own.mean, own.std) != (recorded.mean, recorded.std):
            return _plain_preprocessing(size, list(recorded.mean), list(recorded.std))
    if options.mean or options.std:
        if not (options.size or size_of_file):
            raise ConfigError("--mean and --std replace the model's own preprocessing, and so need --size too")
    elif prepare and size_of_file and _always_gives(prepare, size_of_file):
        size_of_file = None
    if size := options.size or size_of_file:
        mean, std = _normalization(prepare)
        prepare = _plain_preprocessing(size, options.mean or mean, options.std or std)
    if prepare is None:
        raise ConfigError(
            f"`{options.model}` brings no preprocessing: return (model, transform) from it, "
            "or give --size, --mean and --std"
        )
    return prepare


def _from_timm(name: str, pretrained: bool, arguments: dict[str, Any]) -> tuple[nn.Module, Prepare | None]:
    """`arguments` are those of timm's training script, which say how it prepared its pictures."""
    if importlib.util.find_spec("timm") is None:
        raise ModelError("timm is not installed; install fxquant with its `timm` extra")
    import timm

    model = timm.create_model(name, pretrained=pretrained, in_chans=arguments.get("in_chans"))
    return model, _timm_preprocessing(model, arguments)


def _timm_preprocessing(model: nn.Module, arguments: dict[str, Any] | None = None) -> Prepare:
    from timm import data

    config = data.resolve_model_data_config(model, arguments)
    prepare: Any = data.create_transform(**config)
    channels = config["input_size"][0]
    return transforms.Compose([transforms.Grayscale(), prepare]) if channels == 1 else prepare


def _from_torchvision(name: str, pretrained: bool) -> tuple[nn.Module, Prepare | None]:
    architecture, _, version = name.partition(".")
    weights = torchvision.models.get_model_weights(architecture)[version or "DEFAULT"]
    with ExitStack() as stack:
        if not pretrained:  # The model is still built for those weights, which may need `transform_input` or a size.
            stack.enter_context(patched(type(weights), "get_state_dict", lambda *_, **__: {}))
            stack.enter_context(patched(nn.Module, "load_state_dict", lambda *_, **__: None))
        return torchvision.models.get_model(architecture, weights=weights), weights.transforms()


def _from_function(source: str, name: str) -> tuple[nn.Module, Prepare | None]:
    if source.endswith(".py"):
        folder, module_name = Path(source).parent, Path(source).stem
    else:
        folder, module_name = Path.cwd(), source
    sys.path.insert(0, str(folder.resolve()))  # Python would remember where a relative folder first lay.
    made = pkgutil.resolve_name(f"{module_name}:{name}")()
    model, prepare = made if isinstance(made, tuple) else (made, None)
    model = unwrap(as_module(model))
    if not isinstance(model, nn.Module):
        raise ModelError(f"it returned a {type(model).__name__}, not a model or (model, transform)")
    if not prepare and hasattr(model, "pretrained_cfg"):
        prepare = _timm_preprocessing(model)
    return model, prepare


def _normalization(prepare: Any) -> tuple[list[float], list[float]]:
    """The mean and deviation of the model's own preprocessing, or else ImageNet's."""
    steps = [prepare]
    for step in steps:
        steps += getattr(step, "transforms", ())
        if hasattr(step, "mean") and hasattr(step, "std"):
            return list(map(float, step.mean)), list(map(float, step.std))
    return _IMAGENET_MEAN, _IMAGENET_STD


def _plain_preprocessing(size: Size, mean: list[float], std: list[float]) -> Prepare:
    if len(mean) != len(std) or len(mean) not in (1, 3):
        raise ConfigError("--mean and --std must both have three numbers, or one for a model that takes grey images")
    steps = [ResizeAndCentreCrop(*size), transforms.ToTensor(), transforms.Normalize(mean, std)]
    if len(mean) == 1:
        steps.insert(0, transforms.Grayscale())
    return transforms.Compose(steps)
