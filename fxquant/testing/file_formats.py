"""The files that a property test writes: one for each runtime."""

from typing import NamedTuple

from fxquant.errors import ConfigError, nearest
from fxquant.export import Runtime
from fxquant.runtimes import catalog
from fxquant.targets import DEFAULT_TARGET, TARGETS, Target, as_target


class FileFormat(NamedTuple):
    target: Target
    runtime: Runtime


def _built_in_formats() -> dict[str, FileFormat]:
    formats = {}
    for name, target in TARGETS.items():
        formats["onnx" if target is DEFAULT_TARGET else name] = FileFormat(target, catalog.built_in(name))
    for name, runtime in catalog.torch_files().items():
        formats[name] = FileFormat(DEFAULT_TARGET, runtime)
    return formats


FORMATS = _built_in_formats()


def format_of(asked: str | Target) -> tuple[str, FileFormat]:
    """With its name. A target of the user's own is a format too."""
    if isinstance(asked, Target):
        name, found = asked.name, FileFormat(asked, catalog.runtime_for(as_target(asked)))
    elif asked in FORMATS:
        name, found = asked, FORMATS[asked]
    else:
        raise ConfigError(f"there is no format {asked!r}; {nearest(asked, FORMATS)}")
    if not found.runtime.is_installed:
        raise ConfigError(f"the format {name!r} needs the package `{found.runtime.package}`")
    return name, found
