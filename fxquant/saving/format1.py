"""Opens a file of format 1, which holds tensors and a list of passes. The graph is built by running those again."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.errors import CheckpointError
from fxquant.formats import E5M2, Format, IntFormat, Precision, Scheme
from fxquant.graph.batch_axes import find_batch_axes
from fxquant.graph.calls import BatchAxes, Call
from fxquant.graph.devices import copy_on_cpu
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, constant_nodes
from fxquant.graph.trees import difference, fingerprint, tensors_in, with_tensors
from fxquant.nn import Quantizer, QuantLayer, quantizers_off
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
from fxquant.placement import Planner
from fxquant.placement.grids import OTHER_MOVES, keeps_grid
from fxquant.saving import format2
from fxquant.saving.values import built_in_format
from fxquant.targets import TARGETS, Kernel, Target, target_of
from fxquant.targets.kernel import layer_kernels
from fxquant.targets.kinds import LAYER_KINDS
from fxquant.tensor_files import FilePath, read_description, read_unchecked
from fxquant.tracing.capture import Capturer, capture_with

_FLAGS = ("enabled", "is_preset", "learns_steps")
_PROBED_VALUES = 256
_WIDE = Scheme(IntFormat(32, signed=True), "channel")
_LAYER_KERNELS = tuple(replace(each, weights=each.weights and _WIDE) for each in layer_kernels(symmetric=True))
"""Signed weights of any width had an integer kernel."""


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
    known = _Known(rules, extensions)
    pipeline = Pipeline(*filter(None, map(known.step, description["passes"])))
    known.require_all()
    leaves = [cls for cls in {type(m) for m in model.modules()} if cls.__qualname__ in description["leaves"]]
    groups = sorted({name.rpartition("/")[0] for name in tensors if name.startswith("seen/")})
    seen = [_like(example, _numbered(tensors, group)) for group in groups]
    student = pipeline.apply(capture_with(_KeepCaches(description["trainable"], tuple(leaves)), model, example, seen))
    _restore(student, description, tensors, known)
    if not target_of(student).kernels["conv"][0].pairs_span_positions:  # none did then
        for layer in (module for module in student.modules() if isinstance(module, QuantLayer)):
            if limit := layer.weight_quantizer.pair_limit:
                layer.weight_quantizer.pair_limit = limit._replace(run=layer.weight.shape[1])
    probe = _numbered(tensors, "probe")
    if probe and (problem := difference(_numbered(tensors, "answer"), _answers(student, probe), 1e-2)):
        raise CheckpointError(f"with the saved weights it gives {problem}")
    return student


def _like(example: Call, tensors: list[Tensor]) -> Call:
    return with_tensors(example, [x.to(like.device) for x, like in zip(tensors, tensors_in(example), strict=False)])


def _answers(student: Captured, stand_ins: list[Tensor]) -> list[Tensor]:
    """A little of what the float graph gives. A float input is stored as an empty tensor with its shape behind."""

    def made_up(x: Tensor) -> Tensor:
        return torch.arange(x.shape[1:].numel(), dtype=torch.float64).sin().view(x.shape[1:]).to(x.dtype)

    twin = copy_on_cpu(student)
    call = _like(twin.example or Call(), [made_up(x) if x.is_floating_point() else x for x in stand_ins])
    with quantizers_off(twin):
        return [y.flatten()[:: y.numel() // _PROBED_VALUES or 1] for y in tensors_in(call.dry_run(twin))]


def _numbered(tensors: dict[str, Tensor], group: str) -> list[Tensor]:
    return [tensors[f"{group}/{index}"] for index in range(sum(name.startswith(f"{group}/") for name in tensors))]


def _paired(in_file: Iterable[str], here: Iterable[str], kind_of: Callable[[str], str]) -> dict[str, str]:
    """Names of one kind are paired in the order given, unless both sides have the same."""
    sides: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, names in enumerate((in_file, here)):
        for name in names:
            sides[kind_of(name)][side].append(name)
    pairs: dict[str, str] = {}
    for stored, built in sides.values():
        if len(stored) != len(built):
            name = min(set(stored) ^ set(built))
            raise CheckpointError(f"only the {'file' if name in stored else 'model'} has `{name}`")
        pairs |= zip(stored, stored if set(stored) == set(built) else built, strict=True)
    return pairs


def _names_here(student: Captured, quantizers: Iterable[str], saved: Iterable[str]) -> dict[str, str]:
    """The present name of each tensor. Some are named after nodes, which any edit can rename."""

    def by_counters(name: str) -> list[int]:
        return [int(digits) for digits in re.findall(r"\d+", name)]

    def is_placed(name: str) -> bool:
        return bool(re.search(r"(^|\.)quantizers\.[^.]+$", name))

    modules = (name for name, module in student.named_modules() if isinstance(module, Quantizer))
    names = _paired(filter(is_placed, quantizers), filter(is_placed, modules), lambda name: name.rpartition(".")[0])
    moved = {
        names.get(owner, owner) + dot + last: owner + dot + last
        for owner, dot, last in (n.rpartition(".") for n in saved)
    }
    state = sorted((*dict(student.named_parameters()), *dict(student.named_buffers())), key=by_counters)
    tensors = _paired(
        sorted(moved, key=by_counters), state, lambda name: re.sub(r"(_|(?<=_constant))\d+(?=\.|$)", "", name)
    )
    return {moved[name]: new for name, new in tensors.items()}


def _restore(student: Captured, description: dict[str, Any], tensors: dict[str, Tensor], known: "_Known") -> None:
    saved = {name.removeprefix("state/"): x for name, x in tensors.items() if name.startswith("state/")}
    state = dict(student.named_parameters()) | dict(student.named_buffers())
    names = _names_here(student, description["quantizers"], saved)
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
        vars(quantizer).update({flag: settings[flag] for flag in _FLAGS if flag in settings})
        format2.set_scheme(quantizer, known.format(settings["format"]), settings.get("is_symmetric", False))
        if "limits" in settings:
            quantizer.limits = tuple(map(float, settings["limits"]))
    for layer in student.modules():
        if isinstance(layer, QuantLayer):
            format2.set_precision(layer, layer.precision.activations)
    known.require_all()


def _precision(weights: Format, activations: Format) -> Precision:
    """Unsigned weights had no integer kernel. The file gives them their format afterwards."""
    return Precision(E5M2 if weights and weights.lowest == 0 else weights or E5M2, activations)


class _KeepCaches(Capturer):
    def prepare(self, model: nn.Module, example: Call, others: list[Call]) -> BatchAxes | None:
        """A full cache could make its module opaque. Samples lay along the first input's first axis."""
        return find_batch_axes(model, example, first_axes=[0])


