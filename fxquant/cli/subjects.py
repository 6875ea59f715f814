"""The model that a command names, with its samples."""

import argparse
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import nn

from fxquant.cli import hugging_face
from fxquant.cli.corpus import Corpus, PlainText, read_corpus
from fxquant.cli.embedders import Modules
from fxquant.cli.files import kind_of, kinds
from fxquant.cli.images import ImageReader, find_images, read_batches
from fxquant.cli.models import Prepare, Size, load_model, with_size
from fxquant.cli.options import IMAGES, ROWS
from fxquant.cli.text_samples import LINES, causal_batches, encoder_batches, longest_text
from fxquant.errors import ConfigError
from fxquant.finetuning.objective import is_causal
from fxquant.graph.calls import Call
from fxquant.graph.trees import map_tensors, tensors_in

_LONGEST_EXAMPLE = 128  # Capture and export run the example many times, so it is cut to this many tokens.
_ANY_TEXT = "A few plain words stand in for a text, so that the model can be traced."


class Subject(NamedTuple):
    model: nn.Module
    batches: Iterable[Any]
    """Tensors of pictures, or dicts of tokens. Without `--images` or `--text` there is one batch, which is made up."""
    wanted: int
    """How many samples were asked for, before any to hold out."""
    takes_text: bool
    onnx_options: dict[str, Any]
    preparation: str = ""
    """What is done to a picture, which whoever runs the file must do too."""
    read: ImageReader | None = None

    @property
    def noun(self) -> str:
        return "text" if self.takes_text else "image"


def subject_of(options: argparse.Namespace, spare: float = 0, size_of_file: Size | None = None) -> Subject:
    """`spare` is the share of samples to read beyond those asked for. Bad data is refused before a model is loaded."""
    count = options.count or IMAGES
    paths = find_images(options.images, _with_spare(count, spare)) if options.images else []
    corpus = read_corpus(options.text, options.column or []) if options.text else None
    if not options.model.startswith(hugging_face.PREFIX):
        if corpus:
            raise ConfigError("--text is for a model named hf:NAME, which brings its tokenizer")
        model, prepare = load_model(options, size_of_file)
        return _of_images(model, prepare, paths, count, options.white)

    if options.weights:
        raise ConfigError("--weights is not for hf: models; write the model with save_pretrained, and name hf:FOLDER")
    modules = Modules(options.model)
    model = hugging_face.pretrained_model(options.model, modules.subfolder)
    if modules.has_pooling or hugging_face.input_of(model, options.model) == "input_ids":
        if paths:
            raise ConfigError(f"`{options.model}` takes --text")
        return _of_text(model, modules, corpus or PlainText(_ANY_TEXT), options, spare)
    if corpus:
        raise ConfigError(f"`{options.model}` takes --images")
    prepare = with_size(hugging_face.Processor(options.model), options, size_of_file)
    return _of_images(model, prepare, paths, count, options.white)


def require_suitable_files(subject: Subject, paths: Sequence[Path]) -> None:
    for path in paths:
        if subject.takes_text and not kind_of(path).holds_text:
            suffixes = " and ".join(suffix for suffix, kind in kinds().items() if kind.holds_text)
            raise ConfigError(f"`{path}`: for a text model the command takes only {suffixes} files")


def shortened_text(tokens: dict[str, Any]) -> dict[str, Any]:
    """The first tokens of a batch, as an example."""
    return map_tensors(lambda x: x[:, :_LONGEST_EXAMPLE], tokens)


def samples_of(subject: Subject) -> list[Any]:
    """Each sample as a batch of one: a tensor of one picture, or a dict of one text's tokens."""
    samples = []
    for call in map(Call.of, subject.batches):
        axes = (0,) * len(tensors_in(call))
        for index in torch.arange(call.batch_size(axes)).split(1):
            sample = call.rows(axes, index)
            samples.append(sample.kwargs or sample.args[0])
    return samples


def example_from(sample: Any, subject: Subject, device: str) -> Any:
    if subject.onnx_options.get("kv_cache"):
        sample = shortened_text(sample)
    return map_tensors(lambda x: x.to(device), sample)


def _with_spare(count: int, spare: float) -> int:
    return math.ceil(count * (1 + spare))


def _of_images(model: nn.Module, prepare: Prepare, paths: list[Path], count: int, white: float | None) -> Subject:
    batches: Iterable[Any]
    read = ImageReader(paths, prepare, white)
    if paths:
        batches = read_batches(paths, read)
    else:
        noise = torch.randint(256, (256, 256, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        batches = [prepare(Image.fromarray(noise.numpy()))[None]]
    return Subject(model, batches, count, takes_text=False, onnx_options={}, preparation=str(prepare), read=read)


def _of_text(model: Any, modules: Modules, corpus: Corpus, options: argparse.Namespace, spare: float) -> Subject:
    for name in ("size", "mean", "std"):
        if getattr(options, name):
            raise ConfigError(f"--{name} is for pictures, and `{options.model}` takes text")
    tokenizer = hugging_face.tokenizer_of(options.model, modules.subfolder)
    if modules.max_seq_length:
        tokenizer.model_max_length = modules.max_seq_length
    longest = longest_text(model, tokenizer)
    if is_causal(model) and not modules.has_pooling:
        count = options.count or ROWS
        rows = causal_batches(model, tokenizer, longest, corpus, options, _with_spare(count, spare))
        return Subject(model, rows, count, takes_text=True, onnx_options={"kv_cache": True})

    count = options.count or LINES
    if modules.lowers_case:
        corpus = corpus.in_lower_case()
    batches = encoder_batches(model, tokenizer, longest, corpus, options, _with_spare(count, spare))
    if modules.has_pooling:
        model = modules.around(model)
    free_dims = {name: {1: "length"} for name in batches[0]}
    return Subject(model, batches, count, takes_text=True, onnx_options={"free_dims": free_dims})
