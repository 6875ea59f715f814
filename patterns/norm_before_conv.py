"""Fold a BatchNorm into the conv after it."""

from torch import nn

from fxquant.patterns import Skip, batch_norm, conv, rule
from fxquant.testing import check_pass, randomized


@rule(batch_norm("bn") >> conv("c").where(lambda c: type(c.module) is nn.Conv2d and c.module.groups == 1))
def fold_norm_forward(bn, c):
    norm, layer = bn.module, c.module
    if norm is None or norm.running_var is None or norm.weight is None or layer.padding not in ((0, 0), "valid"):
        return Skip("it needs a frozen, affine norm and no padding, whose zeros the norm would not have shifted")
    gain = norm.weight / (norm.running_var + norm.eps).sqrt()
    shift = layer.weight.sum((2, 3)) @ (norm.bias - norm.running_mean * gain)
    layer.bias = nn.Parameter(shift if layer.bias is None else layer.bias + shift)
    layer.weight = nn.Parameter(layer.weight * gain[:, None, None])
    return layer


def test_it_keeps_outputs():
    models = randomized(lambda pad: nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 4, 3, 1, pad)), (3, 6, 6), pad=[0, 1])
    check_pass(fold_norm_forward, models, max_examples=10)
