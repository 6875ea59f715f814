"""Long rows of tokens for a causal language model, so that calibration sees the positions that its file takes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxquant.graph.analysis import bind
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured
from fxquant.graph.trees import tensors_in, with_tensors

FEWEST_ROWS = 4
_FAR_ENOUGH = 0.75  # of the wanted length
_MOST_LEARNED = 4096  # positions. No row is made longer, since attention's cost grows with the square.
_MOST_RELATIVE = 1024  # Where positions are only relative, further ones bring little that is new.
_SPARE_POSITIONS = 2  # OPT's embedding has so many rows more than it has positions.


def rows_of_length(tokens: Tensor, length: int, fewest: int = FEWEST_ROWS) -> Tensor:
    """Too few tokens are used again, since a position that no row reaches would get a wrong range."""
    count = max(fewest, round(len(tokens) / length))
    starts = torch.arange(count)[:, None] * len(tokens) // count
    return tokens[(starts + torch.arange(length)).to(tokens.device) % len(tokens)]


@dataclass
class LongRows:
    """Joins the data's texts end to end."""

    example: Call
    names: list[str]
    """Of the example's tensors."""
    length: int

    @staticmethod
    def needed_by(model: Captured, calls: Iterable[Call]) -> "LongRows | None":
        """None for any model but a causal one of `transformers`, and for data that has such rows already."""
        config: Any = vars(model).get("config")
        positions, example = getattr(config, "max_position_embeddings", None), model.example
        is_causal = "generate" in vars(model) and not getattr(config, "is_encoder_decoder", True)
        if not is_causal or not isinstance(positions, int) or example is None:
            return None
        names = _names(model, example)
        if "input_ids" not in names or not set(names) <= {"input_ids", "attention_mask"}:
            return None
        result = LongRows(example, names, min(positions, _MOST_LEARNED))
        lengths = list(map(len, result._texts(calls)))
        if not _has_learned_positions(model, positions):
            result.length = min(positions, _MOST_RELATIVE, sum(lengths) // FEWEST_ROWS)
        if not sum(lengths) or max(lengths) >= _FAR_ENOUGH * result.length:
            return None
        return result if result.made_from([example], only_judges=True)[0].is_accepted_by(model) else None

    def made_from(self, calls: Iterable[Call], only_judges: bool = False) -> list[Call]:
        """About as many tokens as the calls have."""
        texts = [text for text in self._texts(calls) if len(text)]
        if not texts:
            return []
        batches = rows_of_length(torch.cat(texts), self.length, 1 if only_judges else FEWEST_ROWS).split(1)
        like = list(zip(self.names, tensors_in(self.example), strict=True))
        return [
            with_tensors(
                self.example, [ids.clone() if name == "input_ids" else x.new_ones(ids.shape) for name, x in like]
            )
            for ids in batches
        ]

    def _texts(self, calls: Iterable[Call]) -> list[Tensor]:
        """Each row without its padding."""
        texts = []
        for call in calls:
            inputs = dict(zip(self.names, tensors_in(call), strict=True))
            masks = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
            texts += [row[mask != 0] for row, mask in zip(inputs["input_ids"], masks, strict=True)]
        return texts


def _names(model: Captured, example: Call) -> list[str]:
    """Of the example's tensors, in their order. One that is not a plain matrix has none."""
    named = example.kwargs if model.is_opaque else bind(model, example) | example.kwargs
    by_identity = {id(x): name for name, x in named.items() if isinstance(x, Tensor) and x.dim() == 2}
    return [by_identity.get(id(x), "") for x in tensors_in(example)]


def _has_learned_positions(model: Captured, positions: int) -> bool:
    sizes = (getattr(module, "num_embeddings", None) for module in model.modules())
    return any(isinstance(size, int) and 0 <= size - positions <= _SPARE_POSITIONS for size in sizes)
