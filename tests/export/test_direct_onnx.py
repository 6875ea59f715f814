"""A graph that is written without the exporter must be the graph that the exporter writes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Net
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import fxquant as fq
from fxquant.export import ExportJob
from fxquant.export.onnx.decompositions import OnnxDecompositions
from fxquant.export.onnx.direct import direct_model
from fxquant.export.onnx.exporter import exported_model
from fxquant.export.onnx.macro_ops import MacroOps
from fxquant.export.onnx.primitives import QuantizeDequantize

CHANNELS = torch.tensor([0.5, 2.0, 3.0, 4.0]).view(4, 1, 1)
# Each step takes pictures of four channels and gives others.
STEPS = {
    "activations": lambda x: F.relu(x) + torch.sigmoid(x) * F.hardsigmoid(x) + F.hardswish(x) * F.silu(x).relu(),
    "clips": lambda x: F.relu6(x) + F.hardtanh(x, -2.0, 3.0) + x.clamp(-1, 2) + torch.clamp(x, max=0.5) * x.clamp(0.5),
    "by channel": lambda x: (CHANNELS * x + CHANNELS.reciprocal()).clamp(-CHANNELS, CHANNELS) * 0.25,
    "max pool": lambda x: F.max_pool2d(F.max_pool2d(x, (3, 1), 1, (1, 0), (1, 2)), 2, padding=1),
    "average pool": lambda x: F.avg_pool2d(F.avg_pool2d(x, 2, padding=1), (1, 3), (2, 1), (0, 1), False, False),
    "gates": lambda x: x * x.mean((2, 3), keepdim=True) + F.adaptive_avg_pool2d(x, 1) * x.mean(1, True),
    "concat": lambda x: torch.cat([x, F.dropout(x.sigmoid(), training=False)], -1),
}


def written_both_ways(student, x, *, traces=True, **options):
    job = ExportJob(student, x, **options)
    lowered = job.stateless(QuantizeDequantize())
    with MacroOps(lowered).active():
        direct = direct_model(job, lowered, OnnxDecompositions)
        return direct, exported_model(job, lowered, OnnxDecompositions) if traces else None


def description(model):
    """What each output is computed from, with every attribute, constant and shape, but without inner names."""
    numbers = {}

    def number(value):
        shape = [size if isinstance(size, int) else None for size in value.shape]
        if value.const_value is not None:
            source = value.const_value.numpy().tolist()
        elif node := value.producer():
            attributes = {name: np.ravel(attribute.value).tolist() for name, attribute in node.attributes.items()}
            source = (
                node.domain,
                node.op_type,
                attributes,
                {place: known(x) for place, x in enumerate(node.inputs) if x},
            )
        else:
            source = value.name
        rows.append((value.dtype, shape, source))
        return len(rows)

    def known(value):
        key = value if value.const_value is None else object()
        if key not in numbers:
            numbers[key] = number(value)
        return numbers[key]

    rows = []
    return [(value.name, known(value)) for value in model.graph.outputs], rows, model.ir_version, model.opset_imports


@settings(max_examples=3)
@given(st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=3), st.booleans())
@example(list(STEPS), True)
@example(["concat"], False)
def test_the_graph_is_the_one_that_the_exporter_writes(names, free_batch):
    def forward(self, x):
        x = self.conv(x)
        for name in names:
            x = STEPS[name](x)
        return {"logits": self.linear(F.adaptive_avg_pool2d(x, (1, 1)).flatten(1)), "rows": x.mean(-1)}

    x = torch.randn(2, 3, 9, 8)
    model = Net(forward, conv=nn.Conv2d(3, 4, 1), linear=nn.Linear(4, 2))
    student = fq.quantize(model, x, [x], solver="nearest", min_snr_db=None)
    direct, exported = written_both_ways(student, x, free_batch=free_batch)
    assert description(direct) == description(exported)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.size(0),
        lambda x: x + x.mean(0),
        lambda x: torch.cat([x, x]),
        lambda x: x.flatten(0, 1),
        lambda x: x.mean((2, 3)) + torch.ones(1, 1, 4),
        lambda x: x + torch.randn(4),
        lambda x: x + CHANNELS.char().float(),
        lambda x: x + torch.onnx.ops.symbolic("Neg", [CHANNELS], dtype=torch.float32, shape=[4, 1, 1]),
        lambda x: torch.add(x, x, alpha=2),
        lambda x: F.relu(x + 2, inplace=True),
        lambda x: F.avg_pool2d(x, 3, ceil_mode=True),
        lambda x: (x.relu(),) * 2,
    ],
)
def test_any_other_graph_is_left_to_the_exporter(function):
    x = torch.randn(2, 4, 4, 4)
    assert written_both_ways(fq.capture(Net(lambda _, x: function(x)), x), x, traces=False)[0] is None


def test_only_the_batch_may_be_dynamic():
    x = torch.randn(2, 4, 4, 4)
    graph = fq.capture(Net(lambda _, x: F.adaptive_avg_pool2d(x, 1)), x)
    assert written_both_ways(graph, x, traces=False)[0]
    assert not written_both_ways(graph, x, traces=False, free_dims={"x": {2: "height"}})[0]
