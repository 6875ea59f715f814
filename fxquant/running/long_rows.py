"""Long rows of tokens for a language model, so that calibration sees the positions that its file takes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.graph.analysis import bind
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured
from fxquant.graph.trees import tensors_in, with_tensors

FEWEST_ROWS = 4  # With fewer rows, a late position would be seen with hardly any variety of tokens.
_LONG_ENOUGH = 0.75  # Data with a row of this share of the wanted length gets no long rows, which cost time.
_MOST_LEARNED = 4096  # No row is longer, since attention's cost grows with the square of the length.
_MOST_RELATIVE = 1024  # Where positions are only relative, further positions bring little that is new.
_SPARE_POSITIONS = 2  # OPT's embedding has this many rows more than it has positions.
_RELATIVE_SETTINGS = ("rope", "rotary", "alibi")


def long_row_length(model: nn.Module, most_tokens: float = math.inf, tokens_in_data: float = math.inf) -> int:
    """How many tokens a row needs so that it shows what `model` does at late positions.

    `most_tokens` is any limit besides the config's, such as a tokenizer's. Every learned position must be reached, even
    if the data has to be repeated. Relative positions need no more than `tokens_in_data` can fill.
    """
    config = getattr(model, "config", None)
    positions = getattr(config, "max_position_embeddings", None)
    if not isinstance(positions, int) or positions < 1:
        return int(min(most_tokens, _MOST_RELATIVE, tokens_in_data / FEWEST_ROWS))
    if has_learned_positions(model):
        return int(min(most_tokens, positions, _MOST_LEARNED))
    return int(min(most_tokens, positions, _MOST_RELATIVE, tokens_in_data / FEWEST_ROWS))


def has_learned_positions(model: Any) -> bool:
    """For a model whose config has `max_position_embeddings`."""
    config = model.config
    return not _names_relative_positions(config) and _has_position_embedding(model, config.max_position_embeddings)


def _names_relative_positions(config: Any) -> bool:
    settings = [name for name, value in vars(config).items() if value]
    return any(word in name for name in settings for word in _RELATIVE_SETTINGS)


def _has_position_embedding(model: nn.Module, positions: int) -> bool:
    sizes = (getattr(module, "num_embeddings", None) for module in model.modules())
    return any(isinstance(size, int) and 0 <= size - positions <= _SPARE_POSITIONS for size in sizes)


def rows_of_length(tokens: Tensor, length: int, fewest: int = FEWEST_ROWS) -> Tensor:
    """If there are too few tokens, they are used again: a position that no row reaches would get a wrong range."""
    count = max(fewest, round(len(tokens) / length))
    starts = torch.arange(count)[:, None] * len(tokens) // count
    return tokens[(starts + torch.arange(length)).to(tokens.device) % len(tokens)]


@dataclass(frozen=True)
class LongRows:
    """Joins the data's texts end to end."""

    example: Call
    names: list[str]
    """The name of each of the example's tensors."""
    length: int

    @staticmethod
    def needed_by(model: Captured, calls: Iterable[Call]) -> "LongRows | None":
        """None unless `model` is a causal language model of `transformers`, and the data has only short rows."""
        example = model.example
        if example is None or not _is_causal_with_known_length(model):
            return None
        names = _input_names(model, example)
        if "input_ids" not in names or not set(names) <= {"input_ids", "attention_mask"}:
            return None
        lengths = [len(text) for text in _texts(calls, names)]
        length = long_row_length(model, tokens_in_data=sum(lengths))
        if not sum(lengths) or max(lengths) >= _LONG_ENOUGH * length:
            return None
        long_rows = LongRows(example, names, length)
        trial = long_rows.made_from([example], only_judges=True)[0]
        return long_rows if trial.is_accepted_by(model) else None

    def made_from(self, calls: Iterable[Call], only_judges: bool = False) -> list[Call]:
        """Calls of one long row each, with about as many tokens in all as `calls` have."""
        texts = [text for text in _texts(calls, self.names) if len(text)]
        if not texts:
            return []
        rows = rows_of_length(torch.cat(texts), self.length, fewest=1 if only_judges else FEWEST_ROWS)
        return [self._call_with(input_ids) for input_ids in rows.split(1)]

    def has_made(self, call: Call) -> bool:
        """The data's own rows are all shorter, but for padding."""
        inputs = dict(zip(self.names, tensors_in(call), strict=True))
        return inputs["input_ids"].shape == (1, self.length) and len(_texts([call], self.names)[0]) == self.length

    def _call_with(self, input_ids: Tensor) -> Call:
        tensors = [
            input_ids.clone() if name == "input_ids" else like.new_ones(input_ids.shape)
            for name, like in zip(self.names, tensors_in(self.example), strict=True)
        ]
        return with_tensors(self.example, tensors)


def is_causal_language_model(model: Captured) -> bool:
    """Whether it is a model of `transformers` that generates text, and has no encoder."""
    return "generate" in vars(model) and not getattr(vars(model).get("config"), "is_encoder_decoder", True)


def _is_causal_with_known_length(model: Captured) -> bool:
    positions = getattr(vars(model).get("config"), "max_position_embeddings", None)
    return is_causal_language_model(model) and isinstance(positions, int)


def _input_names(model: Captured, example: Call) -> list[str]:
    """The names of the example's tensors, in their order. A tensor that is not a plain matrix has an empty name."""
    named = example.kwargs if model.is_opaque else bind(model, example) | example.kwargs
    by_identity = {id(x): name for name, x in named.items() if isinstance(x, Tensor) and x.dim() == 2}
    return [by_identity.get(id(x), "") for x in tensors_in(example)]


def _texts(calls: Iterable[Call], names: list[str]) -> list[Tensor]:
    """Each row of tokens without its padding."""
    texts = []
    for call in calls:
        inputs = dict(zip(names, tensors_in(call), strict=True))
        masks = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
        texts += [row[mask != 0] for row, mask in zip(inputs["input_ids"], masks, strict=True)]
    return texts
