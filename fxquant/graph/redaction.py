"""Removes the user's data and paths from anything that is stored."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxquant.graph.trees import LITERALS, digest_of, is_text, leaves, map_leaves

_FOLDERS = re.compile(r"""(?<![^\s'"`(=])(?:/|[A-Za-z]:[\\/]+)(?:\.?\w[\w.@+~ -]*[\\/]+)+""")
"""The folders of an absolute path, anywhere in a text."""


@dataclass(frozen=True)
class RedactedTensor:
    """Of a tensor's values, this keeps only whether any is negative, and their magnitude as a power of two."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    low: float
    high: float

    @staticmethod
    def of(x: Tensor) -> "RedactedTensor":
        values = torch.cat([x.detach().cpu().flatten().real.float().nan_to_num(0, 0, 0), torch.zeros(1)])
        if not (x.is_floating_point() or x.is_complex()):
            constant = min(1.0, float(values.max()))  # The number one is valid as an index, a length and a mask.
            return RedactedTensor(tuple(x.shape), x.dtype, constant, constant)
        peak = 2.0 ** math.ceil(math.log2(float(values.abs().max()) or 1))
        low = -peak if values.min() < 0 else -0.0  # Files have always held this zero with its sign.
        return RedactedTensor(tuple(x.shape), x.dtype, low, peak)

    def values(self) -> Tensor:
        """Made-up values. They are the same on every machine and in every release, as NumPy froze this generator."""
        return torch.tensor(np.random.RandomState(0).uniform(self.low, self.high, self.shape)).to(self.dtype)


def redacted(example: Any, convert: Callable[[Tensor], Any] = RedactedTensor.of) -> Any:
    """Tensors go through `convert`, strings become their digests, and objects that a file cannot hold become None."""

    def replace(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return convert(leaf)
        if is_text(leaf):
            return digest_of(str(leaf))
        return leaf if isinstance(leaf, (type, *LITERALS)) else None

    return map_leaves(replace, example)


def with_made_up_values(example: Any) -> Any:
    """The example as `load` would get it back from a file."""
    return redacted(example, lambda x: RedactedTensor.of(x).values().to(x.device))


def holds_path(value: Any) -> bool:
    return isinstance(value, (str, PurePath)) and bool(_FOLDERS.search(str(value)))


def without_folders(value: Any) -> Any:
    """`value` with only the last part of each path. A model of Hugging Face's notes where it was loaded from."""

    def shortened(leaf: Any) -> Any:
        return type(leaf)(_FOLDERS.sub("", str(leaf))) if holds_path(leaf) else leaf

    if not any(map(holds_path, leaves(value))):
        return value
    return map_leaves(shortened, value)
