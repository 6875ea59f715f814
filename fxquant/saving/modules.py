"""A student's modules as a list of records, and back. The model supplies only what is code."""

import functools
from collections import Counter
from typing import Any

import torch
from torch import nn

from fxquant.errors import CheckpointError
from fxquant.graph.arguments import without_unread
from fxquant.graph.calls import Call
from fxquant.graph.comparing import difference
from fxquant.graph.devices import names_device
from fxquant.graph.info import info_of
from fxquant.graph.module import OPAQUE, Captured, CapturedGraph, Scope, fetch, first_float, regions, shallow_copy
from fxquant.graph.nodes import Observer
from fxquant.graph.ops import all_ops
from fxquant.graph.redaction import redacted
from fxquant.graph.serialize import graph_to_rows, rows_to_graph
from fxquant.graph.state import ORIGIN, Origin, own_attributes, preserved
from fxquant.graph.trees import tensors_in
from fxquant.internals.torch import (
    buffer_dict,
    child_dict,
    forward_hooks,
    forward_pre_hooks,
    has_hooks,
    is_scripted,
    member_dicts,
    non_persistent_names,
    parameter_dict,
    set_member_dicts,
    set_non_persistent_names,
)
from fxquant.saving.allowed import find_allowed, is_stock_module
from fxquant.saving.user_code import is_instance
from fxquant.saving.values import Reader, Writer
from fxquant.tracing.capture import KEEPS_STATE, running_python
from fxquant.tracing.prepare import stateful_modules

Record = dict[str, Any]
_MEMBER_KEYS = ("_modules", "_parameters", "_buffers")
"""A record's keys for the children, the parameters and the buffers. They are part of the file format."""


