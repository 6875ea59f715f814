"""Decomposing node by node must give the file that torch's second trace of the whole program gives."""

from collections import Counter

import onnx_ir as ir
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from helpers import Net
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from fxquant.export.messages import quiet
from fxquant.export.onnx.finishing import deduplicate
from fxquant.export.onnx.node_decomposition import decompose_nodes, decomposing_by_node
from fxquant.export.onnx.optimizer import optimize
from fxquant.internals.torch import reusing_onnx_registry

# Each step takes a tensor [batch, 4, 6] and gives another.
STEPS = {
    "view": lambda x: x.flatten(1).unflatten(1, (4, 6)),
    "copy": lambda x: x.transpose(1, 2).reshape(x.shape),
    "repeated heads": lambda x: x[:, :2, None].expand(-1, 2, 2, 6).reshape(x.shape),
    "casts": lambda x: x.double().to(torch.float32).float().type_as(x).contiguous(),
    "one tensor twice": lambda x: x.float().expand_as(x) + x.reshape_as(x.float()),
    "several results": lambda x: torch.cat(x.chunk(2, 2)[::-1], 2),
    "dropout": lambda x: F.dropout(x, 0.5, training=False),
    "promotion": lambda x: x**2 * (x > 0) + torch.tensor(1),
    "no translation": lambda x: F.softshrink(x, 0.25) + F.softshrink(x, 0.5),
    "pool": lambda x: x * F.adaptive_avg_pool2d(x[:, None], 1)[:, 0],
    "size": lambda x: x + x.flatten(0, 1).size(0),
}


def program_of(function):
    dynamic = ({0: torch.export.Dim.DYNAMIC},)
    model = nn.Sequential(Net(lambda _, x: function(x)))
    return torch.export.export(model, (torch.randn(3, 4, 6),), dynamic_shapes=dynamic)


def operators_and_result(program, x):
    model = torch.onnx.export(program, input_names=["x"], optimize=False, verbose=False).model
    optimize(model)
    deduplicate(model)
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    return Counter(node.op_type for node in model.graph), torch.tensor(session.run(None, {"x": x.numpy()})[0])


@settings(max_examples=3)
@given(st.lists(st.sampled_from(list(STEPS)), min_size=2, max_size=5))
@example(list(STEPS))
def test_the_file_is_the_one_that_torch_would_write(names):
    def function(x):
        for name in names:
            x = STEPS[name](x)
        return x.reshape(-1, 24)

    x = torch.randn(5, 4, 6)
    with quiet(), reusing_onnx_registry():
        expected_operators, expected = operators_and_result(program_of(function), x)
        program = program_of(function)
        with decomposing_by_node(program):
            operators, result = operators_and_result(program, x)
    assert not program.graph.find_nodes(op="call_function", target=torch.ops.aten.reshape.default)
    assert operators == expected_operators
    assert torch.equal(result, expected)


def through_a_view(x):
    y = x.clone()
    y.reshape(-1, 24)[:, :3] += 1
    return y


@pytest.mark.parametrize("function", [through_a_view, lambda x: x[x > 0].reshape(-1, 1)])
def test_writes_and_sizes_that_depend_on_values_are_left_to_torch(function):
    program = program_of(function)
    before = str(program.graph)
    assert not decompose_nodes(program, {})
    assert str(program.graph) == before
