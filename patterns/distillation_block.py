"""Distill each depthwise conv together with the pointwise conv after it, which can make up for its errors."""

import torch
from torch import nn

import fxquant as fq
from fxquant.nn import ActivationQuantizer, QuantLayer
from fxquant.patterns import activation, find_matches, op, optional
from fxquant.testing import assert_equivalent

# Blocks are matched on the student, where quantizers stand between the layers.
depthwise = op(QuantLayer).where(lambda layer: layer.module.groups == layer.module.in_channels > 1)
pointwise = op(QuantLayer).where(lambda layer: set(layer.module.kernel_size) == {1})
separable = depthwise("first") >> optional(activation) >> op(ActivationQuantizer) >> pointwise("second")


def test_the_pair_is_trained_as_one_block():
    layers = [nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=8), nn.ReLU(), nn.Conv2d(8, 5, 1), nn.Conv2d(5, 2, 3)]
    model, x, channels = nn.Sequential(*layers).eval(), torch.randn(32, 3, 10, 10), set()
    student = fq.quantize(model, x, x, "w3a8")
    assert [(match["first"].name, match["second"].name) for match in find_matches(student, separable)] == [("1", "3")]

    def loss(ours, theirs):
        channels.add(ours.shape[1])
        return nn.functional.mse_loss(ours, theirs)

    student = fq.distill(model, student, x, blocks=[separable], loss=loss, steps=5)
    assert channels == {8, 5, 2}  # the block ends after the pointwise conv
    with fq.quantizers_off(student):
        assert_equivalent(model, student, x)
