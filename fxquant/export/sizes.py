"""What `torch.export` assumed of the dynamic shapes, and the nearest sizes at which that is no longer true."""

import math
import random
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxquant.export.decompositions.mode import require
from fxquant.export.interface import Interface, Sizes
from fxquant.export.refusals import Place
from fxquant.internals.patching import patched
from fxquant.internals.torch import ShapeEnvironment, as_python_function, example_value, expression_of, symbol_of
from fxquant.tracing.source_lines import is_users, source_line

_NEARBY = 64  # Up to this many steps past the example, every size is tried. Beyond that, only likely thresholds are.
# Odd sizes make windows overhang. Multiples of 14 put positions on the very edge between two pixels, by a ratio that
# floats cannot hold. And a model that halves its input a few times may take only multiples of 8.
_AWKWARD_STRIDES = (1, 14, 8)
# Small sizes hide errors of rounding, so a small example grows to this side, or to this many positions in all.
_LONGEST_SIDE = 128
_MOST_POSITIONS = 128**2
# Verification runs the model at a size only if no tensor passes this many values, or this multiple of the example's.
_MOST_VALUES = 1 << 25
_MOST_GROWTH = 4
_LARGEST_POWER = 22  # Sizes stay below 2 to this power. torch also decides on sizes near 2**31, but only how to count.
_LARGEST_MULTIPLE = 256  # A refusal suggests no larger `multiple_of`, which also bounds the search for one.


class Decision(NamedTuple):
    """A branch of the model's own Python on a dynamic size. `condition` is a SymPy expression."""

    condition: Any
    line: str


class Pinned(BaseException):
    """Something needed a dynamic size as a plain number. This is no `Exception`, so torch cannot swallow it."""

    def __init__(self, label: str, stack: list[Place]) -> None:
        self.label, self.stack = label, stack


