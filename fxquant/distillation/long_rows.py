"""Joins a causal language model's short rows of tokens, so that calibration sees the positions that its file takes."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fxquant.graph.analysis import bind
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured
from fxquant.graph.trees import tensors_in, with_tensors

_FEWEST_ROWS = 4
_FAR_ENOUGH = 0.75  # of the wanted length
_MOST_LEARNED = 4096  # positions. No row is made longer, since attention's cost grows with the square.
_MOST_RELATIVE = 1024  # Where positions are only relative, further ones bring little that is new.
_SPARE_POSITIONS = 2  # OPT's embedding has so many rows more than it has positions.


def long_rows(model: Captured, calls: Iterable[Call]) -> list[Call] | None:
    """The same tokens in long rows. None for any other model, and for data that has such rows already."""
    config: Any = vars(model).get("config")
    positions, example = getattr(config, "max_position_embeddings", None), model.example
    is_causal = "generate" in vars(model) and not getattr(config, "is_encoder_decoder", True)
    if not is_causal or not isinstance(positions, int) or example is None:
        return None
    names = _names(model, example)
    if "input_ids" not in names or not set(names) <= {"input_ids", "attention_mask"}:
        return None
    texts = [text for call in calls for text in _texts(dict(zip(names, tensors_in(call), strict=True)))]
    tokens = torch.cat(texts) if texts else torch.zeros(0)
    if _has_learned_positions(model, positions):
        length = min(positions, _MOST_LEARNED)
    else:
        length = min(positions, _MOST_RELATIVE, len(tokens) // _FEWEST_ROWS)
    if not len(tokens) or max(map(len, texts)) >= _FAR_ENOUGH * length:
        return None
    # Too little text is used again, at other positions.
    count = max(_FEWEST_ROWS, math.ceil(len(tokens) / length))
    starts = torch.arange(count)[:, None] * len(tokens) // count
    rows = tokens[(starts + torch.arange(length)).to(tokens.device) % len(tokens)].split(1)
    like = dict(zip(names, tensors_in(example), strict=True))
    result = [
        with_tensors(example, [row if name == "input_ids" else x.new_ones(row.shape) for name, x in like.items()])
        for row in rows
    ]
    return result if result[0].is_accepted_by(model) else None


def _names(model: Captured, example: Call) -> list[str]:
    """Of the example's tensors, in their order. One that is not a plain matrix has none."""
    named = example.kwargs if model.is_opaque else bind(model, example) | example.kwargs
    by_identity = {id(x): name for name, x in named.items() if isinstance(x, Tensor) and x.dim() == 2}
    return [by_identity.get(id(x), "") for x in tensors_in(example)]


def _texts(inputs: dict[str, Tensor]) -> list[Tensor]:
    """Each row without its padding."""
    ids = inputs["input_ids"]
    masks = inputs.get("attention_mask", torch.ones_like(ids))
    return [row[mask != 0] for row, mask in zip(ids, masks, strict=True)]


def _has_learned_positions(model: Captured, positions: int) -> bool:
    sizes = (getattr(module, "num_embeddings", None) for module in model.modules())
    return any(isinstance(size, int) and 0 <= size - positions <= _SPARE_POSITIONS for size in sizes)
