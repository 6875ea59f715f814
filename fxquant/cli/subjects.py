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
from fxquant.cli.options import CLIPS, IMAGES, ROWS, is_folder, names_folder
from fxquant.cli.sampling import spread
from fxquant.cli.seq2seq import text_sources, with_decoder_inputs
from fxquant.cli.sounds import find_sounds, sound_samples
from fxquant.cli.text_samples import LINES, causal_batches, encoder_batches, longest_text
from fxquant.errors import ConfigError
from fxquant.export import FreeDim
from fxquant.finetuning.objective import is_causal
from fxquant.graph.calls import Call
from fxquant.graph.trees import map_tensors, tensors_in
from fxquant.integrations.transformers.axes import dynamic_axes

_LONGEST_EXAMPLE = 128  # Capture and export run the example many times, so it is cut to this many tokens.
_FOR_PICTURES = ("size", "mean", "std")
_ANY_TEXT = "A few plain words stand in for a text, so that the model can be traced."
_USUAL_BOUND = 512  # A file with bounds takes so many tokens if the model sets no limit. Most encoders set this one.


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
    takes_sound: bool = False
    has_decoder: bool = False
    """Whether the model is an encoder-decoder. Each batch is then a dict for one sample, with the decoder's tokens."""
    tokenizer: Any = None
    longest: float = math.inf
    """The most tokens that a text model takes."""

    def bounded_options(self) -> dict[str, Any]:
        """For a file that must know the largest size of each dynamic axis."""
        if not self.takes_text or "free_dims" not in self.onnx_options:
            return {}
        length = FreeDim("length", max=int(self.longest) if self.longest < math.inf else _USUAL_BOUND)
        return {"free_dims": {name: {1: length} for name in self.onnx_options["free_dims"]}}

    @property
    def noun(self) -> str:
        if self.takes_sound:
            return "sound"
        return "text" if self.takes_text else "image"


def subject_of(options: argparse.Namespace, spare: float = 0, size_of_file: Size | None = None) -> Subject:
    """`spare` is the share of samples to read beyond those asked for. Bad data is refused before a model is loaded."""
    count = options.count or IMAGES
    paths = find_images(options.images, _with_spare(count, spare)) if options.images else []
    corpus = read_corpus(options.text, options.column or []) if options.text else None
    sounds = find_sounds(options.audio) if options.audio else []
    if not options.model.startswith(hugging_face.PREFIX):
        if corpus:
            raise ConfigError("--text is for a model named hf:NAME, which brings its tokenizer")
        if sounds:
            raise ConfigError("--audio is for a model named hf:NAME, which brings its feature extractor")
        if names_folder(options):
            raise ConfigError("only a model named hf:NAME can be written as a folder; name a file such as model.onnx")
        _refuse(options, ["last_logits"], "is for a causal language model")
        model, prepare = load_model(options, size_of_file)
        return _of_images(model, prepare, paths, count, options.white)

    if options.weights:
        raise ConfigError("--weights is not for hf: models; write the model with save_pretrained, and name hf:FOLDER")
    modules = Modules(options.model)
    model = hugging_face.pretrained_model(options.model, modules.subfolder)
    takes = "text" if modules.has_pooling else hugging_face.data_option_of(model, options.model)
    if (paths or corpus or sounds) and not getattr(options, takes):
        raise ConfigError(f"`{options.model}` takes --{takes}")
    if takes != "images":
        _refuse(options, _FOR_PICTURES, f"is for pictures, and `{options.model}` takes {takes}")
    if names_folder(options):
        _refuse(options, [*_FOR_PICTURES, "preprocess", "labels"], "is not for a folder, which has the model's configs")
    if modules.has_pooling or not is_causal(model):
        _refuse(options, ["last_logits"], "is for a causal language model")
    has_decoder = hugging_face.has_decoder(model) and not modules.has_pooling
    if has_decoder or takes == "audio":
        _refuse(options, ["finetune", "samples"], "is not for speech models and encoder-decoders")
    if has_decoder:
        return _of_encoder_decoder(model, takes, corpus or paths or sounds, options, spare)
    if takes == "audio":
        return _of_sounds(model, sounds, options, spare)
    if takes == "text":
        return _of_text(model, modules, corpus or PlainText(_ANY_TEXT), options, spare)
    prepare = with_size(hugging_face.Processor(options.model), options, size_of_file)
    return _of_images(model, prepare, paths, count, options.white)


