import math

import pytest
import torch

from fxquant import amct


def test_ifmr_finds_the_step_that_fits():
    # With 3 bits and |min| > |max| a clip c has the step c / 4. Only c = 1.0 * 4 puts every value on the grid.
    assert amct.ifmr([torch.tensor([-4.0, -1.0]), torch.tensor([2.0, 3.0])], bits=3) == pytest.approx((-4, 3))
    # Here the step is c / 3. Clipping the outlier at c = 0.75 * 4 costs 1, and makes a thousand others exact.
    assert amct.ifmr(torch.tensor([4.0] + [1.0, 2.0] * 500), bits=3) == pytest.approx((-4, 3))
    assert amct.ifmr(torch.zeros(3)) == (-128, 127)


def test_ifmr_passes_over_one_value_in_a_million():
    x = torch.ones(1_500_000)
    x[0] = 50
    assert amct.ifmr(x.split(500_000))[1] < 1.31


def test_ulq_for_activations():
    x = torch.tensor([-3.0, 0.25, 1.5, 5.0], requires_grad=True)
    low, high = torch.tensor(-1.0, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    y = amct.ulq_activations(x, low, high, bits=2)  # s = 1 and z = -1
    (y * torch.tensor([1.0, 2.0, 3.0, 4.0])).sum().backward()
    assert y.tolist() == [-1, 0, 2, 2] and x.grad.tolist() == [0, 2, 3, 0]
    rounding = (2 * -0.25 + 3 * 0.5) / 3
    assert (high.grad.item(), low.grad.item()) == pytest.approx((4 + rounding, 1 - rounding))
    assert amct.ulq_activations(x, low, high + 1, 2, fixed_min=True).tolist() == [0, 0, 2, 3]


def test_arq():
    weight = torch.tensor([[-2.0, 0.7], [0.5, 1.5], [0.0, 0.0]], requires_grad=True)
    rounded, scales = amct.arq(weight, bits=3)
    assert scales.tolist() == [0.5, 0.5, 1] and rounded.tolist() == [[-2, 0.5], [0.5, 1.5], [0, 0]]
    assert amct.arq(weight, 3, channel_wise=False)[1].tolist() == [0.5]
    rounded.sum().backward()
    assert weight.grad.eq(1).all()


def test_ulq_for_weights():
    weight, scales = torch.tensor([[-3.0, 0.6, 9.0]], requires_grad=True), torch.tensor([0.5], requires_grad=True)
    rounded = amct.ulq_weights(weight, scales, bits=3)
    (rounded * torch.tensor([1.0, 2.0, 3.0])).sum().backward()
    assert rounded.tolist() == [[-2, 0.5, 1.5]] and weight.grad.tolist() == [[1, 2, 3]]
    assert scales.grad.item() == pytest.approx((-4 + 2 * (1 - 1.2) + 3 * 3) / math.sqrt(3 * 3))
