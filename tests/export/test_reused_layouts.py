"""A program that is traced with reused layouts must be the program that torch traces by itself."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxquant.export.onnx.decompositions import OnnxDecompositions
from fxquant.export.onnx.layouts import layout_of, reusing_layouts


class Traced(nn.Module):
    def __init__(self, function, context):
        super().__init__()
        self.function, self.context = function, context

    def forward(self, x):
        with self.context():
            return self.function(x)


def program(function, context=reusing_layouts):
    dynamic = ({0: torch.export.Dim.DYNAMIC},)
    return torch.export.export(Traced(function, context), (torch.rand(3, 4),), dynamic_shapes=dynamic, strict=False)


def steps(program):
    return [(node.target, str(layout_of(node.meta.get("val")))) for node in program.graph.nodes]


def reshaped_in_place(x):
    return [x.sin().unsqueeze_(0) for _ in range(3)]


def with_other_numbers(x):
    codes = x.long()
    return codes * 1, codes * 1.0, codes * True, x.sum(0), x.sum(0, keepdim=True), x.sum(0, dtype=torch.float64)


def with_other_strides(x):
    return x[:, :2].sin(), x[:, 2:].sin(), x[:, 2:].t(), x[:, :2].t(), x.t().contiguous().t().sin(), x.sin()


def sized_by_values(x):
    return [(x > limit).nonzero().sin() for limit in (0.2, 0.7)]


def with_constants(x):
    return [x[:, : int(torch.tensor(count) + 1)] for count in (1, 2)]


def with_lists_and_tuples(x):
    return [y for each in (x.sin(), x.cos()) for y in (*each.split(2, 1), *each.max(1), F.layer_norm(each, [4]))]


@pytest.mark.parametrize(
    "function",
    [reshaped_in_place, with_other_numbers, with_other_strides, sized_by_values, with_constants, with_lists_and_tuples],
)
def test_the_program_is_the_same(function):
    reused, x = program(function), torch.rand(5, 4)
    assert steps(reused) == steps(program(function, contextlib.nullcontext))
    torch.testing.assert_close(reused.module()(x), function(x))


def test_a_repeated_call_is_worked_out_once():
    calls = []

    @torch.library.custom_op("fxquant_tests::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    counted.register_fake(lambda x: calls.append(x.shape) or torch.empty_like(x))
    program(lambda x: counted(counted(counted(x))[:, :2]))
    assert [shape[1] for shape in calls] == [4, 2]


def test_idle_casts_and_slices_leave_no_nodes():
    def function(x):
        return x.to(torch.float32)[:, None, :, None], x.to(torch.float64)[1:, None]

    traced, x = program(function, OnnxDecompositions), torch.rand(5, 4)
    targets = [node.target for node in traced.graph.nodes]
    assert targets.count(torch.ops.aten.to.dtype) == targets.count(torch.ops.aten.slice.Tensor) == 1
    torch.testing.assert_close(traced.module()(x), function(x))