def _refuse(options: argparse.Namespace, names: Sequence[str], reason: str) -> None:
    for name in names:
        if getattr(options, name, None):
            raise ConfigError(f"--{name.replace('_', '-')} {reason}")


def require_suitable_files(subject: Subject, paths: Sequence[Path]) -> None:
    for path in paths:
        if subject.has_decoder and not is_folder(path) and path.suffix.lower() != ".safetensors":
            raise ConfigError(f"`{path}`: an encoder-decoder needs two files, so name a folder, such as {path.stem}/")
        if (subject.takes_text or subject.takes_sound) and not kind_of(path).holds_text:
            suffixes = ", ".join(suffix for suffix, kind in kinds().items() if kind.holds_text)
            raise ConfigError(f"`{path}`: for a {subject.noun} model the command takes only {suffixes} files")
        if subject.onnx_options.get("kv_cache") and not kind_of(path).holds_kv_cache:
            raise ConfigError(f"`{path}`: a causal language model needs a KV cache, which only an .onnx file gets")
        if subject.takes_sound and kind_of(path).needs_bounds:
            raise ConfigError(f"`{path}` would take sounds of one length only; write an .onnx file")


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
    tokenizer = hugging_face.tokenizer_of(options.model, modules.subfolder)
    if modules.max_seq_length:
        tokenizer.model_max_length = modules.max_seq_length
    longest = longest_text(model, tokenizer)
    if is_causal(model) and not modules.has_pooling:
        count = options.count or ROWS
        rows = causal_batches(model, tokenizer, longest, corpus, options, _with_spare(count, spare))
        cached = {"kv_cache": True} | ({"last_logits": True} if getattr(options, "last_logits", False) else {})
        return Subject(model, rows, count, takes_text=True, onnx_options=cached, tokenizer=tokenizer)

    count = options.count or LINES
    if modules.lowers_case:
        corpus = corpus.in_lower_case()
    batches = encoder_batches(model, tokenizer, longest, corpus, options, _with_spare(count, spare))
    if modules.has_pooling:
        model = modules.around(model, returns_tokens=names_folder(options))
    free_dims = {name: {1: "length"} for name in batches[0]}
    onnx_options = {"free_dims": free_dims}
    return Subject(
        model, batches, count, takes_text=True, onnx_options=onnx_options, tokenizer=tokenizer, longest=longest
    )


def _of_sounds(model: Any, paths: list[Path], options: argparse.Namespace, spare: float) -> Subject:
    count = options.count or CLIPS
    samples = sound_samples(paths, hugging_face.feature_extractor_of(options.model), _with_spare(count, spare))
    free_dims = {}
    if not hugging_face.has_decoder(model):
        axes = dynamic_axes(model, Call.of(samples[0]), list(samples[0]), sizes_vary=False)
        free_dims = dict(zip(axes.names, axes.free, strict=True))
    return Subject(model, samples, count, takes_text=False, onnx_options={"free_dims": free_dims}, takes_sound=True)


def _of_encoder_decoder(model: Any, takes: str, data: Any, options: argparse.Namespace, spare: float) -> Subject:
    """`data` is a corpus, or the paths of pictures or sounds, as `takes` says."""
    targets = None
    if takes == "audio":
        subject = _of_sounds(model, data, options, spare)
        sources = list(subject.batches)
    elif takes == "images":
        count = options.count or ROWS
        paths = [data[index] for index in spread(len(data), _with_spare(count, spare))]
        prepare = with_size(hugging_face.Processor(options.model), options, None)
        subject = _of_images(model, prepare, paths, count, options.white)._replace(read=None, preparation="")
        sources = [{"pixel_values": x[None]} for batch in subject.batches for x in batch]
    else:
        count = options.count or LINES
        tokenizer = hugging_face.tokenizer_of(options.model, "")
        rows = (data or PlainText(_ANY_TEXT)).rows(tokenizer)
        longest = min(longest_text(model, tokenizer), options.length or math.inf)
        sources, targets = text_sources(rows, tokenizer, longest, _with_spare(count, spare))
        subject = Subject(model, sources, count, takes_text=True, onnx_options={}, tokenizer=tokenizer)
    samples = with_decoder_inputs(model.to(getattr(options, "device", "cpu")), sources, targets)
    return subject._replace(batches=samples, has_decoder=True)
