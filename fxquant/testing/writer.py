"""Writes the source of a network line by line, from choices that Hypothesis draws and shrinks."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

_BLOCKS = {"residuals", "branches", "concats", "pools", "products", "layer_norms", "reshapes", "embeddings"}
_HAZARD_ODDS = {
    "shared_modules": 8,
    "second_readers": 7,
    "in_place": 4,
    "functional": 4,
    "transposed": 8,
    "padding_modes": 6,
    "odd_gammas": 2,
    "dead_channels": 4,
    "outliers": 6,
}
"""A hazard stands at one in so many of the places that could hold it. Those that make a pass skip a site are rarest,
since they hide all the others there."""

FEATURES = frozenset(_BLOCKS | _HAZARD_ODDS.keys())
"""The names that `without=` takes, to leave a kind of block or a hazard out of generated networks.

The blocks are `residuals`, `branches`, `concats`, `pools`, `products`, `layer_norms`, `reshapes` and `embeddings`.
A hazard is something that a pass may overlook:

- `shared_modules`: a layer is called twice, or a transformer's head is tied to its embedding.
- `second_readers`: the model also returns a value from the middle of a group.
- `in_place`: `relu_`, `inplace=True` or `+=`.
- `functional`: `F.conv2d`, `F.batch_norm`, `F.relu` or `F.layer_norm` in place of a module.
- `transposed`: a transposed conv.
- `padding_modes`: a conv pads by repeating the border.
- `odd_gammas`: a norm has a zero or a negative weight.
- `dead_channels`: a layer has a channel of zero weights.
- `outliers`: a layer has one channel of far larger weights, which reaches the ends of ReLU6 and Hardswish.
"""


def check_features(without: Collection[str]) -> None:
    unknown = set(without) - FEATURES
    if unknown:
        raise InvalidArgument(f"without={sorted(unknown)!r} is not among {sorted(FEATURES)}")


def check_positive(**bounds: int) -> None:
    for name, bound in bounds.items():
        if bound < 1:
            raise InvalidArgument(f"{name}={bound!r} must be at least 1")


def keywords(**options: Any) -> str:
    """The options that are not None, as keyword arguments that each follow a comma."""
    return "".join(f", {key}={value!r}" for key, value in options.items() if value is not None)


class Value(NamedTuple):
    """A tensor in the generated `forward`."""

    name: str
    channels: int


class Writer:
    """The lines of `__init__` and `forward` so far. Every choice shrinks toward leaving something out."""

    def __init__(self, draw: st.DrawFn, without: Collection[str]) -> None:
        # If each choice were drawn from a strategy, Hypothesis would spend most of its examples on near copies,
        # made by swapping such draws. It shrinks the choices of this generator just as well, and swaps none.
        self._random = draw(st.randoms(use_true_random=False))
        self.features = FEATURES - set(without)
        self.init: list[str] = []
        self.forward: list[str] = []
        self.extra_outputs: list[str] = []
        self._names_used = 0

    def pick(self, *choices: Any) -> Any:
        """A choice that is listed twice is twice as likely. Hypothesis shrinks toward the first."""
        return self._random.choice(choices)

    def number(self, low: int, high: int) -> int:
        return self.pick(*range(low, high + 1))

    def one_in(self, odds: int) -> bool:
        return self.number(1, odds) == odds

    def has(self, hazard: str) -> bool:
        """Whether `hazard` stands at this place."""
        return hazard in self.features and self.one_in(_HAZARD_ODDS[hazard])

    def unless_left_out(self, write: Callable[[Value], Value], x: Value, one_in: int, is_needed: bool = False) -> Value:
        """`write(x)`, or one time in so many, `x` itself, unless the part `is_needed`.

        A part that is left out is still drawn, and then erased. So the later choices keep their meaning, and
        Hypothesis can shrink a part away by changing one choice.
        """
        is_left_out = self.number(1, one_in) == 1
        lists = (self.init, self.forward, self.extra_outputs)
        lengths = [len(lines) for lines in lists]
        names_used = self._names_used
        y = write(x)
        if is_needed or not is_left_out:
            return y
        for lines, length in zip(lists, lengths, strict=True):
            del lines[length:]
        self._names_used = names_used
        return x

    def _new_name(self, stem: str) -> str:
        self._names_used += 1
        return f"{stem}{self._names_used}"

    def module(self, stem: str, constructor: str) -> str:
        """Add a line to `__init__`, and return the new module's name."""
        name = self._new_name(f"self.{stem}")
        self.init.append(f"{name} = {constructor}")
        return name

    def assign(self, expression: str, channels: int) -> Value:
        """Add a line to `forward`."""
        name = self._new_name("y")
        self.forward.append(f"{name} = {expression}")
        return Value(name, channels)

    def maybe_read_twice(self, y: Value) -> Value:
        if self.has("second_readers"):
            self.extra_outputs.append(y.name)
        return y

    def forward_returning(self, y: Value) -> list[str]:
        return [*self.forward, f"return {', '.join([y.name, *self.extra_outputs])}"]

    def seed(self) -> int:
        """The seed of the weights and the inputs."""
        return self.number(0, 7)  # Few values are enough, as the weights vary with the layers, and they shrink quickly.
