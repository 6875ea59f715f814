"""The inputs and outputs of a file: their names, and which of their dimensions are dynamic, or "free"."""

import inspect
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fxquant.errors import ConfigError
from fxquant.graph.batch_axes import are_independent, leading_axes
from fxquant.graph.calls import BatchAxes, Call
from fxquant.graph.module import Captured
from fxquant.graph.trees import tensors_by_keys, tensors_in, with_tensors
from fxquant.nn import quantizers_off

Sizes = dict[str, int]
"""A size for each label."""

# An inner axis is tried at a size this much larger, since many CNNs take only multiples of their total stride.
_COMMON_STRIDE = 32


@dataclass(frozen=True)
class FreeDim:
    """A dynamic dimension with conditions on its size, for use in `free_dims`.

    Attributes:
        label: the dimension's name. Axes with the same label always have the same size.
        multiple_of: the size is always a multiple of this. At any other size, the file raises an error.
        max: the largest size. A `.pte` plans its memory for it, and raises an error past it. Other files ignore it.
    """

    label: str
    multiple_of: int = 1
    max: int | None = None

    def __post_init__(self) -> None:
        if type(self.multiple_of) is not int or self.multiple_of < 1:
            raise ConfigError(f"multiple_of must be a whole number above 0, not {self.multiple_of!r}")
        if self.max is not None and (type(self.max) is not int or self.max < 2 or self.max % self.multiple_of):
            raise ConfigError(f"max must be a whole number above 1, and a multiple of multiple_of, not {self.max!r}")


FreeDims = Mapping[str, Mapping[int, str | FreeDim]]


@dataclass
class Interface:
    """The inputs of a file. A *label* names a dynamic size, and all axes with one label have the same size."""

    example: Call
    names: list[str]
    """A name for each tensor of the example."""
    free: list[dict[int, str]]
    """For each tensor of the example, the label of each dynamic axis."""
    multiples: Sizes = field(default_factory=dict)
    """The `multiple_of` of each label for which that is above 1."""
    bounds: Sizes = field(default_factory=dict)
    """The `max` of each label that has one."""
    lacks_batch: bool = False
    """Whether a dynamic batch was asked for, and none was found."""
    implied: set[str] = field(default_factory=set)
    """The labels that the user did not ask for. They are added for a format that fixes no size."""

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
        """Take over one entry of the user's `free_dims`."""
        shape = tensors_in(self.example)[self.names.index(name)].shape if name in self.names else ()
        valid_axes = range(-len(shape), len(shape))
        if not isinstance(dims, Mapping) or not dims or not all(axis in valid_axes for axis in dims):
            raise ConfigError(
                f"free_dims must map one of the inputs {self.names} to {{axis: name}}, not {name!r} to {dims!r}"
            )
        for axis, given in dims.items():
            dim = given if isinstance(given, FreeDim) else FreeDim(str(given))
            size = shape[axis]
            if size % dim.multiple_of:
                raise ConfigError(f"`{dim.label}` is {size} in the example, which is no multiple of {dim.multiple_of}")
            other = self.sizes.get(dim.label, size)
            if other != size:
                raise ConfigError(
                    f"`{dim.label}` is both {other} and {size} in the example; give the axes different labels"
                )
            self.free[self.names.index(name)][axis % len(shape)] = dim.label
            if dim.multiple_of > 1:
                self.multiples[dim.label] = dim.multiple_of
            if dim.max is not None:
                self._bound(dim.label, dim.max, size)

    def _bound(self, label: str, most: int, size: int) -> None:
        if size > most:
            raise ConfigError(f"`{label}` is {size} in the example, which is more than its max of {most}")
        if self.bounds.setdefault(label, most) != most:
            raise ConfigError(
                f"`{label}` has both {self.bounds[label]} and {most} as its max; give the axes different labels"
            )

    def _free_batch(self, student: Captured) -> None:
        axes = student.batch_axes
        if axes:
            self._label_batch(axes, "batch")
            # Where the first axis is as independent as the batch axis, the user may think of either as the batch.
            leading = leading_axes(self.example)
            with quantizers_off(student):
                has_second_batch = leading != axes and are_independent(student, self.example, leading)
            if has_second_batch:
                self._label_batch(leading, "rows" if "batch" in self.sizes else "batch")
        takes_lists = any(isinstance(value, list) for value in (*self.example.args, *self.example.kwargs.values()))
        if not takes_lists:
            self._free_ragged(student)
            self.lacks_batch = not self.sizes

    def _label_batch(self, axes: BatchAxes, label: str) -> None:
        """Label these axes, one for each tensor, but for those that the user has labelled."""
        size = self.example.batch_size(axes)
        if self.sizes.get(label, size) != size:
            label = "rows"
        for dims, axis in zip(self.free, axes, strict=True):
            if axis is not None:
                dims.setdefault(axis, label)

    def _free_ragged(self, student: Captured) -> None:
        """A batch of bags or of graphs is laid end to end, so each of its tensors grows by itself."""
        tensors = tensors_in(self.example)
        for index, x in enumerate(tensors):
            for axis in _ragged_axes(x):
                if not self.free[index] and x.shape[axis] > 1:
                    label = f"{self.names[index]}_rows"
                    self._try_to_free(student, [index], axis, label, {label: x.shape[axis] + 1})

        # Indices and their weights can only grow together.
        fixed_by_length: dict[int, list[int]] = {}
        for index, x in enumerate(tensors):
            if not self.free[index] and x.dim() and len(x) > 1:
                fixed_by_length.setdefault(len(x), []).append(index)
        for length, indices in fixed_by_length.items():
            if len(indices) > 1:
                label = f"{self.names[indices[0]]}_rows"
                self._try_to_free(student, indices, 0, label, {label: length + 1})

    def free_inner_axes(self, student: Captured) -> None:
        """Label the other axes along which the student takes another size, such as an image's height."""
        inputs_by_axis_and_size: dict[tuple[int, int], list[int]] = {}
        for index, x in enumerate(tensors_in(self.example)):
            first_inner_axis = 2 if x.dim() > 3 else 1  # The second axis of an image holds its channels.
            for axis in range(first_inner_axis, x.dim()):
                if axis not in self.free[index]:
                    inputs_by_axis_and_size.setdefault((axis, x.shape[axis]), []).append(index)
        for (axis, size), indices in inputs_by_axis_and_size.items():
            label = f"{self.names[indices[0]]}.shape[{axis}]"
            if self._try_to_free(student, indices, axis, label, {label: size + _COMMON_STRIDE, "batch": 1}):
                self.implied.add(label)

    def _try_to_free(self, student: Captured, indices: list[int], axis: int, label: str, trial: Sizes) -> bool:
        """Label this axis of these inputs, if the student then takes the example at the `trial` sizes."""
        for index in indices:
            self.free[index][axis] = label
        if self.resized(trial).is_accepted_by(student):
            return True
        for index in indices:
            del self.free[index][axis]
        return False

    def resized(self, sizes: Mapping[str, int]) -> Call:
        """The example with the labelled axes cut or repeated to these sizes. An empty tensor grows with zeros."""
        tensors = []
        for x, shape in zip(tensors_in(self.example), self.shapes(sizes), strict=True):
            if not x.numel():
                x = x.new_zeros(shape)
            for axis, size in enumerate(shape):
                if size != x.shape[axis]:
                    x = _cut_or_repeated(x, axis, size)
            tensors.append(x)
        return with_tensors(self.example, tensors)

    def shapes(self, sizes: Mapping[str, int]) -> list[list[int]]:
        """The shape of each input at these sizes. A label that is left out keeps its size in the example."""
        shapes = [list(x.shape) for x in tensors_in(self.example)]
        for shape, dims in zip(shapes, self.free, strict=True):
            for axis, label in dims.items():
                shape[axis] = sizes.get(label, shape[axis])
        return shapes

    @property
    def sizes(self) -> Sizes:
        """The size of each label in the example."""
        pairs = zip(tensors_in(self.example), self.free, strict=True)
        return {label: x.shape[axis] for x, dims in pairs for axis, label in dims.items()}

    def within_bounds(self, sizes: Sizes) -> Sizes:
        """`sizes`, with each cut down to its `max`."""
        return {label: min(size, self.bounds.get(label, size)) for label, size in sizes.items()}

    def step(self, label: str) -> int:
        """The distance between two sizes that the dimension may have."""
        return self.multiples.get(label, 1)


