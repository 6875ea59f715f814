import pytest
import torch
import torch.nn.functional as F
from helpers import Net, count
from torch import nn

import fxquant as fq
from fxquant import patterns as p
from fxquant.passes import Rewrite
from fxquant.testing import assert_equivalent

X = torch.linspace(0.1, 1, 32).view(2, 4, 4)
SAME = [
    (lambda x: F.silu(x) * x, lambda x: torch.mul(x, nn.functional.silu(x))),
    (lambda x: nn.Softmax(-1)(x), lambda x: x.softmax(2)),
    (lambda x: torch.rsqrt(x**2 + 1), lambda x: (1.0 + x.pow(2)).rsqrt()),
    (lambda x: x.mean(-1, True), lambda x: torch.mean(x, dim=(2,), keepdim=True)),
    (lambda x: nn.Flatten()(x), lambda x: torch.flatten(x, 1)),
    (lambda x: x.view(x.size(0), -1), lambda x: torch.reshape(x, (x.shape[0], -1))),
    (lambda x: x @ x.transpose(-1, -2), lambda x: torch.bmm(x, torch.transpose(x, 1, 2))),
    (lambda x: nn.MaxPool2d(2)(x), lambda x: F.max_pool2d(x, (2, 2))),
    (lambda x: torch.cat([x, -x], 1)[:, :3], lambda x: torch.concat((x, x.neg()), dim=-2)[:, :3]),
    (lambda x: nn.GELU("tanh")(x), lambda x: F.gelu(x, approximate="tanh")),
]
DIFFERENT = [
    (lambda x: x.softmax(-1), lambda x: x.softmax(1)),
    (lambda x: x - 1, lambda x: 1 - x),
    (lambda x: x + 1e-5, lambda x: x + 1e-6),
    (lambda x: x * x, lambda x: x * x.exp()),
    (lambda a, b: a * b, lambda x: x * 2),
    (lambda a, b: a + b, lambda x: torch.add(x, x, alpha=2)),
    (lambda x: nn.LeakyReLU(0.2)(x), lambda x: F.leaky_relu(x)),
    (lambda x: F.gelu(x), lambda x: F.gelu(x, approximate="tanh")),
    (lambda x: x.squeeze(1), lambda x: x.unsqueeze(1)),
    (lambda x: x * torch.tensor(2.0), lambda x: x * torch.tensor(3.0)),
]


def matches(example, function):
    return p.find_matches(fq.capture(Net(lambda self, x: function(x)), X), p.like(example))


@pytest.mark.parametrize(("example", "function"), SAME)
def test_another_spelling_matches(example, function):
    (match,) = matches(example, function)
    assert match["x"].kind == "placeholder"


@pytest.mark.parametrize(("example", "function"), DIFFERENT)
def test_another_computation_does_not(example, function):
    assert not matches(example, function)


