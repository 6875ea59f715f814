"""How much of the data a step needs. That depends on how many pixels or tokens each sample has."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, ops
from fxquant.graph.trees import tensors_in
from fxquant.nn import QuantLayer
from fxquant.running.batches import Batches, share_of
from fxquant.running.cache import SpillList

_MOSTLY_TOKENS = 0.8  # A graph runs over tokens if more than this share of its layers do.


class Portion(NamedTuple):
    """As little data as has all of these."""

    positions: int
    """Pixels or tokens, at the graph's median layer."""
    samples: int
    sequences: int
    """It takes the place of `samples` in a graph that runs over tokens, which differ more than an image's pixels."""
    batches: int = 1
    share: float = 0.0
    text_positions: int = 0
    """If given, it takes the place of `positions` for token ids, of which many are padding."""


class Sizes:
    """Tells the samples and positions in a graph's calls. Where the graph has no example, a sample is one position."""

    def __init__(self, graph: Captured, calls: SpillList) -> None:
        self._calls = calls
        layers = [op for op in ops(graph) if isinstance(op.module, QuantLayer) and op.module.is_from_model and op.shape]
        self.runs_over_tokens = sum(map(_is_over_tokens, layers)) > _MOSTLY_TOKENS * len(layers)
        inputs = tensors_in(graph.example)
        self._reads_text = self.runs_over_tokens and bool(inputs) and not inputs[0].is_floating_point()
        self._positions_per_value = None
        if layers and inputs:
            # Shapes were recorded on the example, and positions grow with the input.
            positions = sorted(math.prod(op.shape or ()) / op.module.geometry.out_channels for op in layers)
            self._positions_per_value = positions[(len(positions) - 1) // 2] / max(1, inputs[0].numel())

    def samples(self, batch: int) -> int:
        shape = self._calls.first_shape(batch)
        return max(1, shape[0]) if shape else 1

    def positions(self, batch: int) -> float:
        if not self._positions_per_value:
            return self.samples(batch)
        return self._positions_per_value * max(1, self._calls.first_shape(batch).numel())

    def portion(self, batches: Sequence[int], portion: Portion, most_samples: float = math.inf) -> list[int]:
        """The fewest of `batches` that make up the portion if each is cut to `most_samples`, spread over them all."""
        wanted_samples = portion.sequences if self.runs_over_tokens else portion.samples
        wanted_batches = max(portion.batches, portion.share * len(batches))
        wanted_positions = portion.text_positions if self._reads_text and portion.text_positions else portion.positions
        chosen: list[int] = []
        samples = positions = 0.0
        for batch in share_of(batches):
            if len(chosen) >= wanted_batches and samples >= wanted_samples and positions >= wanted_positions:
                break
            chosen.append(batch)
            taken = min(self.samples(batch), most_samples)
            samples += taken
            positions += self.positions(batch) * taken / self.samples(batch)
        return sorted(chosen)


def part_of(data: Batches, model: Captured, portion: Portion) -> Batches:
    """That portion of the data, from the user's own rows and not from the long rows that were joined from them."""
    batches = data.read_for(model)
    own = [index for index in range(len(batches.calls)) if index not in batches.joined]
    return data.part(model, Sizes(model, batches.calls).portion(own, portion))


def _is_over_tokens(layer: Op) -> bool:
    return not layer.module.geometry.kernel and len(layer.shape or ()) > 2
