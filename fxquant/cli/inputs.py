"""Notes each file that a run reads, so that no output replaces it. The model's own function may read any."""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from fxquant.files import keep, keeping
from fxquant.internals.patching import patched


@contextmanager
def keeping_what_is_read() -> Iterator[None]:
    _listen()
    with keeping(), _keeping_torchscript_files():
        yield


def _keeping_torchscript_files() -> AbstractContextManager[None]:
    """`torch.jit.load` opens its file in C++, where Python's audit hook does not see it."""
    if not hasattr(torch, "jit"):
        return nullcontext()
    usual = torch.jit.load

    def load(f: Any, *args: Any, **kwargs: Any) -> Any:
        keep(f)
        return usual(f, *args, **kwargs)

    return patched(torch.jit, "load", load)


def keep_imported_code() -> None:
    """An import may open only the compiled copy of a source file."""
    for module in list(sys.modules.values()):
        keep(getattr(module, "__dict__", {}).get("__file__"))


@functools.cache  # A hook cannot be removed, so a process gets only one.
def _listen() -> None:
    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            path, _, flags = arguments
            if not flags & (os.O_WRONLY | os.O_TRUNC):
                keep(path)

    sys.addaudithook(on_event)
