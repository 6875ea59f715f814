"""A student's modules as a list of records, and back. The model supplies only what is code."""

import functools
from collections import Counter
from typing import Any

import torch
from torch import nn

from fxquant.errors import CheckpointError
from fxquant.graph.arguments import without_unread
from fxquant.graph.calls import Call
from fxquant.graph.devices import names_device
from fxquant.graph.info import info_of
from fxquant.graph.module import OPAQUE, Captured, CapturedGraph, Scope, fetch, first_float, regions, shallow_copy
from fxquant.graph.nodes import Observer
from fxquant.graph.ops import all_ops
from fxquant.graph.serialize import graph_to_rows, rows_to_graph
from fxquant.graph.stand_ins import with_stand_ins
from fxquant.graph.state import ORIGIN, Origin, own_attributes, preserved
from fxquant.graph.trees import difference, tensors_in
from fxquant.saving.allowed import find_allowed, is_stock_module
from fxquant.saving.brought import is_instance
from fxquant.saving.values import Reader, Writer
from fxquant.tracing.capture import KEEPS_STATE, running_python
from fxquant.tracing.prepare import stateful_modules

Record = dict[str, Any]
_HOLDERS = ("_modules", "_parameters", "_buffers")


class ModuleWriter:
    def __init__(self, student: Captured) -> None:
        self.student, self.values = student, Writer(student)
        self._paths = {module: path for path, module in student.named_modules()}
        called = {op.module for op in all_ops(student) if op.module is not None}
        self._leaves = {inner for module in called if OPAQUE not in vars(module) for inner in module.modules()}
        # Capture moves the model's hooks on all these into the graph.
        unhooked = {*called, *(m for m in self._paths if isinstance(m, Scope) or ORIGIN not in vars(m))}
        self._hooked_later = set(filter(_has_hooks, unhooked if student.is_opaque else {student, *unhooked}))
        self._read_by_graphs = {
            (fetch(graph, owner), name)
            for _, graph in regions(student)
            for owner, _, name in (node.target.rpartition(".") for node in graph.graph.find_nodes(op="get_attr"))
        }

    def records(self) -> list[Record]:
        if self._hooked_later and (example := self.student.example):
            with preserved(self._hooked_later):
                for module in self._hooked_later:
                    module._forward_hooks.clear()
                    module._forward_pre_hooks.clear()
                without_hooks = example.dry_run(self.student)
            if difference(example.dry_run(self.student), without_hooks, 0):
                names = sorted(self._paths[module] for module in self._hooked_later)
                raise ValueError(f"hooks that change values were added to {names}, and a file holds no code")
        self.values.anything(self.student)
        return [self._record(module) for module in self.values.modules]  # which grows on the way

    @functools.cached_property
    def _stateful(self) -> list[str]:
        return stateful_modules(self.student, self.student.example or Call())

    def _record(self, module: nn.Module) -> Record:
        if isinstance(module, torch.jit.ScriptModule):
            state = dict(module.named_parameters()) | dict(module.named_buffers())
            return {"script": self._paths[module], "state": self._each(state)}
        cls = (info_of(module).stands_for or Scope) if isinstance(module, Captured) else type(module)
        origin: Origin | None = vars(module).get(ORIGIN)
        record = {
            "class": self.values.name_of(cls),
            "origin": origin and [origin.path, origin.weight_shapes],
            "opaque": vars(module).get(OPAQUE),
            "has_hooks": _has_hooks(module) and module not in self._hooked_later,
            "transient": sorted(module._non_persistent_buffers_set),
            **self._attributes(module, origin),
        }
        # What a module keeps from call to call may be the last frame of a stream. The model brings a clean start.
        kept = record["transient"] if record["opaque"] == KEEPS_STATE else ()
        for holder in _HOLDERS:
            record[holder] = self._each({name: x for name, x in vars(module)[holder].items() if name not in kept})
        if isinstance(module, Captured):
            record["meta"] = self._each(info_of(module).to_saved())
            example = module.example and without_unread(module, module.example)
            record["example"] = self.values.anything(with_stand_ins(example))
            record["graph"] = [] if module.is_opaque else graph_to_rows(module, self.values)
        return {key: value for key, value in record.items() if value or key == "graph"}

    def _each(self, values: dict[str, Any]) -> Record:
        return {name: self.values.anything(value) for name, value in values.items()}

    def _attributes(self, module: nn.Module, origin: Origin | None) -> Record:
        """What Python code keeps in its attributes may be the user's data, so only what is a setting is stored."""
        found = own_attributes(shallow_copy(module, nn.Module))  # without what a graph adds
        found = {name: value for name, value in found.items() if name not in (ORIGIN, OPAQUE)}
        if origin:  # the model brings these, as Ultralytics brings the `type` of each layer
            found = {k: v for k, v in found.items() if not _is_reserved(k, isinstance(module, Captured))}
        if isinstance(module, Observer):
            hook, watched = found.pop("watch")
            return self.values.fields(found, self.values.anything) | {
                "watches": [self.values.anything(watched), _name_of_hook(hook)]
            }
        is_opaque, is_tree = OPAQUE in vars(module), isinstance(module, (Scope, Captured))
        if is_tree and not is_opaque:
            return {"fields": self._each({k: v for k, v in found.items() if (module, k) in self._read_by_graphs})}
        if origin is None:
            return self.values.fields(found, self.values.anything)
        device = first_float(self.student).device  # the model says where it is now, also by a number
        found = {k: v for k, v in found.items() if not names_device(v, device) and "device" not in k}
        is_stock, is_leaf = is_stock_module(type(module)), module in self._leaves
        if vars(module).get(OPAQUE) == KEEPS_STATE or (is_leaf and not is_stock and self._is_stateful(module)):
            return {}
        if not (is_stock or is_leaf):  # beside a tensor, a whole number or a flag may be the key of a cache
            kinds = (float, str) if tensors_in(found) else (float, str, int, bool)
            found = {k: v for k, v in found.items() if type(v) in kinds and (type(v) is not str or v.isidentifier())}
        tensors = {name: value for name, value in found.items() if isinstance(value, torch.Tensor) and not is_stock}
        return {"fields": self.values.fields(found, self.values.setting)["fields"] | self._each(tensors)}

    def _is_stateful(self, module: nn.Module) -> bool:
        return "" in self._stateful or self._paths.get(module) in self._stateful


