"""The files that a property test writes: one for each runtime."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fxquant.export import Runtime
from fxquant.export.job import Run
from fxquant.runtimes import catalog
from fxquant.targets import DEFAULT_TARGET, TARGETS, Target


@dataclass(frozen=True)
class FileFormat:
    target: Target
    runtime: Runtime

    @property
    def write(self) -> Callable[..., Any]:
        return self.runtime.export

    @property
    def load(self) -> Callable[[Path], Run]:
        return self.runtime.load

    package = property(lambda self: self.runtime.package)
    is_installed = property(lambda self: self.runtime.is_installed)
    takes_free_dims = property(lambda self: self.runtime.has_dynamic_batch)
    has_fixed_sizes = property(lambda self: not self.runtime.has_dynamic_batch)
    may_raise = property(lambda self: self.runtime.raises_at_unpromised_sizes)
    declines_with = property(lambda self: self.runtime.declines_with)


def _formats() -> dict[str, FileFormat]:
    formats = {}
    for name, target in TARGETS.items():
        formats["onnx" if target is DEFAULT_TARGET else name] = FileFormat(target, catalog.built_in(name))
    for name, runtime in catalog.torch_files().items():
        formats[name] = FileFormat(DEFAULT_TARGET, runtime)
    return formats


FORMATS = _formats()
