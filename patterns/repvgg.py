"""Merge RepVGG's branches (a 3x3 conv, a 1x1 conv and the identity, each with its BatchNorm) into one conv."""

import torch
import torch.nn.functional as F
from timm.models.byobnet import RepVggBlock
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

import fxquant as fq
from fxquant.patterns import Skip, add, batch_norm, conv, rule, value
from fxquant.testing import check_pass, randomized


def branch(name, size):
    def fits(found):
        layer = found.module
        is_plain = type(layer) is nn.Conv2d and layer.dilation == (1, 1) and layer.padding_mode == "zeros"
        return is_plain and layer.kernel_size == (size, size) and layer.padding == (size // 2, size // 2)

    return conv(name).where(fits).of(value("x")) >> batch_norm(f"{name}_norm")


both = add.of(branch("wide", 3), branch("narrow", 1))


@rule(add.of(both, batch_norm("skip_norm").of(value("x"))) | both)
def merge_branches(x, wide, wide_norm, narrow, narrow_norm, skip_norm):
    if (wide.module.stride, wide.module.groups) != (narrow.module.stride, narrow.module.groups):
        return Skip("its branches differ in stride or groups")
    merged = fuse_conv_bn_eval(wide.module, wide_norm.module)
    pointwise = [(narrow.module, narrow_norm.module)]
    if skip_norm:
        identity = nn.Conv2d(merged.in_channels, merged.out_channels, 1, groups=merged.groups, bias=False).eval()
        nn.init.dirac_(identity.to(merged.weight).weight, merged.groups)
        pointwise.append((identity, skip_norm.module))
    with torch.no_grad():
        for layer, norm in pointwise:
            fused = fuse_conv_bn_eval(layer, norm)
            merged.weight += F.pad(fused.weight, [1] * 4)
            merged.bias += fused.bias
    return merged


def test_it_keeps_outputs():
    blocks = randomized(RepVggBlock, (4, 6, 6), in_chs=[4], out_chs=[4, 8], stride=[1, 2], group_size=[None, 2])
    check_pass(merge_branches, blocks, max_examples=10)


def test_a_block_becomes_one_layer():
    block, x = RepVggBlock(4, 4).eval(), torch.randn(16, 4, 6, 6)
    report = fq.report(block, fq.quantize(block, x, x, rules=[merge_branches]), x)
    assert [row.group for row in report.layers] == ["conv+relu"]
