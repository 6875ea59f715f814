"""The records of a JSONL, JSON, CSV or TSV file, each with the place where it stands."""

import csv
import itertools
import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from fxquant.errors import DataError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")

_MOST_RECORDS = 16_384  # Far fewer become samples, so the others are not kept.
_DELIMITERS = (",", ";", "\t", "|")
_NO_DELIMITER = "\x1f"  # No prose holds this control character, so each row is one cell.
_FIRST_ROWS = 50  # These rows show the delimiter.
_MOST_TITLE_ROWS = 10
_MOST_WORDS_IN_A_NAME = 3
_USUAL_SHARE = 0.9  # A delimiter cuts nearly all rows into equally many cells, and a comma in prose does not.
_ROLES = ("system", "user", "assistant", "tool")

Item = TypeVar("Item")


class Record(NamedTuple):
    place: str
    """Such as "line 3", for messages."""
    fields: dict[str, Any]
    """By the column's name, in the spelling of `plain_name`. A column without a name has its number, from 1."""


class _Row(NamedTuple):
    line: int
    cells: list[str]


def plain_name(name: str) -> str:
    return " ".join(name.split()).casefold()


def records_of(path: Path, text: str, usual: Collection[str], asked: Collection[str]) -> list[Record]:
    """Records from all over the file. A row of a table that has a `usual` or an `asked` name is its header."""
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        with _cells_as_long_as(text):
            return _table_records(path, text.split("\n"), {*usual, *asked})
    if suffix == ".json" and _is_one_document(text):
        items = [(f"item {number}", item) for number, item in _thinned(enumerate(_items(_parsed(path, text, 1)), 1))]
    else:
        lines = _thinned((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
        items = [(f"line {number}", _parsed(path, line, number)) for number, line in lines]
    if not asked and all(_is_turn(item) for _, item in items):
        return _chats_of(items)
    return [_json_record(path, place, item) for place, item in items]


def _is_one_document(text: str) -> bool:
    """Otherwise a .json file holds a record on each line, as the library `datasets` writes it."""
    first_line, _, others = text.strip().partition("\n")
    return first_line.startswith("[") or not others or not first_line.rstrip().endswith(("}", '"'))


def _items(document: Any) -> list[Any]:
    """By default, pandas writes a table as `{column: {row number: value}}`."""
    if isinstance(document, list):
        return document
    columns = list(document.values()) if isinstance(document, dict) else []
    if columns and all(isinstance(cells, dict) and all(map(str.isdecimal, cells)) for cells in columns):
        return [{name: cells.get(row) for name, cells in document.items()} for row in columns[0]]
    return [document]


def _is_turn(item: Any) -> bool:
    return isinstance(item, dict) and item.get("role") in _ROLES and "content" in item


def _chats_of(turns: list[tuple[str, Any]]) -> list[Record]:
    """A log with one turn in each record does not say where a chat ends. So each question begins a new one."""
    chats: list[Record] = []
    last_role = None
    for place, turn in turns:
        if not chats or turn["role"] == "system" or (turn["role"] == "user" and last_role != "system"):
            chats.append(Record(place, {"messages": []}))
        chats[-1].fields["messages"].append(turn)
        last_role = turn["role"]
    return chats


def _thinned(items: Iterable[Item]) -> list[Item]:
    """Every item, or every second or fourth and so on, if there are too many."""
    kept: list[Item] = []
    step = 1
    for index, item in enumerate(items):
        if index % step == 0:
            kept.append(item)
        if len(kept) > _MOST_RECORDS:
            kept = kept[::2]
            step *= 2
    return kept


def _parsed(path: Path, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise DataError(
            f"`{path}`, line {first_line + error.lineno - 1}: it is not JSON ({error.msg}, at column {error.colno}). "
            "The file must hold one record on each line, or be a .json file with a list of records"
        ) from error
    except (RecursionError, ValueError) as error:
        raise DataError(f"`{path}`, line {first_line}: it is nested too deeply, or has too long a number") from error


def _json_record(path: Path, place: str, item: Any) -> Record:
    if isinstance(item, str):
        return Record(place, {"text": item})
    if isinstance(item, list):
        is_chat = any(isinstance(each, dict) for each in item)
        return Record(place, {"messages": item} if is_chat else _numbered(item))
    if not isinstance(item, dict):
        raise DataError(f"`{path}`, {place}: {json.dumps(item)} is neither a record nor a text")
    fields: dict[str, Any] = {}
    for name, value in item.items():
        if isinstance(value, dict):  # Data for translation is like {"translation": {"en": ..., "de": ...}}.
            fields |= {plain_name(f"{name}.{inner}"): part for inner, part in value.items()}
        else:
            fields[plain_name(name)] = value
    return Record(place, fields)


def _numbered(values: list[Any]) -> dict[str, Any]:
    return {str(number): value for number, value in enumerate(values, 1)}


@contextmanager
def _cells_as_long_as(text: str) -> Iterator[None]:
    """A cell may hold a whole document, and `csv` would refuse one of more than 128 KiB."""
    usual_limit = csv.field_size_limit(len(text))
    try:
        yield
    finally:
        csv.field_size_limit(usual_limit)


def _table_records(path: Path, lines: list[str], names: Collection[str]) -> list[Record]:
    is_tsv = path.suffix.lower() == ".tsv"
    has_tabs = any("\t" in line for line in lines[:_FIRST_ROWS])
    delimiter = "\t" if is_tsv and has_tabs else _delimiter_of(path, lines, names)
    if not is_tsv:
        return _under_header(path, _rows(path, lines, delimiter), names)
    # A spreadsheet quotes its cells. Most other programs that write TSV do not, so a quotation mark may be text.
    with suppress(DataError):
        return _under_header(path, _rows(path, lines, delimiter), names)
    return _under_header(path, _rows(path, lines, delimiter, are_quoted=False), names)


def _rows(path: Path, lines: list[str], delimiter: str, are_quoted: bool = True) -> Iterator[_Row]:
    """The rows that are not blank."""
    reader = csv.reader(
        (f"{line}\n" for line in lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if are_quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    first_line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield _Row(first_line, [cell.strip() for cell in cells])
            first_line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"`{path}`, line {first_line}: a quoted cell is not closed, or goes on after its closing quotation mark. "
            'Inside a quoted cell, write "" for "'
        ) from error


def _delimiter_of(path: Path, lines: list[str], names: Collection[str]) -> str:
    """A spreadsheet's delimiter follows its language. `csv.Sniffer` is misled by the commas and spaces of prose."""

    def evidence(delimiter: str) -> tuple[bool, ...]:
        rows: list[_Row] = []
        with suppress(DataError):
            rows.extend(itertools.islice(_rows(path, lines, delimiter), _FIRST_ROWS))
        if not rows:
            return (False,)
        header, body = _split_off_header(rows, names)
        has_known_name = any(name in names for name in header)
        if delimiter == _NO_DELIMITER:
            return has_known_name, False, False, True
        widths = Counter(len(row.cells) for row in body)
        is_even = any(width > 1 and count >= _USUAL_SHARE * len(body) for width, count in widths.items())
        return has_known_name and len(header) > 1, len(header) > 1, is_even, False

    return max((*_DELIMITERS, _NO_DELIMITER), key=evidence)


def _split_off_header(rows: list[_Row], names: Collection[str]) -> tuple[list[str], list[_Row]]:
    """The names of the columns, which is empty for a table without a header, and the rows below those names."""
    for index, row in enumerate(rows[:_MOST_TITLE_ROWS]):
        header = [plain_name(cell) for cell in row.cells]
        if any(name in names for name in header) and (index == 0 or _are_names(header)):
            return header, rows[index + 1 :]
    # A title above a table fills only its first cell.
    index = next((index for index, row in enumerate(rows[:_MOST_TITLE_ROWS]) if any(row.cells[1:])), 0)
    if _are_names(rows[index].cells):
        return [plain_name(cell) for cell in rows[index].cells], rows[index + 1 :]
    return [], rows


def _are_names(cells: list[str]) -> bool:
    return all(_is_name(cell) for cell in cells if cell)


def _is_name(cell: str) -> bool:
    is_cut_wrongly = any(mark in cell for mark in ('"', *_DELIMITERS))
    return has_letters(cell) and len(cell.split()) <= _MOST_WORDS_IN_A_NAME and not is_cut_wrongly


def has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def _under_header(path: Path, rows: Iterator[_Row], names: Collection[str]) -> list[Record]:
    first_rows = list(itertools.islice(rows, _FIRST_ROWS))
    if not first_rows:
        return []
    header, body = _split_off_header(first_rows, names)
    columns: list[str] = []
    for number, name in enumerate(header, 1):
        columns.append(name if name and name not in columns else str(number))

    def record(row: _Row) -> Record:
        if not header:
            return Record(f"line {row.line}", _numbered(row.cells))
        if any(row.cells[len(header) :]):
            raise DataError(
                f"`{path}`, line {row.line}: it has {len(row.cells)} cells, and the header has {len(header)}. "
                "Put a cell in quotation marks if it holds the delimiter"
            )
        return Record(f"line {row.line}", dict(zip(columns, row.cells, strict=False)))

    return _thinned(map(record, itertools.chain(body, rows)))
