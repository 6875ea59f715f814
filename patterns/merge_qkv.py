"""Merge the Linears that read one tensor, such as attention's Q, K and V, into one."""

import torch
import torch.nn.functional as F
from torch import nn

import fxquant as fq
from fxquant.patterns import Replace, linear, rule, siblings
from fxquant.testing import check_pass, randomized


class Merged(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.sizes = [layer.out_features for layer in layers]
        self.merged = nn.Linear(layers[0].in_features, sum(self.sizes), bias=False)
        self.merged.weight = nn.Parameter(torch.cat([layer.weight for layer in layers]))
        if any(layer.bias is not None for layer in layers):
            biases = [
                layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias for layer in layers
            ]
            self.merged.bias = nn.Parameter(torch.cat(biases))

    def forward(self, x):
        parts = self.merged(x).split(self.sizes, -1)
        return [parts[index].contiguous() for index in range(len(self.sizes))]  # The model may call `view` on them.


@rule(siblings(linear("layers").where(lambda found: found.module is not None)))
def merge_qkv(layers):
    return Replace(Merged([layer.module for layer in layers]), layers, inline=True)


class Attention(nn.Module):
    def __init__(self, value_width=8, key_bias=True):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(8, 8), nn.Linear(8, 8, bias=key_bias), nn.Linear(8, value_width)

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (2, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        return F.scaled_dot_product_attention(q, k, v)


def test_it_keeps_outputs():
    check_pass(merge_qkv, randomized(Attention, (5, 8), value_width=[8, 4], key_bias=[True, False]), max_examples=5)


def test_three_layers_become_one():
    model, x = Attention().eval(), torch.randn(16, 5, 8)
    assert len(fq.report(model, fq.quantize(model, x, x, rules=[merge_qkv]), x).layers) == 1
