"""What `torch.export` assumed of the free dimensions, and the nearest sizes at which that is no longer true."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from fxquant.tracing.symbols import is_users, source_line

Sizes = dict[str, int]
_NEARBY = 64
_MOST_VALUES = 1 << 25
_LARGEST_POWER = 22  # torch decides on sizes near 2**31 too, but only how to count


class Decision(NamedTuple):
    """A branch of the model's own Python on a free size. `condition` is a SymPy expression."""

    condition: Any
    line: str


class Assumptions:
    def __init__(self) -> None:
        self.decisions: list[Decision] = []
        self._labels: dict[Any, str] = {}
        self._sizes: Sizes = {}
        self._environment: Any = None

    @contextmanager
    def watching(self, tensors: tuple[Tensor, ...], free: list[dict[int, str]]) -> Iterator[None]:
        """For the time in which the model runs on these symbolic inputs."""
        pairs = zip(tensors, free, strict=True)
        for size, label in ((x.size(axis), label) for x, dims in pairs for axis, label in dims.items()):
            if isinstance(size, torch.SymInt):
                self._labels[size.node._expr], self._sizes[label] = label, size.node.hint
                self._environment = size.node.shape_env
        decide = torch.SymBool.__bool__

        def record(condition: torch.SymBool) -> bool:
            frame: Any = sys._getframe(1)
            frame = frame.f_back if frame.f_code is torch.SymInt.__bool__.__code__ else frame
            expression, outcome = condition.node.expr, decide(condition)
            if is_users(frame.f_code.co_filename):
                self.decisions.append(Decision(expression, source_line(frame.f_code.co_filename, frame.f_lineno)))
            return outcome

        with mock.patch.object(torch.SymBool, "__bool__", record):
            yield

    def edges(self) -> list[Sizes]:
        """Sizes at which the graph was not promised to hold. torch takes for granted that none is one."""
        conditions = [guard.expr for guard in self._environment.guards] if self._environment else []
        found = [sizes for condition in conditions for sizes in self.other_sides(condition)]
        found = [sizes for sizes in found if max(sizes.values()) < 2**_LARGEST_POWER]
        found += [{label: 1} for label in self._sizes] + [dict.fromkeys(self._sizes, 1)]
        return [dict(sizes) for sizes in dict.fromkeys(tuple(sizes.items()) for sizes in found) if sizes]

    def affordable(self, program: torch.export.ExportedProgram, edges: list[Sizes]) -> list[Sizes]:
        """Those at which the largest tensor stays small enough to run the model for a check."""
        counts: list[Any] = []
        for node in program.graph.nodes:
            if isinstance(x := node.meta.get("val"), Tensor):
                counts.append(x.numel())
                if "scaled_dot_product" in str(node.target):  # a runtime may hold all the scores
                    counts.append(math.prod(x.shape[:-1]) * node.args[1].meta["val"].size(-2))
        functions = list(map(self._as_function, {count.node.expr for count in counts if type(count) is torch.SymInt}))
        own, *largest = (max((count(sizes) or 0 for count in functions), default=0) for sizes in ({}, *edges))
        return [sizes for sizes, count in zip(edges, largest, strict=True) if count <= max(4 * own, _MOST_VALUES)]

    def _as_function(self, expression: Any) -> Callable[[Sizes], Any]:
        """From sizes to the expression's value, or to None where it has none."""
        code = compile(PythonPrinter().doprint(expression), "<size>", "eval")

        def value(sizes: Sizes) -> Any:
            symbols = {str(symbol): sizes.get(label, self._sizes[label]) for symbol, label in self._labels.items()}
            with suppress(ArithmeticError, NameError, ValueError):
                return eval(code, SYMPY_INTERP, symbols)

        return value

    def other_sides(self, condition: Any) -> Iterator[Sizes]:
        """The nearest sizes below and above the example's, of each dimension and of all, that turn `condition` over."""
        if not condition.free_symbols or not condition.free_symbols <= self._labels.keys():
            return
        holds = self._as_function(condition)
        as_traced = holds({})
        labels = sorted({self._labels[symbol] for symbol in condition.free_symbols})
        numbers = {abs(int(atom)) + step for atom in condition.atoms() if atom.is_Integer for step in (-1, 0, 1)}
        for group in dict.fromkeys([*((label,) for label in labels), tuple(labels)]):
            own = self._sizes[group[0]]
            tried = sorted(
                {*range(1, own + _NEARBY), *numbers, *(2**power for power in range(_LARGEST_POWER))} - {0, -1}
            )
            for side in ([size for size in tried[::-1] if size <= own], [size for size in tried if size > own]):
                others = (dict.fromkeys(group, size) for size in side)
                if nearest := next((sizes for sizes in others if holds(sizes) is (not as_traced)), None):
                    yield nearest
                    # Both sides may give nearly the same at the very edge.
                    farther = {label: size * 2 if size > own else max(1, size // 2) for label, size in nearest.items()}
                    yield from [farther] if holds(farther) is (not as_traced) else []