class _LiftFewer(Normalize):
    spell_out = staticmethod(lambda graph: False)

    @staticmethod
    def constants(graph: fx.GraphModule) -> set[fx.Node]:
        """A weight that came from a module or from `F.normalize` made no layer."""
        found: set[fx.Node] = set()
        for node in sorted(constant_nodes(graph)):
            if (
                node.op != "call_module"
                and node.target is not nn.functional.normalize
                and found.issuperset(node.all_input_nodes)
            ):
                found.add(node)
        return found


class _UnsignedPlanner(Planner):
    """Whatever a layer read, the outputs of kernels were unsigned, and other ops took no signed copy."""

    @staticmethod
    def keeps_grid(op: Op) -> bool:
        return keeps_grid(op) and op.kind not in OTHER_MOVES and op.option("mode", 3) != "nearest-exact"

    def output_scheme(self, kernel: Kernel, end: Op, inputs: list[Scheme]) -> Scheme:
        wanted = self.wanted.get(end.node)
        return Scheme(IntFormat(wanted.bits if wanted else max(8, *(each.bits for each in inputs)), signed=False))

    def _kernels(self, op: Op) -> list[Kernel]:
        return super()._kernels(op)[:1]


class _PlaceUnsigned(PlaceQuantizers):
    planner = _UnsignedPlanner


class _Known:
    """Finds what a file names among the built-in things and the caller's own."""

    def __init__(self, rules: list[Rule], extensions: list[Any]) -> None:
        targets = [*TARGETS.values(), *(item for item in extensions if isinstance(item, Target))]
        rules = [fold_norm, *GROUPS, *(rule for target in targets for rule in target.rules), *rules]
        steps = [as_pass(item) for item in extensions if callable(item) and not isinstance(item, type)]
        formats = [item for item in extensions if isinstance(item, Format)]
        self.by_kind: dict[str, list[Any]] = {"rule": rules, "pass": steps, "format": formats}
        self.missing: list[str] = []

    def find(self, kind: str, name: str) -> Any:
        found = [item for item in self.by_kind[kind] if item.name == name]
        self.missing += [] if found else [f"the {kind} `{name}`"]
        return found[-1] if found else None

    def format(self, name: str) -> Any:
        """A subclass of a built-in format was stored under that one's name."""
        is_own = any(item.name == name for item in self.by_kind["format"])
        return (None if is_own else built_in_format(name)) or self.find("format", name)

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
                **fields | {"rules": self.rules(fields["rules"])}, kernels=dict.fromkeys(LAYER_KINDS, _LAYER_KERNELS)
            )
            return {
                "FitTarget": FitTarget(target),
                "PlaceQuantizers": _PlaceUnsigned(target),
                "Equalize": Equalize(None, target),
            }[name]
        if name == "InsertQAT":
            found = record["formats"].items()
            precisions = {layer: _precision(*map(self.format, names)) if names else "float" for layer, names in found}
            return InsertQAT(overrides=by_exact_name(precisions))
        if name == "Rewrite":
            return Rewrite(self.rules(record["rules"]), warn=False)
        if name == "UseDelayedScaling":
            return UseDelayedScaling(**record["options"])
        return {"Normalize": _LiftFewer(), "FoldBatchNorm": FoldBatchNorm()}.get(name)

    def require_all(self) -> None:
        if self.missing:
            raise CheckpointError(
                f"it was made with {', '.join(dict.fromkeys(self.missing))}; "
                "pass your rules as rules=, and your passes, targets and formats as extensions="
            )