def _ragged_axes(x: Tensor) -> list[int]:
    """The axes along which samples may be laid end to end. A graph's edges, `[2, edges]`, grow along the last."""
    if x.dim() == 0:
        return []
    if x.dim() == 1 or x.is_floating_point():
        return [0]
    return [0, x.dim() - 1]


def is_in_order(x: Tensor) -> bool:
    """Whether `x` may be offsets or sorted lengths, which mean nothing in another order."""
    is_list = x.dim() == 1 and not (x.is_floating_point() or x.is_complex())
    return is_list and bool((x[1:] >= x[:-1]).all() or (x[1:] <= x[:-1]).all())


def _cut_or_repeated(x: Tensor, axis: int, size: int) -> Tensor:
    indices = torch.arange(size) % x.shape[axis]
    if is_in_order(x):
        indices = indices.sort().values
    return x.index_select(axis, indices)


def checked_names(given: Sequence[str] | None, what: str, defaults: list[str]) -> list[str]:
    """The user's `input_names` or `output_names`, as `what` says, or else the defaults."""
    if given is None:
        names = defaults
    elif isinstance(given, str):
        names = [given]
    else:
        names = list(given)
    is_one_for_each = len(set(names)) == len(names) == len(defaults)
    if not is_one_for_each or not all(isinstance(name, str) and name for name in names):
        raise ConfigError(f"{what}_names must be {len(defaults)} different names, one for each tensor, not {given!r}")
    return names


def output_names_of(result: Any, inputs: list[str]) -> list[str]:
    """Name each tensor after the keys and fields that lead to it. Tensors that share those are numbered."""
    stems = [".".join(key for key in keys if isinstance(key, str)) for keys in tensors_by_keys(result)]
    counts = Counter(stems)
    seen = Counter[str]()
    names: list[str] = []
    for index, stem in enumerate(stems):
        if stem:
            name = f"{stem}_{seen[stem]}" if counts[stem] > 1 else stem
        else:
            name = f"output_{index}" if len(stems) > 1 else "output"
        seen[stem] += 1
        while name in inputs or name in names:
            name += "_out"
        names.append(name)
    return names


def input_names_of(student: Captured, example: Call) -> list[str]:
    """Name each tensor after its parameter of `forward`. The tensors inside a container are numbered."""
    forward = student.python_forward if student.is_opaque else student.forward
    parameters = list(inspect.signature(forward).parameters)
    parameters += [f"input{index}" for index in range(len(parameters), len(example.args))]
    names = []
    for name, value in (*zip(parameters, example.args, strict=False), *example.kwargs.items()):
        if isinstance(value, Tensor):
            names.append(name)
        else:
            names += [f"{name}_{index}" for index in range(len(tensors_in(value)))]
    return names