class ModuleWriter:
    def __init__(self, student: Captured) -> None:
        self.student = student
        self.values = Writer(student)
        self._paths = {module: path for path, module in student.named_modules()}
        called = {op.module for op in all_ops(student) if op.module is not None}
        self._leaves = {inner for module in called if OPAQUE not in vars(module) for inner in module.modules()}
        # Capture leaves these modules without hooks, so any hook that they have was added later.
        unhooked = called | {each for each in self._paths if isinstance(each, Scope) or ORIGIN not in vars(each)}
        if not student.is_opaque:
            unhooked.add(student)
        self._hooked_later = set(filter(has_hooks, unhooked))
        self._read_by_graphs: set[tuple[nn.Module, str]] = set()
        for _, graph in regions(student):
            for node in graph.graph.find_nodes(op="get_attr"):
                owner, _, name = node.target.rpartition(".")
                self._read_by_graphs.add((fetch(graph, owner), name))

    def records(self) -> list[Record]:
        self._require_that_later_hooks_only_watch()
        self.values.anything(self.student)
        return [self._record(module) for module in self.values.modules]  # Each record may add modules to that list.

    def _require_that_later_hooks_only_watch(self) -> None:
        example = self.student.example
        if not self._hooked_later or example is None:
            return
        with preserved(self._hooked_later):
            for module in self._hooked_later:
                forward_hooks(module).clear()
                forward_pre_hooks(module).clear()
            without_hooks = example.dry_run(self.student)
        if difference(example.dry_run(self.student), without_hooks, 0):
            names = sorted(self._paths[module] for module in self._hooked_later)
            raise ValueError(f"hooks that change values were added to {names}; remove them, as a file holds no code")

    @functools.cached_property
    def _stateful(self) -> list[str]:
        return stateful_modules(self.student, self.student.example or Call())

    def _record(self, module: nn.Module) -> Record:
        if is_scripted(module):
            return {"script": self._paths[module], "state": self._each(_tensors_of(module))}
        cls = (info_of(module).stands_for or Scope) if isinstance(module, Captured) else type(module)
        origin: Origin | None = vars(module).get(ORIGIN)
        record = {
            "class": self.values.name_of(cls),
            "origin": origin and [origin.path, origin.weight_shapes],
            "opaque": vars(module).get(OPAQUE),
            "has_hooks": has_hooks(module) and module not in self._hooked_later,
            "transient": sorted(non_persistent_names(module)),
            **self._attributes(module, origin),
        }
        # What a module keeps from call to call may be the last frame of a stream. The model supplies a clean start.
        left_out = record["transient"] if record["opaque"] == KEEPS_STATE else ()
        for key, members in zip(_MEMBER_KEYS, member_dicts(module), strict=True):
            record[key] = self._each({name: x for name, x in members.items() if name not in left_out})
        if isinstance(module, Captured):
            record["meta"] = self._each(info_of(module).to_saved())
            example = module.example and without_unread(module, module.example)
            record["example"] = self.values.anything(redacted(example))
            record["graph"] = [] if module.is_opaque else graph_to_rows(module, self.values)
        return {key: value for key, value in record.items() if value or key == "graph"}

    def _each(self, values: dict[str, Any]) -> Record:
        return {name: self.values.anything(value) for name, value in values.items()}

    def _attributes(self, module: nn.Module, origin: Origin | None) -> Record:
        """What Python code keeps in its attributes may be the user's data, so only what is a setting is stored."""
        attributes = own_attributes(shallow_copy(module, nn.Module))  # The copy lacks the fields that fx adds.
        attributes = {name: value for name, value in attributes.items() if name not in (ORIGIN, OPAQUE)}
        if origin:  # The model supplies attributes with reserved names, such as the `type` of a layer of Ultralytics'.
            is_graph = isinstance(module, Captured)
            attributes = {name: value for name, value in attributes.items() if not _is_reserved(name, is_graph)}
        if isinstance(module, Observer):
            hook, watched = attributes.pop("watch")
            record = self.values.fields(attributes, self.values.anything)
            return record | {"watches": [self.values.anything(watched), _name_of_hook(hook)]}
        if isinstance(module, (Scope, Captured)) and OPAQUE not in vars(module):
            read = {name: value for name, value in attributes.items() if (module, name) in self._read_by_graphs}
            return {"fields": self._each(read)}
        if origin is None:
            return self.values.fields(attributes, self.values.anything)
        return self._settings(module, attributes)

    def _settings(self, module: nn.Module, attributes: dict[str, Any]) -> Record:
        """What is stored of the attributes of a module that came from the model and runs its own code."""
        is_stock = is_stock_module(type(module))
        is_leaf = module in self._leaves
        if vars(module).get(OPAQUE) == KEEPS_STATE or (is_leaf and not is_stock and self._is_stateful(module)):
            return {}
        # The model that is given to `load` knows its own device, which it may hold as a plain number.
        device = first_float(self.student).device
        settings = {name: x for name, x in attributes.items() if not names_device(x, device) and "device" not in name}
        if not (is_stock or is_leaf):
            has_tensors = bool(tensors_in(settings))
            settings = {name: x for name, x in settings.items() if _is_surely_a_setting(x, has_tensors)}
        fields = self.values.fields(settings, self.values.setting)["fields"]
        if not is_stock:
            fields |= self._each({name: x for name, x in settings.items() if isinstance(x, torch.Tensor)})
        return {"fields": fields}

    def _is_stateful(self, module: nn.Module) -> bool:
        return "" in self._stateful or self._paths.get(module) in self._stateful


def _is_surely_a_setting(value: Any, is_beside_tensors: bool) -> bool:
    if type(value) is str:
        return value.isidentifier()
    if type(value) in (int, bool):
        return not is_beside_tensors  # Beside a tensor, a whole number or a flag may be the key of a cache.
    return type(value) is float


def _is_reserved(name: str, is_graph: bool) -> bool:
    """Whether an attribute of this name would hide a method, which a file may not do."""
    return name.startswith("__") or hasattr(Captured if is_graph else nn.Module, name)


def _tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _name_of_hook(hook: Any) -> str:
    return str(getattr(hook, "__name__", type(hook).__name__))


def _unwatched(*_: Any) -> None:
    """This replaces a hook that only watched, and that the model no longer has."""


