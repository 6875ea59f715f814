"""Writes a failure as a script. It goes to standard output, since pytest prefixes each line of an error."""

import ast
import inspect
import linecache
import sys
from collections.abc import Iterator
from typing import Any

_IMPORTS = "from fxquant.testing import Network, check_pass"


class CallSite:
    """Where the caller of the function that makes this wrote the call. `fallback` serves if that has no source."""

    def __init__(self, fallback: str) -> None:
        frame = sys._getframe(2)
        self._lines = linecache.getlines(frame.f_code.co_filename, frame.f_globals)
        self._position: Any = inspect.getframeinfo(frame, context=0).positions
        is_top_level, self._fallback = frame.f_locals is frame.f_globals, fallback
        self._last_line = frame.f_lineno if is_top_level else len(self._lines)
        self._literals = {name: x for name, x in frame.f_locals.items() if isinstance(x, (str, int, float, type(None)))}

    def call(self) -> ast.Call:
        calls = (node for node in ast.walk(ast.parse("".join(self._lines))) if isinstance(node, ast.Call))
        end = (self._position.end_lineno, self._position.end_col_offset)
        fallback: Any = ast.parse(self._fallback, mode="eval").body
        return next((call for call in calls if (call.end_lineno, call.end_col_offset) == end), fallback)

    def definitions(self, code: str) -> list[str]:
        """The caller's imports, definitions and assignments that `code` needs, in order."""
        visible = list(self._visible(ast.parse("".join(self._lines)), self._last_line))
        needed: set[str] = set()
        kept: list[ast.AST] = []
        while (used := _names(ast.parse(code), *kept) | {"*"}) != needed:
            needed, kept = used, [statement for statement in visible if used & _bound_by(statement)]
        literals = [f"{name} = {value!r}" for name, value in self._literals.items() if name in needed]
        return [*literals, *map(ast.unparse, kept)]

    def _visible(self, block: ast.AST, last_line: int) -> Iterator[ast.AST]:
        line, around = self._position.lineno, []
        for child in ast.iter_child_nodes(block):
            if isinstance(child, ast.stmt) and child.lineno <= last_line:
                if child.lineno <= line <= (child.end_lineno or 0):
                    around.append(child)
                else:
                    yield child
        for child in around:
            yield from self._visible(child, line)


def _names(*trees: ast.AST) -> set[str]:
    return {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _bound_by(statement: ast.AST) -> set[str]:
    if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        return {statement.name}
    nodes = list(ast.walk(statement))
    imported = {(node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    return imported | _names(*(node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)))


class Pair(tuple[Any, Any]):
    """A `(model, inputs)` pair that prints as the call that makes it again."""

    site: CallSite
    choices: dict[str, int]

    def __repr__(self) -> str:
        return f"{ast.unparse(self.site.call())}.at({', '.join(f'{k}={v}' for k, v in self.choices.items())})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:  # how Hypothesis prints an example
        printer.text(repr(self))


def script(example: Any, definitions: list[str], last: str = "") -> str:
    """Code that binds `example`, if there is one, to the name `failing`, and then runs `last`."""
    own = example.site.definitions(repr(example)) if isinstance(example, Pair) else []
    binding = "" if example is None else f"failing = {example!r}"
    parts = filter(None, dict.fromkeys([*own, *definitions, _IMPORTS, binding, last]))
    return "# Paste into a file to repeat the failure.\n" + "\n".join(parts)
