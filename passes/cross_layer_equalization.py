"""Cross-layer equalization (Nagel et al., 2019): balance the weight ranges on both sides of a ReLU, with no data."""

from collections import Counter

import torch
from torch import nn

import fxquant as fq
from fxquant.passes import Pass
from fxquant.patterns import Op
from fxquant.testing import check_pass, networks, randomized


def only_reader(op):
    return op.at(next(iter(op.node.users))) if len(op.node.users) == 1 else None


class CrossLayerEqualization(Pass):
    """For a normalized graph with its BatchNorms folded."""

    def edit(self, graph, prefix):
        found = [Op(graph, node) for node in graph.graph.nodes]
        convs = [op for op in found if type(op.module) is nn.Conv2d]
        uses = Counter(parameter for op in convs for parameter in op.module.parameters())
        free = {op.node for op in convs if all(uses[parameter] == 1 for parameter in op.module.parameters())}
        pairs = [
            (first.module, second.module)
            for first in convs
            if (act := only_reader(first)) and act.kind == "relu" and (second := only_reader(act))
            if {first.node, second.node} <= free
        ]
        for _ in range(1000):  # each pair unsettles its neighbours
            if max((balance(*pair) for pair in pairs), default=0) < 1e-6:
                break


@torch.no_grad()
def balance(first, second):
    """Returns how far the factors were from one."""
    reading = second.weight.unflatten(0, (second.groups, -1))
    ours, theirs = first.weight.abs().amax((1, 2, 3)), reading.abs().amax((1, 3, 4)).flatten()
    factors = torch.where(ours * theirs > 0, (ours / theirs).sqrt(), 1)
    first.weight /= factors[:, None, None, None]
    if first.bias is not None:
        first.bias /= factors
    reading *= factors.view(second.groups, 1, -1, 1, 1)
    return float(factors.log().abs().max())


def chain(groups):
    return nn.Sequential(
        nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 3, groups=groups), nn.ReLU(), nn.Conv2d(4, 2, 1)
    )


def test_it_keeps_outputs():
    check_pass(
        CrossLayerEqualization(), randomized(chain, (3, 5, 5), groups=[1, 2, 4]) | networks(ranks=[2]), max_examples=15
    )


def test_the_ranges_meet():
    graph = CrossLayerEqualization()(fq.fold_batchnorm(chain(1).eval(), torch.randn(1, 3, 5, 5)))
    first, second = (graph.get_submodule(name).weight.abs() for name in "02")
    torch.testing.assert_close(first.amax((1, 2, 3)), second.amax((0, 2, 3)))
