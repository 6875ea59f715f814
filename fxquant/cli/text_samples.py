"""The samples of a text model, at the lengths that its file will take."""

import argparse
import math
import warnings
from typing import Any

import torch
from torch import nn

from fxquant.cli.pairs import as_pairs, takes_pairs
from fxquant.cli.sampling import spread
from fxquant.cli.texts import Tokens, lines_as_tokens, lines_of, pairs_as_tokens, passages, prose_as_tokens
from fxquant.errors import AccuracyWarning, ConfigError
from fxquant.running.long_rows import rows_of_length

LINES, ROWS = 256, 64
_USUAL_LENGTH = 128
_LONG = 1024
"""Where positions are relative, no embedding differs further on, and longer rows would mainly cost time."""
_BATCH = 8
_MOST_PASSAGES = 5
_FEWEST_SAMPLES = 16


def longest_text(model: Any, tokenizer: Any) -> float:
    """The most tokens that the model takes."""
    limits = [tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", None)]
    for name, table in model.named_modules():
        # RoBERTa and its kin count their positions from behind the padding index.
        if name.endswith("position_embeddings") and isinstance(table, nn.Embedding) and table.padding_idx is not None:
            limits.append(table.num_embeddings - table.padding_idx - 1)
    return min((limit for limit in limits if limit and 0 < limit < 1 << 31), default=math.inf)


def _lengths(model: Any, longest: float, asked: int | None) -> tuple[int, int]:
    """The most tokens in a usual sample, and in a long one."""
    if asked is not None:
        if not 4 <= asked <= longest:
            raise ConfigError(f"--length must be from 4 to {longest}, which is the most that the model takes")
        return asked, asked
    settings = (name for name, value in model.config.to_dict().items() if value)
    is_relative = longest == math.inf or any(word in name for name in settings for word in ("rope", "rotary", "alibi"))
    return int(min(_USUAL_LENGTH, longest)), int(min(_LONG, longest) if is_relative else longest)


def encoder_batches(
    model: Any, tokenizer: Any, longest: float, text: str, options: argparse.Namespace, most: int
) -> list[Tokens]:
    """Lines or pairs, and a few long passages that are joined from lines."""
    if tokenizer.pad_token is None:
        raise ConfigError(f"the tokenizer of `{options.model}` has no padding token; use fxquant.quantize from Python")
    lines, (usual, long) = lines_of(text), _lengths(model, longest, options.length)
    are_pairs = options.samples == "pairs" if options.samples else takes_pairs(model, lines)
    count = min(_MOST_PASSAGES, most // _BATCH) if options.text and not options.length else 0
    if are_pairs:
        pairs = as_pairs(lines, most - count)
        short = pairs_as_tokens(pairs, tokenizer, usual)
        queries = [pairs[index][0] for index in spread(len(pairs), count)]
        joined = list(zip(queries, passages([passage for _, passage in pairs], count, long), strict=True))
        longer = pairs_as_tokens(joined, tokenizer, long) if joined else None
    else:
        short = lines_as_tokens(lines, tokenizer, usual, most - count)
        longer = lines_as_tokens(passages(lines, count, long), tokenizer, long, count, splits=False) if count else None
    found = len(lines) if are_pairs else len(short["input_ids"])
    if options.text and found < min(_FEWEST_SAMPLES, most - count):
        _warn_of_little(f"{found} samples", f"{LINES} lines")
    if longer is None or longer["input_ids"].shape[1] <= short["input_ids"].shape[1]:
        return _split(short, _BATCH)
    # The first sample is the example, and is best short.
    first, rest = ({name: x[part] for name, x in short.items()} for part in (slice(1), slice(1, None)))
    return [first, *_split(longer, 1), *_split(rest, _BATCH)]


def causal_batches(
    model: Any, tokenizer: Any, longest: float, text: str, options: argparse.Namespace, most: int
) -> list[dict[str, Any]]:
    """Rows of running text, with as many tokens in all as `most` rows of the usual length have."""
    if options.samples:
        raise ConfigError(f"--samples is for an encoder, and `{options.model}` reads running text")
    usual, long = _lengths(model, longest, options.length)
    start, stretches = prose_as_tokens(text, tokenizer, usual, most)
    tokens = stretches.flatten()
    bodies = rows_of_length(tokens, long - len(start)) if options.text and long > usual else stretches
    is_repeated = bodies.numel() > len(tokens)
    if options.text and len(stretches) < most and (is_repeated or len(stretches) < _FEWEST_SAMPLES):
        _warn_of_little(f"{len(tokens):,} tokens", f"{ROWS * _USUAL_LENGTH:,} tokens")
    rows = [torch.cat([start, body])[None] for body in bodies]
    return [{"input_ids": row, "attention_mask": torch.ones_like(row), "use_cache": False} for row in rows]


def _split(tokens: Tokens, size: int) -> list[Tokens]:
    count = len(tokens["input_ids"])
    return [{name: x[start : start + size] for name, x in tokens.items()} for start in range(0, count, size)]


def _warn_of_little(found: str, wanted: str) -> None:
    warnings.warn(
        f"too little text: it gives {found}. On other text the result will be worse than the figures say; "
        f"give about {wanted}",
        AccuracyWarning,
        stacklevel=1,
    )
