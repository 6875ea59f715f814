"""Linears that take their moments from their input."""

import pytest
import torch
from helpers import Net, snr
from torch import nn

import fxquant as fq
from fxquant.algorithms import Moments
from fxquant.algorithms.input_moments import InputMoments
from fxquant.algorithms.positions import Sampling
from fxquant.distillation import solving
from fxquant.formats import IntFormat, Precision
from fxquant.graph.layers import Geometry

W4 = Precision(IntFormat(4, True), None)
STATISTICS = ("count", "input_mean", "variances", "covariance", "with_errors", "error_mean", "error_variances")


@pytest.mark.parametrize("with_teacher", [True, False])
@pytest.mark.parametrize("widest", [4, 100])
def test_moments_from_the_input_equal_those_from_the_output(with_teacher, widest):
    weight, bias = torch.randn(1, 20, 7), torch.randn(1, 20)
    direct, derived = (Moments(Geometry(7, 20), weight, bias, "covariance", widest) for _ in range(2))
    shared = InputMoments(weight, with_teacher, Sampling())
    for x in (torch.randn(3, 4, 100, 7).cumsum(3) + 5).unbind():
        teachers = 1.1 * x + torch.randn(4, 100, 1) if with_teacher else None
        direct.add(x, teachers @ weight[0].T + bias if with_teacher else None, 400)
        shared.add(x, teachers, 400)
    direct.finish()
    shared.finish(lambda *_: None)
    shared.fill(derived, weight)
    for name in STATISTICS:
        torch.testing.assert_close(getattr(derived, name), getattr(direct, name), rtol=1e-3, atol=1e-4)


def gated(between=lambda x: x):
    def forward(self, x):
        x = self.first(x)
        gate = self.gate(x)
        between(x)
        return self.down(gate.sigmoid() * self.up(x))

    sizes = {"first": (8, 8), "gate": (8, 16), "up": (8, 16), "down": (16, 8)}
    return Net(forward, **{name: nn.Linear(*pair) for name, pair in sizes.items()})


@pytest.mark.parametrize(("between", "shares"), [(lambda x: x, True), (lambda x: x[..., :4].mul_(-3), False)])
def test_sharing_an_input_changes_no_student(between, shares, monkeypatch):
    model, x = gated(between), torch.randn(64, 10, 8).cumsum(2)
    made = []
    monkeypatch.setattr(solving, "InputMoments", lambda *given: made.append(1) or InputMoments(*given))
    shared = fq.quantize(model, x, x, W4, min_snr_db=None)
    monkeypatch.setattr(solving, "readers_by_input", lambda _: {})
    apart = fq.quantize(model, x, x, W4, min_snr_db=None)
    assert len(made) == shares and snr(apart, shared, x) > 60
