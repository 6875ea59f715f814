"""A folder that `export_pretrained` wrote, which the command runs as if it were one file."""

from pathlib import Path

import torch
from torch import Tensor

from fxquant.cli.options import is_folder
from fxquant.errors import ConfigError
from fxquant.export import isolation
from fxquant.export.job import ExportJob, Run
from fxquant.export.runtime import InputShapes, Runtime
from fxquant.integrations.transformers.encoder_decoder import SWITCH
from fxquant.integrations.transformers.folder import DECODER, ENCODER, MODEL

_TARGET = "decoder_input_ids"


class FolderRuntime(Runtime):
    """An encoder-decoder takes the encoder's inputs and the decoder's tokens, and gives what the model does."""

    holds_text_models = True
    holds_kv_cache = True

    def __init__(self, reader: Runtime) -> None:
        self._reader = reader
        self.runs_at_real_speed = reader.runs_at_real_speed

    @property
    def name(self) -> str:
        return self._reader.name

    def write(self, job: ExportJob, path: Path) -> None:
        raise ConfigError("a folder cannot be written as one file; use export_pretrained")

    def input_shapes(self, path: Path) -> InputShapes:
        if (path / MODEL).is_file():
            return self._reader.input_shapes(path / MODEL)
        if not ((path / ENCODER).is_file() and (path / DECODER).is_file()):
            raise ConfigError(f"`{path}` is no folder that quantize wrote: it has neither {MODEL} nor {ENCODER}")
        return self._reader.input_shapes(path / ENCODER) | {_TARGET: [None, None]}

    def load(self, path: Path) -> Run:
        return self.load_with_threads(path, 0)

    def load_with_threads(self, path: Path, threads: int) -> Run:
        if _TARGET not in self.input_shapes(path):
            return self._reader.load_with_threads(path / MODEL, threads)
        with isolation.in_this_process():  # A worker would report the time of one file, and not of both.
            encode, decode = (self._reader.load_with_threads(path / name, threads) for name in (ENCODER, DECODER))
        shapes = self._reader.input_shapes(path / DECODER)

        def run(inputs: list[Tensor]) -> list[Tensor]:
            *source, target = inputs
            (states,) = encode(source)
            given = {"input_ids": target, "encoder_hidden_states": states, "encoder_attention_mask": source[-1]}
            given[SWITCH] = torch.tensor([False])
            empty = {name: torch.zeros([size or 0 for size in shape]) for name, shape in shapes.items()}
            return [decode([given.get(name, empty[name]) for name in shapes])[0], states]

        return run


def model_files(path: Path) -> list[Path]:
    """The files that may hold the model itself. A large ONNX file has its weights beside it."""
    if is_folder(path):
        return [path / f"{name}{data}" for name in (MODEL, ENCODER, DECODER) for data in ("", "_data")]
    return [path, path.with_name(f"{path.name}.data")]
