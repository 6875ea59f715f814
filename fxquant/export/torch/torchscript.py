"""TorchScript. Graphs are traced, and the opaque modules around them are scripted, so that control flow survives."""

import functools
import inspect
import io
import re
import types
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.errors import Error, ExportError, summary
from fxquant.export.jit import keep_shapes_dynamic, resize_exactly
from fxquant.export.job import ExportJob
from fxquant.export.metadata import metadata_of
from fxquant.export.torch.archives import write_archive
from fxquant.export.torch.float_codes import OnFloatCodes, TorchPrimitives
from fxquant.export.torch.kernels import OnQuantizedTensors, has_integer_kernels
from fxquant.export.torch.script_entry import Entry, entry_source
from fxquant.graph.arguments import unread_places
from fxquant.graph.calls import Call
from fxquant.graph.editing import Editor
from fxquant.graph.info import info_of
from fxquant.graph.module import OPAQUE, Captured, join, regions, shallow_copy
from fxquant.graph.state import own_attributes
from fxquant.graph.trees import leaves, map_leaves, map_places, tensors_in, with_tensors
from fxquant.graph.unread import Unread
from fxquant.integrations.torchvision.detectors import with_exact_export_code
from fxquant.internals.torch import CompiledScript, child_dict, is_scripted

_ERROR_LINES = 12  # A TorchScript error goes on to quote every caller, and its first lines give the cause.


def _guarded(result: Tensor, holds: Tensor, message: str) -> Tensor:
    """A trace keeps only what a result depends on."""
    assert bool(holds), message
    return result


def write_script(job: ExportJob, path: Path) -> None:
    example = job.interface.example
    lowered = job.lowered(TorchPrimitives()).requires_grad_(False)
    for _, graph in regions(lowered):
        if has_integer_kernels():
            OnQuantizedTensors(graph).rewrite()
        OnFloatCodes(graph).rewrite()
    with with_exact_export_code():
        compiled = _compiled(lowered, "", {}, example, job.output_dtypes)
    _blank_unread_attributes(compiled)
    content = io.BytesIO()
    torch.jit.save(compiled, content)
    write_archive(content, path, metadata_of(job))


def _compiled(
    module: Any,
    path: str,
    done: dict[nn.Module, Any],
    example: Call | None = None,
    dtypes: list[torch.dtype] | None = None,
) -> Any:
    """`module` as TorchScript if it is a graph or opaque; otherwise itself, with such descendants replaced."""
    if module in done or is_scripted(module):
        return done.get(module, module)
    children = child_dict(module)
    for name, child in children.items():
        if child is not None:
            children[name] = _compiled(child, join(path, name), done)
    try:
        if OPAQUE in vars(module):
            done[module] = _scripted(module)
        elif isinstance(module, Captured):
            done[module] = _traced(module, example or module.example, dtypes)
        else:
            done[module] = module
    except Error:
        raise
    except Exception as error:
        reason = f" It runs its own Python, because {vars(module)[OPAQUE]}." if OPAQUE in vars(module) else ""
        details = "\n".join(str(error).strip().splitlines()[:_ERROR_LINES]) or summary(error)
        raise ExportError(f"TorchScript cannot hold `{path or 'the model'}`.{reason}\n{details}") from error
    return done[module]


def _scripted(module: nn.Module) -> Any:
    model_class = info_of(module).stands_for if isinstance(module, Captured) else None
    cls = _without_calls_into_graphs(model_class or type(module), module)
    return torch.jit.script(shallow_copy(module, cls, hooks=True))


def _without_calls_into_graphs(cls: type[nn.Module], module: nn.Module) -> type[nn.Module]:
    """A graph has no method but `forward`. So a parent's method that needs another, such as a loss, raises an error."""
    lost = {name for child in module.modules() if isinstance(child, Entry) for name in child.lost_methods}
    unused = {}
    for name in dir(cls):
        method = getattr(cls, name)
        if name != "forward" and inspect.isfunction(method) and lost.intersection(method.__code__.co_names):
            unused[name] = torch.jit.unused(_copy_of_function(method))
    if not unused:
        return cls
    return type(cls.__name__, (cls,), unused | {"__module__": cls.__module__})


def _copy_of_function(function: types.FunctionType) -> Any:
    """`torch.jit.unused` marks the very function that it is given, which the user's class still uses."""
    copy = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    return functools.wraps(function)(copy)


def _blank_unread_attributes(compiled: Any) -> None:
    """Scripting takes along every attribute, such as the path that a model came from or an input that it kept."""
    scripts = [CompiledScript(module) for module in compiled.modules()]
    read = set(re.findall(r'GetAttr\[name="(.*?)"', "".join(script.code() for script in scripts)))
    for script in scripts:
        for name in script.attribute_names():
            if name not in read:
                script.set(name, map_leaves(_blank, script.get(name)))


def _blank(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.new_empty(0)
    return "" if isinstance(leaf, str) else leaf


class _Flat(nn.Module):
    """A graph that takes and returns plain tensors, as tracing needs. It computes in float32."""

    def __init__(self, graph: Captured, example: Call, dtypes: list[torch.dtype] | None) -> None:
        super().__init__()
        self.model, self.example, self.dtypes = graph, example, dtypes
        self.results: list[Any] = []
        self.guards: list[tuple[Tensor, str]] = []

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        call = with_tensors(self.example, [x.float() if x.is_floating_point() else x for x in tensors])
        self.results.append(self.model(*call.args, **call.kwargs))
        outputs = tensors_in(self.results[-1])
        for guard in self.guards:
            outputs[0] = torch.jit.script(_guarded)(outputs[0], *guard)
        dtypes = self.dtypes or [y.dtype for y in outputs]
        return tuple(y.to(dtype).contiguous() for y, dtype in zip(outputs, dtypes, strict=True))


def _traced(graph: Captured, example: Any, dtypes: list[torch.dtype] | None) -> torch.jit.ScriptModule:
    example = map_places(Unread, example, unread_places(graph, example))
    flat = _Flat(graph, example, dtypes).eval()
    cls = info_of(graph).stands_for or nn.Module
    info_of(graph).stands_for = None  # The float weights, kept for a parent to read, are then dropped.
    Editor(graph).finish(annotate=False)
    resize_exactly(graph)
    keep_shapes_dynamic(graph, lambda *guard: flat.guards.append(guard))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Converting a tensor|Using len|Iterating over", torch.jit.TracerWarning)
        warnings.filterwarnings("ignore", module=r"torch\.")  # torch's functions only check their arguments that way.
        traced = torch.jit.trace(flat, tuple(tensors_in(example.copy())), check_trace=False)
    settings = {name: value for name, value in own_attributes(graph).items() if _is_plain(value) and name[0] != "_"}
    entry = Entry(traced, entry_source(graph, example, flat.results[-1]), settings).eval()
    vars(entry)["lost_methods"] = _own_methods(cls)
    return entry


def _own_methods(cls: type[nn.Module]) -> set[str]:
    """The methods that the model's author gave `cls`, and that not every module has."""
    bases = [base for base in cls.__mro__ if not base.__module__.startswith(("torch.", "builtins"))]
    names = {name for base in bases for name, member in vars(base).items() if inspect.isfunction(member)}
    return names - set(dir(nn.Module))


def _is_plain(value: Any) -> bool:
    return isinstance(value, (tuple, int, float)) and all(isinstance(leaf, (int, float)) for leaf in leaves(value))
