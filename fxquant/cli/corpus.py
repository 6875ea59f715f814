"""What `--text` names, in the three shapes that models take: separate texts, pairs and running text."""

import ast
import copy
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fxquant.cli.chats import Chat, without_bos
from fxquant.cli.columns import USUAL_NAMES, Columns
from fxquant.cli.records import SUFFIXES, Record, plain_name, records_of
from fxquant.cli.sampling import spread
from fxquant.cli.texts import lines_of, read_text, stretches_of
from fxquant.errors import ConfigError, DataError
from fxquant.tracing.source_lines import warn

Texts = tuple[str, ...]
"""The texts of one line or record. The first two are a pair."""

_MOST_CHATS = 2048  # A template is slow, and so many chats hold far more tokens than are used.
_ARCHIVES = (".gz", ".zip", ".bz2", ".xz", ".zst")


class Corpus(ABC):
    has_pairs: bool
    """Whether the file is made of pairs."""

    @abstractmethod
    def lines(self, tokenizer: Any) -> list[str]:
        """The separate texts."""

    @abstractmethod
    def rows(self, tokenizer: Any) -> list[Texts]:
        """The pairs, such as a query and a passage or a source and its target. A text without a partner is alone."""

    @abstractmethod
    def prose(self, tokenizer: Any) -> str:
        """All the texts in a row."""

    @abstractmethod
    def in_lower_case(self) -> "Corpus": ...


def read_corpus(path: Path, columns: Sequence[str] = ()) -> Corpus:
    if path.suffix.lower() in _ARCHIVES:
        raise DataError(f"`{path}` is compressed; unpack it first")
    if path.suffix.lower() not in SUFFIXES:
        if columns:
            raise ConfigError(f"--column is for files that end in {', '.join(SUFFIXES)}, and `{path}` is plain text")
        return PlainText(read_text(path))
    asked = {plain_name(name) for name in columns if not name.isdecimal()}
    records = records_of(path, read_text(path), USUAL_NAMES, asked)
    if not records:
        raise DataError(f"`{path}` holds no text")
    return RecordedText(path, records, columns)


class PlainText(Corpus):
    def __init__(self, text: str) -> None:
        self._text = stretches_of(text.strip())
        self.has_pairs = all("\t" in line for line in lines_of(self._text))

    def lines(self, tokenizer: Any) -> list[str]:
        return lines_of(self._text)

    def rows(self, tokenizer: Any) -> list[Texts]:
        return [tuple(cell.strip() for cell in line.split("\t") if cell.strip()) for line in lines_of(self._text)]

    def prose(self, tokenizer: Any) -> str:
        return self._text

    def in_lower_case(self) -> "PlainText":
        return PlainText(self._text.lower())


class RecordedText(Corpus):
    """The text in some columns of a file's records. A record whose cells there are empty is left out."""

    def __init__(self, path: Path, records: list[Record], asked: Sequence[str]) -> None:
        self._path, self._records = path, records
        self._columns = Columns(path, records, asked)
        self._lowers_case = False
        self.has_pairs = bool(self._columns.pair)

    def lines(self, tokenizer: Any) -> list[str]:
        found = []
        for value in self._values():
            if isinstance(value, str):
                found.append(value)
            elif tokenizer.chat_template:
                found.append(without_bos(value.through_template(tokenizer), tokenizer))
            else:
                found += value.texts
        return [self._cleaned(text) for text in found]

    def rows(self, tokenizer: Any) -> list[Texts]:
        found = []
        for values in self._cells(self._columns.pair or self._columns.texts):
            # The pair of a chat is its last answer and what that answers.
            texts = [text for value in values for text in ([value] if isinstance(value, str) else value.texts[-2:])]
            found.append(tuple(map(self._cleaned, texts)))
        return found

    def prose(self, tokenizer: Any) -> str:
        values = self._values()
        if any(isinstance(value, Chat) for value in values):
            if tokenizer.chat_template:
                parts = [f"{x}\n" if isinstance(x, str) else x.through_template(tokenizer) for x in values]
                return stretches_of(self._cleaned(without_bos("".join(parts), tokenizer)))
            warn(f"the model has no chat template, so the turns in `{self._path}` are read as plain text")
        return stretches_of("\n".join(self.lines(tokenizer)))

    def in_lower_case(self) -> "RecordedText":
        result = copy.copy(self)
        result._lowers_case = True
        return result

    def _values(self) -> list[str | Chat]:
        values = [value for cells in self._cells(self._columns.texts) for value in cells]
        if any(isinstance(value, Chat) for value in values):
            return [values[index] for index in spread(len(values), _MOST_CHATS)]
        return values

    def _cells(self, columns: list[str]) -> list[list[str | Chat]]:
        rows = ([self._value(record, name) for name in columns] for record in self._records)
        found = [filled for row in rows if (filled := [value for value in row if value])]
        if not found:
            raise DataError(f"the column `{columns[0]}` of `{self._path}` holds no text")
        return found

    def _value(self, record: Record, column: str) -> str | Chat:
        """A cell's text, which may be empty, or its chat."""
        value = record.fields.get(column)
        where = f"`{self._path}`, {record.place}"
        if isinstance(value, str) and value.startswith(('[{"', "[{'")):
            value = _parsed_or_as_it_is(value)
        if value is None or isinstance(value, str):
            return (value or "").strip()
        if isinstance(value, list) and not any(isinstance(turn, str) for turn in value):
            chat = Chat(value, where)
            return chat if chat.texts else ""
        raise DataError(
            f"{where}: `{column}` is {json.dumps(value, default=str)[:40]}, which is neither a text nor a chat"
        )

    def _cleaned(self, text: str) -> str:
        """JSON can hold half of a character, as a cut tweet does. No tokenizer takes that."""
        text = text.encode(errors="replace").decode()
        return text.lower() if self._lowers_case else text


def _parsed_or_as_it_is(text: str) -> Any:
    """A table holds a chat as JSON, or as Python prints a list, which is how pandas writes it."""
    try:
        return json.loads(text) if text.startswith('[{"') else ast.literal_eval(text)
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return text
