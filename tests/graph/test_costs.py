"""How often the model runs, and how work grows with depth. Calls are counted, since times depend on the machine."""

import cProfile

import pytest
import torch
from torch import nn

import fxquant as fq
from fxquant.export import ExportJob
from fxquant.export.onnx.macro_ops import MacroOps
from fxquant.export.onnx.primitives import QuantizeDequantize
from fxquant.passes import Distill, Equalize, Normalize, Pass, Repair


@pytest.fixture
def batches_run():
    """The batch size of each call of a Linear, in any copy of a model."""
    sizes = []

    def note(module, inputs):
        if isinstance(module, nn.Linear):
            sizes.append(len(inputs[0]))

    with nn.modules.module.register_module_forward_pre_hook(note):
        yield sizes


def test_capture_runs_each_probe_once_in_python_and_once_as_a_graph(batches_run):
    fq.capture(nn.Sequential(nn.Linear(4, 4)), torch.randn(2, 4))
    assert (batches_run.count(1), batches_run.count(5)) == (2, 2)


class Tending(Pass, tends_shapes=True):
    def edit(self, graph, prefix):
        pass


class Heir(Tending):
    pass


@pytest.mark.parametrize(("step", "runs"), [(Tending(), 0), (Heir(), 1), (Normalize(), 0)])
def test_the_model_runs_after_a_pass_unless_its_own_class_tends_the_shapes(step, runs, batches_run):
    graph = fq.capture(nn.Sequential(nn.Linear(4, 4)), torch.randn(2, 4))
    batches_run.clear()
    step(graph)
    assert len(batches_run) == runs


def calls_at_depth(depth, path):
    x = torch.randn(2, 4)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth)))
    student = fq.recipe([x]).without(Equalize, Distill, Repair)(fq.capture(model, x))
    jobs = [
        lambda: fq.save(student, path),
        lambda: fq.load(model, x, path),
        lambda: MacroOps(ExportJob(student, x).lowered(QuantizeDequantize())),
    ]
    counts = []
    for job in jobs:
        profile = cProfile.Profile()
        profile.runcall(job)
        counts.append(sum(entry.callcount for entry in profile.getstats()))
    return torch.tensor(counts)


def test_each_further_layer_adds_as_much_work_as_the_last(tmp_path):
    _, shallow, middle, deep = (calls_at_depth(depth, tmp_path / "student.safetensors") for depth in (1, 2, 10, 18))
    assert (deep - middle < 1.02 * (middle - shallow)).all()
