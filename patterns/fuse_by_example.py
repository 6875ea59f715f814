"""Put one module in place of `silu(a) * b`, as for a fused kernel. The pattern is the function itself."""

import torch
import torch.nn.functional as F
from torch import nn

import fxquant as fq
from fxquant.patterns import like, rule
from fxquant.testing import check_pass, randomized


def swiglu(a, b):
    return F.silu(a) * b


class FusedSwiGLU(fq.Leaf):
    def forward(self, a, b):
        return swiglu(a, b)


@rule(like(swiglu))
def fuse_swiglu(a, b):
    return FusedSwiGLU()


class Mlp(nn.Module):
    def __init__(self, act, product):
        super().__init__()
        self.gate, self.up, self.act, self.product = nn.Linear(4, 6), nn.Linear(4, 6), act, product

    def forward(self, x):
        return self.product(self.up(x), self.act(self.gate(x)))


def test_it_keeps_outputs_in_every_spelling():
    models = randomized(Mlp, (4,), act=[F.silu, nn.SiLU()], product=[torch.mul, lambda a, b: b * a])
    check_pass(fuse_swiglu, models, max_examples=5)
