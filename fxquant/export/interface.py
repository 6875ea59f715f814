"""The inputs and outputs of a file: their names, and which of their dimensions are free."""

import inspect
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fxquant.errors import ConfigError
from fxquant.graph.batch_axes import are_independent, leading_axes
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured
from fxquant.graph.trees import parts_of, tensors_in, with_tensors
from fxquant.nn import quantizers_off

Sizes = dict[str, int]
_COMMON_STRIDE = 32


@dataclass(frozen=True)
class FreeDim:
    """A free dimension whose size is always a multiple of a number. At any other size, the file raises an error."""

    label: str
    multiple_of: int = 1

    def __post_init__(self) -> None:
        if type(self.multiple_of) is not int or self.multiple_of < 1:
            raise ConfigError(f"multiple_of must be a whole number above 0, not {self.multiple_of!r}")


FreeDims = Mapping[str, Mapping[int, str | FreeDim]]


@dataclass
class Interface:
    """The example, a name for each of its tensors, and a label for each free axis."""

    example: Call
    names: list[str]
    free: list[dict[int, str]]
    multiples: Sizes = field(default_factory=dict)
    lacks_batch: bool = False
    """Whether a free batch was asked for, and none was found."""
    implied: set[str] = field(default_factory=set)
    """The labels that the user did not ask for, of a format that fixes no size."""

    @staticmethod
    def of(
        student: Captured, example: Call, names: Sequence[str] | None, free_dims: FreeDims | None, free_batch: bool
    ) -> "Interface":
        tensors = tensors_in(example)
        names = checked_names(names, "input", input_names_of(student, example))
        if student.batch_axes and len(student.batch_axes) != len(tensors):
            raise ConfigError(
                f"example_inputs has {len(tensors)} tensors, but the student was captured with "
                f"{len(student.batch_axes)}"
            )
        result = Interface(example, names, [{} for _ in tensors])
        for name, dims in (free_dims or {}).items():
            result._declare(name, dims)
        if free_batch:
            result._free_batch(student)
        return result

    def _declare(self, name: str, dims: Mapping[int, str | FreeDim]) -> None:
        shape = tensors_in(self.example)[self.names.index(name)].shape if name in self.names else ()
        if (
            not isinstance(dims, Mapping)
            or not dims
            or not all(axis in range(-len(shape), len(shape)) for axis in dims)
        ):
            raise ConfigError(
                f"free_dims must map one of the inputs {self.names} to {{axis: name}}, not {name!r} to {dims!r}"
            )
        for axis, given in dims.items():
            dim, size = given if isinstance(given, FreeDim) else FreeDim(str(given)), shape[axis]
            if size % dim.multiple_of:
                raise ConfigError(f"`{dim.label}` is {size} in the example, which is no multiple of {dim.multiple_of}")
            if (other := self.sizes.get(dim.label, size)) != size:
                raise ConfigError(f"`{dim.label}` is both {other} and {size} in the example; one label is one size")
            self.free[self.names.index(name)][axis % len(shape)] = dim.label
            self.multiples |= {dim.label: dim.multiple_of} if dim.multiple_of > 1 else {}

    def _free_batch(self, student: Captured) -> None:
        layouts = [axes] if (axes := student.batch_axes) else []
        with quantizers_off(student):  # where rows are as separate as samples, either may be what the user counts
            if axes and (leading := leading_axes(self.example)) != axes:
                layouts += [leading] * are_independent(student, self.example, leading)
        for layout in layouts:
            size = self.example.batch_size(layout)
            is_taken = self.sizes.get("batch", size) != size or (layout != axes and "batch" in self.sizes)
            for dims, axis in zip(self.free, layout, strict=True):
                dims |= {} if axis is None or axis in dims else {axis: "rows" if is_taken else "batch"}
        if not any(isinstance(value, list) for value in (*self.example.args, *self.example.kwargs.values())):
            self._free_ragged(student)
            self.lacks_batch = not self.sizes

    def _free_ragged(self, student: Captured) -> None:
        """A batch of bags or of graphs is laid end to end, so each of its tensors grows by itself."""
        inputs = list(zip(self.names, tensors_in(self.example), self.free, strict=True))
        for name, x, dims in inputs:
            for axis in dict.fromkeys([0] if x.is_floating_point() else [0, x.dim() - 1]) if x.dim() else ():
                if not dims and x.shape[axis] > 1:
                    self._free_together(student, [dims], axis, f"{name}_rows", x.shape[axis])
        # Indices and their weights can only grow together.
        fixed = [(name, x, dims) for name, x, dims in inputs if not dims and x.dim()]
        for size in dict.fromkeys(len(x) for _, x, _ in fixed if len(x) > 1):
            names, _, alike = zip(*(each for each in fixed if len(each[1]) == size), strict=True)
            if len(names) > 1:
                self._free_together(student, alike, 0, f"{names[0]}_rows", size)

    def _free_together(
        self, student: Captured, inputs: Sequence[dict[int, str]], axis: int, label: str, size: int
    ) -> None:
        for dims in inputs:
            dims[axis] = label
        if not self.resized({label: size + 1}).is_accepted_by(student):
            for dims in inputs:
                dims.clear()

    def free_inner_axes(self, student: Captured) -> None:
        """Label the other axes along which the student takes another size, such as an image's height."""
        alike: dict[tuple[int, int], list[int]] = {}
        for index, (x, dims) in enumerate(zip(tensors_in(self.example), self.free, strict=True)):
            for axis in range(2 if x.dim() > 3 else 1, x.dim()):
                if axis not in dims:
                    alike.setdefault((axis, x.shape[axis]), []).append(index)
        for (axis, size), indices in alike.items():
            label = f"{self.names[indices[0]]}.shape[{axis}]"
            for index in indices:
                self.free[index][axis] = label
            if self.resized({label: size + _COMMON_STRIDE, "batch": 1}).is_accepted_by(student):
                self.implied.add(label)
            else:
                for index in indices:
                    del self.free[index][axis]

    def resized(self, sizes: Mapping[str, int]) -> Call:
        """The example with the named dimensions cut or repeated to these sizes. An empty one grows with zeros."""
        tensors = []
        for x, shape in zip(tensors_in(self.example), self.shapes(sizes), strict=True):
            x = x if x.numel() else x.new_zeros(shape)
            for axis, size in enumerate(shape):
                x = x if size == x.shape[axis] else x.index_select(axis, _places(x, axis, size))
            tensors.append(x)
        return with_tensors(self.example, tensors)

    def shapes(self, sizes: Mapping[str, int]) -> list[list[int]]:
        return [
            [sizes.get(dims.get(axis, ""), size) for axis, size in enumerate(x.shape)]
            for x, dims in zip(tensors_in(self.example), self.free, strict=True)
        ]

    @property
    def sizes(self) -> Sizes:
        pairs = zip(tensors_in(self.example), self.free, strict=True)
        return {label: x.shape[axis] for x, dims in pairs for axis, label in dims.items()}

    def step(self, label: str) -> int:
        """From one size that the dimension may have to the next."""
        return self.multiples.get(label, 1)