def _is_reserved(name: str, is_graph: bool) -> bool:
    """Whether an attribute of this name would hide a method, which a file may not do."""
    return name.startswith("__") or hasattr(Captured if is_graph else nn.Module, name)


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _name_of_hook(hook: Any) -> str:
    return str(getattr(hook, "__name__", type(hook).__name__))


def _joined(stored: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    return stored | {name: value for name, value in more.items() if name not in stored}


def _unwatched(*_: Any) -> None:
    """In place of a hook that only watched, and that the model no longer has."""


class ModuleReader:
    """It takes over `model`, which must be a working copy."""

    def __init__(self, model: nn.Module, values: Reader) -> None:
        self.values, self._originals = values, dict(model.named_modules(remove_duplicate=False))

    def student(self, records: list[Record]) -> Any:
        records = [{"fields": {}, "lacks": [], "origin": None} | record for record in records]
        sources = self.sources(records)
        self.values.modules += map(self._blank, records, sources)
        made = list(zip(records, self.values.modules, sources, strict=True))
        for record, module, source in made:
            (self._fill_script if "script" in record else self._fill)(record, module, source)
        for record, module, _ in made:
            if "watches" in record:
                module.watch = self._watch(module, *record["watches"])  # type: ignore[assignment]
            if isinstance(module, Captured):
                self._fill_graph(record, module)
        return self.values.modules[0].eval()

    def sources(self, records: list[Record]) -> list[nn.Module | None]:
        self._require_weights(records)
        return [self._source(record) for record in records]

    def _require_weights(self, records: list[Record]) -> None:
        """By shape alone, so that layers may be renamed, and others added."""
        wanted = dict(record["origin"] for record in records if record["origin"])
        modules = set(self._originals.values())
        if any(nn.parameter.is_lazy(x) for module in modules for x in module.parameters(recurse=False)):
            return
        at_hand = Counter(tuple(shape) for module in modules for shape in Origin.of("", module).weight_shapes)
        for path, shapes in wanted.items():
            at_hand.subtract(map(tuple, shapes))
            if absent := [shape for shape in shapes if at_hand[tuple(shape)] < 0]:
                raise CheckpointError(f"`{path}` had a weight of shape {absent[0]}, and this model has none like it")

    def _source(self, record: Record) -> nn.Module | None:
        """The model's module that brings this one's code, hooks and other attributes."""
        if "script" in record:
            if not isinstance(found := self._originals.get(record["script"]), torch.jit.ScriptModule):
                raise CheckpointError(f"it needs the model's TorchScript module `{record['script']}`")
            return found
        name, path = record["class"], record["origin"] and record["origin"][0]
        found, allowed = self._originals.get(path), find_allowed(name)
        if found is not None and (allowed is Scope or is_instance(found, name)):
            return found
        if record["origin"] and (allowed is None or record.get("has_hooks") or record.get("opaque")):
            return self.values.brought.instance(name, f"the module `{path}`")
        if record["lacks"] and allowed is None:
            return self.values.brought.instance(name, f"the attributes {record['lacks']}")
        return None

    def _blank(self, record: Record, source: nn.Module | None) -> nn.Module:
        if "script" in record:
            return source  # type: ignore[return-value]
        cls = find_allowed(record["class"]) or (type(source) if source is not None else None)
        cls = cls or self.values.brought.find(record["class"])
        if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
            raise ValueError(f"`{record['class']}` is not a module")
        result = shallow_copy(nn.Module() if source is None else source, cls, hooks=record.get("has_hooks", False))
        if "graph" not in record:
            return result
        return Captured.around(result, CapturedGraph(), None if cls is Scope else cls)

    def _fill(self, record: Record, module: nn.Module, source: nn.Module | None) -> None:
        fields = self.values.fields(record)
        if taken := [name for name in fields if _is_reserved(name, "graph" in record)]:
            raise ValueError(f"a file may not set the attribute `{taken[0]}`")
        vars(module).update(fields, _non_persistent_buffers_set=set(record.get("transient", ())))
        for holder in _HOLDERS:
            vars(module)[holder] = {name: self.values.anything(x) for name, x in record.get(holder, {}).items()}
        if source is not None and "opaque" in record:  # its code may have come to use more, though no other weights
            added = {name: x for name, x in source._modules.items() if x is None or not list(x.parameters())}
            vars(module).update(
                _modules=_joined(module._modules, added), _buffers=_joined(module._buffers, source._buffers)
            )
        vars(module).pop(OPAQUE, None)
        vars(module).update({OPAQUE: record["opaque"]} if "opaque" in record else {})
        if record["origin"]:
            vars(module)[ORIGIN] = Origin(*record["origin"])
            # A closure or a plain list may still lead to the model's own module.
            for holder in () if source is None else _HOLDERS[not record.get("opaque") :]:
                vars(source)[holder].update(vars(module)[holder])
        if is_stock_module(type(module)):
            module.__setstate__(dict(vars(module)))  # torch brings a module of an older release up to date there

    def _fill_graph(self, record: Record, module: Captured) -> None:
        info_of(module).restore({name: self.values.anything(x) for name, x in record.get("meta", {}).items()})
        module.graph = running_python() if module.is_opaque else rows_to_graph(record["graph"], module, self.values)
        if "example" in record:
            axes = module.batch_axes
            module.set_example(self.values.anything(record["example"]))
            info_of(module).batch_axes = axes

    def _fill_script(self, record: Record, module: nn.Module, _: Any) -> None:
        state = dict(module.named_parameters()) | dict(module.named_buffers())
        if state.keys() != record["state"].keys():
            raise CheckpointError(f"the model's TorchScript module `{record['script']}` has other tensors")
        for name, tensor in state.items():
            tensor.data = self.values.anything(record["state"][name]).data

    def _watch(self, observer: Any, watched: Any, name: str) -> tuple[Any, nn.Module]:
        watched, (holder, index) = self.values.anything(watched), observer.place
        source = self._originals.get(vars(watched)[ORIGIN].path, nn.Module())
        hooks = list((source._forward_pre_hooks if holder == "before" else source._forward_hooks).values())
        return next((hook for hook in hooks[index : index + 1] if _name_of_hook(hook) == name), _unwatched), watched
