"""All of torch's private and experimental names that fxquant uses, for torch 2.11 to 2.14.

Whatever loads SymPy, Dynamo, Inductor or ONNX is imported on use. Importing this file needs no `torch.jit`.
"""

import copy
import functools
import io
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor, fx, nn
from torch._C import (  # type: ignore[attr-defined]
    _are_functorch_transforms_active,
    _is_cow_tensor,
    _is_tracing,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
)
from torch._higher_order_ops import utils as higher_order_utils
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _disable_current_modes

from fxquant.internals.patching import patched

_ModuleClass = TypeVar("_ModuleClass", bound=type[nn.Module])

# What a module holds. Each function returns the module's own container, so an edit of the result edits the module.
# Unlike `named_children()` and its kin, the containers list a member under each of its names, and may hold None.

CHILDREN_FIELD = "_modules"
PARAMETERS_FIELD = "_parameters"
BUFFERS_FIELD = "_buffers"
MEMBER_FIELDS = (CHILDREN_FIELD, PARAMETERS_FIELD, BUFFERS_FIELD)
"""The keys of `vars(module)` that hold its members."""


def child_dict(module: nn.Module) -> dict[str, Any]:
    return module._modules


def parameter_dict(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_dict(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def member_dicts(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The children, the parameters and the buffers."""
    return module._modules, module._parameters, module._buffers


def non_persistent_names(module: nn.Module) -> set[str]:
    """The buffers that `state_dict` leaves out."""
    return module._non_persistent_buffers_set


def set_non_persistent_names(module: nn.Module, names: set[str]) -> None:
    vars(module)["_non_persistent_buffers_set"] = names


def set_member_dicts(
    module: nn.Module,
    *,
    children: dict[str, Any] | None = None,
    parameters: dict[str, Any] | None = None,
    buffers: dict[str, Any] | None = None,
) -> None:
    """Give `module` other containers. A shallow copy that shared the old containers keeps them."""
    for field, members in zip(MEMBER_FIELDS, (children, parameters, buffers), strict=True):
        if members is not None:
            vars(module)[field] = members


def copy_members(source: nn.Module, destination: nn.Module) -> None:
    """Give `destination` the children and tensors of `source`, in containers of its own."""
    for field in (*MEMBER_FIELDS, "_non_persistent_buffers_set"):
        vars(destination)[field] = copy.copy(vars(source)[field])


# Hooks


def forward_pre_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def has_hooks(module: nn.Module) -> bool:
    """Whether a hook runs before or after the module's `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def calls_forward_directly(module: nn.Module) -> bool:
    """Whether `nn.Module.__call__` would only run the class's `forward`, with no hook and no compiler."""
    has_global_hooks = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    is_replaced = module._compiled_call_impl is not None or "forward" in vars(module)
    return not (has_global_hooks or is_replaced or has_hooks(module))


_HOOK_FIELDS = tuple(field for field in vars(nn.Module()) if field.startswith("_forward"))


def copy_hooks(source: nn.Module, destination: nn.Module) -> None:
    """Give `destination` the forward hooks of `source` with their options, in containers of its own."""
    for field in _HOOK_FIELDS:
        vars(destination)[field] = copy.copy(vars(source)[field])


# Particular modules

ConvNd = nn.modules.conv._ConvNd
"""The base class of all convs, transposed or not."""
ConvTransposeNd = nn.modules.conv._ConvTransposeNd


def conv_padding(conv: ConvNd) -> tuple[int, ...]:
    """The padding in the order that `F.pad` takes, also for `padding="same"`."""
    return tuple(conv._reversed_padding_repeated_twice)


def recurrent_weight_names(module: nn.RNNBase) -> list[str]:
    """In the order in which `torch.lstm` and its kin take the weights."""
    return module._flat_weights_names


def pruned_tensor_name(hook: Any) -> str:
    """The parameter that a hook of `torch.nn.utils.prune` masks."""
    return hook._tensor_name


def is_quantized_by_torch(module: nn.Module) -> bool:
    """Whether `module` is one of `torch.ao`'s integer layers."""
    return hasattr(module, "_packed_params")


def module_inside_compiled(module: nn.Module) -> nn.Module | None:
    """The module that was given to `torch.compile`, if `module` is the wrapper that came back."""
    return module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # noqa: SIM401


def undo_compile(module: nn.Module) -> None:
    """Undo `module.compile()`."""
    vars(module).pop("_compiled_call_impl", None)


# Tensors

TensorBase = torch._C.TensorBase
"""The base class of `Tensor`, which holds the methods that are written in C++."""
PRIVATE_TENSOR_QUERIES = frozenset({"_version", "_base", "_backward_hooks", "_is_view", "_is_zerotensor"})
"""A `TorchFunctionMode` sees these when torch inspects a tensor. None of them reads values or sizes."""


def version_of(x: Tensor) -> int:
    """A count that grows with each write to `x`, or to a view of the same memory."""
    return x._version


def storage_id(x: Tensor) -> int:
    """Equal for dense tensors that share their memory, even empty ones."""
    return x.untyped_storage()._cdata


def is_view(x: Tensor) -> bool:
    return x._base is not None


def per_channel_quantized(codes: Tensor, scales: Tensor, zero_points: Tensor, axis: int) -> Tensor:
    """One of torch's quantized tensors, with exactly these codes."""
    return torch._make_per_channel_quantized_tensor(codes, scales, zero_points, axis)


def mps_generator() -> torch.Generator:
    return torch.mps._get_default_mps_generator()


def runs_eagerly(x: Any) -> bool:
    """Whether `x` is a plain tensor, and no compiler, tracer, mode or transform would see the operations on it."""
    if is_dynamo_compiling() or type(x) is not Tensor:  # torch.export and make_fx work through modes.
        return False
    if _len_torch_dispatch_stack() or _is_tracing() or _are_functorch_transforms_active():
        return False
    function_modes = _len_torch_function_stack()
    return forward_ad._current_level < 0 and (not function_modes or (function_modes == 1 and _has_default_device()))


def _has_default_device() -> bool:
    """`torch.set_default_device` works through a mode, which records nothing."""
    return getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None) is not None


# Copy-on-write. torch marks the memory of a lazy clone, and removes the mark before any write to it, even one through
# `.data`, which `version_of` does not count. Once the clone is gone, such a write neither copies nor moves the memory.

_OWN_HOLDERS = 2  # A storage is held by its tensor, and by the Python object that stands for it.
_MARKING = threading.RLock()
_WATCHES: "weakref.WeakValueDictionary[int, weakref.WeakSet[WriteWatch]]" = weakref.WeakValueDictionary()
"""For each watched storage, by its id, the watches that rely on its mark."""


def lazy_clone(x: Tensor) -> Tensor:
    """A copy that takes no memory until either side is written to."""
    with _MARKING:
        if not _is_cow_tensor(x):  # The new mark would hide the write that removed the last mark.
            for watch in _WATCHES.get(storage_id(x), ()):
                watch.has_seen_write = True
        return torch._lazy_clone(x)


class WriteWatch:
    """Tells whether CPU tensors still have the memory, the layout and the values that they had when it was made."""

    def __init__(self, tensors: Iterable[Tensor], unchanged: Iterable["WriteWatch"] = ()) -> None:
        """It shares the copies that the watches in `unchanged` keep of its tensors."""
        known = {id(x): values for watch in unchanged for x, values in watch._copies}
        self.has_seen_write = False
        self._marked: list[Tensor] = []
        self._aliases: list[Tensor] = []
        self._groups: list[weakref.WeakSet[WriteWatch]] = []
        self._copies: list[tuple[Tensor, Tensor]] = []
        with _MARKING:
            for x in tensors:
                if id(x) in known:
                    self._copies.append((x, known[id(x)]))
                elif _mark(x):
                    self._marked.append(x)
                    self._aliases.append(x.detach())
                    self._groups.append(_WATCHES.setdefault(storage_id(x), weakref.WeakSet()))
                    self._groups[-1].add(self)
                else:
                    self._copies.append((x, x.detach().clone()))

    @property
    def nbytes(self) -> int:
        """The memory of the copies that it keeps of tensors which cannot be marked."""
        return sum(values.nbytes for _, values in self._copies)

    def is_unchanged(self) -> bool:
        if not all(map(_is_cow_tensor, self._marked)) or self.has_seen_write:
            return False
        if not all(map(Tensor.is_set_to, self._marked, self._aliases)):
            return False
        return not self._copies or all(x.is_cpu and torch.equal(x, values) for x, values in self._copies)


def _mark(x: Tensor) -> bool:
    """Mark the memory of `x`, unless NumPy, a mapped file or another process can write to it behind torch's back."""
    storage = x.untyped_storage()
    if not x.numel() or storage.is_shared():
        return False
    # Memory that NumPy has seen is not resizable, and neither is that of `torch.load`. A NumPy array would hold it.
    is_suspect = not storage.resizable() and not _is_cow_tensor(x)
    if is_suspect and torch._C._storage_Use_Count(storage._cdata) > _OWN_HOLDERS:
        return False
    try:
        lazy_clone(x.detach())
    except RuntimeError:  # The memory is pinned, or belongs to a NumPy array or a mapped file.
        return False
    return True


# Functions and operators

NN_BUILTINS = torch._C._nn
"""The module that holds the C++ functions behind `torch.nn.functional`."""
ASSERT = "_assert"
"""The name of torch's function that asserts without a branch in Python."""
ASSERTION_CALLS = ("torch._assert", "torch._check", ASSERT)
"""How a model's source calls torch's assertions."""
pack_padded_sequence = torch._pack_padded_sequence
"""What a `TorchFunctionMode` sees of the function of this name in `torch.nn.utils.rnn`."""
pad_packed_sequence = torch._pad_packed_sequence
shape_as_tensor = torch._shape_as_tensor
"""A tensor's shape, which stays dynamic in a trace and in TorchScript."""


def is_operator(item: Any) -> bool:
    """Whether `item` is like `torch.ops.aten.add` or `torch.ops.aten.add.Tensor`."""
    return isinstance(item, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))


def is_operator_packet(item: Any) -> bool:
    """Whether `item` is like `torch.ops.aten.add`, with no overload chosen."""
    return isinstance(item, torch._ops.OpOverloadPacket)


def operator_name(item: Any) -> str | None:
    """`"aten::add"` for `torch.ops.aten.add.Tensor`, and None for anything that is not an operator's overload."""
    return str(item._schema.name) if hasattr(item, "_schema") else None


def dotted_name(function: Any) -> str:
    """Where a function says that it can be imported from. An operator names a private module, which is put right."""
    name = f"{getattr(function, '__module__', None)}.{getattr(function, '__name__', None)}"
    return name.replace("._ops.", ".ops.")


def without_function_modes() -> AbstractContextManager[Any]:
    """Inside, no `TorchFunctionMode` sees a call."""
    return torch._C.DisableTorchFunction()


def without_dispatch_modes() -> AbstractContextManager[Any]:
    """Inside, tensors have real values and nothing is recorded, even while `torch.export` runs."""
    return _disable_current_modes()


def redirecting_cond(current: Callable[[], Callable[..., Any] | None]) -> AbstractContextManager[Any]:
    """Inside, torch's own `cond` hands its arguments to the function that `current()` returns, if it returns one.

    This reaches a model that imported `cond` by name. Older releases of torch lack the hook, and nothing happens.
    """
    compile_and_call = getattr(higher_order_utils, "_hop_compile_and_call", None)
    if compile_and_call is None:
        return nullcontext()

    def redirect(function: Any, args: Any, *rest: Any) -> Any:
        replacement = current() if function.__name__ == "_cond_op_wrapper" else None
        if replacement is None:
            return compile_and_call(function, args, *rest)
        return replacement(*args)

    return patched(higher_order_utils, "_hop_compile_and_call", redirect)


# torch.fx

CODE_FIELDS = ("_code", "_lineno_map", "_prologue_start")
"""The attributes that `GraphModule.recompile` sets."""


def is_fx_tracing() -> bool:
    """Whether `torch.fx.symbolic_trace`, or another `fx.Tracer`, is running outside a compiler."""
    return not torch.compiler.is_compiling() and fx._symbolic_trace.is_fx_symbolic_tracing()


def is_erased(node: fx.Node) -> bool:
    return node._erased


def impure_module(cls: _ModuleClass) -> _ModuleClass:
    """A class decorator. fx keeps the calls of such a module even if nothing reads their result."""
    cls._is_impure = True  # type: ignore[attr-defined]
    return cls


def formatting_targets(format_target: Callable[[str, str], str]) -> AbstractContextManager[Any]:
    """Inside, fx writes the source that fetches a module or tensor as `format_target("self", path)`."""
    return patched(fx.graph, "_format_target", format_target)


def make_fx(function: Callable[..., Any], decompositions: Mapping[Any, Any]) -> Callable[..., fx.GraphModule]:
    """A function that takes the arguments of `function`, and returns the ATen operators that it ran as a graph."""
    from torch.fx.experimental import proxy_tensor

    return proxy_tensor.make_fx(function, decompositions)


# The graph of a torch.export program


def is_higher_order(item: Any) -> bool:
    """Whether `item` is an operator that takes graphs, as `cond` does."""
    return isinstance(item, torch._ops.HigherOrderOperator)


def plain_region_of(call: fx.Node) -> tuple[Any, tuple[Any, ...]] | None:
    """The node of the graph that `call` runs, and its operands, if the call only switches autograd, or autocast off."""
    name = getattr(call.target, "__name__", "")
    if name == "wrap_with_set_grad_enabled":
        return call.args[1], call.args[2:]
    if name == "wrap_with_autocast" and not call.args[2]:
        return call.args[4], call.args[5:]
    return None


def checks_program_inputs(node: fx.Node) -> bool:
    """Whether `node` is the call with which a program's `.module()` checks the sizes of its inputs."""
    return node.op == "call_module" and node.target == "_guards_fn"


def range_of(size: torch.SymInt, range_constraints: Mapping[Any, Any]) -> tuple[int | None, int | None]:
    """The least and the most that a program allows for a dynamic size. Its usual least, 2, allows 1 as well."""
    allowed = range_constraints.get(size.node.expr)
    if allowed is None:
        return None, None
    least = int(allowed.lower) if allowed.lower > 2 else None
    most = int(allowed.upper) if allowed.upper.is_Integer else None
    return least, most


# Dynamic shapes under torch.export. A symbolic value is a `SymInt`, a `SymFloat` or a `SymBool`.


def statically_known_true(condition: Any) -> bool:
    """Whether `condition` holds at every size. Asking adds no guard."""
    from torch.fx.experimental import symbolic_shapes

    return symbolic_shapes.statically_known_true(condition)


def guard_or_false(condition: Any) -> bool:
    """Like `bool(condition)`, but False where the condition depends on tensor values."""
    from torch.fx.experimental import symbolic_shapes

    return symbolic_shapes.guard_or_false(condition)


def assume(condition: Any) -> None:
    """Tell `torch.export` that `condition` holds. A plain False raises an error."""
    torch._check(condition)


def expression_of(symbolic: Any) -> Any:
    """The SymPy expression of a symbolic value."""
    return symbolic.node.expr


def symbol_of(size: torch.SymInt) -> Any:
    """The SymPy symbol that an input's size began with, even if torch has since found it equal to another."""
    return size.node._expr


def example_value(size: torch.SymInt) -> Any:
    """The size in the example, or None if the size depends on tensor values."""
    return size.node.hint if size.node.has_hint() else None


def as_python_function(expression: Any) -> Callable[[dict[str, int]], Any]:
    """From the values of the symbols, by name, to the value of a SymPy expression of torch's."""
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
    from torch.utils._sympy.printers import PythonPrinter

    code = compile(PythonPrinter().doprint(expression), "<size>", "eval")
    return lambda values: eval(code, SYMPY_INTERP, values)


class ShapeEnvironment:
    """What `torch.export` has learned about the symbols of the trace that `size` belongs to."""

    def __init__(self, size: torch.SymInt) -> None:
        self._environment: Any = size.node.shape_env

    def guards(self) -> list[Any]:
        """The SymPy conditions that the trace has relied on so far."""
        return [guard.expr for guard in self._environment.guards]

    @contextmanager
    def watching_replacements(self, watch: Callable[[Any, Any], None]) -> Iterator[None]:
        """Inside, `watch(symbol, expression)` runs before torch replaces a symbol by a number or another symbol."""
        set_replacement = self._environment._set_replacement

        def watched(symbol: Any, expression: Any, reason: str) -> None:
            watch(symbol, expression)
            set_replacement(symbol, expression, reason)

        with patched(self._environment, "_set_replacement", watched):
            yield


# TorchScript, which torch has deprecated. The first two functions also work in a torch that no longer has it.


def is_scripted(module: Any) -> bool:
    """Whether `module` came from `torch.jit.script`, `torch.jit.trace` or `torch.jit.load`."""
    script_module = getattr(vars(torch).get("jit"), "ScriptModule", None)
    return script_module is not None and isinstance(module, script_module)


def is_jit_tracing() -> bool:
    """Whether `torch.jit.trace`, or the older ONNX exporter, is running."""
    is_tracing = getattr(vars(torch).get("jit"), "is_tracing", None)
    return is_tracing is not None and is_tracing()


class CompiledScript:
    """The C++ object behind one TorchScript module, without its children."""

    def __init__(self, module: Any) -> None:
        self._compiled = module._c

    def code(self) -> str:
        """The graphs of all its methods, as text."""
        return "".join(str(self._compiled._get_method(name).graph) for name in self._compiled._method_names())

    def attribute_names(self) -> list[str]:
        """The buffers and plain attributes. Parameters, children and objects of scripted classes are left out."""
        declared: Any = torch._C.ConcreteModuleType.from_jit_type(self._compiled._type())
        return [
            name
            for name, (kind, is_parameter) in declared.get_attributes().items()
            if not is_parameter and not isinstance(kind, torch._C.ClassType)
        ]

    def get(self, name: str) -> Any:
        return self._compiled.getattr(name)

    def set(self, name: str, value: Any) -> None:
        self._compiled.setattr(name, value)


# The ONNX exporters


def without_older_exporters_log() -> AbstractContextManager[Any]:
    """The older ONNX exporter prints its whole graph when it fails."""
    return patched(torch._C, "_jit_onnx_log", lambda *_: None)


def float_tensor_type() -> Any:
    """The type of a float32 tensor of unknown rank, in the older ONNX exporter's graphs."""
    return torch._C.TensorType.get().with_dtype(torch.float32)


@contextmanager
def reusing_onnx_registry() -> Iterator[None]:
    """Inside, the ONNX exporter gets a copy of one table of translations, which takes it half a second to build."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    build = ONNXRegistry.from_torchlib

    def copy_of_registry(*args: Any, **kwargs: Any) -> Any:
        registry = copy.copy(_onnx_registry(build, *args, **kwargs))
        registry.functions = {target: list(functions) for target, functions in registry.functions.items()}
        return registry

    with patched(ONNXRegistry, "from_torchlib", staticmethod(copy_of_registry)):
        yield


@functools.cache
def _onnx_registry(build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """onnxscript's own list parses the source of each translation, for a field that torch does not read."""
    from onnxscript.function_libs.torch_lib import ops, registration  # noqa: F401
    from torch.onnx._internal._lazy_import import onnxscript_apis

    translations = [
        types.SimpleNamespace(qualified_name=name, function=function, is_complex=is_complex)
        for name, entry in registration.default_registry.items()
        if not name.startswith("internal::")
        for is_complex, functions in ((False, entry.overloads), (True, entry.complex))
        for function in functions
    ]
    with patched(onnxscript_apis, "get_torchlib_ops", lambda: translations):
        return build(*args, **kwargs)


def promoting_types_by_known_values() -> AbstractContextManager[Any]:
    """Inside, the exporter's type promotion takes the `val` of a node that it leaves alone, and does not run it."""
    from torch.onnx._internal.fx.passes import type_promotion

    interpreter = type_promotion._TypePromotionInterpreter
    usual = interpreter.run_node

    def run_node(self: Any, node: fx.Node) -> Any:
        is_known = node.op == "call_function" and node.meta.get("val") is not None
        if not is_known:
            return usual(self, node)
        arguments = node.args, node.kwargs
        if rule := type_promotion.get_type_promotion_rule(node, self.type_promotion_table):
            with self._set_current_node(node):
                self._maybe_promote_node(node, rule)
        return node.meta["val"] if (node.args, node.kwargs) == arguments else fx.Interpreter.run_node(self, node)

    return patched(interpreter, "run_node", run_node)


def writes_to_argument(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def is_always_decomposed(operator: Any) -> bool:
    """Whether `run_decompositions` replaces the operator whatever its table holds, as it does `reshape` and `to`."""
    from torch._export.utils import _check_valid_to_preserve, _is_cia_op

    return bool(_is_cia_op(operator)) and not _check_valid_to_preserve(operator)


@contextmanager
def on_values_of(program: "torch.export.ExportedProgram") -> Iterator[None]:
    """Inside, operators take the `val`s of the program's nodes, as they do when the ONNX exporter decomposes them."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._export.utils import _detect_fake_mode_from_gm
    from torch.fx.experimental import _config

    fake_mode: Any = _detect_fake_mode_from_gm(program.graph_module)
    with fake_mode, enable_python_dispatcher(), _config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        yield


@contextmanager
def intercepting_fake_calls(dispatch: Callable[..., Any]) -> Iterator[None]:
    """Inside, `dispatch(compute, operator, args, kwargs)` gives the fake result of each operator that is traced.

    `compute()` gives torch's own result. The calls that torch makes on the way are not intercepted.
    """
    from torch._guards import detect_fake_mode

    mode: Any = detect_fake_mode()
    usual = mode.dispatch

    def intercepted(operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with patched(mode, "dispatch", usual):
            return dispatch(lambda: usual(operator, types, args, kwargs or {}), operator, args, kwargs or {})

    with patched(mode, "dispatch", intercepted):
        yield


def depends_on_layout_alone(value: Any) -> bool:
    """False for a tensor whose values the tracer knows, and for a tensor or a size that depends on such values."""
    from torch._subclasses.fake_tensor import FakeTensor
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

    if isinstance(value, Tensor):
        is_plain = type(value) is FakeTensor and value.constant is None and value.layout == torch.strided
        if not is_plain or value.is_complex():  # A conjugate is a view that its sizes and strides do not show.
            return False
    return not has_free_unbacked_symbols(value)


def fake_like(x: Any) -> Tensor:
    """Another fake tensor with the layout and the storage of `x`. No symbolic size is worked out again."""
    from torch._subclasses.fake_impls import fast_detach

    return fast_detach(x.fake_mode, x)


def compute_sizes_from_inputs(program: "torch.export.ExportedProgram") -> None:
    """Let each dynamic size be computed once, from the sizes of the inputs, and not read from an inner tensor."""
    from torch._export.utils import apply_runtime_assertion_pass

    unused_signature: Any = types.SimpleNamespace()  # The pass writes the names of the outputs to it.
    apply_runtime_assertion_pass(program.graph_module, unused_signature)


# cuDNN


def convolution_without_tf32(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    options: tuple[list[int], list[int], list[int], int],
    output_padding: tuple[int, ...] | None,
) -> Tensor:
    """A conv of a batch, which is transposed if it has `output_padding`. The public switch is for all threads."""
    stride, padding, dilation, groups = options
    cudnn = torch.backends.cudnn
    is_deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    shape = stride, padding, dilation, output_padding is not None, output_padding or [0] * len(stride), groups
    return torch._convolution(x, weight, bias, *shape, cudnn.benchmark, is_deterministic, cudnn.enabled, False)


# AOTInductor


def aoti_compile(program: "torch.export.ExportedProgram", package: io.BytesIO, options: dict[str, Any]) -> None:
    """Write the compiled program to `package`. `options` are Inductor's settings."""
    from torch import _inductor
    from torch._inductor.fx_passes.freezing_patterns import binary_folding_pass

    # This pass folds a factor into the conv before it, and gives every conv the number that it met last.
    with patched(binary_folding_pass, "apply", lambda graph: 0):
        _inductor.aoti_compile_and_package(program, package_path=package, inductor_configs=options)


def inductor_cache_folder() -> str:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return cache_dir()


# Gradient checkpointing. Models import `checkpoint` by name, so only what it calls can be replaced.


@contextmanager
def checkpoints_as(context: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """In this thread, `torch.utils.checkpoint.checkpoint` only calls its function, inside `context()`."""
    home: Any = torch.utils.checkpoint
    name = "_checkpoint_without_reentrant_generator"
    if hasattr(home, f"{name}_impl"):
        name = f"{name}_impl"
    usual_steps, usual_function = getattr(home, name), home.CheckpointFunction
    thread = threading.get_ident()

    def own_steps() -> Iterator[None]:
        with context():
            yield

    def steps(*args: Any, **kwargs: Any) -> Iterator[None]:
        return own_steps() if threading.get_ident() == thread else usual_steps(*args, **kwargs)

    class Reentrant(usual_function):  # type: ignore[misc, valid-type]
        @staticmethod
        def apply(function: Callable[..., Any], preserves_rng: bool, *args: Any) -> Any:
            if threading.get_ident() != thread:
                return usual_function.apply(function, preserves_rng, *args)
            with context():
                return function(*args)

    with patched(home, name, steps), patched(home, "CheckpointFunction", Reentrant):
        yield
