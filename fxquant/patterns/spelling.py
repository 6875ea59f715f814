"""Reads an op's operation and arguments in a form that all its spellings share, so that `like` can compare them."""

import functools
from typing import Any

from torch import Tensor

from fxquant.graph.op_table import Trait, kind_of_spelling, same_operation
from fxquant.graph.ops import Op

# fmt: off
_SYNONYMS = {
    "multiply": "mul", "subtract": "sub", "divide": "div", "truedivide": "div", "negative": "neg", "absolute": "abs",
    "bmm": "matmul", "ipow": "pow", "swapaxes": "transpose", "swapdims": "transpose", "expit": "sigmoid",
    "specialexpit": "sigmoid", "specialerf": "erf",
}
_PARAMETERS: dict[str, dict[str, Any]] = {
    "flatten": {"start_dim": 0, "end_dim": -1},
    "transpose": {"dim0": None, "dim1": None},
    "squeeze": {"dim": None},
    "unsqueeze": {"dim": None},
    "unflatten": {"dim": None, "sizes": None},
    "chunk": {"chunks": None, "dim": 0},
    "split": {"split_size_or_sections": None, "dim": 0},
    "unbind": {"dim": 0},
    "cumsum": {"dim": None},
    "rmsnorm": {"normalized_shape": None, "weight": None, "eps": None},
    "embedding": {
        "weight": None, "padding_idx": None, "max_norm": None, "norm_type": 2.0, "scale_grad_by_freq": False,
        "sparse": False,
    },
    "glu": {"dim": -1},
    "softplus": {"beta": 1.0, "threshold": 20.0},
    "pixelshuffle": {"upscale_factor": None},
    "maskedfill": {"mask": None, "value": None},
    "scaleddotproductattention": {
        "key": None, "value": None, "attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None,
        "enable_gqa": False,
    },
    **{name: {"other": None, "alpha": 1} for name in ("add", "sub")},
    **{name: {"other": None} for name in ("mul", "div", "matmul", "maximum", "minimum")},
}
"""The arguments after the input, with their defaults, for ops whose row in the op table names none, or too few."""
_KEYWORD_SYNONYMS = {
    "x": "input", "tensors": "input", "query": "input", "axis": "dim", "keepdims": "keepdim", "mat2": "other",
}
# fmt: on
_TAKE_SIZES = ("reshape", "permute", "expand", "repeat", "tile", "flip")
"""These take either `f(x, (1, 2))` or `x.f(1, 2)`."""
_IGNORED = ("inplace", "_stacklevel", "training", "dropout_p")
_LAYERS = ("conv", "linear", "embedding", "batchnorm", "layernorm", "groupnorm", "rmsnorm", "prelu")
_TORCH_PACKAGES = ("torch", "_operator", "builtins")


def operation_of(op: Op) -> Any:
    """Equal for all spellings of one operation. What is not torch's own is known by its class or function."""
    return _operation(op.spelling)


@functools.lru_cache(maxsize=1024)
def _operation(spelling: Any) -> Any:
    if kind := kind_of_spelling(spelling):
        is_one_of_several = kind in ("conv", "reshape", "transpose") or kind.endswith("_pool")
        name = same_operation(spelling)[0].__name__ if is_one_of_several else kind
    elif isinstance(spelling, str):
        name = spelling
    elif str(getattr(spelling, "__module__", "")).partition(".")[0] in _TORCH_PACKAGES:
        name = getattr(spelling, "__name__", "")
    else:
        return spelling
    name = name.lower().replace("_", "")
    return _SYNONYMS.get(name, name)


def arguments_of(op: Op, operation: Any) -> dict[Any, Any]:
    """The op's arguments by name, or by position if the name is unknown. Those that are None are left out."""
    args = op.node.args
    if operation in _TAKE_SIZES and len(args) > 1 and not isinstance(args[1], (tuple, list)):
        args = (args[0], args[1:])
    defaults = {"sizes": None} if operation in _TAKE_SIZES else _PARAMETERS.get(operation, op.row.options)
    names = ("input", *defaults) if op.module is None else ("input",)
    given: dict[Any, Any] = {names[index] if index < len(names) else index: arg for index, arg in enumerate(args)}
    for name, argument in op.node.kwargs.items():
        is_sizes = operation in _TAKE_SIZES and name in ("shape", "size", "dims")
        given["sizes" if is_sizes else _KEYWORD_SYNONYMS.get(name, name)] = argument
    if operation == "dropout":
        return {"input": given["input"]}
    found = dict(defaults) | _settings_of_module(op, defaults) | given
    if op.has(Trait.SPATIAL) or op.kind == "conv":
        found = {name: _one_for_all_axes(argument) for name, argument in found.items()}
    if op.has(Trait.SPATIAL):
        found["return_indices"] = found.get("return_indices") or getattr(op.module, "return_indices", False)
        if "stride" in found and not found["stride"]:
            found["stride"] = found["kernel_size"]
    return {name: argument for name, argument in found.items() if argument is not None and name not in _IGNORED}


def is_layer(op: Op, operation: Any) -> bool:
    """Whether the op is of a kind that has weights."""
    return op.kind == "conv" or operation in _LAYERS


def _settings_of_module(op: Op, defaults: Any) -> dict[str, Any]:
    if op.module is None or not type(op.module).__module__.startswith("torch.nn.") or op.module.state_dict():
        return {}
    names = defaults or getattr(op.module, "__constants__", ())
    settings = {name: getattr(op.module, name) for name in names if hasattr(op.module, name)}
    if hasattr(op.module, "unflattened_size"):
        settings["sizes"] = op.module.unflattened_size
    return {name: setting for name, setting in settings.items() if not isinstance(setting, Tensor)}


def _one_for_all_axes(argument: Any) -> Any:
    if isinstance(argument, (tuple, list)) and len(set(argument)) == 1:
        return argument[0]
    return argument


def with_axes_from_front(arguments: dict[Any, Any], operation: Any, rank: int | None) -> dict[Any, Any]:
    """The arguments with each axis in one form, for an input of `rank` dimensions, if that is known."""
    if rank and operation in ("unsqueeze", "stack"):
        rank += 1

    def from_front(axis: Any) -> Any:
        return axis + rank if rank and isinstance(axis, int) and axis < 0 else axis

    found = dict(arguments)
    for name in arguments.keys() & {"dim", "dim0", "dim1", "start_dim", "end_dim"}:
        axes = found[name] if isinstance(found[name], (tuple, list)) else [found[name]]
        found[name] = [from_front(axis) for axis in axes]
    if operation == "permute":
        found["sizes"] = [from_front(axis) for axis in found["sizes"]]
    if operation == "transpose" and "dim0" in found and "dim1" in found:
        found["dim"] = found.pop("dim0") + found.pop("dim1")
    if "dim" in found and all(isinstance(axis, int) for axis in found["dim"]):
        found["dim"] = sorted(found["dim"])
    return found
