"""SmoothQuant (Xiao et al., 2023): move a norm's outlier channels into the weights of the Linears that read it."""

from collections import Counter

import torch
from torch import nn

import fxquant as fq
from fxquant.passes import Pass
from fxquant.patterns import Op
from fxquant.testing import check_pass, randomized


class SmoothQuant(Pass):
    """`strength` is the paper's alpha: at 0 the weights end up even, and at 1 the activations do."""

    def __init__(self, data, strength=0.5):
        self.data, self.strength = data, strength

    def apply(self, model):
        sites = [site for prefix, graph in fq.graph.regions(model) for site in norms_with_linears(graph, prefix)]
        peaks = {norm: [] for norm, _ in sites}
        fq.observe(model, self.data, {norm: lambda y, seen=seen: seen.append(peak(y)) for norm, seen in peaks.items()})
        for norm, linears in sites:
            if peaks[norm]:  # The data may never take the branch that holds this norm.
                self.smooth(norm.module, linears, peak(torch.stack(peaks[norm])))
        return model

    @torch.no_grad()
    def smooth(self, norm, linears, activations):
        weights = peak(torch.cat([linear.weight for linear in linears]))
        factors = activations**self.strength / weights ** (1 - self.strength)
        factors = factors.where(activations * weights > 0, 1)
        for parameter in norm.parameters():
            parameter /= factors
        for linear in linears:
            linear.weight *= factors


def peak(x):
    """The largest magnitude of each channel, which lie on the last axis."""
    return x.abs().reshape(-1, x.shape[-1]).amax(0)


def norms_with_linears(graph, prefix):
    """Each norm that only Linears read, with those Linears. None of them may share its parameters."""
    found = [Op(graph, node, prefix) for node in graph.graph.nodes]
    uses = Counter(parameter for op in found if op.module is not None for parameter in op.module.parameters())
    uses.update(graph.get_member(op.node.target) for op in found if op.node.op == "get_attr")
    for norm in found:
        if type(norm.module) not in (nn.LayerNorm, nn.RMSNorm) or norm.module.weight is None:
            continue
        readers = [norm.at(user).module for user in norm.node.users]
        if norm.module.weight.dim() != 1 or {type(reader) for reader in readers} != {nn.Linear}:
            continue
        if all(uses[parameter] == 1 for module in (norm.module, *readers) for parameter in module.parameters()):
            yield norm, readers


class Block(nn.Module):
    def __init__(self, norm=nn.LayerNorm, adds_norm=False):
        super().__init__()
        self.norm, self.gate, self.up = norm(16), nn.Linear(16, 16), nn.Linear(16, 16)
        self.adds_norm = adds_norm

    def forward(self, x):
        y = self.norm(x)
        return self.gate(y).sigmoid() * self.up(y) + (y if self.adds_norm else x)


def test_it_keeps_outputs():
    blocks = randomized(Block, (5, 16), norm=[nn.LayerNorm, nn.RMSNorm], adds_norm=[False, True])
    check_pass(SmoothQuant([torch.randn(4, 5, 16)]), blocks, max_examples=8)


def test_activations_and_weights_share_an_outlier():
    model, data = Block().eval(), [torch.randn(4, 5, 16) for _ in range(2)]
    model.norm.weight.data[3] = 100
    graph = SmoothQuant(data)(fq.capture(model, data[0]))
    weights = torch.cat([graph.gate.weight, graph.up.weight])
    torch.testing.assert_close(peak(graph.norm(torch.cat(data))), peak(weights))
