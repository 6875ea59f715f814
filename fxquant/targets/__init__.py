"""What each runtime runs fast and exactly, as data."""

from torch import fx

from fxquant.errors import ConfigError
from fxquant.graph.info import info_of
from fxquant.runtimes.ascend.table import ASCEND
from fxquant.runtimes.executorch.table import EXECUTORCH
from fxquant.runtimes.litert.table import LITERT
from fxquant.runtimes.onnxruntime.table import ONNXRUNTIME
from fxquant.runtimes.openvino.table import OPENVINO
from fxquant.runtimes.qnn.table import QNN
from fxquant.runtimes.tensorrt.table import TENSORRT
from fxquant.targets.gates import GATE_RULES
from fxquant.targets.integer_rules import INTEGER_RULES
from fxquant.targets.kernel import FixedRange, Kernel
from fxquant.targets.target import Target

TARGETS = {target.name: target for target in (ONNXRUNTIME, OPENVINO, EXECUTORCH, LITERT, QNN, TENSORRT, ASCEND)}
DEFAULT_TARGET = ONNXRUNTIME


def target_of(student: fx.GraphModule) -> Target:
    """The target that a student's quantizers were placed for. Any other graph counts as the default target's."""
    return info_of(student).target or DEFAULT_TARGET


def as_target(target: str | Target) -> Target:
    if isinstance(target, Target):
        return target
    if not isinstance(target, str) or target.strip().lower() not in TARGETS:
        raise ConfigError(f"unknown target {target!r}: choose one of {list(TARGETS)}, or pass a Target")
    return TARGETS[target.strip().lower()]


__all__ = [
    "ASCEND",
    "DEFAULT_TARGET",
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
    "target_of",
]
