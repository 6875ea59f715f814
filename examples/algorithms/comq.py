"""A rounding method of your own: coordinate descent on a layer's output error, as in COMQ (Zhang et al., 2024)."""

import torch
from torch import nn

import fxquant as fq
from fxquant.algorithms import Rounded, fit_scales


class Comq:
    needs = "covariance"

    def __init__(self, sweeps=3):
        self.sweeps = sweeps

    def __call__(self, weight, bias, moments, scheme, pair_limit):
        scales, zero_points = fit_scales(weight, scheme, pair_limit)
        steps, zeros = scales.expand_as(weight), zero_points.expand_as(weight)
        damping = 0.01 * moments.variances.mean() + 1e-12
        hessian = moments.covariance + damping * torch.eye(weight.shape[2], device=weight.device)
        codes = weight / scales  # real numbers, until the first sweep has passed
        pulls = torch.zeros_like(weight)  # (weight - codes * scales) @ hessian
        for k in moments.variances.sum((0, 1)).argsort(descending=True).tolist() * self.sweeps:
            best = codes[..., k] + pulls[..., k] / (hessian[:, k, k, None] * steps[..., k])
            best = scheme.format.snap(best, zeros[..., k])
            pulls -= ((best - codes[..., k]) * steps[..., k])[..., None] * hessian[:, k, None]
            codes[..., k] = best
        if pair_limit:
            pair_limit.enforce(codes)
        mean_error = moments.input_mean @ (weight - codes * scales).mT
        return Rounded(codes, scales, zero_points, bias + mean_error[:, 0])


def compare(model, data, held_out, precision="w3a8"):
    """The outputs' signal-to-noise ratio with each solver."""
    solvers = {"nearest": "nearest", "comq": Comq(), "gptq": "gptq", "default": None}
    results = {}
    for name, solver in solvers.items():
        student = fq.quantize(model, data[:2], data, precision, solver=solver)
        results[name] = fq.report(model, student, held_out).output_snr_db
        print(f"{name:8} {results[name]:.1f} dB")
    return results


def test_it_lies_between_rounding_to_nearest_and_the_default():
    layers = [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 1)]
    data, held_out = torch.randn(2, 64, 3, 12, 12).cumsum(-1)
    results = compare(nn.Sequential(*layers).eval(), data, held_out)
    assert results["nearest"] + 2 < results["comq"] < results["default"] + 2
