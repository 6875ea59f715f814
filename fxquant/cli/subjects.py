"""The model that a command names, with its samples."""

import argparse
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import nn

from fxquant.cli import hugging_face
from fxquant.cli.embedders import Modules
from fxquant.cli.images import find_images, read_batches
from fxquant.cli.models import Size, load_model, with_size
from fxquant.cli.text_samples import LINES, ROWS, causal_batches, encoder_batches, longest_text
from fxquant.cli.texts import read_text
from fxquant.errors import ConfigError

_IMAGES = 256
_ANY_TEXT = "A few plain words stand in for a text, so that the model can be traced."


class Subject(NamedTuple):
    model: nn.Module
    batches: Iterable[Any]
    """Tensors of pictures, or dicts of tokens. Without `--images` or `--text`, one that is made up."""
    wanted: int
    """How many samples were asked for, before any to hold out."""
    noun: str = "image"
    onnx_options: dict[str, Any] = {}  # noqa: RUF012
    preparation: str = ""
    """What is done to a picture, which whoever runs the file must do too."""


def subject_of(options: argparse.Namespace, spare: float = 0, size_of_file: Size | None = None) -> Subject:
    """With the share `spare` of samples more than were asked for. Bad data is refused before a model is loaded."""
    count, is_hf = options.count or _IMAGES, options.model.startswith(hugging_face.PREFIX)
    paths = options.images and find_images(options.images, math.ceil(count * (1 + spare)))
    text = options.text and read_text(options.text)
    if not is_hf and text:
        raise ConfigError("--text is for a model named hf:NAME, which brings its tokenizer")
    if is_hf and options.weights:
        raise ConfigError("--weights is not for hf: models; write the model with save_pretrained, and name hf:FOLDER")
    if is_hf:
        modules = Modules(options.model)
        model = hugging_face.pretrained(options.model, "model", modules.subfolder)
        takes_text = modules.has_pooling or hugging_face.input_of(model, options.model) == "input_ids"
        if paths if takes_text else text:
            raise ConfigError(f"`{options.model}` takes {'--text' if takes_text else '--images'}")
        if takes_text:
            return _of_text(model, modules, text or _ANY_TEXT, options, spare)
        prepare = with_size(hugging_face.Processor(options.model), options, size_of_file)
    else:
        model, prepare = load_model(options, size_of_file)
    if paths:
        return Subject(model, read_batches(paths, prepare, options.white), count, preparation=str(prepare))
    noise = torch.randint(256, (256, 256, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return Subject(model, [prepare(Image.fromarray(noise.numpy()))[None]], count, preparation=str(prepare))


def _of_text(model: Any, modules: Modules, text: str, options: argparse.Namespace, spare: float) -> Subject:
    if given := [name for name in ("size", "mean", "std") if getattr(options, name)]:
        raise ConfigError(f"--{given[0]} is for pictures, and `{options.model}` takes text")
    tokenizer = hugging_face.tokenizer_of(options.model, modules.subfolder)
    tokenizer.model_max_length = modules.max_seq_length or tokenizer.model_max_length
    longest = longest_text(model, tokenizer)
    if hugging_face.is_causal(model) and not modules.has_pooling:
        count = options.count or ROWS
        rows = causal_batches(model, tokenizer, longest, text, options, math.ceil(count * (1 + spare)))
        return Subject(model, rows, count, "text", {"kv_cache": True})
    count, text = options.count or LINES, text.lower() if modules.lowers_case else text
    batches = encoder_batches(model, tokenizer, longest, text, options, math.ceil(count * (1 + spare)))
    free = {"free_dims": {name: {1: "length"} for name in batches[0]}}
    return Subject(modules.around(model) if modules.has_pooling else model, batches, count, "text", free)
