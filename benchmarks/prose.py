"""English text, from the prose of Python's own help."""

import random
import re
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers


def paragraphs() -> list[str]:
    """In a fixed, shuffled order, and none twice."""
    parts = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    found = list(dict.fromkeys(part for part in parts if re.fullmatch(r"[A-Z][^=|>]{80,}\.", part)))
    return random.Random(0).sample(found, len(found))


def other_paragraphs(path: Path) -> list[str]:
    """Those of a text file, or the entries of a fortune file."""
    parts = (" ".join(part.split()) for part in re.split(r"\n%?\n", path.read_text("utf-8")))
    return [part for part in parts if len(part) > 80]


def token_rows(name: str, count: int, length: int, text: str | None = None) -> torch.Tensor:
    """`text`, or else the paragraphs end to end, cut into rows."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(text or "\n\n".join(paragraphs()), return_tensors="pt", verbose=False).input_ids
    return ids[0, : count * length].view(count, length)
