import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, find, given, settings
from hypothesis.errors import InvalidArgument
from torch import nn

import fxquant as fq
from fxquant import patterns as p
from fxquant.passes import Normalize
from fxquant.patterns.ready import ReadyPattern
from fxquant.testing import assert_equivalent, check_pass, networks, transformers

x = p.value("x")
GAIN = nn.Parameter(torch.ones(1))
PATTERNS = [
    p.batch_norm >> p.conv.where(lambda conv: conv.module.groups > 1) >> p.optional(p.op(nn.Tanh)),
    p.add.of(x >> p.conv >> p.op(nn.ELU), x) | p.op("cumsum"),
    p.siblings(p.linear >> p.op(nn.Mish), at_least=3),
    p.repeat(p.op("flip") >> p.mul, at_least=2),
    p.like(lambda a, b: (a * 0.5).tanh() - b),
    p.like(lambda x: (F.leaky_relu(1 - x, 0.2)[:, :1] * GAIN).to(x.dtype).view(x.shape[0], -1)),
    p.conv >> p.linear,
    p.conv >> p.op(nn.Flatten) >> p.linear >> p.batch_norm,
    p.attention.of(x >> p.linear, x >> p.op(nn.Tanh), x),
    *(each for each in vars(p).values() if isinstance(each, ReadyPattern)),
]


@pytest.mark.parametrize("pattern", PATTERNS, ids=repr)
def test_a_planted_pattern_matches(pattern):
    sources = set()

    @settings(max_examples=3)
    @given(networks(containing=pattern, ranks=[2, 0]))
    def matches(net):
        sources.add(net.source)
        assert p.find_matches(Normalize()(fq.capture(net.model, net.inputs)), pattern)

    matches()
    assert len(sources) > 1


def test_a_wrong_rule_fails_on_its_planted_pattern():
    wrong = p.rule(p.op(nn.Softplus) >> p.op(nn.Tanh))(lambda: nn.Sigmoid())
    with pytest.raises(AssertionError, match="The graphs first differ"):
        check_pass(wrong, networks(containing=wrong, ranks=[0]), shrink=False)


def test_a_planted_layer_comes_with_options_and_hazards():
    sources = []

    @settings(max_examples=40)
    @given(networks(containing=p.conv, ranks=[2], max_blocks=1))
    def keep(net):
        sources.append(net.source)

    keep()
    for text in ("stride=2", "groups=", ", 3)", "weight.data[0] = 0.0", "(-x)"):
        assert any(text in source for source in sources), text


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        (p.op(nn.LSTM), r"cannot write `LSTM` with ranks=\[2, 0\]"),
        (p.like(nn.Sequential(nn.Conv3d(1, 1, 1))), "cannot write a conv"),
        (p.relu.where(lambda _: False), "matched in none"),
        (nn.ReLU, "must be a pattern or a rule"),
    ],
)
def test_a_pattern_that_cannot_be_planted_is_refused(pattern, cause):
    with pytest.raises(InvalidArgument, match=cause):
        networks(containing=pattern, ranks=[2, 0], max_blocks=1)


@settings(max_examples=settings().max_examples // 6)
@given(transformers())
def test_a_transformer_ignores_its_padding_and_is_captured(net):
    ((tokens, mask),) = net.batches(count=1, size=3)
    assert tokens.dtype == torch.int64 and not mask.all()
    assert torch.equal(tokens, net.batches(count=1, size=3)[0][0])
    outputs = [net.model(each, mask) for each in (tokens, tokens.where(mask, (tokens + 1) % 11))]
    first, second = (y[0] if isinstance(y, tuple) else y for y in outputs)
    torch.testing.assert_close(first[mask], second[mask])
    graph = Normalize()(fq.capture(net.model, net.inputs))
    assert not fq.opaque_modules(graph) and p.find_matches(graph, p.attention)
    assert_equivalent(net.model, graph, (tokens, mask))


def test_a_transformer_shrinks_to_the_parts_that_matter():
    search = settings(phases=[Phase.generate, Phase.shrink])
    net = find(transformers(), lambda net: "weight = self.embedding" in net.source, settings=search)
    assert [type(module) for module in net.model.children()] == [nn.Embedding, nn.Linear]


def test_bad_bounds_of_transformers_are_named():
    for options in ({"max_blocks": 0}, {"without": {"loops"}}):
        with pytest.raises(InvalidArgument, match=next(iter(options))):
            transformers(**options)


def sources_of(examples, count):
    sources = []

    @settings(max_examples=count, derandomize=True)
    @given(examples)
    def keep(net):
        sources.append(net.source)

    keep()
    return "".join(sources)


def test_planted_layers_are_not_all_square():
    assert "2 * " in sources_of(networks(containing=p.linear, ranks=[0], max_blocks=1), 10)


def test_layer_norms_come_in_the_forms_that_models_have():
    options = {"containing": p.op(nn.LayerNorm), "ranks": [2], "max_blocks": 1}
    planted = sources_of(networks(**options), 25)
    for text in ("bias=False", "elementwise_affine=False", "LayerNorm((", "F.layer_norm"):
        assert text in planted, text
    assert "F.layer_norm" not in sources_of(networks(**options, without={"functional"}), 25)
    assert any("LayerNorm" in line and "bias=False" in line for line in sources_of(transformers(), 20).splitlines())
