"""The shares of generated networks that hold a group or a hazard. They vary with the release of Hypothesis."""

import re

import pytest
from hypothesis import given, settings
from torch import fx

from fxquant import patterns as p
from fxquant.testing import networks, transformers

REAL_OPS = {
    "products": r"\w \* \w",
    "layer_norms": "LayerNorm",
    "reshapes": r"\.reshape",
    "embeddings": "Embedding",
}
HAZARDS = {
    "shared_modules": r"\(-\w",
    "in_place": r"inplace=True|relu_\(|\+=",
    "transposed": "ConvTranspose",
    "odd_gammas": r"norm\d+\.weight\.data\[0\]",
    "padding_modes": "padding_mode",
    "functional": r"F\.(conv|linear|batch_norm)",
    "second_readers": r"return \w+,",
    "outliers": r"\*= 16",
    "dead_channels": r"layer\d+\.weight\.data\[0\]",
}


def draw(count, strategy):
    drawn = []

    @settings(max_examples=count, derandomize=True)
    @given(strategy)
    def keep(net):
        drawn.append(net)

    keep()
    return drawn


@pytest.fixture(scope="module")
def drawn():
    return draw(300, networks())


def share(verdicts):
    verdicts = [bool(verdict) for verdict in verdicts]
    return sum(verdicts) / len(verdicts)


def test_most_networks_hold_the_usual_groups(drawn):
    graphs = [fx.symbolic_trace(net.model) for net in drawn[:120]]
    with_norm, without_norm = p.conv >> p.batch_norm >> p.relu, p.conv >> p.relu >> p.conv
    assert share(p.find_matches(graph, with_norm) for graph in graphs) > 0.2
    assert share(p.find_matches(graph, without_norm) for graph in graphs) > 0.2
    either = p.layer >> p.relu >> p.layer | p.layer >> p.batch_norm >> p.relu
    assert share(p.find_matches(graph, either) for graph in graphs) > 0.5


def test_networks_are_no_near_copies_of_each_other(drawn):
    beginnings = {tuple(re.findall(r"nn\.\w+\(\d.*", net.source)[:2]) for net in drawn[:100]}
    assert len(beginnings) > 80


def test_most_transformers_have_all_the_usual_parts():
    drawn = draw(60, transformers())
    assert share(net.source.count("nn.Linear") >= 4 and re.search("Norm|rsqrt", net.source) for net in drawn) > 0.7


def test_some_networks_hold_each_op_and_each_hazard(drawn):
    for name, text in (REAL_OPS | HAZARDS).items():
        assert 0.02 < share(re.search(text, net.source) for net in drawn) < 0.8, name


def test_each_can_be_left_out():
    features = REAL_OPS | HAZARDS
    for net in draw(30, networks(without=set(features))):
        assert not re.search("|".join(features.values()), net.source)
