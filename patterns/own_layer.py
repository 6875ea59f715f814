"""Make a layer type of your own quantizable, by saying which torch layer computes the same."""

import torch
from torch import nn

import fxquant as fq
from fxquant.patterns import op, rule
from fxquant.testing import check_pass, randomized


class ChannelMixer(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(inputs, outputs))

    def forward(self, x):
        return torch.einsum("bit,io->bot", x, self.matrix)


@rule(op(ChannelMixer)("mixer"))
def mixer_as_conv(mixer):
    layer = nn.Conv1d(*mixer.module.matrix.shape, kernel_size=1, bias=False)
    layer.weight = nn.Parameter(mixer.module.matrix.T[:, :, None].contiguous())
    return layer


def test_it_keeps_outputs():
    models = randomized(lambda outputs: nn.Sequential(ChannelMixer(3, outputs)), (3, 5), outputs=[1, 4])
    check_pass(mixer_as_conv, models, max_examples=5)


def test_it_joins_a_group_with_the_norm_after_it():
    model, x = nn.Sequential(ChannelMixer(3, 4), nn.BatchNorm1d(4), nn.ReLU()).eval(), torch.randn(16, 3, 5)
    report = fq.report(model, fq.quantize(model, x, x, rules=[mixer_as_conv]), x)
    assert [row.group for row in report.layers] == ["conv+batch_norm+relu"]
