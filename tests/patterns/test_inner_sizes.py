"""A group may be replaced although other nodes read the sizes of its inner values, if those sizes survive."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Net, conv, count
from torch import nn

import fxquant as fq
from fxquant import patterns as p
from fxquant.passes import Rewrite
from fxquant.testing import assert_equivalent

X, LARGER = (torch.linspace(-1, 1, 6 * size**2).view(2, 3, size, size) for size in (4, 8))


class Fused(fq.Leaf):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x):
        return self.function(self.layer(x))


def fused(model, last, function):
    fuse = p.rule(p.conv("c") >> last)(lambda c: Fused(c.module, function))
    return Rewrite(fuse, warn=False)(fq.capture(model.eval(), X))


def pool(y):
    return F.adaptive_avg_pool2d(y, 4)


def pool_and_resize(self, x):
    y = self.conv(x)
    return F.interpolate(pool(y), y.shape[2:])


def test_a_size_that_the_result_has_only_by_chance_is_read_from_the_input():
    model = Net(pool_and_resize, conv=conv(3, 3))
    result = fused(model, p.op(F.adaptive_avg_pool2d), pool)
    assert count(result, Fused) == 1
    assert_equivalent(model, result, LARGER)


def test_a_size_that_nothing_else_has_declines_the_match():
    model = Net(pool_and_resize, conv=nn.Conv2d(3, 3, 1, stride=2, padding=2))
    result = fused(model, p.op(F.adaptive_avg_pool2d), pool)
    assert "that no input or result of the group has" in fq.refusals(result)[0][1]
    assert_equivalent(model, result, LARGER)


def test_a_size_that_only_the_group_needs_goes_with_it():
    def forward(self, x):
        y = self.conv(x)
        return y.reshape(x.size(0), y.size(2) * y.size(3) * 3)

    model = Net(forward, conv=nn.Conv2d(3, 3, 2, stride=2))
    result = fused(model, p.op("reshape"), nn.Flatten())
    assert count(result, Fused) == 1
    assert_equivalent(model, result, LARGER)


def test_a_guard_on_an_inner_size_survives():
    def forward(self, x):
        y = self.conv(x)
        return F.pad(y, (0, 2 if y.size(3) % 2 else 1))

    model = Net(forward, conv=conv(3, 3))
    result = fused(model, p.op(F.pad), nn.ZeroPad2d((0, 1, 0, 0)))
    assert count(result, Fused) == 1
    assert_equivalent(model, result, LARGER)
    with pytest.raises(fq.GuardError):
        result(torch.ones(2, 3, 5, 5))
