"""What each runtime runs fast and exactly, as data."""

from fxquant.errors import ConfigError
from fxquant.targets.ascend import ASCEND
from fxquant.targets.kernel import FixedRange, Kernel
from fxquant.targets.onnxruntime import GATE_RULES, ONNXRUNTIME
from fxquant.targets.openvino import OPENVINO
from fxquant.targets.target import Target

TARGETS = {target.name: target for target in (ONNXRUNTIME, OPENVINO, ASCEND)}


def as_target(target: str | Target) -> Target:
    if isinstance(target, Target):
        return target
    if not isinstance(target, str) or target.strip().lower() not in TARGETS:
        raise ConfigError(f"unknown target {target!r}: choose one of {list(TARGETS)}, or pass a Target")
    return TARGETS[target.strip().lower()]


__all__ = ["ASCEND", "GATE_RULES", "ONNXRUNTIME", "OPENVINO", "TARGETS", "FixedRange", "Kernel", "Target", "as_target"]
