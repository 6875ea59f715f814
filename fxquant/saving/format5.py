"""Up to format 5, two facts went by names: a target's runtime, and whether a `ChannelScale` smooths."""

from dataclasses import replace

from fxquant.graph.info import info_of
from fxquant.graph.module import Captured
from fxquant.nn import ChannelScale

_RUNTIMES = ("onnxruntime", "openvino", "executorch", "litert", "qnn", "tensorrt", "ascend")
"""The runtimes that there were. An old target of the user's may have the name of a later one."""


def upgrade(student: Captured) -> None:
    for path, module in student.named_modules():
        if isinstance(module, ChannelScale):
            module.is_smoothing = "_smoothing" in path
        elif isinstance(module, Captured):
            info = info_of(module)
            if info.target and info.target.name in _RUNTIMES:
                info.target = replace(info.target, runtime=info.target.name)
