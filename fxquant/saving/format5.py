"""Up to format 5, a target did not name its runtime. The runtime was the one with the target's name."""

from dataclasses import replace

from fxquant.graph.info import info_of
from fxquant.graph.module import Captured

_RUNTIMES = ("onnxruntime", "openvino", "executorch", "litert", "qnn", "tensorrt", "ascend")
"""The runtimes that there were. An old target of the user's may have the name of a later one."""


def upgrade(student: Captured) -> None:
    for graph in student.modules():
        if isinstance(graph, Captured):
            info = info_of(graph)
            if info.target and info.target.name in _RUNTIMES:
                info.target = replace(info.target, runtime=info.target.name)
