"""What takes the place of a user's data and paths in anything that is stored."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fxquant.graph.trees import LITERALS, digest_of, is_text, leaves, map_leaves

_FOLDERS = re.compile(r"""(?<![^\s'"`(=])(?:/|[A-Za-z]:[\\/]+)(?:\.?\w[\w.@+~ -]*[\\/]+)+""")
"""Of an absolute path, anywhere in a text."""


@dataclass(frozen=True)
class StandIn:
    """Of a tensor's values it keeps only whether any is negative, and their magnitude as a power of two."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    low: float
    high: float

    @staticmethod
    def of(x: Tensor) -> "StandIn":
        values = torch.cat([x.detach().cpu().flatten().real.float().nan_to_num(0, 0, 0), torch.zeros(1)])
        if not (x.is_floating_point() or x.is_complex()):  # one is valid as an index, a length and a mask
            return StandIn(tuple(x.shape), x.dtype, *[min(1.0, float(values.max()))] * 2)
        peak = 2.0 ** math.ceil(math.log2(float(values.abs().max()) or 1))
        return StandIn(tuple(x.shape), x.dtype, -peak * bool(values.min() < 0), peak)

    def values(self) -> Tensor:
        """The same on every machine and in every release: NumPy has frozen this generator."""
        return torch.tensor(np.random.RandomState(0).uniform(self.low, self.high, self.shape)).to(self.dtype)


class Spread(NamedTuple):
    """Of all the values that one input had, to two digits."""

    mean: float
    deviation: float
    low: float
    high: float

    @staticmethod
    def of(tensors: list[Tensor]) -> "Spread":
        values = torch.cat([x.detach().cpu().flatten().real.float() for x in tensors])
        values = values[values.isfinite()] if values.isfinite().any() else torch.zeros(1)
        found = (values.mean(), values.std(correction=0), values.min(), values.max())
        return Spread(*(float(f"{number:.2g}") for number in found))

    def draw(self, like: Tensor) -> Tensor:
        values = torch.randn(like.shape) * self.deviation + self.mean
        if like.is_floating_point():
            return (
                values.clamp(self.low, self.high).to(like.dtype).where(like.isfinite(), like)
            )  # a mask keeps its -inf
        highest = self.high if self.high < 100 else 0.9 * self.high  # which may have been rounded up
        return values.clamp(self.low, highest).round().to(like.dtype)


def with_stand_ins(example: Any, convert: Callable[[Tensor], Any] = StandIn.of) -> Any:
    """Strings become their digests, and objects that a file cannot hold become None."""

    def replace(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return convert(leaf)
        if is_text(leaf):
            return digest_of(str(leaf))
        return leaf if isinstance(leaf, (type, *LITERALS)) else None

    return map_leaves(replace, example)


def made_up(example: Any) -> Any:
    return with_stand_ins(example, lambda x: StandIn.of(x).values().to(x.device))


def holds_path(value: Any) -> bool:
    return isinstance(value, (str, PurePath)) and bool(_FOLDERS.search(str(value)))


def without_folders(value: Any) -> Any:
    """A model may note where it was loaded from, as those of Hugging Face do in their config."""
    if not any(map(holds_path, leaves(value))):
        return value
    return map_leaves(lambda leaf: type(leaf)(_FOLDERS.sub("", str(leaf))) if holds_path(leaf) else leaf, value)
