"""Low-rank factorization (Denton et al., 2014): split a layer into two thin ones, by a truncated SVD of its weights.

It changes what the model computes. `quantize(..., passes=[LowRank(0.5)])` wins most of that back.
"""

import copy
from collections import Counter

import torch
from torch import nn

import fxquant as fq
from fxquant.passes import Pass
from fxquant.patterns import Op
from fxquant.testing import check_pass, networks


class LowRank(Pass):
    """Each layer under `layers` keeps at most `share` of its weights. `name` becomes `name.0` and `name.1`."""

    exact = False

    def __init__(self, share=0.5, layers=("*",)):
        if not 0 < share <= 1:
            raise ValueError(f"share must be above 0 and at most 1, not {share}")
        self.share, self.layers = share, [layers] if isinstance(layers, str) else layers

    def edit(self, graph, prefix):
        found = [Op(graph, node, prefix) for node in graph.graph.nodes]
        uses = Counter(parameter for op in found if op.module is not None for parameter in op.module.parameters())
        uses.update(graph.get_member(op.node.target) for op in found if op.node.op == "get_attr")
        for op in found:
            is_plain = type(op.module) in (nn.Linear, nn.Conv1d, nn.Conv2d) and getattr(op.module, "groups", 1) == 1
            if (
                not is_plain
                or any(uses[x] > 1 for x in op.module.parameters())
                or not any(map(op.lies_under, self.layers))
            ):
                continue
            rows, columns = op.module.weight.flatten(1).shape
            if rank := int(self.share * rows * columns / (rows + columns)):
                graph.set_submodule(op.path, factors(op.module, rank))
                with graph.graph.inserting_before(op.node):
                    thin = graph.graph.call_module(f"{op.path}.0", tuple(op.operands))
                op.node.target, op.node.args, op.node.kwargs = f"{op.path}.1", (thin,), {}


@torch.no_grad()
def factors(layer, rank):
    """The first factor has the layer's kernel and stride, and the second only mixes channels."""
    weight = layer.weight
    left, values, right = torch.linalg.svd(weight.flatten(1).float(), full_matrices=False)
    first = copy.deepcopy(layer)
    first.weight.data = (values[:rank, None] * right[:rank]).reshape(rank, *weight.shape[1:]).to(weight)
    first.bias = None
    if isinstance(layer, nn.Linear):
        first.out_features, second = rank, nn.Linear(rank, len(weight))
    else:
        first.out_channels, second = rank, type(layer)(rank, len(weight), 1)
    second.weight.data = left[:, :rank].reshape(second.weight.shape).to(weight).contiguous()
    second.bias = layer.bias
    return nn.Sequential(first, second).eval()


def test_the_outputs_keep_their_shapes():
    check_pass(LowRank(1), networks(max_blocks=1), max_examples=5, idempotent=False)


def test_a_layer_of_low_rank_loses_nothing():
    model, x = nn.Sequential(nn.Conv2d(4, 12, 3, stride=2), nn.Conv2d(12, 12, 1)).eval(), torch.randn(2, 4, 7, 7)
    model[0].weight.data = (torch.randn(12, 3) @ torch.randn(3, 36)).view(12, 4, 3, 3) / 8
    split = LowRank(0.5, layers="0")(fq.capture(model, x))
    assert [x.shape[:2] for x in split.parameters() if x.dim() > 1] == [(4, 4), (12, 4), (12, 12)]
    torch.testing.assert_close(split(x), model(x), atol=1e-4, rtol=1e-4)
