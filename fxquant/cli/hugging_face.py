"""Models of transformers, by name or from a folder."""

import importlib.util
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from fxquant.errors import ConfigError, ModelError, summary
from fxquant.files import keep

PREFIX = "hf:"


def _source(name: str) -> str:
    """A folder, or a name on the hub."""
    if importlib.util.find_spec("transformers") is None:
        raise ModelError("transformers is not installed; install fxquant with its `transformers` extra")
    source = str(Path(rest).expanduser()) if (rest := name.removeprefix(PREFIX)).startswith("~") else rest
    if source.startswith((".", "/")) and not Path(source).is_dir():
        raise ModelError(f"cannot load `{name}`: there is no such folder")
    return source


def pretrained(name: str, part: str, subfolder: str = "") -> Any:
    """`part` is `"model"`, or the name of a class such as `"AutoTokenizer"`. Code from the hub never runs."""
    source = _source(name)
    import transformers

    options = {"subfolder": subfolder, "trust_remote_code": False}
    try:
        if part != "model":
            return getattr(transformers, part).from_pretrained(source, **options)
        config = transformers.AutoConfig.from_pretrained(source, **options)
        kind: Any = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
        return kind.from_pretrained(source, subfolder=subfolder, dtype=torch.float32).eval()
    except Exception as error:
        raise ModelError(f"cannot load `{name}`: {summary(error)}") from error


def tokenizer_of(name: str, subfolder: str) -> Any:
    tokenizer = pretrained(name, "AutoTokenizer", subfolder)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ConfigError(f"`{name}` has no tokenizer; save one there with save_pretrained")
    if config := file_of(name, str(PurePosixPath(subfolder, "config.json"))):
        for file in ("tokenizer.json", *tokenizer.vocab_files_names.values()):  # Python does not see these being read.
            keep(config.with_name(file))
    return tokenizer


def file_of(name: str, file: str) -> Path | None:
    """One of the model's files, or None if it has no such file."""
    if (folder := Path(source := _source(name))).is_dir():
        return folder / file if (folder / file).is_file() else None
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(source, file))
    except huggingface_hub.errors.EntryNotFoundError:
        return None
    except Exception as error:
        raise ModelError(f"cannot load `{name}`: {summary(error)}") from error


def input_of(model: Any, name: str) -> str:
    """`"input_ids"` or `"pixel_values"`."""
    if model.main_input_name not in ("input_ids", "pixel_values") or (model.can_generate() and not is_causal(model)):
        raise ConfigError(
            f"`{name}` is a {type(model).__name__}, and the command takes only text encoders, causal language models "
            "and image models; use fxquant.quantize from Python"
        )
    return str(model.main_input_name)


def is_causal(model: Any) -> bool:
    return model.can_generate() and not model.config.is_encoder_decoder and model.main_input_name == "input_ids"


class Processor:
    """The model's own preparation of a picture."""

    def __init__(self, name: str) -> None:
        self._own = pretrained(name, "AutoImageProcessor")
        if getattr(self._own, "do_normalize", False):
            self.mean, self.std = self._own.image_mean, self._own.image_std

    def __repr__(self) -> str:
        return repr(self._own)

    def __call__(self, image: Image.Image) -> Tensor:
        return self._own(image, return_tensors="pt")["pixel_values"][0]
