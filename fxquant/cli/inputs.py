"""Notes each file that a run reads, so that no output replaces it. The model's own function may read any."""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

from fxquant.files import keep, keeping


@contextmanager
def keeping_what_is_read() -> Iterator[None]:
    _listen()
    usual = torch.jit.load

    def load(f: Any, *args: Any, **kwargs: Any) -> Any:  # It opens its file in C++, where Python does not see it.
        keep(f)
        return usual(f, *args, **kwargs)

    with keeping(), mock.patch.object(torch.jit, "load", load):
        yield


def keep_imported_code() -> None:
    """An import may open only the compiled copy of a source file."""
    for module in list(sys.modules.values()):
        keep(getattr(module, "__dict__", {}).get("__file__"))


@functools.cache  # A hook cannot be removed, so a process gets only one.
def _listen() -> None:
    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_TRUNC):
            keep(arguments[0])

    sys.addaudithook(on_event)
