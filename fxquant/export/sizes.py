"""What `torch.export` assumed of the free dimensions, and the nearest sizes at which that is no longer true."""

import itertools
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from fxquant.tracing.symbols import is_users, source_line

Sizes = dict[str, int]
_NEARBY = 64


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
        found += [{label: 1} for label in self._sizes] + [dict.fromkeys(self._sizes, 1)]
        return [dict(sizes) for sizes in dict.fromkeys(tuple(sizes.items()) for sizes in found) if sizes]

    def other_sides(self, condition: Any) -> Iterator[Sizes]:
        """The nearest sizes below and above the example's, of each dimension and of all, that turn `condition` over."""
        if not condition.free_symbols or not condition.free_symbols <= self._labels.keys():
            return
        code = compile(PythonPrinter().doprint(condition), "<condition>", "eval")

        def holds(sizes: Mapping[str, int]) -> bool | None:
            values = {str(symbol): sizes.get(label, self._sizes[label]) for symbol, label in self._labels.items()}
            try:
                return bool(eval(code, SYMPY_INTERP, values))
            except (ArithmeticError, ValueError):
                return None

        as_traced = holds({})
        labels = sorted({self._labels[symbol] for symbol in condition.free_symbols})
        numbers = {abs(int(atom)) + step for atom in condition.atoms() if atom.is_Integer for step in (-1, 0, 1)}
        for group in dict.fromkeys([*((label,) for label in labels), tuple(labels)]):
            own = self._sizes[group[0]]
            tried = sorted({*range(1, own + _NEARBY), *numbers, *(2**power for power in range(32))} - {0, -1})
            for side in ([size for size in tried[::-1] if size <= own], [size for size in tried if size > own]):
                others = (dict.fromkeys(group, size) for size in side)
                # Two, since both sides may give the same at the very edge.
                yield from itertools.islice((sizes for sizes in others if holds(sizes) is (not as_traced)), 2)
