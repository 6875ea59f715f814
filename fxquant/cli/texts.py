"""Text in a file, as people save it, cut into samples of tokens."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fxquant.cli.sampling import spread
from fxquant.errors import DataError, summary

_MOST_BYTES = 1 << 30  # The file is read whole.
# Tokenizing all of a long text would be slow, so stretches from all over it stand for it.
_STRETCHES = 512
_STRETCH_CHARACTERS = 4096
_OTHER_ENCODING = "is not UTF-8 text; save it with that encoding, which a spreadsheet calls CSV UTF-8"
_MOST_CHARACTERS_IN_A_TOKEN = 16  # A passage is cut by this bound, so that the tokenizer reads little in vain.

Tokens = dict[str, Tensor]


def read_text(path: Path) -> str:
    """All of the file, with every line end as "\\n"."""
    content = _read_bytes(path)
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise DataError(f"`{path}`, line {line}: it {_OTHER_ENCODING}") from error
    if "\0" in text:  # UTF-16 without a byte-order mark may be valid UTF-8.
        line = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(f"`{path}`, line {line}: it holds a NUL, and so {_OTHER_ENCODING}")
    if not text or text.isspace():
        raise DataError(f"`{path}` holds no text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_bytes(path: Path) -> bytes:
    too_large = f"`{path}` is larger than {_MOST_BYTES >> 30} GiB; a few hundred lines are enough"
    try:
        with path.open("rb") as file:
            if path.stat().st_size > _MOST_BYTES:
                raise DataError(too_large)
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise DataError(f"cannot read `{path}`: {summary(error)}") from error
    if len(content) > _MOST_BYTES:  # A pipe or a device has no size to ask for.
        raise DataError(too_large)
    return content


def stretches_of(text: str) -> str:
    """The text, or parts from all over it if it is long."""
    step = len(text) // _STRETCHES
    if step > _STRETCH_CHARACTERS:
        return "\n".join(text[start : start + _STRETCH_CHARACTERS] for start in range(0, len(text), step))
    return text


def lines_of(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()]


def starts_with_bos(tokenizer: Any) -> bool:
    return bool(tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id])


def lines_as_tokens(lines: list[str], tokenizer: Any, length: int, most: int, splits: bool = True) -> Tokens:
    """Each line is a sample, padded to the longest. With `splits`, a line of over `length` tokens makes several."""
    chosen = [lines[index] for index in spread(len(lines), most)]
    found = _as_tokens(tokenizer, length, chosen, return_overflowing_tokens=splits)
    picked = spread(len(found["input_ids"]), most)
    return {name: x[picked] for name, x in found.items()}


def pairs_as_tokens(pairs: list[tuple[str, str]], tokenizer: Any, length: int) -> Tokens:
    return _as_tokens(tokenizer, length, [query for query, _ in pairs], [passage for _, passage in pairs])


def passages(lines: list[str], count: int, length: int) -> list[str]:
    """`count` passages. Each joins as many lines as fill `length` tokens, or else all the lines."""
    found = []
    for start in spread(len(lines), count):
        following = lines[start : start + length] + lines[: min(start, length)]
        found.append(" ".join(following)[: length * _MOST_CHARACTERS_IN_A_TOKEN])
    return found


def _as_tokens(tokenizer: Any, length: int, *texts: list[str], **options: Any) -> Tokens:
    options |= {"padding": True, "truncation": True, "max_length": length, "return_attention_mask": True}
    found = tokenizer(*texts, **options, return_tensors="pt")
    return {name: found[name] for name in ("input_ids", "attention_mask", "token_type_ids") if name in found}


def prose_as_tokens(text: str, tokenizer: Any, length: int, most: int) -> tuple[Tensor, Tensor]:
    """What the tokenizer begins a text with, and stretches from all of the running text that fill `length` after it."""
    ids = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    first = torch.tensor([tokenizer.bos_token_id] if starts_with_bos(tokenizer) else [], dtype=torch.long)
    if len(ids) < 2:
        raise DataError(f"the text has {len(ids)} token, and a language model needs at least two")
    width = min(length - len(first), len(ids))
    rows = ids[: len(ids) // width * width].view(-1, width)
    return first, rows[spread(len(rows), most)]