class Assumptions:
    """Watches one export, and then says at which sizes the program may be wrong."""

    def __init__(self, interface: Interface, checks: Collection[Decision] = ()) -> None:
        """`checks` are the decisions whose other side is known to raise an error. The file repeats those."""
        self.decisions: list[Decision] = []
        self.refused: list[Sizes] = []
        """The nearest sizes at which the file must raise an error."""
        self._checks = checks
        self._interface = interface
        self._labels: dict[Any, str] = {}
        """The label of each SymPy symbol."""
        self._sizes: Sizes = {}
        """The sizes that were traced."""
        self._environment: ShapeEnvironment | None = None
        self._required: list[Callable[[Sizes], Any]] = []

    @contextmanager
    def watching(self, tensors: tuple[Tensor, ...]) -> Iterator[None]:
        """Inside, the model runs on these symbolic inputs, and its decisions on their sizes are recorded."""
        for x, labels in zip(tensors, self._interface.free, strict=True):
            for axis, label in labels.items():
                size = x.size(axis)
                if isinstance(size, torch.SymInt):
                    self._labels[symbol_of(size)] = label
                    self._sizes[label] = example_value(size)
                    self._environment = ShapeEnvironment(size)
        decide = torch.SymBool.__bool__

        def record(condition: torch.SymBool) -> bool:
            frame: Any = sys._getframe(1)
            if frame.f_code is torch.SymInt.__bool__.__code__:
                frame = frame.f_back
            expression = expression_of(condition)  # Deciding may simplify the expression, so it is read first.
            outcome = decide(condition)
            if is_users(frame.f_code.co_filename):
                decision = Decision(expression, source_line(frame.f_code.co_filename, frame.f_lineno))
                self.decisions.append(decision)
                if decision in self._checks:
                    require(condition if outcome else torch.sym_not(condition))
            return outcome

        with ExitStack() as stack:
            stack.enter_context(patched(torch.SymBool, "__bool__", record))
            if self._environment is not None:
                stack.enter_context(self._environment.watching_replacements(self._refuse_pinning))
            yield

    def _refuse_pinning(self, symbol: Any, replacement: Any) -> None:
        if symbol in self._labels and replacement.is_number:
            stack = traceback.extract_stack()
            raise Pinned(self._labels[symbol], [(frame.filename, frame.lineno) for frame in stack])

    def knows(self, condition: Any) -> bool:
        """Whether `condition` depends on the dynamic sizes alone, and not on a count of values."""
        return condition.free_symbols <= self._labels.keys()

    def require(self, condition: Any) -> None:
        """The file raises an error where this is false, so those sizes need no further thought."""
        self.refused += self.other_sides(condition)
        self._required.append(self._as_function(condition))

    def vouches_for(self, sizes: Sizes) -> bool:
        """Whether all that torch assumed of the example's sizes holds for these too."""
        return all(self._as_function(each)(sizes) for each in self._conditions() if self.knows(each))

    def _conditions(self) -> list[Any]:
        return [] if self._environment is None else self._environment.guards()

    def edges(self) -> list[Sizes]:
        """Sizes at which the graph was not promised to hold. torch takes for granted that none is one."""
        found = [sizes for condition in self._conditions() for sizes in self.other_sides(condition)]
        found = [sizes for sizes in found if max(sizes.values()) < 2**_LARGEST_POWER] + smallest_sizes(self._interface)
        return [dict(sizes) for sizes in dict.fromkeys(tuple(sizes.items()) for sizes in found)]

    def affordable(self, program: torch.export.ExportedProgram, edges: list[Sizes]) -> list[Sizes]:
        """The edges at which the largest tensor stays small enough to run the model for a check."""
        counts: list[Any] = []
        for node in program.graph.nodes:
            if isinstance(x := node.meta.get("val"), Tensor):
                counts.append(x.numel())
                # A runtime may hold all the attention logits.
                if node.op == "call_function" and "scaled_dot_product" in str(node.target):
                    counts.append(math.prod(x.shape[:-1]) * node.args[1].meta["val"].size(-2))
        expressions = {expression_of(count) for count in counts if type(count) is torch.SymInt}
        functions = list(map(self._as_function, expressions))

        def largest_tensor(sizes: Sizes) -> int:
            return max((count(sizes) or 0 for count in functions), default=0)

        limit = max(_MOST_GROWTH * largest_tensor({}), _MOST_VALUES)
        return [sizes for sizes in edges if largest_tensor(sizes) <= limit]

    def _as_function(self, expression: Any) -> Callable[[Sizes], Any]:
        """A function from sizes to the expression's value, or to None where it has none."""
        function = as_python_function(expression)
        labels = {symbol.name: self._labels[symbol] for symbol in expression.free_symbols if symbol in self._labels}

        def value(sizes: Sizes) -> Any:
            symbols = {name: sizes.get(label, self._sizes[label]) for name, label in labels.items()}
            with suppress(ArithmeticError, NameError, ValueError):
                return function(symbols)

        return value

    def other_sides(self, condition: Any, multiples: Mapping[str, int] | None = None) -> Iterator[Sizes]:
        """The nearest sizes below and above the example's, of each dimension and of all, that turn `condition` over."""
        if not condition.free_symbols or not self.knows(condition):
            return
        multiples = multiples or self._interface.multiples
        holds = self._as_function(condition)
        as_traced = holds({})

        def is_other_side(sizes: Sizes) -> bool:
            if sizes != self._interface.within_bounds(sizes):
                return False
            return holds(sizes) is (not as_traced) and all(required(sizes) for required in self._required)

        labels = sorted({self._labels[symbol] for symbol in condition.free_symbols})
        numbers = {abs(int(atom)) for atom in condition.atoms() if atom.is_Integer}
        for varied in dict.fromkeys([*((label,) for label in labels), tuple(labels)]):
            own = self._sizes[varied[0]]
            step = math.lcm(*(multiples.get(label, 1) for label in varied))
            tried = _sizes_to_try(own, step, numbers)
            downwards = [size for size in reversed(tried) if size <= own]
            upwards = [size for size in tried if size > own]
            for direction in (downwards, upwards):
                nearest = next((size for size in direction if is_other_side(dict.fromkeys(varied, size))), None)
                if nearest is None:
                    continue
                yield dict.fromkeys(varied, nearest)
                # Both sides may give nearly the same at the very edge, so a size well beyond it is tried too.
                farther = nearest * 2 if nearest > own else max(1, nearest // step // 2) * step
                if is_other_side(dict.fromkeys(varied, farther)):
                    yield dict.fromkeys(varied, farther)

    def multiple_that_settles(self, condition: Any, labels: list[str]) -> int | None:
        """The smallest number for whose multiples `condition` is always as it was for the example."""
        common = math.gcd(*(self._interface.sizes[label] for label in labels))
        for step in range(2, min(common, _LARGEST_MULTIPLE) + 1):
            multiples = self._interface.multiples | dict.fromkeys(labels, step)
            if common % step == 0 and not any(self.other_sides(condition, multiples)):
                return step
        return None


def _sizes_to_try(own: int, step: int, numbers: set[int]) -> list[int]:
    """Multiples of `step`, in order: all up to a little past `own`, some near the `numbers`, and powers of two."""
    counts = set(range(1, own // step + _NEARBY))
    counts |= {number // step + offset for number in numbers for offset in (-1, 0, 1)}
    counts |= {2**power for power in range(_LARGEST_POWER)}
    return sorted(count * step for count in counts if count > 0)


def awkward_sizes(interface: Interface) -> list[Sizes]:
    """Seeded sizes in no simple ratio to the example's, and no larger unless that is small. A batch stays small."""
    sides = {label: size for label, size in interface.sizes.items() if label != "batch"}
    if not sides:
        return []
    room = min(_LONGEST_SIDE, round(_MOST_POSITIONS ** (1 / len(sides))))
    generator = random.Random(0)
    found = []
    for stride in _AWKWARD_STRIDES:
        sizes = {label: min(size, 2 * interface.step(label)) for label, size in interface.sizes.items()}
        for label, own in sides.items():
            step = math.lcm(stride, interface.step(label))
            most = max(own, room, step) // step
            odd_count = generator.randrange(most // 3, most) | 1
            sizes[label] = step * odd_count
        found.append(interface.within_bounds(sizes))
    return found


def undeclared_sizes(interface: Interface) -> list[Sizes]:
    """For each declared multiple and each bound, a size at which the file must raise an error."""
    between = [{label: interface.sizes[label] + step // 2} for label, step in interface.multiples.items()]
    return between + [{label: most + interface.step(label)} for label, most in interface.bounds.items()]


def smallest_sizes(interface: Interface) -> list[Sizes]:
    """Each dimension at its smallest, and all at once."""
    least = {label: interface.step(label) for label in interface.sizes}
    found = [{label: size} for label, size in least.items()]
    if len(least) > 1:
        found.append(least)
    return found