def is_in_order(x: Tensor) -> bool:
    """Whether it may be offsets or sorted lengths, which mean nothing in another order."""
    is_list = x.dim() == 1 and not (x.is_floating_point() or x.is_complex())
    return is_list and bool((x[1:] >= x[:-1]).all() or (x[1:] <= x[:-1]).all())


def _places(x: Tensor, axis: int, size: int) -> Tensor:
    places = torch.arange(size) % x.shape[axis]
    return places.sort().values if is_in_order(x) else places


def checked_names(given: Sequence[str] | None, what: str, defaults: list[str]) -> list[str]:
    names = defaults if given is None else [given] if isinstance(given, str) else list(given)
    if (
        len(set(names)) != len(names)
        or len(names) != len(defaults)
        or not all(isinstance(name, str) and name for name in names)
    ):
        raise ConfigError(f"{what}_names must be {len(defaults)} different names, one for each tensor, not {given!r}")
    return names


def output_names_of(result: Any, inputs: list[str]) -> list[str]:
    """The keys and fields that lead to each tensor. Where several have the same, each gets a number."""
    stems = [".".join(keys) for keys in _keys_to_tensors(result)]
    counts, seen, names = Counter(stems), Counter[str](), []
    for index, stem in enumerate(stems):
        if stem:
            names.append(f"{stem}_{seen[stem]}" if counts[stem] > 1 else stem)
        else:
            names.append(f"output_{index}" if len(stems) > 1 else "output")
        seen[stem] += 1
        while names[-1] in (*inputs, *names[:-1]):
            names[-1] += "_out"
    return names


def _keys_to_tensors(value: Any, outer: tuple[int, ...] = ()) -> list[list[str]]:
    if isinstance(value, Tensor):
        return [[]]
    parts = {} if id(value) in outer else value._asdict() if hasattr(value, "_asdict") else parts_of(value) or {}
    found = ((key, rest) for key, part in parts.items() for rest in _keys_to_tensors(part, (*outer, id(value))))
    return [[key, *rest] if isinstance(key, str) else rest for key, rest in found]


def input_names_of(student: Captured, example: Call) -> list[str]:
    parameters = list(inspect.signature(student.python_forward if student.is_opaque else student.forward).parameters)
    named = [
        (parameters[index] if index < len(parameters) else f"input{index}", value)
        for index, value in enumerate(example.args)
    ]
    return [
        name if isinstance(value, Tensor) else f"{name}_{index}"
        for name, value in (*named, *example.kwargs.items())
        for index in range(len(tensors_in(value)))
    ]
