"""Models of transformers, by name or from a folder."""

import importlib.util
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from fxquant.errors import ConfigError, ModelError, summary

PREFIX = "hf:"


def pretrained(name: str, part: str) -> Any:
    """`part` is `"model"`, or the name of a class such as `"AutoTokenizer"`. Code from the hub never runs."""
    if importlib.util.find_spec("transformers") is None:
        raise ModelError("transformers is not installed; install fxquant with its `transformers` extra")
    import transformers

    source = str(Path(rest).expanduser()) if (rest := name.removeprefix(PREFIX)).startswith("~") else rest
    if source.startswith((".", "/")) and not Path(source).is_dir():
        raise ModelError(f"cannot load `{name}`: there is no such folder")
    try:
        if part != "model":
            return getattr(transformers, part).from_pretrained(source, trust_remote_code=False)
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        kind: Any = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
        return kind.from_pretrained(source, dtype=torch.float32).eval()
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
