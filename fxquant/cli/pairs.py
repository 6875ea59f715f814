"""Pairs of texts, for a model that scores two at once."""

import random
from typing import Any

_QUERY_WORDS = (3, 12)
_CROSS_ENCODER_SETTINGS = ("sbert_ce_default_activation_function", "sentence_transformers")


def takes_pairs(model: Any, lines: list[str]) -> bool:
    """Whether it is a reranker, judges entailment or answers questions, or classifies what the file gives as pairs."""
    name, config = type(model).__name__, model.config
    if name.endswith("ForQuestionAnswering"):
        return True
    if not name.endswith("ForSequenceClassification"):
        return False
    is_cross_encoder = any(hasattr(config, key) for key in _CROSS_ENCODER_SETTINGS)
    judges_entailment = any("entail" in str(label).lower() for label in config.id2label.values())
    return config.num_labels == 1 or is_cross_encoder or judges_entailment or all("\t" in line for line in lines)


def as_pairs(lines: list[str]) -> list[tuple[str, str]]:
    """The first two columns of a line with a tab. Any other line is a passage, for which a query is made.

    A query has words of its passage, of another line, or of both, so that the scores span their whole range.
    """
    draw = random.Random(0)

    def query_for(passage: str) -> str:
        own, other = _some_words(passage, draw), _some_words(draw.choice(lines), draw)
        mixed = own[: len(own) // 2] + other[len(other) // 2 :]
        return " ".join(draw.choice([own, mixed, other]))

    columns = [[part.strip() for part in line.split("\t") if part.strip()] for line in lines]
    return [(parts[0], parts[1]) if len(parts) > 1 else (query_for(parts[0]), parts[0]) for parts in columns]


def _some_words(line: str, draw: random.Random) -> list[str]:
    words = line.split()
    if len(words) == 1:  # Some scripts have no spaces.
        return [line[: draw.randint(*_QUERY_WORDS)]]
    count = min(len(words), draw.randint(*_QUERY_WORDS))
    start = draw.randint(0, len(words) - count)
    return words[start : start + count]
