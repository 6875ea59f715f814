"""TorchScript. Graphs are traced, and the opaque modules around them are scripted, so that control flow survives."""

import functools
import inspect
import io
import os
import re
import types
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.errors import Error, ExportError, summary
from fxquant.export.faults import naming_the_op
from fxquant.export.jit import keep_sizes_free, resize_exactly
from fxquant.export.job import ExportJob, Run, quiet
from fxquant.export.lowering import Primitives
from fxquant.export.torch.archives import write_archive
from fxquant.export.torch.kernels import use_integer_kernels
from fxquant.files import staged
from fxquant.graph.arguments import unread_places
from fxquant.graph.calls import Call
from fxquant.graph.editing import Editor
from fxquant.graph.info import info_of
from fxquant.graph.module import OPAQUE, Captured, join, regions, shallow_copy
from fxquant.graph.state import isolated, own_attributes
from fxquant.graph.trees import leaves, map_leaves, map_places, parts_of, tensors_in, with_tensors
from fxquant.graph.unread import Unread
from fxquant.integrations.torchvision.detectors import exact_forms

# TorchScript has no SHA-256, and its own `hash` differs between platforms.
_DIGEST = """def digest_(self, text: str) -> int:
    result = 1
    for character in text:
        result = (result * result + ord(character) % 256 + 1) % 2147483647
    return result
"""


def _guarded(result: Tensor, holds: Tensor, message: str) -> Tensor:
    """A trace keeps only what a result depends on."""
    assert bool(holds), message
    return result


def export_torchscript(
    student: fx.GraphModule, example_inputs: Any, path: str | os.PathLike[str], *, verify: bool = True
) -> Path:
    """Write the student with integer weights for `torch.jit.load` and libtorch. It is called as the model is.

    Branches on values and loops survive. Sizes are free, and a guard raises in the file as it does in the student.
    """
    with staged(path) as draft, isolated(seed=0), quiet(), torch.no_grad():
        job = ExportJob(student, example_inputs)
        if verify:
            job.interface.free_inner_axes(job.model)
        with naming_the_op(job, lambda part: _write(part, draft)):
            _write(job, draft, verify)
    return Path(path)


def _write(job: ExportJob, path: Path, verify: bool = True) -> None:
    example, lowered = job.interface.example, job.lowered(Primitives()).requires_grad_(False)
    for _, graph in regions(lowered):
        use_integer_kernels(graph)
    with exact_forms():
        compiled = _compiled(lowered, "", {}, example, job.output_dtypes)
    _blank_unread_attributes(compiled)
    torch.jit.save(compiled, content := io.BytesIO())
    write_archive(content, path)

    def load() -> Run:
        loaded = torch.jit.load(path)
        return lambda tensors: with_tensors(example, tensors).on(loaded)

    if verify:
        job.verify(load, "TorchScript")


def _compiled(
    module: Any,
    path: str,
    done: dict[nn.Module, Any],
    example: Call | None = None,
    dtypes: list[torch.dtype] | None = None,
) -> Any:
    """`module` as TorchScript if it is a graph or opaque; otherwise itself, with such descendants replaced."""
    if module in done or isinstance(module, torch.jit.ScriptModule):
        return done.get(module, module)
    for name, child in module._modules.items():
        module._modules[name] = child if child is None else _compiled(child, join(path, name), done)
    try:
        if OPAQUE in vars(module):
            cls = (info_of(module).stands_for if isinstance(module, Captured) else None) or type(module)
            done[module] = torch.jit.script(shallow_copy(module, _without_calls_into_graphs(cls, module), hooks=True))
        else:
            done[module] = (
                _traced(module, example or module.example, dtypes) if isinstance(module, Captured) else module
            )
    except Error:
        raise
    except Exception as error:
        reason = f" It runs its own Python, because {vars(module)[OPAQUE]}." if OPAQUE in vars(module) else ""
        details = "\n".join(str(error).strip().splitlines()[:12]) or summary(error)
        raise ExportError(f"TorchScript cannot hold `{path or 'the model'}`.{reason}\n{details}") from error
    return done[module]


def _without_calls_into_graphs(cls: type[nn.Module], module: nn.Module) -> type[nn.Module]:
    """A graph has no method but `forward`. Those of its parent that need another, such as a loss, raise an error."""
    lost = {name for child in module.modules() if isinstance(child, _Entry) for name in child.lost_methods}
    methods = {
        name: found for name in dir(cls) if inspect.isfunction(found := getattr(cls, name)) and name != "forward"
    }
    unused = {
        name: torch.jit.unused(
            functools.wraps(method)(
                types.FunctionType(method.__code__, method.__globals__, name, method.__defaults__, method.__closure__)
            )
        )
        for name, method in methods.items()
        if lost.intersection(method.__code__.co_names)
    }
    return type(cls.__name__, (cls,), unused | {"__module__": cls.__module__}) if unused else cls


