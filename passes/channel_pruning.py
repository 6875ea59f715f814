"""Channel pruning (Li et al., 2017): drop the weakest channels between two layers, so that both become smaller.

It changes what the model computes. `quantize(..., passes=[PruneChannels(0.25)])` wins most of that back.
"""

from collections import Counter

import pytest
import torch
from torch import nn

import fxquant as fq
from fxquant.passes import Pass
from fxquant.patterns import Op
from fxquant.testing import check_pass, networks, randomized

BETWEEN = ("batch_norm", "relu", "relu6", "gelu", "silu", "tanh", "dropout")  # Each treats every channel on its own.
NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class PruneChannels(Pass):
    """Drops `share` of the channels that one layer hands only to the next, such as those inside a residual block."""

    exact = False

    def __init__(self, share=0.25):
        if not 0 <= share < 1:
            raise ValueError(f"share must be at least 0 and below 1, not {share}")
        self.share = share

    @torch.no_grad()
    def edit(self, graph, prefix):
        for first, *norms, second in list(chains(graph)):
            strengths = first.weight.abs().flatten(1).sum(1)
            kept = strengths.argsort(stable=True)[int(self.share * len(strengths)) :].sort().values
            for module in (first, *norms):
                keep(module, kept, axis=0, names=["weight", "bias", "running_mean", "running_var"])
            keep(second, kept, axis=1, names=["weight"])
            is_linear = isinstance(first, nn.Linear)
            setattr(first, "out_features" if is_linear else "out_channels", len(kept))
            setattr(second, "in_features" if is_linear else "in_channels", len(kept))
            for norm in norms:
                norm.num_features = len(kept)


def keep(module, kept, axis, names):
    for name in names:
        if (tensor := getattr(module, name, None)) is not None:
            tensor.data = tensor.index_select(axis, kept)


def chains(graph):
    """The modules of each chain: a layer, any norms, and the next layer. None of them may share its parameters."""
    found = [Op(graph, node) for node in graph.graph.nodes]
    uses = Counter(op.module for op in found)
    uses.update(parameter for op in found if op.module is not None for parameter in op.module.parameters())
    uses.update(graph.get_member(op.node.target) for op in found if op.node.op == "get_attr")
    for first in found:
        if type(first.module) not in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d):
            continue
        chain = [first]
        while len(chain[-1].node.users) == 1 and (chain[-1] is first or chain[-1].kind in BETWEEN):
            chain.append(first.at(*chain[-1].node.users))
        if len(chain) == 1 or type(chain[-1].module) is not type(first.module):
            continue
        norms = [op.module for op in chain if op.kind == "batch_norm"]
        norms_fit = len(first.shape) == first.module.weight.dim() and all(type(norm) in NORMS for norm in norms)
        modules = [first.module, *norms, chain[-1].module]
        are_free = all(uses[each] == 1 for module in modules for each in (module, *module.parameters()))
        if are_free and (norms_fit or not norms) and all(getattr(module, "groups", 1) == 1 for module in modules):
            yield modules


class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.branch = nn.Sequential(nn.Conv2d(4, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
        self.branch.append(nn.Conv2d(width, 4, 3, padding=1))

    def forward(self, x):
        return x + self.branch(x)


def test_the_outputs_keep_their_shapes():
    blocks = randomized(Block, (4, 5, 5), width=[4, 7]) | networks(max_blocks=1)
    check_pass(PruneChannels(0.3), blocks, max_examples=5, idempotent=False)


def test_channels_that_do_nothing_go_without_a_trace():
    model, x = Block().eval(), torch.randn(2, 4, 5, 5)
    for parameter in model.branch[0].parameters():
        parameter.data[[1, 6]] = 0
    pruned = PruneChannels(0.25)(fq.capture(model, x))
    assert pruned.branch[3].weight.shape == (4, 6, 3, 3)
    torch.testing.assert_close(pruned(x), model(x))
    with pytest.raises(ValueError, match="share"):
        PruneChannels(1)
