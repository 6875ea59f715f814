"""The model that a command names, with its samples."""

import argparse
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import nn

from fxquant.cli import hugging_face
from fxquant.cli.images import find_images, read_batches
from fxquant.cli.models import Size, load_model, with_size
from fxquant.cli.texts import lines_as_tokens, prose_as_tokens, read_text
from fxquant.errors import ConfigError

_IMAGES = _LINES = 256
_ROWS = 64
_LENGTH = 128
_BATCH = 8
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
        model = hugging_face.pretrained(options.model, "model")
        takes_text = hugging_face.input_of(model, options.model) == "input_ids"
        if paths if takes_text else text:
            raise ConfigError(f"`{options.model}` takes {'--text' if takes_text else '--images'}")
        if takes_text:
            return _of_text(model, text or _ANY_TEXT, options, spare)
        prepare = with_size(hugging_face.Processor(options.model), options, size_of_file)
    else:
        model, prepare = load_model(options, size_of_file)
    if paths:
        return Subject(model, read_batches(paths, prepare), count, preparation=str(prepare))
    noise = torch.randint(256, (256, 256, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return Subject(model, [prepare(Image.fromarray(noise.numpy()))[None]], count, preparation=str(prepare))


def _of_text(model: Any, text: str, options: argparse.Namespace, spare: float) -> Subject:
    tokenizer, is_causal = hugging_face.pretrained(options.model, "AutoTokenizer"), hugging_face.is_causal(model)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ConfigError(f"`{options.model}` has no tokenizer; save one there with save_pretrained")
    longest: Any = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", math.inf))
    if not 4 <= (length := options.length or min(_LENGTH, longest)) <= longest:
        raise ConfigError(f"--length must be from 4 to {longest}, which is the most that the model takes")
    if tokenizer.pad_token is None and not is_causal:
        raise ConfigError(f"the tokenizer of `{options.model}` has no padding token; use fxquant.quantize from Python")
    count = options.count or (_ROWS if is_causal else _LINES)
    tokens = (prose_as_tokens if is_causal else lines_as_tokens)(
        text, tokenizer, length, math.ceil(count * (1 + spare))
    )
    size, settings = (1, {"use_cache": False}) if is_causal else (_BATCH, {})
    parts = zip(*(x.split(size) for x in tokens.values()), strict=True)
    batches = [dict(zip(tokens, part, strict=True)) | settings for part in parts]
    free = {"free_dims": {name: {1: "length"} for name in tokens}}
    return Subject(model, batches, count, "text", {"kv_cache": True} if is_causal else free)
