import pytest
import torch
from torch import nn

import fxquant as fq
from fxquant.algorithms.positions import repeated_first_tokens
from fxquant.graph.layers import Geometry

LINEAR = Geometry.of(nn.Linear(4, 4))


@pytest.mark.parametrize("count", [40, 640])
def test_first_tokens_are_about_an_eighth_of_those_picked(count):
    firsts = repeated_first_tokens(LINEAR, torch.zeros(5, 128, 4), count)
    assert 0.1 < len(firsts) / count < 0.15
    assert firsts.unique().tolist() == [0, 128, 256, 384, 512]


@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.Linear(4, 4), (64, 4)), (nn.Linear(4, 4), (16, 4, 4)), (nn.Conv1d(32, 4, 1), (2, 32, 32))]
)
def test_rows_pixels_and_short_sequences_count_once(layer, shape):
    assert repeated_first_tokens(Geometry.of(layer), torch.zeros(shape), 64).tolist() == []


def test_a_first_token_unlike_the_others_is_solved_for():
    """All other tokens share a large offset, and a bias that corrects its error is wrong for the first token."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 32)).eval()
    x = torch.randn(16, 512, 64) + 2 * torch.randn(64)
    x[:, 0] = 0
    student = fq.quantize(model, x[:2], x.split(2), overrides={"*": "wmxfp4"}, min_snr_db=None)
    with torch.no_grad():
        errors = (student(x) - model(x)).square()
    assert errors[:, 0].mean() < 0.5 * errors[:, 1:].mean()
