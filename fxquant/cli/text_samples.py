"""The samples of a text model, at the lengths that its file will take."""

import argparse
import math
import warnings
from typing import Any

import torch
from torch import nn

from fxquant.cli.corpus import Corpus
from fxquant.cli.options import ROWS
from fxquant.cli.padding import agree_on_padding
from fxquant.cli.pairs import as_pairs, takes_pairs
from fxquant.cli.sampling import BATCH, spread
from fxquant.cli.texts import Tokens, lines_as_tokens, pairs_as_tokens, passages, prose_as_tokens
from fxquant.errors import AccuracyWarning, ConfigError
from fxquant.running.long_rows import long_row_length, rows_of_length

LINES = 256  # This is the default of `--count` for an encoder. More would mainly cost time.
_USUAL_LENGTH = 128  # Most lines fit into this many tokens, and attention is still cheap there.
_SHORTEST = 4  # A pair of texts needs room for the tokenizer's own tokens.
_MOST_PASSAGES = 5  # A long passage costs as much as many lines, and serves only to reach the late positions.
_FEWEST_SAMPLES = 16  # With fewer samples, hardly any are held out to judge the student.
_NO_LIMIT = 1 << 31  # A tokenizer that knows no limit states a huge one.


def longest_text(model: Any, tokenizer: Any) -> float:
    """The most tokens that the model takes."""
    limits = [tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", None)]
    for name, module in model.named_modules():
        # RoBERTa and its kin count their positions from behind the padding index.
        if name.endswith("position_embeddings") and isinstance(module, nn.Embedding) and module.padding_idx is not None:
            limits.append(module.num_embeddings - module.padding_idx - 1)
    return min((limit for limit in limits if limit and 0 < limit < _NO_LIMIT), default=math.inf)


def _lengths(model: Any, longest: float, asked: int | None) -> tuple[int, int]:
    """The most tokens in a usual sample, and in a long sample."""
    if asked is None:
        return int(min(_USUAL_LENGTH, longest)), long_row_length(model, longest)
    if not _SHORTEST <= asked <= longest:
        raise ConfigError(f"--length must be from {_SHORTEST} to {longest}, which is the most that the model takes")
    return asked, asked


def encoder_batches(
    model: Any, tokenizer: Any, longest: float, corpus: Corpus, options: argparse.Namespace, most: int
) -> list[Tokens]:
    """Lines or pairs, and a few long passages that are joined from lines."""
    agree_on_padding(model, tokenizer, options.model)
    usual_length, long_length = _lengths(model, longest, options.length)
    long_count = min(_MOST_PASSAGES, most // BATCH) if options.text and not options.length else 0
    short_count = most - long_count
    are_pairs = options.samples == "pairs" if options.samples else takes_pairs(model, corpus.has_pairs)
    long = None
    if are_pairs:
        rows = corpus.rows(tokenizer)
        pairs = as_pairs(rows, short_count)
        short = pairs_as_tokens(pairs, tokenizer, usual_length)
        if long_count:
            long = pairs_as_tokens(_long_pairs(pairs, long_count, long_length), tokenizer, long_length)
    else:
        lines = corpus.lines(tokenizer)
        short = lines_as_tokens(lines, tokenizer, usual_length, short_count)
        if long_count:
            joined = passages(lines, long_count, long_length)
            long = lines_as_tokens(joined, tokenizer, long_length, long_count, splits=False)

    distinct = len(rows) if are_pairs else len(short["input_ids"])
    if options.text and distinct < min(_FEWEST_SAMPLES, short_count):
        _warn_of_little(f"{distinct} samples", f"{LINES} lines")
    if long is None or long["input_ids"].shape[1] <= short["input_ids"].shape[1]:
        return _split(short, BATCH)
    # The first sample is the example, and is best short.
    first = {name: x[:1] for name, x in short.items()}
    rest = {name: x[1:] for name, x in short.items()}
    return [first, *_split(long, 1), *_split(rest, BATCH)]


def _long_pairs(pairs: list[tuple[str, str]], count: int, length: int) -> list[tuple[str, str]]:
    queries = [pairs[index][0] for index in spread(len(pairs), count)]
    joined = passages([passage for _, passage in pairs], count, length)
    return list(zip(queries, joined, strict=True))


def causal_batches(
    model: Any, tokenizer: Any, longest: float, corpus: Corpus, options: argparse.Namespace, most: int
) -> list[dict[str, Any]]:
    """Rows of running text, with as many tokens in all as `most` rows of the usual length have."""
    if options.samples:
        raise ConfigError(f"--samples is for an encoder, and `{options.model}` reads running text")
    usual_length, long_length = _lengths(model, longest, options.length)
    start, stretches = prose_as_tokens(corpus.prose(tokenizer), tokenizer, usual_length, most)
    tokens = stretches.flatten()
    bodies = stretches
    if options.text and long_length > usual_length:
        bodies = rows_of_length(tokens, long_length - len(start))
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
