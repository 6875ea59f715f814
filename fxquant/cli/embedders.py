"""A model of sentence-transformers, which lists in `modules.json` the steps from tokens to one embedding."""

import json
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.cli import hugging_face
from fxquant.cli.weights import read_checkpoint
from fxquant.errors import ModelError

OUTPUT = "sentence_embedding"
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")

# For each pooling mode: the weight of every token, from the mask and from the count of real tokens up to there.
_WEIGHTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda mask, counts: mask * (counts == 1),
    "mean": lambda mask, counts: mask / counts[:, -1:].clamp(min=1),
    "mean_sqrt_len_tokens": lambda mask, counts: mask / counts[:, -1:].clamp(min=1).sqrt(),
    "weightedmean": lambda mask, counts: mask * counts / (mask * counts).sum(1, keepdim=True).clamp(min=1),
    "lasttoken": lambda mask, counts: mask * (counts == counts[:, -1:]),
}
# Older configs have a flag for each mode. The results are joined in this order.
_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class Embedder(nn.Module):
    def __init__(self, transformer: Any, modes: list[str], head: list[nn.Module], returns_tokens: bool) -> None:
        super().__init__()
        self.returns_tokens = returns_tokens
        self.transformer = transformer
        self.modes = modes
        self.head = nn.Sequential(*head)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> dict[str, Tensor]:
        segments = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        tokens = self.transformer(input_ids=input_ids, attention_mask=attention_mask, **segments)[0]
        mask = attention_mask.to(tokens.dtype)
        pooled = torch.cat([_pooled(mode, tokens, mask) for mode in self.modes], 1)
        return {OUTPUT: self.head(pooled)} | ({"last_hidden_state": tokens} if self.returns_tokens else {})


def _pooled(mode: str, tokens: Tensor, mask: Tensor) -> Tensor:
    if mode == "max":
        return tokens.masked_fill(mask[..., None] == 0, -torch.inf).amax(1)
    return (tokens * _WEIGHTS[mode](mask, mask.cumsum(1))[..., None]).sum(1)


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=1)


class Modules:
    """What `modules.json` lists. A model without that file is a transformer alone."""

    def __init__(self, name: str) -> None:
        self._name = name
        listed = self._json("", "modules.json") or [{"type": "sentence_transformers.Transformer", "path": ""}]
        self._steps = [(_kind(entry["type"]), entry["path"]) for entry in listed]
        for place, (kind, _) in enumerate(self._steps):
            if kind not in _kinds_allowed_at(place):
                raise self._refusal(f"the module `{kind}` in place {place} of its modules.json")
        self.subfolder: str = self._steps[0][1]
        self.has_pooling = len(self._steps) > 1
        settings = self._json(self.subfolder, "sentence_bert_config.json") if self.has_pooling else {}
        self.max_seq_length: int | None = settings.get("max_seq_length")
        self.lowers_case: bool = settings.get("do_lower_case", False)

    def around(self, model: Any, returns_tokens: bool = False) -> Embedder:
        """sentence-transformers leaves out any head that the transformer was saved with.

        The tools that load a folder do the pooling themselves, and so need a file that `returns_tokens`.
        """
        transformer = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
        transformer.config.use_cache = False
        head = [self._dense(path) if kind == "Dense" else self._normalize(path) for kind, path in self._steps[2:]]
        return Embedder(transformer, self._modes(self._steps[1][1]), head, returns_tokens).eval()

    def _modes(self, path: str) -> list[str]:
        config = self._config(path)
        flagged = [mode for flag, mode in _FLAGS.items() if config.get(flag)]
        modes = config.get("pooling_mode") or flagged or "mean"
        if isinstance(modes, str):
            modes = [modes]
        for mode in modes:
            if mode not in _FLAGS.values():
                raise self._refusal(f"the pooling mode `{mode}`")
        if not config.get("include_prompt", True):
            raise self._refusal("a pooling that leaves out the prompt (`include_prompt`)")
        return modes

    def _dense(self, path: str) -> nn.Module:
        config = self._config(path)
        self._require_plain(config, "Dense")
        name = config.get("activation_function", "torch.nn.Tanh")
        activation = getattr(nn, name.rpartition(".")[2], None) if name.startswith("torch.nn.") else None
        if activation is None:
            raise self._refusal(f"the activation `{name}`")
        linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
        dense = nn.ModuleDict({"linear": linear, "activation_function": activation()})
        dense.load_state_dict(read_checkpoint(self._weight_file(path)).state)
        return nn.Sequential(*dense.values())

    def _weight_file(self, path: str) -> Path:
        for name in _WEIGHT_FILES:
            if file := hugging_face.file_of(self._name, f"{path}/{name}"):
                return file
        raise ModelError(f"`{self._name}` has no weights in `{path}`")

    def _normalize(self, path: str) -> nn.Module:
        self._require_plain(self._json(path, "config.json"), "Normalize")
        return _Normalize()

    def _require_plain(self, config: dict[str, Any], kind: str) -> None:
        plain = {"module_input_name": OUTPUT, "module_output_name": OUTPUT, "use_residual": False}
        for key, value in plain.items():
            if config.get(key) not in (None, value):
                raise self._refusal(f"a `{kind}` whose `{key}` is {config[key]}")

    def _config(self, path: str) -> dict[str, Any]:
        config = self._json(path, "config.json")
        if not config:
            raise ModelError(f"`{self._name}` lists `{path}` in its modules.json, but has no config.json there")
        return config

    def _json(self, folder: str, file: str) -> Any:
        found = hugging_face.file_of(self._name, str(PurePosixPath(folder, file)))
        return json.loads(found.read_bytes()) if found else {}

    def _refusal(self, what: str) -> ModelError:
        return ModelError(
            f"`{self._name}` has {what}. The command follows a Transformer, a Pooling, and then any Dense and "
            "Normalize; use fxquant.quantize from Python"
        )


def _kinds_allowed_at(place: int) -> tuple[str, ...]:
    if place == 0:
        return ("Transformer",)
    if place == 1:
        return ("Pooling",)
    return ("Dense", "Normalize")


def _kind(cls: str) -> str:
    """The library has moved its classes between packages. A class from elsewhere keeps its whole name."""
    is_own = cls.startswith("sentence_transformers.") and ".sparse_encoder." not in cls
    return cls.rpartition(".")[2] if is_own else cls
