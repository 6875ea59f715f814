"""A student as one safetensors file: its tensors, and the passes that give a model its graph again."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, fx, nn

from fxquant.errors import CheckpointError, Error, summary
from fxquant.files import staged
from fxquant.formats import Format, IntFormat, Precision
from fxquant.formats.float8 import FLOAT8_FORMATS
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured, opaque_modules
from fxquant.graph.state import clone, isolated, unwrap
from fxquant.graph.trees import difference, fingerprint, tensors_in, with_tensors
from fxquant.nn import ActivationQuantizer, Quantizer, quantizers_off
from fxquant.passes import (
    Equalize,
    FitTarget,
    FoldBatchNorm,
    InsertQAT,
    Normalize,
    Pass,
    Pipeline,
    PlaceQuantizers,
    Rewrite,
    UseDelayedScaling,
)
from fxquant.passes.base import as_pass
from fxquant.passes.insert_qat import by_exact_name
from fxquant.patterns import GROUPS, Rule, fold_norm
from fxquant.patterns.rules import as_rules
from fxquant.targets import TARGETS, Target
from fxquant.tracing import capture
from fxquant.workflow import require_student

FORMAT = 1
_KEY = "fxquant"
_FLAGS = ("enabled", "is_preset", "is_symmetric", "learns_steps")
_PROBED_VALUES = 256


def save(student: fx.GraphModule, path: str | os.PathLike[str]) -> Path:
    """Write the student, whole or not at all, for `load`. The file holds no code and no pickle."""
    student = require_student(unwrap(student) if isinstance(student, nn.Module) else student)
    tensors = {f"state/{name}": x for name, x in _state(student).items()}
    for number, call in enumerate(student.meta.get("inputs_seen", ())):
        tensors |= {f"seen/{number}/{index}": x for index, x in enumerate(tensors_in(call))}
    if (example := student.example) and not opaque_modules(student):
        # Float inputs are made up from their shapes, so the file holds none of the user's.
        inputs = tensors_in(_smallest(example, student))
        stand_ins = [x.new_empty(0, *x.shape) if x.is_floating_point() else x for x in inputs]
        tensors |= {f"probe/{index}": x for index, x in enumerate(stand_ins)}
        tensors |= {f"answer/{index}": y for index, y in enumerate(_answers(student, stand_ins))}
    tensors = {
        name: x.detach().to("cpu", memory_format=torch.contiguous_format, copy=True) for name, x in tensors.items()
    }
    description = {
        "format": FORMAT,
        "trainable": student.meta.get("trainable", False),
        "leaves": student.meta.get("leaves", []),
        "passes": student.meta.get("history", []),
        "quantizers": {name: _settings(m) for name, m in student.named_modules() if isinstance(m, Quantizer)},
        "checksum": fingerprint(tensors[name] for name in sorted(tensors)),
    }
    with staged(path, CheckpointError) as draft:
        draft.write_bytes(safetensors.torch.save(tensors, {_KEY: json.dumps(description)}))
    return Path(path)


def load(
    model: nn.Module,
    example_inputs: Any,
    path: str | os.PathLike[str],
    rules: Iterable[Rule] = (),
    extensions: Iterable[Any] = (),
) -> Captured:
    """The saved student, in eval mode on the model's device. `model` gives the architecture, and the file all weights.

    Args:
        rules: your own rules that the student was made with.
        extensions: likewise your own passes, targets and number formats.
    """
    description, tensors = _read(path)
    example, known = Call.of(example_inputs), _Known(as_rules(rules), list(extensions))
    with isolated(seed=0), torch.no_grad():
        pipeline = Pipeline(*filter(None, map(known.step, description["passes"])))
        known.require_all(path)
        leaves = [cls for cls in {type(m) for m in model.modules()} if cls.__qualname__ in description["leaves"]]
        try:
            groups = sorted({name.rpartition("/")[0] for name in tensors if name.startswith("seen/")})
            seen = [_like(example, _numbered(tensors, group)) for group in groups]
            graph = capture(model, example, trainable=description["trainable"], leaves=leaves, more_inputs=seen)
            student = pipeline.apply(graph)
            _restore(student, description, tensors, known)
            probe = _numbered(tensors, "probe")
            if probe and (problem := difference(_numbered(tensors, "answer"), _answers(student, probe), 1e-2)):
                raise CheckpointError(f"with the saved weights it gives {problem}")
        except (Error, RuntimeError, StopIteration) as error:
            raise CheckpointError(f"`{path}` was not saved from this model and example: {summary(error)}") from error
    return student


def _state(student: nn.Module) -> dict[str, Tensor]:
    return dict(student.named_parameters()) | dict(student.named_buffers())


def _settings(quantizer: Quantizer) -> dict[str, Any]:
    settings = {flag: getattr(quantizer, flag) for flag in _FLAGS if hasattr(quantizer, flag)}
    limits = {"limits": list(map(str, quantizer.limits))} if isinstance(quantizer, ActivationQuantizer) else {}
    return settings | limits | {"format": quantizer.grid.name}


def _smallest(example: Call, student: Captured) -> Call:
    single = example.resized(student.batch_axes, 1) if student.batch_axes else example
    return single if single.is_accepted_by(student) else example


def _like(example: Call, tensors: list[Tensor]) -> Call:
    return with_tensors(example, [x.to(like.device) for x, like in zip(tensors, tensors_in(example), strict=False)])


def _answers(student: Captured, stand_ins: list[Tensor]) -> list[Tensor]:
    """A little of what the float graph gives. It tells apart models that differ only in their code."""

    def made_up(x: Tensor) -> Tensor:
        return torch.arange(x.shape[1:].numel(), dtype=torch.float64).sin().view(x.shape[1:]).to(x.dtype)

    twin = clone(student).eval().cpu()
    call = _like(twin.example or Call(), [made_up(x) if x.is_floating_point() else x for x in stand_ins])
    with quantizers_off(twin):
        return [y.flatten()[:: y.numel() // _PROBED_VALUES or 1] for y in tensors_in(call.rehearse(twin))]


def _numbered(tensors: dict[str, Tensor], group: str) -> list[Tensor]:
    return [tensors[f"{group}/{index}"] for index in range(sum(name.startswith(f"{group}/") for name in tensors))]


def _read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with safetensors.safe_open(Path(path).expanduser(), "pt") as file:
            description = json.loads((file.metadata() or {})[_KEY])
            if description["format"] > FORMAT:
                raise CheckpointError(
                    f"`{path}` has format {description['format']}, newer than {FORMAT}; upgrade fxquant"
                )
            tensors = {name: file.get_tensor(name).clone() for name in sorted(file.keys())}
    except OSError as error:
        raise CheckpointError(f"cannot read `{path}`: {summary(error)}") from error
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"`{path}` is truncated, or not written by fxquant.save ({summary(error)})") from error
    if fingerprint(tensors.values()) != description.get("checksum"):
        raise CheckpointError(f"`{path}` is damaged: its tensors do not match their checksum")
    return description, tensors


def _restore(student: Captured, description: dict[str, Any], tensors: dict[str, Tensor], known: "_Known") -> None:
    saved = {name.removeprefix("state/"): x for name, x in tensors.items() if name.startswith("state/")}
    state = _state(student)
    for name in sorted(state.keys() ^ saved.keys()):
        raise CheckpointError(f"only the {'file' if name in saved else 'model'} has `{name}`")
    for name, tensor in state.items():
        is_per_tensor = name.endswith(("wts_scales", "wts_offsets")) and saved[name].shape == (1,)
        if tensor.shape != saved[name].shape and not is_per_tensor:
            raise CheckpointError(f"`{name}` is {list(saved[name].shape)} in the file, but {list(tensor.shape)} here")
        tensor.data = saved[name].to(tensor.device)
    for name, settings in description["quantizers"].items():
        quantizer: Any = student.get_submodule(name)
        vars(quantizer).update({flag: settings[flag] for flag in _FLAGS if flag in settings})
        quantizer.grid = known.format(settings["format"])
        if "limits" in settings:
            quantizer.limits = tuple(map(float, settings["limits"]))


class _Known:
    """Finds what a file names among the built-in things and the caller's own."""

    def __init__(self, rules: list[Rule], extensions: list[Any]) -> None:
        targets = [*TARGETS.values(), *(item for item in extensions if isinstance(item, Target))]
        rules = [fold_norm, *GROUPS, *(rule for target in targets for rule in target.rules), *rules]
        steps = [as_pass(item) for item in extensions if not isinstance(item, (Target, Format))]
        formats = [*FLOAT8_FORMATS.values(), *(item for item in extensions if isinstance(item, Format))]
        self.by_kind: dict[str, list[Any]] = {"rule": rules, "pass": steps, "format": formats}
        self.missing: list[str] = []

    def find(self, kind: str, name: str) -> Any:
        found = [item for item in self.by_kind[kind] if item.name == name]
        self.missing += [] if found else [f"the {kind} `{name}`"]
        return found[-1] if found else None

    def format(self, name: str) -> Any:
        integer = re.fullmatch(r"(u?)int(\d+)", name)
        return IntFormat(int(integer[2]), signed=not integer[1]) if integer else self.find("format", name)

    def rules(self, names: list[str]) -> tuple[Rule, ...]:
        """Rules that share a name, as lambdas do, are taken in the order given."""
        if len(set(names)) < len(names) and [rule.name for rule in self.by_kind["rule"][-len(names) :]] == names:
            return tuple(self.by_kind["rule"][-len(names) :])
        return tuple(filter(None, (self.find("rule", name) for name in names)))

    def step(self, record: dict[str, Any]) -> Pass | None:
        """The pass that builds the same graph, or None for one that only sets values."""
        name = record["pass"]
        if not record["is_built_in"]:
            return self.find("pass", name)
        if fields := record.get("target"):
            target = Target(
                **fields | {"rules": self.rules(fields["rules"]), "integer_ops": frozenset(fields["integer_ops"])}
            )
            return {
                "FitTarget": FitTarget(target),
                "PlaceQuantizers": PlaceQuantizers(target),
                "Equalize": Equalize(None, target),
            }[name]
        if name == "InsertQAT":
            found = record["formats"].items()
            precisions = {layer: Precision(*map(self.format, names)) if names else "float" for layer, names in found}
            return InsertQAT(overrides=by_exact_name(precisions))
        if name == "Rewrite":
            return Rewrite(self.rules(record["rules"]))
        if name == "UseDelayedScaling":
            return UseDelayedScaling(**record["options"])
        return {"Normalize": Normalize(), "FoldBatchNorm": FoldBatchNorm()}.get(name)

    def require_all(self, path: str | os.PathLike[str]) -> None:
        if self.missing:
            raise CheckpointError(
                f"`{path}` was made with {', '.join(dict.fromkeys(self.missing))}; "
                "pass your rules as rules=, and your passes, targets and formats as extensions="
            )
