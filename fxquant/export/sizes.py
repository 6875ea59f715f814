"""What `torch.export` assumed of the free dimensions, and the nearest sizes at which that is no longer true."""

import math
import random
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from fxquant.export.decompositions.mode import require
from fxquant.export.interface import Interface, Sizes
from fxquant.export.refusals import Place
from fxquant.tracing.symbols import is_users, source_line

_NEARBY = 64
# Odd sizes make windows overhang. Multiples of 14 put positions on the very edge between two pixels, by a ratio that
# floats cannot hold. And a model that halves its input a few times may take only multiples of 8.
_AWKWARD_STRIDES = (1, 14, 8)
_LONGEST_SIDE, _MOST_POSITIONS = 128, 128**2  # how far a small example grows, since small sizes hide errors of rounding
_MOST_VALUES = 1 << 25
_LARGEST_POWER = 22  # torch decides on sizes near 2**31 too, but only how to count


class Decision(NamedTuple):
    """A branch of the model's own Python on a free size. `condition` is a SymPy expression."""

    condition: Any
    line: str


class Pinned(BaseException):
    """Something needed a free size as a plain number. Not an Exception, so that torch cannot swallow it."""

    def __init__(self, label: str, stack: list[Place]) -> None:
        self.label, self.stack = label, stack


class Assumptions:
    def __init__(self, interface: Interface, checks: Collection[Decision] = ()) -> None:
        """`checks` are the decisions whose other side is known to raise an error. The file repeats those."""
        self.decisions: list[Decision] = []
        self.refused: list[Sizes] = []
        """The nearest sizes at which the file must raise an error."""
        self._checks = checks
        self._interface = interface
        self._labels: dict[Any, str] = {}
        self._sizes: Sizes = {}
        self._environment: Any = None
        self._required: list[Callable[[Sizes], Any]] = []

    @contextmanager
    def watching(self, tensors: tuple[Tensor, ...]) -> Iterator[None]:
        """For the time in which the model runs on these symbolic inputs."""
        pairs = zip(tensors, self._interface.free, strict=True)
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
                decision = Decision(expression, source_line(frame.f_code.co_filename, frame.f_lineno))
                self.decisions.append(decision)
                if decision in self._checks:
                    require(condition if outcome else torch.sym_not(condition))
            return outcome

        def replace(symbol: Any, value: Any, reason: str) -> None:
            if symbol in self._labels and value.is_number:
                stack = traceback.extract_stack()
                raise Pinned(self._labels[symbol], [(frame.filename, frame.lineno) for frame in stack])
            type(self._environment)._set_replacement(self._environment, symbol, value, reason)

        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(torch.SymBool, "__bool__", record))
            if self._environment:
                stack.enter_context(mock.patch.object(self._environment, "_set_replacement", replace))
            yield

    def knows(self, condition: Any) -> bool:
        """Whether it depends on the free sizes alone, and not on a count of values."""
        return condition.free_symbols <= self._labels.keys()

    def require(self, condition: Any) -> None:
        """The file raises an error where this is false, so those sizes need no further thought."""
        self.refused += self.other_sides(condition)
        self._required.append(self._as_function(condition))

    def vouches_for(self, sizes: Sizes) -> bool:
        """Whether all that torch assumed of the example's sizes holds for these too."""
        return all(self._as_function(each)(sizes) for each in self._conditions() if self.knows(each))

    def _conditions(self) -> list[Any]:
        return [guard.expr for guard in self._environment.guards] if self._environment else []

    def edges(self) -> list[Sizes]:
        """Sizes at which the graph was not promised to hold. torch takes for granted that none is one."""
        found = [sizes for condition in self._conditions() for sizes in self.other_sides(condition)]
        found = [sizes for sizes in found if max(sizes.values()) < 2**_LARGEST_POWER] + smallest(self._interface)
        return [dict(sizes) for sizes in dict.fromkeys(tuple(sizes.items()) for sizes in found)]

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

    def other_sides(self, condition: Any, multiples: Mapping[str, int] | None = None) -> Iterator[Sizes]:
        """The nearest sizes below and above the example's, of each dimension and of all, that turn `condition` over."""
        if not condition.free_symbols or not self.knows(condition):
            return
        holds, multiples = self._as_function(condition), multiples or self._interface.multiples
        as_traced = holds({})

        def is_other_side(sizes: Sizes) -> bool:
            return holds(sizes) is (not as_traced) and all(required(sizes) for required in self._required)

        labels = sorted({self._labels[symbol] for symbol in condition.free_symbols})
        numbers = {abs(int(atom)) for atom in condition.atoms() if atom.is_Integer}
        for group in dict.fromkeys([*((label,) for label in labels), tuple(labels)]):
            own, step = self._sizes[group[0]], math.lcm(*(multiples.get(label, 1) for label in group))
            around = {number // step + offset for number in numbers for offset in (-1, 0, 1)}
            counts = {*range(1, own // step + _NEARBY), *around, *(2**power for power in range(_LARGEST_POWER))}
            tried = sorted(count * step for count in counts if count > 0)
            for side in ([size for size in tried[::-1] if size <= own], [size for size in tried if size > own]):
                if nearest := next(filter(is_other_side, (dict.fromkeys(group, size) for size in side)), None):
                    yield nearest
                    # Both sides may give nearly the same at the very edge.
                    size = nearest[group[0]]
                    farther = dict.fromkeys(group, size * 2 if size > own else max(1, size // step // 2) * step)
                    yield from [farther] if is_other_side(farther) else []

    def multiple_that_settles(self, condition: Any, labels: list[str]) -> int | None:
        """The smallest number for whose multiples `condition` is always as it was for the example."""
        common = math.gcd(*(self._interface.sizes[label] for label in labels))
        for step in (step for step in range(2, min(common, 256) + 1) if common % step == 0):
            if not any(self.other_sides(condition, self._interface.multiples | dict.fromkeys(labels, step))):
                return step
        return None


def awkward(interface: Interface) -> list[Sizes]:
    """Seeded sizes in no simple ratio to the example's, and no larger unless that is small. A batch stays small."""
    sides = {label: size for label, size in interface.sizes.items() if label != "batch"}
    if not sides:
        return []
    room = min(_LONGEST_SIDE, round(_MOST_POSITIONS ** (1 / len(sides))))
    generator, found = random.Random(0), []
    for stride in _AWKWARD_STRIDES:
        sizes = {label: min(size, 2 * interface.step(label)) for label, size in interface.sizes.items()}
        for label, own in sides.items():
            step = math.lcm(stride, interface.step(label))
            most = max(own, room, step) // step
            sizes[label] = step * (generator.randrange(most // 3, most) | 1)
        found.append(sizes)
    return found


def undeclared(interface: Interface) -> list[Sizes]:
    """For each declared multiple, a size at which the file must raise an error."""
    return [{label: interface.sizes[label] + step // 2} for label, step in interface.multiples.items()]


def smallest(interface: Interface) -> list[Sizes]:
    """Each dimension at its smallest, and all at once."""
    least = {label: interface.step(label) for label in interface.sizes}
    return [{label: size} for label, size in least.items()] + [least] * (len(least) > 1)
