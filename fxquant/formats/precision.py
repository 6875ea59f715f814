"""The formats of one layer's weights and input."""

import re
from dataclasses import dataclass

from fxquant.errors import ConfigError
from fxquant.formats.integer import IntFormat


@dataclass(frozen=True)
class Precision:
    weights: IntFormat
    activations: IntFormat

    @staticmethod
    def of(name: "str | Precision") -> "Precision":
        if isinstance(name, Precision):
            return name
        found = re.fullmatch(r"w([2-8])a([4-8]|16)", name.strip().lower()) if isinstance(name, str) else None
        if not found:
            raise ConfigError(f"unknown precision {name!r}: write w<2..8>a<4..8 or 16>, such as 'w8a8' or 'w4a8'")
        return Precision(IntFormat(int(found[1]), signed=True), IntFormat(int(found[2]), signed=False))

    def at_least(self, bits: int) -> "Precision":
        return Precision.of(f"w{max(self.weights.bits, bits)}a{max(self.activations.bits, bits)}")

    def __str__(self) -> str:
        return f"w{self.weights.bits}a{self.activations.bits}"
