"""`Target` and `Kernel`, which say what a runtime computes on integers, and the rules that several runtimes share.

Read `target.py` first. `device_rules.py` lists the decompositions for phones. This file is also the one list of the
built-in runtimes: each has a folder of its name in `fxquant.runtimes`.
"""

from torch import fx

from fxquant.errors import ConfigError
from fxquant.graph.info import info_of
from fxquant.runtimes.ascend.table import ASCEND
from fxquant.runtimes.executorch.table import EXECUTORCH
from fxquant.runtimes.litert.table import LITERT
from fxquant.runtimes.litert_micro.table import LITERT_MICRO
from fxquant.runtimes.onnxruntime.table import ONNXRUNTIME
from fxquant.runtimes.openvino.table import OPENVINO
from fxquant.runtimes.pytorch.table import PYTORCH
from fxquant.runtimes.qnn.table import QNN
from fxquant.runtimes.tensorrt.table import TENSORRT
from fxquant.targets.device_rules import DEVICE_RULES, RULES_WITHOUT_FLOAT
from fxquant.targets.gates import GATE_RULES
from fxquant.targets.integer_rules import INTEGER_RULES
from fxquant.targets.kernel import FixedRange, Kernel
from fxquant.targets.target import Target

TARGETS = {
    target.name: target
    for target in (ONNXRUNTIME, OPENVINO, EXECUTORCH, LITERT, LITERT_MICRO, QNN, TENSORRT, ASCEND, PYTORCH)
}
"""The built-in targets, by the names that `target=` takes."""
DEFAULT_TARGET = ONNXRUNTIME
"""The target that `quantize` uses unless it is given another."""


def target_of(student: fx.GraphModule) -> Target:
    """The target that a student was quantized for. For a graph that was never quantized, it is the default target."""
    return info_of(student).target or DEFAULT_TARGET


def as_target(target: str | Target) -> Target:
    """The built-in target of this name, or the `Target` itself. An unknown name is a `ConfigError`."""
    if isinstance(target, Target):
        _check_runtime(target.runtime)
        return target
    if not isinstance(target, str) or target.strip().lower() not in TARGETS:
        raise ConfigError(f"unknown target {target!r}: choose one of {list(TARGETS)}, or pass a Target")
    return TARGETS[target.strip().lower()]


def _check_runtime(runtime: object) -> None:
    """Ahead of the long work. `Runtime` lies above this package, so an instance is known by its method."""
    is_built_in = isinstance(runtime, str) and runtime in TARGETS
    is_own = hasattr(runtime, "produce") and not isinstance(runtime, type)
    if runtime is not None and not is_built_in and not is_own:
        raise ConfigError(f"a target's runtime is one of {list(TARGETS)} or an instance of Runtime, not {runtime!r}")


__all__ = [
    "ASCEND",
    "DEFAULT_TARGET",
    "DEVICE_RULES",
    "EXECUTORCH",
    "GATE_RULES",
    "INTEGER_RULES",
    "LITERT",
    "LITERT_MICRO",
    "ONNXRUNTIME",
    "OPENVINO",
    "PYTORCH",
    "QNN",
    "RULES_WITHOUT_FLOAT",
    "TARGETS",
    "TENSORRT",
    "FixedRange",
    "Kernel",
    "Target",
    "as_target",
    "target_of",
]
