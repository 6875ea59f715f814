import pytest
import torch
from torch import nn

from fxquant.algorithms import Gptq, Moments, Robust, fit_scales
from fxquant.algorithms.group_scales import on_float16
from fxquant.algorithms.solvers import sampling_for
from fxquant.formats import Precision
from fxquant.graph.layers import Geometry


def rounding_error(weight, scheme, importance, **options):
    scales, zero_points = fit_scales(weight, scheme, None, importance, **options)
    return ((scheme.format.snap(weight / scales, zero_points) * scales - weight).square() * importance).sum()


@pytest.mark.parametrize("name", ["w2g16", "w3g32", "w4g32", "w6g32"])
def test_least_squares_beats_a_search_over_shares_of_the_range(name):
    torch.manual_seed(0)
    weight, importance = torch.randn(64, 104), torch.randn(1, 104).mul(2).exp()
    scheme = Precision.of(name).weight_scheme
    searched = rounding_error(weight, scheme, importance, shares=torch.linspace(1, 0.4, 16).tolist())
    assert rounding_error(weight, scheme, importance) < searched


def test_scales_move_up_to_float16_unless_their_row_is_out_of_its_range():
    torch.manual_seed(0)
    scales = torch.rand(3, 50).add(0.5) * torch.tensor([[1e-3], [1e-9], [1e6]])
    scales[0, 0] = 1e-12
    found = on_float16(scales)
    assert torch.equal(found[1:], scales[1:])
    assert torch.equal(found[0].half().float(), found[0])
    assert (found[0] >= scales[0]).all()
    assert (found[0, 1:] < scales[0, 1:] * 1.002).all()


def test_robust_holds_on_inputs_that_the_data_leaves_out_and_on_massive_first_tokens():
    torch.manual_seed(0)
    layer, scheme = nn.Linear(64, 128), Precision.of("w4g32").weight_scheme
    weight, bias = layer.weight.detach()[None], layer.bias.detach()[None]
    data = torch.randn(32, 64, 16) @ torch.randn(16, 64) / 4
    data[:, 0] = 300 * torch.randn(64)

    def errors(solver):
        moments = Moments(Geometry.of(layer), weight, bias, "covariance", 64)
        moments.sampling = sampling_for(solver, scheme)
        moments.add(data.clone(), None, 10_000)
        moments.finish(lambda *sums: None)
        rounded = solver(weight, bias, moments, scheme, None)
        misses = (rounded.codes * rounded.scales - weight)[0]
        return misses.square().sum(), (misses @ data[0, 0]).square().sum()

    (on_others, on_first), (plain_on_others, plain_on_first) = errors(Robust()), errors(Gptq())
    assert on_others < 0.9 * plain_on_others
    assert on_first < 0.1 * plain_on_first
