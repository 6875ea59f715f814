"""Reads a file of format 1, builds its graph again, and puts its tensors into that graph."""

from typing import Any

import torch
from torch import Tensor, nn

from fxquant.errors import CheckpointError
from fxquant.graph.batch_axes import find_batch_axes
from fxquant.graph.calls import BatchAxes, Call
from fxquant.graph.comparing import difference
from fxquant.graph.devices import copy_on_cpu
from fxquant.graph.module import Captured
from fxquant.graph.trees import fingerprint, tensors_in, with_tensors
from fxquant.nn import QuantLayer, quantizers_off
from fxquant.passes import Pipeline
from fxquant.patterns import Rule
from fxquant.saving import format2
from fxquant.saving.format1.names import present_names
from fxquant.saving.format1.steps import Known
from fxquant.targets import target_of
from fxquant.tensor_files import FilePath, read_description, read_unchecked
from fxquant.tracing.capture import Capturer, capture_with

_QUANTIZER_FLAGS = ("enabled", "is_preset", "learns_steps")
_PROBED_VALUES = 256
"""A file holds about this many values of each output, evenly spaced."""
_PROBE_TOLERANCE = 1e-2
"""The probe is to notice a model with other code, and not the rounding of another machine."""


def read(path: FilePath) -> tuple[dict[str, Any], dict[str, Tensor]]:
    description, tensors = read_description(path), read_unchecked(path)
    if fingerprint(tensors.values()) != description.get("checksum"):
        raise CheckpointError(f"`{path}` is damaged: its tensors do not match their checksum")
    return description, tensors


def rebuild(
    description: dict[str, Any],
    tensors: dict[str, Tensor],
    model: nn.Module,
    example: Call,
    rules: list[Rule],
    extensions: list[Any],
) -> Captured:
    known = Known(rules, extensions)
    pipeline = Pipeline(*filter(None, map(known.step, description["passes"])))
    known.require_all()
    student = pipeline.apply(_capture(description, tensors, model, example))
    _forget_zeros(student)
    _restore(student, description, tensors, known)
    if not target_of(student).kernels["conv"][0].pairs_span_positions:
        _keep_pairs_within_positions(student)
    if probe := _numbered(tensors, "probe"):
        problem = difference(_numbered(tensors, "answer"), _answers(student, probe), _PROBE_TOLERANCE)
        if problem:
            raise CheckpointError(f"with the saved weights, the student gives {problem}")
    return student


class _KeepCaches(Capturer):
    def prepare(self, model: nn.Module, example: Call, others: list[Call]) -> BatchAxes | None:
        """A full cache could make its module opaque. Samples lay along the first input's first axis."""
        return find_batch_axes(model, example, first_axes=[0])


def _capture(description: dict[str, Any], tensors: dict[str, Tensor], model: nn.Module, example: Call) -> Captured:
    classes = {type(module) for module in model.modules()}
    leaves = tuple(cls for cls in classes if cls.__qualname__ in description["leaves"])
    groups = sorted({name.rpartition("/")[0] for name in tensors if name.startswith("seen/")})
    seen = [_like(example, _numbered(tensors, group)) for group in groups]
    return capture_with(_KeepCaches(description["trainable"], leaves), model, example, seen)


def _forget_zeros(student: Captured) -> None:
    """Format 1 knew nothing of pruning, so its solvers and training have filled in the model's zeros."""
    for module in student.modules():
        if isinstance(module, QuantLayer) and module.pruned() is not None:
            del module.kept_weights


def _restore(student: Captured, description: dict[str, Any], tensors: dict[str, Tensor], known: Known) -> None:
    saved = {name.removeprefix("state/"): x for name, x in tensors.items() if name.startswith("state/")}
    state = dict(student.named_parameters()) | dict(student.named_buffers())
    names = present_names(student, description["quantizers"], saved)
    for old, name in names.items():
        is_per_tensor = name.endswith(("wts_scales", "wts_offsets")) and saved[old].shape == (1,)
        if state[name].shape != saved[old].shape and not is_per_tensor:
            raise CheckpointError(
                f"`{name}` is {list(saved[old].shape)} in the file, but {list(state[name].shape)} here"
            )
        state[name].data = saved[old].to(state[name].device)
    owners = {old.rpartition(".")[0]: name.rpartition(".")[0] for old, name in names.items()}
    for name, settings in description["quantizers"].items():
        quantizer: Any = student.get_submodule(owners.get(name, name))
        vars(quantizer).update({flag: settings[flag] for flag in _QUANTIZER_FLAGS if flag in settings})
        format2.set_scheme(quantizer, known.format(settings["format"]), settings.get("is_symmetric", False))
        if "limits" in settings:
            quantizer.limits = tuple(map(float, settings["limits"]))
    for layer in student.modules():
        if isinstance(layer, QuantLayer):
            format2.set_precision(layer, layer.precision.activations)
    known.require_all()


def _keep_pairs_within_positions(student: Captured) -> None:
    """Format 1 made no exception for a conv with one input channel to a group."""
    for layer in student.modules():
        if isinstance(layer, QuantLayer) and layer.weight_quantizer.pair_limit:
            quantizer = layer.weight_quantizer
            quantizer.pair_limit = layer.weight_quantizer.pair_limit._replace(run=layer.weight.shape[1])


def _answers(student: Captured, probe: list[Tensor]) -> list[Tensor]:
    """Some values of each output that the float graph gives for the file's probe."""
    twin = copy_on_cpu(student)
    call = _like(twin.example or Call(), [_probe_input(x) for x in probe])
    with quantizers_off(twin):
        outputs = tensors_in(call.dry_run(twin))
    return [y.flatten()[:: max(y.numel() // _PROBED_VALUES, 1)] for y in outputs]


def _probe_input(stored: Tensor) -> Tensor:
    """A float input is stored as an empty tensor of shape `[0, *shape]`, and its values are made up."""
    if not stored.is_floating_point():
        return stored
    shape = stored.shape[1:]
    return torch.arange(shape.numel(), dtype=torch.float64).sin().view(shape).to(stored.dtype)


def _like(example: Call, tensors: list[Tensor]) -> Call:
    return with_tensors(example, [x.to(like.device) for x, like in zip(tensors, tensors_in(example), strict=False)])


def _numbered(tensors: dict[str, Tensor], group: str) -> list[Tensor]:
    count = sum(name.startswith(f"{group}/") for name in tensors)
    return [tensors[f"{group}/{index}"] for index in range(count)]