def _blank_unread_attributes(compiled: Any) -> None:
    """Scripting takes along every attribute, such as the path that a model came from or an input that it kept."""
    modules = [module._c for module in compiled.modules()]
    code = "".join(str(module._get_method(name).graph) for module in modules for name in module._method_names())
    read = set(re.findall(r'GetAttr\[name="(.*?)"', code))
    for module in modules:
        declared: Any = torch._C.ConcreteModuleType.from_jit_type(module._type())
        for name, (kind, is_parameter) in declared.get_attributes().items():
            if name not in read and not is_parameter and not isinstance(kind, torch._C.ClassType):
                module.setattr(name, map_leaves(_blank, module.getattr(name)))


def _blank(leaf: Any) -> Any:
    return leaf.new_empty(0) if isinstance(leaf, Tensor) else "" if isinstance(leaf, str) else leaf


class _Flat(nn.Module):
    """Takes and returns plain tensors, as tracing needs. It computes in float32."""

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
    keep_sizes_free(graph, lambda *guard: flat.guards.append(guard))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Converting a tensor|Using len|Iterating over", torch.jit.TracerWarning)
        warnings.filterwarnings("ignore", module=r"torch\.")  # its functions only check their arguments that way
        traced = torch.jit.trace(flat, tuple(tensors_in(example.copy())), check_trace=False)
    settings = {name: value for name, value in own_attributes(graph).items() if _is_plain(value) and name[0] != "_"}
    entry = _Entry(traced, _entry_source(graph, example, flat.results[-1]), settings).eval()
    own = (base for base in cls.__mro__ if not base.__module__.startswith(("torch.", "builtins")))
    vars(entry)["lost_methods"] = {name for base in own for name, x in vars(base).items() if inspect.isfunction(x)} - {
        *dir(nn.Module)
    }
    return entry


def _is_plain(value: Any) -> bool:
    return isinstance(value, (tuple, int, float)) and all(isinstance(leaf, (int, float)) for leaf in leaves(value))


class _Entry(torch.jit.ScriptModule):
    """Gives a traced graph its signature back, and the settings that a scripted parent may read."""

    def __init__(self, traced: nn.Module, source: str, settings: dict[str, Any]) -> None:
        super().__init__()
        self.traced = traced
        for name, value in settings.items():
            setattr(self, name, value)
        if "self.digest_(" in source:
            self.define(_DIGEST)
        self.define(source)


def _entry_source(graph: Captured, example: Call, result: Any) -> str:
    signature = inspect.signature(graph.forward)
    arguments = dict(zip(signature.parameters, example.args, strict=False)) | example.kwargs
    declared = [f"{name}: {_type_of(arguments[name])}" for name in signature.parameters if name in arguments]
    inputs = [pair for name, value in arguments.items() for pair in _expressions(name, value)]
    checks = [_check(text, value) for text, value in inputs if not isinstance(value, (Tensor, Unread))]
    handed_on = {id(value): text for text, value in inputs if isinstance(value, (str, Unread))}
    tensors = ", ".join(text for text, value in inputs if isinstance(value, Tensor))
    outputs = (f"outputs_[{index}]" for index in range(len(tensors_in(result))))
    body = [*checks, f"outputs_ = self.traced({tensors})", f"return {_built(result, outputs, handed_on)}"]
    return "\n    ".join([f"def forward(self, {', '.join(declared)}):", *body]) + "\n"


def _check(text: str, value: Any) -> str:
    if isinstance(value, str):  # which may be a path or a name
        digest = torch.jit.CompilationUnit(_DIGEST.replace("self, ", "")).digest_(value)
        return f"assert self.digest_({text}) == {digest}, {f'{text} must be the string that was captured'!r}"
    return f"assert {text} {'is' if value is None else '=='} {value!r}, {f'{text} must be {value!r}, as captured'!r}"


def _type_of(value: Any) -> str:
    if isinstance(value, Unread):
        return _type_of(value.hidden)
    if isinstance(value, tuple):
        return f"Tuple[{', '.join(map(_type_of, value))}]"
    if isinstance(value, list) and value:
        return f"List[{_type_of(value[0])}]"
    if isinstance(value, Mapping) and value:
        return f"Dict[{', '.join(map(_type_of, next(iter(value.items()))))}]"
    return "Tensor" if isinstance(value, Tensor) else "Optional[Tensor]" if value is None else type(value).__name__


def _expressions(text: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The source of each leaf of an argument, and of the length of each list."""
    if (parts := parts_of(value)) is None:
        yield text, value
        return
    if isinstance(value, list):
        yield f"len({text})", len(value)
    for key, part in parts.items():
        yield from _expressions(f"{text}[{key!r}]", part)


def _built(value: Any, outputs: Iterator[str], handed_on: dict[int, str]) -> str:
    """The source of a result. TorchScript has no classes of the user's, so an object becomes a dict."""
    if (parts := parts_of(value)) is None:
        return next(outputs) if isinstance(value, Tensor) else handed_on.get(id(value)) or repr(value)
    if isinstance(value, (tuple, list)):
        items = "".join(f"{_built(part, outputs, handed_on)}, " for part in parts.values())
        return f"({items})" if isinstance(value, tuple) else f"[{items}]"
    pairs = (f"{key!r}: {_built(part, outputs, handed_on)}" for key, part in parts.items() if tensors_in(part))
    return "{" + ", ".join(pairs) + "}"
