"""A trace takes and returns flat tensors. This writes the TorchScript that gives it the model's signature back."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.graph.calls import Call
from fxquant.graph.module import Captured
from fxquant.graph.trees import parts_of, tensors_in
from fxquant.graph.unread import Unread

# TorchScript has no SHA-256, and its own `hash` differs between platforms.
_DIGEST = """def digest_(self, text: str) -> int:
    result = 1
    for character in text:
        result = (result * result + ord(character) % 256 + 1) % 2147483647
    return result
"""


class Entry(torch.jit.ScriptModule):
    """A traced graph, with `source` as its `forward`, and the `settings` that a scripted parent may read."""

    def __init__(self, traced: nn.Module, source: str, settings: dict[str, Any]) -> None:
        super().__init__()
        self.traced = traced
        for name, value in settings.items():
            setattr(self, name, value)
        if "self.digest_(" in source:
            self.define(_DIGEST)
        self.define(source)


def entry_source(graph: Captured, example: Call, result: Any) -> str:
    """A `forward` that checks and flattens the arguments, calls the trace, and rebuilds what `result` shows."""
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
    """An assertion that the expression `text` has the value that was captured."""
    if isinstance(value, str):  # The file holds only a digest, since a string may be a path or a name.
        digest = torch.jit.CompilationUnit(_DIGEST.replace("self, ", "")).digest_(value)
        message = f"{text} must be the string that was captured"
        return f"assert self.digest_({text}) == {digest}, {message!r}"
    comparison = "is" if value is None else "=="
    message = f"{text} must be {value!r}, as captured"
    return f"assert {text} {comparison} {value!r}, {message!r}"


def _type_of(value: Any) -> str:
    if isinstance(value, Unread):
        return _type_of(value.hidden)
    if isinstance(value, tuple):
        return f"Tuple[{', '.join(map(_type_of, value))}]"
    if isinstance(value, list) and value:
        return f"List[{_type_of(value[0])}]"
    if isinstance(value, Mapping) and value:
        key, item = next(iter(value.items()))
        return f"Dict[{_type_of(key)}, {_type_of(item)}]"
    if isinstance(value, Tensor):
        return "Tensor"
    return "Optional[Tensor]" if value is None else type(value).__name__


def _expressions(text: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The source of each leaf of an argument, and of the length of each list."""
    parts = parts_of(value)
    if parts is None:
        yield text, value
        return
    if isinstance(value, list):
        yield f"len({text})", len(value)
    for key, part in parts.items():
        yield from _expressions(f"{text}[{key!r}]", part)


def _built(value: Any, outputs: Iterator[str], handed_on: dict[int, str]) -> str:
    """The source of a result. TorchScript has no classes of the user's, so an object becomes a dict."""
    if isinstance(value, Tensor):
        return next(outputs)
    parts = parts_of(value)
    if parts is None:
        return handed_on.get(id(value)) or repr(value)
    if isinstance(value, (tuple, list)):
        items = "".join(f"{_built(part, outputs, handed_on)}, " for part in parts.values())
        return f"({items})" if isinstance(value, tuple) else f"[{items}]"
    pairs = (f"{key!r}: {_built(part, outputs, handed_on)}" for key, part in parts.items() if tensors_in(part))
    return "{" + ", ".join(pairs) + "}"
