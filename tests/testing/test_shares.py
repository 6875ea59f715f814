"""The shares of generated networks that hold a group or a hazard. They vary with the release of Hypothesis."""

import re

import pytest
from hypothesis import given, settings
from torch import fx

from fxquant import patterns as p
from fxquant.testing import networks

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
    "dead_channels": r"layer\d+\.weight\.data\[0\]",
}


def draw(count, **options):
    drawn = []

    @settings(max_examples=count, derandomize=True)
    @given(networks(**options))
    def keep(net):
        drawn.append(net)

    keep()
    return drawn


@pytest.fixture(scope="module")
def drawn():
    """Hypothesis follows each fresh example with a few near copies, so a share needs many examples to settle."""
    return draw(600)


def share(verdicts):
    verdicts = [bool(verdict) for verdict in verdicts]
    return sum(verdicts) / len(verdicts)


def test_most_networks_hold_the_usual_groups(drawn):
    graphs = [fx.symbolic_trace(net.model) for net in drawn[::5]]
    with_norm, without_norm = p.conv >> p.batch_norm >> p.relu, p.conv >> p.relu >> p.conv
    assert share(p.find_matches(graph, with_norm) for graph in graphs) > 0.2
    assert share(p.find_matches(graph, without_norm) for graph in graphs) > 0.08
    either = p.layer >> p.relu >> p.layer | p.layer >> p.batch_norm >> p.relu
    assert share(p.find_matches(graph, either) for graph in graphs) > 0.5


def test_some_networks_hold_each_op_and_each_hazard(drawn):
    for name, text in (REAL_OPS | HAZARDS).items():
        assert 0.02 < share(re.search(text, net.source) for net in drawn) < 0.6, name


def test_each_can_be_left_out():
    features = REAL_OPS | HAZARDS
    for net in draw(30, without=set(features)):
        assert not re.search("|".join(features.values()), net.source)
