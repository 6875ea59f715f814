"""From a student to a `torch.export` program over flat tensors, or a refusal that names the line."""

import inspect
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxquant.errors import ConfigError, ExportError, summary
from fxquant.export.sizes import Assumptions, Sizes
from fxquant.graph import nodes
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured, opaque_modules, regions
from fxquant.graph.trees import tensors_in, with_tensors
from fxquant.tracing.symbols import is_users, source_line

FreeDims = Mapping[str, Mapping[int, str]]


@dataclass
class Interface:
    """The inputs of a file: the example, a name for each of its tensors, and a name for each free axis."""

    example: Call
    names: list[str]
    free: list[dict[int, str]]

    @staticmethod
    def of(
        student: Captured, example: Call, names: Sequence[str] | None, free_dims: FreeDims | None, free_batch: bool
    ) -> "Interface":
        tensors = tensors_in(example)
        names = checked_names(names, "input", _argument_names(student, example))
        axes = student.batch_axes if free_batch else None
        free = [{} if axis is None else {axis: "batch"} for axis in axes or [None] * len(tensors)]
        if len(free) != len(tensors):
            raise ConfigError(
                f"example_inputs has {len(tensors)} tensors, but the student was captured with {len(free)}"
            )
        for name, dims in (free_dims or {}).items():
            rank = tensors[names.index(name)].dim() if name in names else 0
            if not isinstance(dims, Mapping) or not dims or not all(axis in range(-rank, rank) for axis in dims):
                raise ConfigError(
                    f"free_dims must map one of the inputs {names} to {{axis: name}}, not {name!r} to {dims!r}"
                )
            free[names.index(name)].update({axis % rank: str(label) for axis, label in dims.items()})
        return Interface(example, names, free)

    def resized(self, sizes: Mapping[str, int]) -> Call:
        """The example with the named dimensions cut or repeated to these sizes."""
        tensors = []
        for x, dims in zip(tensors_in(self.example), self.free, strict=True):
            for axis, label in dims.items():
                x = x.index_select(axis, torch.arange(sizes.get(label, x.shape[axis]), device=x.device) % x.shape[axis])
            tensors.append(x)
        return with_tensors(self.example, tensors)

    def shapes(self, sizes: Mapping[str, int]) -> list[list[int]]:
        return [
            [sizes.get(dims.get(axis, ""), size) for axis, size in enumerate(x.shape)]
            for x, dims in zip(tensors_in(self.example), self.free, strict=True)
        ]

    @property
    def sizes(self) -> dict[str, int]:
        pairs = zip(tensors_in(self.example), self.free, strict=True)
        return {label: x.shape[axis] for x, dims in pairs for axis, label in dims.items()}


def checked_names(given: Sequence[str] | None, what: str, defaults: list[str]) -> list[str]:
    names = defaults if given is None else [given] if isinstance(given, str) else list(given)
    if (
        len(set(names)) != len(names)
        or len(names) != len(defaults)
        or not all(isinstance(name, str) and name for name in names)
    ):
        raise ConfigError(f"{what}_names must be {len(defaults)} different names, one for each tensor, not {given!r}")
    return names


def _argument_names(student: Captured, example: Call) -> list[str]:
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


class _Flat(nn.Module):
    """Takes and returns plain tensors. It computes in float32, and converts at its edges."""

    def __init__(self, model: nn.Module, interface: Interface, dtypes: list[torch.dtype], seen: Assumptions) -> None:
        super().__init__()
        self.model, self.example, self.free, self.dtypes = model, interface.example, interface.free, dtypes
        self.watching = seen.watching

    def forward(self, *tensors: Tensor) -> Any:
        sizes: dict[str, int] = {}
        for x, dims in zip(tensors, self.free, strict=True):
            for axis, label in dims.items():
                torch._check(x.size(axis) == sizes.setdefault(label, x.size(axis)))  # one label, one size
        call = with_tensors(self.example, [x.float().clone() if x.is_floating_point() else x.clone() for x in tensors])
        with self.watching(tensors, self.free):
            results = tensors_in(self.model(*call.args, **call.kwargs))
        outputs = tuple(y.to(dtype).contiguous() for y, dtype in zip(results, self.dtypes, strict=True))
        return outputs[0] if len(outputs) == 1 else outputs


