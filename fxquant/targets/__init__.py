"""What each runtime runs fast and exactly, as data."""

from fxquant.errors import ConfigError
from fxquant.targets.ascend import ASCEND
from fxquant.targets.executorch import EXECUTORCH
from fxquant.targets.gates import GATE_RULES
from fxquant.targets.integer_rules import INTEGER_RULES
from fxquant.targets.kernel import FixedRange, Kernel
from fxquant.targets.litert import LITERT
from fxquant.targets.onnxruntime import ONNXRUNTIME
from fxquant.targets.openvino import OPENVINO
from fxquant.targets.qnn import QNN
from fxquant.targets.target import Target
from fxquant.targets.tensorrt import TENSORRT

TARGETS = {target.name: target for target in (ONNXRUNTIME, OPENVINO, EXECUTORCH, LITERT, QNN, TENSORRT, ASCEND)}


def as_target(target: str | Target) -> Target:
    if isinstance(target, Target):
        return target
    if not isinstance(target, str) or target.strip().lower() not in TARGETS:
        raise ConfigError(f"unknown target {target!r}: choose one of {list(TARGETS)}, or pass a Target")
    return TARGETS[target.strip().lower()]


__all__ = [
    "ASCEND",
    "EXECUTORCH",
    "GATE_RULES",
    "INTEGER_RULES",
    "LITERT",
    "ONNXRUNTIME",
    "OPENVINO",
    "QNN",
    "TARGETS",
    "TENSORRT",
    "FixedRange",
    "Kernel",
    "Target",
    "as_target",
]
