"""What a student knows of itself must survive a pass that builds a new GraphModule."""

from dataclasses import fields, replace

import torch
from torch import fx, nn

import fxquant as fq
from fxquant.graph.info import StudentInfo, info_of
from fxquant.passes import Pipeline

INHERITED = [each.name for each in fields(StudentInfo) if each.metadata.get("is_inherited")]


class FrozenNorm(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[0].eval()
        return self


def test_a_function_that_returns_a_new_graph_keeps_every_inherited_field():
    x = torch.randn(32, 4)
    student = fq.quantize(FrozenNorm(nn.BatchNorm1d(4), nn.Linear(4, 4)).eval(), x, x, trainable=True)
    info = info_of(student)
    info.repairs = [("1", "w8a8", "a reason")]
    info.scores = {"model": 0.9}
    info.ties, info.weight_signs = {"output": ":output#0"}, {"1.weight": "+-"}
    info.preprocessing, info.labels, info.yolo = {"in_file": False}, ["a"], {"task": "detect"}
    info.states, info.keeps_modules = {"input": 0}, True
    info.target = replace(info.target, name="not the default")
    unset = [name for name in INHERITED if getattr(info, name) == getattr(StudentInfo(), name)]
    assert INHERITED and not unset, "give these fields a value, or the test shows nothing of them"

    rebuilt = Pipeline(lambda given: fx.GraphModule(given, given.graph))(student)

    for name in INHERITED:
        assert repr(getattr(info_of(rebuilt), name)) == repr(getattr(info, name)), name
    assert rebuilt.example is not None and rebuilt.batch_axes == student.batch_axes
    assert not rebuilt.train().get_submodule("0").training