def _guard_for_every_size(holds: Any, message: str) -> None:
    if not statically_known_true(holds):
        _guard_for_fixed_sizes(holds, message)


def _guard_for_fixed_sizes(holds: Any, message: str) -> None:
    """For a guard that a size of one would break, which torch does not think possible."""
    if holds is not True:
        raise ExportError(f"a file has no guards, so it cannot leave a dimension free that this depends on: {message}")


def export_flat(
    lowered: Captured, interface: Interface, output_dtypes: list[torch.dtype]
) -> tuple[torch.export.ExportedProgram, list[Sizes], bool]:
    """The program, the sizes at which it has yet to be shown right, and whether the model's Python decided on any."""
    for _, graph in regions(lowered):
        for node in graph.graph.find_nodes(op="call_function", target=nodes.guard):
            node.target = _guard_for_fixed_sizes if node.meta.get("matters_at_one") else _guard_for_every_size
        graph.recompile()

    def traced(tensors: list[Tensor], seen: Assumptions, shapes: Any = None) -> torch.export.ExportedProgram:
        flat = _Flat(lowered, interface, output_dtypes, seen).eval().requires_grad_(False)
        return torch.export.export(flat, tuple(tensors), dynamic_shapes=shapes, strict=False)

    def is_rejected(sizes: Sizes, anywhere: bool = False) -> bool:
        """Whether the model's own code raises an error there. No values are computed, so any size will do."""
        pairs = zip(tensors_in(interface.example), interface.shapes(sizes), strict=True)
        try:
            traced([x.new_zeros(()).expand(shape) for x, shape in pairs], Assumptions())
        except Exception as error:
            is_wrong_size = anywhere and not isinstance(error, ExportError)  # which a broken guard raises
            return is_wrong_size or is_users(traceback.extract_tb(error.__traceback__)[-1].filename)
        return False

    # torch.export takes a size of one for a constant.
    example, seen = interface.resized({label: 2 for label, size in interface.sizes.items() if size == 1}), Assumptions()
    shapes = tuple(dict.fromkeys(dims, torch.export.Dim.DYNAMIC) for dims in interface.free)
    try:
        program = traced(tensors_in(example), seen, (shapes,))
    except ExportError:
        raise
    except Exception as error:
        raise refusal(lowered, summary(error), error, advises=True) from error
    for condition, line in dict.fromkeys(seen.decisions):
        for sizes in seen.other_sides(condition):
            if set(sizes.values()) != {1} and not is_rejected(sizes):  # verification tries the size one
                raise refusal(
                    lowered, f"{line} decides otherwise at {sizes}, and a file holds only one side", advises=True
                )
    edges = seen.edges()
    affordable = seen.affordable(program, edges)
    for sizes in edges:
        is_nearest = all(sizes != {label: 2 * size for label, size in other.items()} for other in edges)
        if is_nearest and sizes not in affordable and not is_rejected(sizes, anywhere=True):
            raise refusal(lowered, f"torch.export vouches for the graph only short of {sizes}, too large a size to try")
    return program, affordable, bool(seen.decisions)


def refusal(model: Captured, problem: str, error: BaseException | None = None, advises: bool = False) -> ExportError:
    """Say where in the user's code the trouble is, as well as that is known."""
    frames = traceback.extract_tb(error.__traceback__) if error else []
    lines = [source_line(frame.filename, frame.lineno) for frame in frames if is_users(frame.filename) and frame.line]
    opaque = [f"\n  `{path or 'the model'}` runs its own Python: {why}" for path, why in opaque_modules(model).items()]
    where = f" at {lines[-1]}" if opaque and lines else ""
    advice = (
        "\nOnly export_torchscript can branch on values or loop over a free dimension; "
        "free_batch=False fixes the batch size."
    ) * advises
    return ExportError(f"the model cannot be exported{where}: {problem}{''.join(opaque[:5])}{advice}")
