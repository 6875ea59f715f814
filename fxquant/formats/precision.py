"""The formats of one layer's weights and input."""

import re
from dataclasses import dataclass

import torch

from fxquant.errors import ConfigError
from fxquant.formats.float8 import FLOAT8_FORMATS
from fxquant.formats.format import Format, IntFormat


@dataclass(frozen=True)
class Precision:
    weights: Format
    activations: Format

    @staticmethod
    def of(name: "str | Precision") -> "Precision":
        if isinstance(name, Precision):
            return name
        text = name.strip().lower() if isinstance(name, str) else ""
        if text in FLOAT8_FORMATS:
            return Precision(FLOAT8_FORMATS[text], FLOAT8_FORMATS[text])
        if not (found := re.fullmatch(r"w([2-8])a([4-8]|16)", text)):
            raise ConfigError(
                f"unknown precision {name!r}: write w<2..8>a<4..8 or 16>, such as 'w4a8', "
                f"or one of {list(FLOAT8_FORMATS)}"
            )
        return Precision(IntFormat(int(found[1]), signed=True), IntFormat(int(found[2]), signed=False))

    @property
    def is_integer(self) -> bool:
        """Whether an integer kernel can compute the layer."""
        return self.weights.storage == torch.int8 and isinstance(self.activations, IntFormat)

    def at_least(self, bits: int) -> "Precision":
        return Precision(
            self.weights if self.weights.bits >= bits else IntFormat(bits, signed=True),
            self.activations if self.activations.bits >= bits else IntFormat(bits, signed=False),
        )

    def __str__(self) -> str:
        if isinstance(self.weights, IntFormat) and isinstance(self.activations, IntFormat):
            return f"w{self.weights.bits}a{self.activations.bits}"
        return "/".join(dict.fromkeys((self.weights.name, self.activations.name)))
