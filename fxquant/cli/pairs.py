"""Pairs of texts, for a model that scores two at once."""

import itertools
import math
import random
from typing import Any

from fxquant.cli.corpus import Texts
from fxquant.cli.sampling import spread

_QUERY_WORDS = (3, 12)  # A made-up query has from 3 to 12 words, as a search or a short question does.
_OWN_SHARE = 0.75  # At most this share of the samples are a file's own pairs.
_MOST_FROM_A_LINE = 4  # Further pairs with the same passage would bring little that is new.
_CROSS_ENCODER_SETTINGS = ("sbert_ce_default_activation_function", "sentence_transformers")


def takes_pairs(model: Any, has_own_pairs: bool) -> bool:
    """Whether the model reranks, judges entailment or answers questions, or classifies the file's own pairs."""
    name = type(model).__name__
    config = model.config
    if name.endswith("ForQuestionAnswering"):
        return True
    if not name.endswith("ForSequenceClassification"):
        return False
    is_cross_encoder = any(hasattr(config, key) for key in _CROSS_ENCODER_SETTINGS)
    judges_entailment = any("entail" in str(label).lower() for label in config.id2label.values())
    return config.num_labels == 1 or is_cross_encoder or judges_entailment or has_own_pairs


def as_pairs(rows: list[Texts], most: int) -> list[tuple[str, str]]:
    """The first two texts of each row. A text that stands alone is a passage, for which a query is made.

    A file may hold only pairs that match. So that scores span their whole range, its queries also meet other passages,
    and a query that is made has words of its passage, of another row, or of both.
    """
    draw = random.Random(0)

    def query_for(passage: str) -> str:
        own, other = _some_words(passage, draw), _some_words(" ".join(draw.choice(rows)), draw)
        mixed = own[: len(own) // 2] + other[len(other) // 2 :]
        return " ".join(draw.choice([own, mixed, other]))

    def pair_from(row: Texts) -> tuple[str, str]:
        first, *others = row
        return (first, others[0]) if others else (query_for(first), first)

    if all(len(row) == 1 for row in rows):
        return [pair_from(rows[index]) for index in spread(len(rows), most)]
    pairs = [pair_from(rows[index]) for index in spread(len(rows), math.ceil(_OWN_SHARE * most))]
    mismatched = min(most, _MOST_FROM_A_LINE * len(pairs)) - len(pairs)
    passages = itertools.islice(itertools.cycle(passage for _, passage in pairs), mismatched)
    return pairs + [(draw.choice(pairs)[0], passage) for passage in passages]


def _some_words(line: str, draw: random.Random) -> list[str]:
    words = line.split()
    if len(words) == 1:  # Some scripts have no spaces.
        return [line[: draw.randint(*_QUERY_WORDS)]]
    count = min(len(words), draw.randint(*_QUERY_WORDS))
    start = draw.randint(0, len(words) - count)
    return words[start : start + count]
