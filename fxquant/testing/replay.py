"""Writes a failure as a script. It goes to standard output, since pytest prefixes each line of an error."""

import ast
import inspect
import linecache
import sys
from collections.abc import Iterator
from typing import Any

from hypothesis import Verbosity, settings
from hypothesis.control import current_build_context

_IMPORTS = "from fxquant.testing import Network, check_pass"


class CallSite:
    """The place in the user's source where a function of fxquant's was called. That function constructs it."""

    def __init__(self, fallback: str) -> None:
        """`fallback` is the text of a like call, for a caller that has no source."""
        frame = sys._getframe(2)
        self._fallback = fallback
        self._lines = linecache.getlines(frame.f_code.co_filename, frame.f_globals)
        self._position: Any = inspect.getframeinfo(frame, context=0).positions
        # A function can use what its file defines below it, and code at the top level cannot.
        is_top_level = frame.f_locals is frame.f_globals
        self._last_line = frame.f_lineno if is_top_level else len(self._lines)
        self._literals = {name: x for name, x in frame.f_locals.items() if isinstance(x, (str, int, float, type(None)))}

    def call(self) -> ast.Call:
        end = (self._position.end_lineno, self._position.end_col_offset)
        for node in ast.walk(ast.parse("".join(self._lines))):
            if isinstance(node, ast.Call) and (node.end_lineno, node.end_col_offset) == end:
                return node
        fallback: Any = ast.parse(self._fallback, mode="eval").body
        return fallback

    def definitions(self, code: str) -> list[str]:
        """The caller's imports, definitions and assignments that `code` needs, in order."""
        visible = list(self._visible(ast.parse("".join(self._lines)), self._last_line))
        needed = _names(ast.parse(code)) | {"*"}  # A star import may bind any name, so it is always kept.
        while True:
            kept = [statement for statement in visible if needed & _bound_by(statement)]
            if _names(*kept) <= needed:
                break
            needed |= _names(*kept)
        literals = [f"{name} = {value!r}" for name, value in self._literals.items() if name in needed]
        return [*literals, *map(ast.unparse, kept)]

    def _visible(self, block: ast.AST, last_line: int) -> Iterator[ast.AST]:
        """The statements of `block` up to `last_line`, and then the earlier ones in the blocks around the call."""
        call_line = self._position.lineno
        around_call = []
        for child in ast.iter_child_nodes(block):
            if isinstance(child, ast.stmt) and child.lineno <= last_line:
                if child.lineno <= call_line <= (child.end_lineno or 0):
                    around_call.append(child)
                else:
                    yield child
        for child in around_call:
            yield from self._visible(child, call_line)


def _names(*trees: ast.AST) -> set[str]:
    return {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _bound_by(statement: ast.AST) -> set[str]:
    if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        return {statement.name}
    nodes = list(ast.walk(statement))
    imported = {(node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    assigned = _names(*(node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)))
    return imported | assigned


class Pair(tuple[Any, Any]):
    """A `(model, inputs)` pair that prints as the call that makes it again."""

    site: CallSite
    choices: dict[str, int]

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value}" for name, value in self.choices.items())
        return f"{ast.unparse(self.site.call())}.at({arguments})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Hypothesis prints an example through this method."""
        printer.text(repr(self))


def script(example: Any, definitions: list[str], last: str = "") -> str:
    """Code that binds `example`, if there is one, to the name `failing`, and then runs `last`."""
    parts = ["# Paste into a file to repeat the failure."]
    if isinstance(example, Pair):
        parts += example.site.definitions(repr(example))
    parts += [*definitions, _IMPORTS]
    if example is not None:
        parts.append(f"failing = {example!r}")
    if last:
        parts.append(last)
    return "\n".join(dict.fromkeys(parts))


def show(code: str, error: Exception) -> None:
    """Print the script that repeats `error`, and attach it for a caller who catches the error."""
    print(code)
    error.add_note(code)


def shown(example: Any) -> Any:
    """Print the example as a script, if Hypothesis is drawing it for the last time, to report a failure."""
    if current_build_context().is_final and settings().verbosity != Verbosity.quiet:
        print(script(example, []))
    return example
