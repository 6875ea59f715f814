import torch
from torch import nn

import fxquant as fq
from fxquant.patterns import linear, rule
from fxquant.saving.format1.steps import _RewriteInTurn


def test_format_1_applies_rules_as_far_as_they_went_then():
    """Today's `Rewrite` would merge all four layers, and the file's weights would fit no longer."""
    merge = rule(linear("a") >> linear("b"))(lambda a, b: a.module)
    graph = fq.capture(nn.Sequential(*[nn.Linear(4, 4) for _ in range(4)]).eval(), torch.randn(2, 4))
    counts = [
        len(each([merge])(graph).graph.find_nodes(op="call_module")) for each in (_RewriteInTurn, fq.passes.Rewrite)
    ]
    assert counts == [2, 1]
