"""Models of transformers, by name or from a folder."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from fxquant.cli import adapters
from fxquant.errors import ConfigError, ModelError, summary
from fxquant.files import keep
from fxquant.finetuning.objective import is_causal

PREFIX = "hf:"
_DATA_OPTIONS = {"input_ids": "text", "pixel_values": "images", "input_features": "audio", "input_values": "audio"}
_TOKENIZER_CONFIG = "tokenizer_config.json"


def _source(name: str) -> str:
    """A folder, or a name on the hub."""
    if importlib.util.find_spec("transformers") is None:
        raise ModelError("transformers is not installed; install fxquant with its `transformers` extra")
    source = name.removeprefix(PREFIX)
    if source.startswith("~"):
        source = str(Path(source).expanduser())
    if source.startswith((".", "/")) and not Path(source).is_dir():
        raise ModelError(f"cannot load `{name}`: there is no such folder")
    return source


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ModelError(f"cannot load `{name}`: {summary(error)}") from error


def _adapter_config(name: str) -> Path | None:
    return file_of(name, adapters.CONFIG)


def _holder_of(file: str, name: str) -> str:
    """An adapter's folder may lack the tokenizer or the processor, and then its base model has that."""
    config = _adapter_config(name)
    if config is None or file_of(name, file):
        return name
    with _loading(name):
        return PREFIX + adapters.base_of(config)


def _pretrained(name: str, auto_class: str, subfolder: str = "") -> Any:
    """`auto_class` is a name such as `"AutoTokenizer"`. Code from the hub never runs."""
    source = _source(name)
    import transformers

    with _loading(name):
        return getattr(transformers, auto_class).from_pretrained(source, subfolder=subfolder, trust_remote_code=False)


def pretrained_model(name: str, subfolder: str) -> Any:
    """The model in float32, of the class that it was saved as. An adapter is merged into its base model."""
    if adapter_config := _adapter_config(name):
        tokens = len(tokenizer_of(name, subfolder)) if file_of(name, _TOKENIZER_CONFIG) else 0
        with _loading(name):
            model = adapters.merged_model(_source(name), adapter_config, tokens)
        _keep_weights(name)
        _keep_weights(PREFIX + adapters.base_of(adapter_config))
        return model
    config = _pretrained(name, "AutoConfig", subfolder)
    source = _source(name)
    import transformers

    with _loading(name):
        class_name = config.architectures[0] if config.architectures else "AutoModel"
        model_class: Any = getattr(transformers, class_name, transformers.AutoModel)
        return model_class.from_pretrained(source, subfolder=subfolder, dtype=torch.float32).eval()


def _keep_weights(name: str) -> None:
    for path in Path(_source(name)).glob("*.safetensors"):  # Python does not see these being read.
        if path.name.startswith(("model", "adapter_model")):
            keep(path)


def tokenizer_of(name: str, subfolder: str) -> Any:
    name = _holder_of(_TOKENIZER_CONFIG, name)
    tokenizer = _pretrained(name, "AutoTokenizer", subfolder)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ConfigError(f"`{name}` has no tokenizer; save one there with save_pretrained")
    if config := file_of(name, str(PurePosixPath(subfolder, "config.json"))) or _adapter_config(name):
        for file in ("tokenizer.json", *tokenizer.vocab_files_names.values()):  # Python does not see these being read.
            keep(config.with_name(file))
    return tokenizer


def file_of(name: str, file: str) -> Path | None:
    """One of the model's files, or None if it has no such file."""
    source = _source(name)
    if Path(source).is_dir():
        path = Path(source, file)
        return path if path.is_file() else None
    import huggingface_hub

    with _loading(name):
        try:
            return Path(huggingface_hub.hf_hub_download(source, file))
        except huggingface_hub.errors.EntryNotFoundError:
            return None


def data_option_of(model: Any, name: str) -> str:
    """The option that gives the model its data: `"text"`, `"images"` or `"audio"`."""
    generates_otherwise = model.can_generate() and not is_causal(model) and not has_decoder(model)
    if model.main_input_name not in _DATA_OPTIONS or generates_otherwise:
        raise ConfigError(
            f"`{name}` is a {type(model).__name__}, and the command takes only encoders, causal language models and "
            "encoder-decoders, of text, pictures or sound; use fxquant.quantize from Python"
        )
    return _DATA_OPTIONS[model.main_input_name]


def has_decoder(model: Any) -> bool:
    """Whether the model is an encoder-decoder that generates."""
    return bool(model.can_generate() and model.config.is_encoder_decoder)


def feature_extractor_of(name: str) -> Any:
    return _pretrained(_holder_of("preprocessor_config.json", name), "AutoFeatureExtractor")


class Processor:
    """The model's own preparation of a picture."""

    def __init__(self, name: str) -> None:
        self._own = _pretrained(_holder_of("preprocessor_config.json", name), "AutoImageProcessor")
        if getattr(self._own, "do_normalize", False):
            self.mean = self._own.image_mean
            self.std = self._own.image_std

    def __repr__(self) -> str:
        return repr(self._own)

    def __call__(self, image: Image.Image) -> Tensor:
        return self._own(image, return_tensors="pt")["pixel_values"][0]
