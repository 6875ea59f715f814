"""What each runtime runs fast and exactly, as data."""

from fxquant.errors import ConfigError
from fxquant.targets.onnxruntime import ONNXRUNTIME
from fxquant.targets.target import Target

TARGETS = {target.name: target for target in (ONNXRUNTIME,)}


def as_target(target: str | Target) -> Target:
    if isinstance(target, Target):
        return target
    if not isinstance(target, str) or target.strip().lower() not in TARGETS:
        raise ConfigError(f"unknown target {target!r}: choose one of {list(TARGETS)}, or pass a Target")
    return TARGETS[target.strip().lower()]


__all__ = ["ONNXRUNTIME", "TARGETS", "Target", "as_target"]