def test_layers_match_whatever_their_names_and_sizes():
    example = Net(lambda s, x: s.fc(x).relu() * s.gain, fc=nn.Linear(1, 1), gain=nn.Parameter(torch.ones(1))).train()
    members = {"body": nn.Sequential(nn.Linear(4, 6), nn.Identity(), nn.ReLU()), "g": nn.Parameter(torch.ones(6))}
    graph = fq.capture(Net(lambda s, x: s.g * s.body(x), **members), X)
    seen = []
    pattern = p.like(lambda x: example(x))
    assert len(p.find_matches(graph, pattern)) == 1 and example.training

    class Example(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(1, 1)

        def forward(self, x):
            return self.fc(x).relu()

    p.find_matches(graph, p.rule(p.like(Example()))(lambda x, fc: seen.append(fc.name)))
    assert seen == ["body.0"] and len(p.find_matches(graph, p.like(nn.Linear(1, 1)))) == 1


def test_a_replacement_is_called_as_the_example_is():
    class Fused(fq.Leaf):
        def forward(self, a, b):
            return a - b.relu()

    fuse = p.rule(p.like(lambda a, b: a - b.relu()))(lambda a, b: Fused())
    model = Net(lambda self, x: (y := x.exp() - x.relu()) - y.relu())
    result = Rewrite(fuse)(fq.capture(model, X))
    assert count(result, Fused) == 2
    assert_equivalent(model, result, X)


def test_a_miss_is_explained():
    graph = fq.capture(Net(lambda self, x: x.softmax(1).exp()), X)
    assert "other arguments than the example's `softmax`" in p.why_unmatched(
        graph, p.like(lambda x: x.softmax(2).exp())
    )


BAD = {
    "instance of a module": nn.ReLU,
    "cannot trace": lambda x: x if x.sum() > 0 else -x,
    "computes one tensor": lambda x: (-x, x.exp()),
    r"values of \['b'\]": lambda a, b: -a,
    r"\*args": lambda *xs: -xs[0],
    "writes in place": lambda x: (x.relu_(), -x)[1],
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_example_is_refused(message):
    with pytest.raises(fq.ConfigError, match=message):
        p.like(BAD[message])


def test_an_example_may_unpack_a_tuple_and_cast():
    def glu(x):
        a, b = x.to(torch.float32).chunk(2, -1)
        return (a * b.sigmoid()).to(x.dtype)

    model = Net(lambda self, x: glu(self.fc(x)), fc=nn.Linear(4, 4))
    result = Rewrite(p.rule(p.like(glu))(lambda x: nn.GLU()))(fq.capture(model, X))
    assert count(result, nn.GLU) == 1
    assert_equivalent(model, result, X)


@pytest.mark.parametrize(
    ("example", "function", "count"),
    [
        (lambda x: x / x.size(-1) ** 0.5, lambda x: x / x.shape[2] ** 0.5, 1),
        (lambda x: x / x.size(-1) ** 0.5, lambda x: x / 2.0, 0),
        (lambda x: x / x.size(-1) ** 0.5, lambda x: x / x.size(-1) ** 2, 0),
        (lambda x: x.sum(1) / x.size(1), lambda x: x.sum(1) / x.size(2), 0),
        (lambda x: x.flatten().view(x.shape), lambda x: x.flatten().view(x.size()), 1),
        (lambda x: x.flatten().view(x.shape), lambda x: x.flatten().view(4, 4, 2), 0),
        (lambda x: x[:, 1] * 2, lambda x: x[:, True] * 2, 0),
        (lambda x: (x > 0) * 1, lambda x: (x > 0) * 1.0, 0),
        (lambda x: x * 2, lambda x: x * 2.0, 1),
    ],
)
def test_sizes_and_numbers_match_only_what_computes_the_same_at_any_size(example, function, count):
    graph = fq.capture(Net(lambda _, x: function(x)), torch.randn(2, 4, 4))
    assert len(fq.patterns.find_matches(graph, fq.patterns.like(example))) == count


def test_a_layer_whose_weight_is_an_argument_must_have_the_same_bias_and_settings():
    def matches(example, function):
        model = Net(lambda _, x: function(x, x.exp()[:, :, :1], x[:, 0, 0]))
        return len(p.find_matches(fq.capture(model, X), p.like(example)))

    assert matches(lambda x, w: F.conv1d(x, w), lambda x, w, b: F.conv1d(x, w, None, (1,)))
    assert not matches(lambda x, w: F.conv1d(x, w), lambda x, w, b: F.conv1d(x, w, stride=2))
    assert not matches(lambda x, w: F.conv1d(x, w), lambda x, w, b: F.conv1d(x, w, b))


def test_a_size_is_compared_at_every_match_of_a_graph_without_an_example():
    graph = torch.fx.symbolic_trace(lambda x: (x / x.sum(), x / x.size(0), x / x.exp()))
    assert len(p.find_matches(graph, p.like(lambda x: x / x.size(0)))) == 1


def test_a_parameter_of_the_example_matches_only_a_constant():
    gain = nn.Parameter(torch.ones(4))
    graph = fq.capture(Net(lambda self, x: x.exp() * self.gain + x.exp() * x, gain=gain), X)
    assert len(p.find_matches(graph, p.like(lambda x: x.exp() * gain))) == 1
