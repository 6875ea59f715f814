"""Which columns of a file's records hold its text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fxquant.cli.records import Record, has_letters, plain_name
from fxquant.errors import ConfigError, DataError

_SINGLES = ("messages", "conversations", "conversation", "text")
"""The first of these that a file has is its text, whatever else it has."""
_PAIRS = {
    "text": ("text_pair",),
    "query": ("passage", "positive", "document", "text", "answer"),
    "question": ("passage", "context", "text", "answer"),
    "anchor": ("positive",),
    "sentence1": ("sentence2",),
    "premise": ("hypothesis",),
    "source": ("target",),
    "src": ("tgt",),
    "input": ("target", "output"),
    "prompt": ("completion", "response"),
    "article": ("summary", "highlights"),
    "document": ("summary",),
    "dialogue": ("summary",),
}
"""The usual names of the first text of a pair, each with those of the second."""
USUAL_NAMES = frozenset(("body", "content", "review", "sentence")).union(_SINGLES, _PAIRS, *_PAIRS.values())
"""A row with one of these is a table's header."""

_SHORTEST_UNSPACED_TEXT = 8  # In a script without spaces, so many characters are more than a label.
_MOST_LISTED = 12


class Columns:
    """`asked` is what `--column` gave: names, or numbers that count from 1."""

    def __init__(self, path: Path, records: list[Record], asked: Sequence[str]) -> None:
        self._path = path
        values: dict[str, list[Any]] = {}
        for record in records:
            for name, value in record.fields.items():
                values.setdefault(name, []).append(value)
        self._names = list(values)
        self._with_words = [name for name in values if any(map(_has_words, values[name]))]
        self._with_prose = [name for name in self._with_words if _is_mostly_prose(values[name])] or self._with_words
        if len(asked) > 2:
            raise ConfigError("give --column once, or twice for the two texts of a pair")
        self._asked = [self._named(name) for name in asked]
        if not self._with_words:
            raise DataError(f"`{path}` has no column of text; its columns are {_listed(self._names)}")

    def _named(self, asked: str) -> str:
        name = plain_name(asked)
        if name.isdecimal() and name not in self._names and 1 <= int(name) <= len(self._names):
            name = self._names[int(name) - 1]
        if name not in self._names:
            raise ConfigError(f"`{self._path}` has no column `{asked}`; its columns are {_listed(self._names)}")
        if name not in self._with_words:
            raise DataError(f"the column `{asked}` of `{self._path}` holds no text")
        return name

    @property
    def pair(self) -> list[str]:
        """The two columns that make a pair, or none."""
        if self._asked:
            return self._asked if len(self._asked) == 2 else []
        for first, seconds in _PAIRS.items():
            for second in seconds:
                if first in self._with_words and second in self._with_prose:  # A `target` may be a label.
                    return [first, second]
        return self._without_header[:2] if len(self._without_header) > 1 else []

    @property
    def _without_header(self) -> list[str]:
        """A TSV file without a header is read as plain lines with tabs are."""
        is_bare_tsv = self._path.suffix.lower() == ".tsv" and all(map(str.isdecimal, self._names))
        return self._with_words if is_bare_tsv else []

    @property
    def texts(self) -> list[str]:
        """The columns to read where no pair is wanted."""
        usual = [name for name in _SINGLES if name in self._with_words]
        if found := self._asked or usual[:1] or self._without_header:
            return found
        if len(self._with_prose) > 1:
            raise ConfigError(
                f"`{self._path}` has text in the columns {_listed(self._with_prose)}; choose one with --column, "
                "or give that twice for pairs"
            )
        return self._with_prose


def _has_words(value: Any) -> bool:
    if isinstance(value, list):
        return any(isinstance(turn, dict) for turn in value)
    return isinstance(value, str) and has_letters(value)


def _is_mostly_prose(values: list[Any]) -> bool:
    """Labels, ids and dates are not."""
    filled = [value for value in values if value]
    return 2 * sum(map(_is_prose, filled)) >= len(filled)


def _is_prose(value: Any) -> bool:
    if not isinstance(value, str):
        return _has_words(value)
    is_unspaced_script = not value.isascii() and len(value) >= _SHORTEST_UNSPACED_TEXT
    return has_letters(value) and (" " in value.strip() or is_unspaced_script)


def _listed(names: list[str]) -> str:
    listed = ", ".join(f"`{name}`" for name in names[:_MOST_LISTED])
    return f"{listed} and more" if len(names) > _MOST_LISTED else listed or "none"