class ModuleReader:
    """Builds a student from records. It edits `model` and shares its modules, so `model` must be a working copy."""

    def __init__(self, model: nn.Module, values: Reader) -> None:
        self.values = values
        self._originals = dict(model.named_modules(remove_duplicate=False))

    def student(self, records: list[Record]) -> Any:
        records = [{"fields": {}, "lacks": [], "origin": None} | record for record in records]
        sources = self.sources(records)
        self.values.modules += map(self._blank, records, sources)
        made = list(zip(records, self.values.modules, sources, strict=True))
        for record, module, source in made:
            if "script" in record:
                self._fill_script(record, module)
            else:
                self._fill(record, module, source)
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
        """The model must have each weight. Only shapes count, so that layers may be renamed, and others added."""
        wanted = dict(record["origin"] for record in records if record["origin"])
        modules = set(self._originals.values())
        if any(nn.parameter.is_lazy(x) for module in modules for x in module.parameters(recurse=False)):
            return
        at_hand = Counter(tuple(shape) for module in modules for shape in Origin.of("", module).weight_shapes)
        for path, shapes in wanted.items():
            at_hand.subtract(map(tuple, shapes))
            if absent := [shape for shape in shapes if at_hand[tuple(shape)] < 0]:
                raise CheckpointError(
                    f"`{path}` had a weight of shape {absent[0]}, and this model has no weight of that shape; "
                    "pass the model that the student was made from"
                )

    def _source(self, record: Record) -> nn.Module | None:
        """The model's module that supplies the record's code, hooks and other attributes."""
        if "script" in record:
            found = self._originals.get(record["script"])
            if not is_scripted(found):
                raise CheckpointError(f"the student needs the TorchScript module `{record['script']}` in the model")
            return found
        name = record["class"]
        path = record["origin"] and record["origin"][0]
        found = self._originals.get(path)
        allowed = find_allowed(name)
        if found is not None and (allowed is Scope or is_instance(found, name)):
            return found
        if record["origin"] and (allowed is None or record.get("has_hooks") or record.get("opaque")):
            return self.values.user_code.instance(name, f"the module `{path}`")
        if record["lacks"] and allowed is None:
            return self.values.user_code.instance(name, f"the attributes {record['lacks']}")
        return None

    def _blank(self, record: Record, source: nn.Module | None) -> nn.Module:
        if "script" in record:
            return source  # type: ignore[return-value]
        cls = find_allowed(record["class"])
        if cls is None:
            cls = self.values.user_code.find(record["class"]) if source is None else type(source)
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
        vars(module).update(fields)
        set_non_persistent_names(module, set(record.get("transient", ())))
        children, parameters, buffers = (self._each(record.get(key, {})) for key in _MEMBER_KEYS)
        set_member_dicts(module, children=children, parameters=parameters, buffers=buffers)
        vars(module).pop(OPAQUE, None)
        if "opaque" in record:
            vars(module)[OPAQUE] = record["opaque"]
            if source is not None:
                _add_new_members(module, source)
        if record["origin"]:
            vars(module)[ORIGIN] = Origin(*record["origin"])
            if source is not None:  # A closure or a plain list may still lead to the model's own module.
                parameter_dict(source).update(parameters)
                buffer_dict(source).update(buffers)
                if record.get("opaque"):
                    child_dict(source).update(children)
        if is_stock_module(type(module)):
            module.__setstate__(dict(vars(module)))  # torch brings a module of an older release up to date there.

    def _each(self, stored: Record) -> dict[str, Any]:
        return {name: self.values.anything(value) for name, value in stored.items()}

    def _fill_graph(self, record: Record, module: Captured) -> None:
        info_of(module).restore(self._each(record.get("meta", {})))
        module.graph = running_python() if module.is_opaque else rows_to_graph(record["graph"], module, self.values)
        if "example" in record:
            axes = module.batch_axes
            module.set_example(self.values.anything(record["example"]))
            info_of(module).batch_axes = axes

    def _fill_script(self, record: Record, module: nn.Module) -> None:
        state = _tensors_of(module)
        if state.keys() != record["state"].keys():
            raise CheckpointError(
                f"the model's TorchScript module `{record['script']}` has other tensors than were saved"
            )
        for name, tensor in state.items():
            tensor.data = self.values.anything(record["state"][name]).data

    def _watch(self, observer: Any, watched: Any, name: str) -> tuple[Any, nn.Module]:
        """The hook of the model's that an `Observer` calls, and the module that it is told of."""
        watched = self.values.anything(watched)
        when, index = observer.place
        source = self._originals.get(vars(watched)[ORIGIN].path, nn.Module())
        hooks = forward_pre_hooks(source) if when == "before" else forward_hooks(source)
        hook = dict(enumerate(hooks.values())).get(index)
        if hook is None or _name_of_hook(hook) != name:
            return _unwatched, watched
        return hook, watched


def _add_new_members(module: nn.Module, source: nn.Module) -> None:
    """An opaque module's code may have come to use more children and buffers, though no other weights."""
    for name, child in child_dict(source).items():
        if child is None or not list(child.parameters()):
            child_dict(module).setdefault(name, child)
    for name, buffer in buffer_dict(source).items():
        buffer_dict(module).setdefault(name, buffer)
