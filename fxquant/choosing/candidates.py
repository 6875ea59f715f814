"""The targets that are compared, and why a target's file cannot be timed on this machine."""

from collections.abc import Iterable

from fxquant.errors import ConfigError
from fxquant.export import Runtime
from fxquant.runtimes.catalog import is_torch_file, runtime_for
from fxquant.targets import TARGETS, Target, as_target

Targets = Iterable[str | Target] | str | Target | None


def targets_to_compare(asked: Targets) -> list[Target]:
    """By default, each built-in target whose runtime could be installed on this machine, and has integer kernels."""
    if asked is None:
        runtimes = {target: runtime_for(target) for target in TARGETS.values()}
        return [target for target, runtime in runtimes.items() if runtime.runs_natively and not is_torch_file(runtime)]
    if isinstance(asked, str) or not isinstance(asked, Iterable):
        asked = [asked]
    targets = [as_target(target) for target in asked]
    if not targets:
        raise ConfigError(f"targets is empty: choose some of {list(TARGETS)}, or leave it out")
    names = [target.name for target in targets]
    for name in names:
        if names.count(name) > 1:
            raise ConfigError(f"targets holds {name!r} twice; each needs a name of its own")
    return targets


def why_not_timed(runtime: Runtime) -> str | None:
    if not runtime.runs_natively:
        return f"fxquant cannot run a file in {runtime.name} itself, so its time must be measured on the device"
    if not runtime.is_installed:
        return f"{runtime.name} is not installed: {runtime.install_command}"
    return None


def takes_channels_last(runtime: Runtime | None) -> bool:
    """Whether its files hold images in another layout than torch's, which `load` hides."""
    return getattr(runtime, "channels_last", False)
