"""A learned rounding of your own: AdaRound (Nagel et al., 2020, https://arxiv.org/abs/2004.10568).

Each weight learns whether to round down or up. A penalty then drives each choice to one end, ever more widely.
"""

import torch
from torch import nn

import fxquant as fq

STRETCH = 0.1  # The sigmoid is stretched past 0 and 1, so that it can reach them.


class AdaRound(fq.algorithms.Rounding):
    rate = 0.3  # The paper takes 10,000 steps at 0.001, and a block here gets a few hundred.

    def __init__(self, strength=1.0, warm_up=0.2):
        super().__init__()
        self.strength, self.warm_up = strength, warm_up

    def start(self, codes):
        self.below, self.above = codes.around(codes.exact)
        share = ((codes.exact - self.below) / (self.above - self.below)).clamp(0, 1)
        self.logits = nn.Parameter(torch.logit((share + STRETCH) / (1 + 2 * STRETCH)))

    def shares(self):
        return (self.logits.sigmoid() * (1 + 2 * STRETCH) - STRETCH).clamp(0, 1)

    def forward(self):
        return torch.lerp(self.below, self.above, self.shares())

    def penalty(self, step, steps):
        progress = (step / steps - self.warm_up) / (1 - self.warm_up)
        if progress < 0:
            return 0.0
        power = 20 - 18 * progress
        return self.strength * (1 - (2 * self.shares() - 1).abs() ** power).mean()

    def commit(self):
        return torch.where(self.logits >= 0, self.above, self.below)


def test_it_beats_training_all_else_with_the_nearest_codes():
    class Nearest(AdaRound):
        rate = 0.0

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 1)).eval()
    data, held_out = torch.randn(2, 64, 3, 7, 7).cumsum(-1)
    student = fq.quantize(model, data[:2], data, "w3a8", solver="nearest", min_snr_db=None)
    errors = []
    for rounding in (AdaRound(), Nearest()):
        trained = fq.distill(model, student, data, solver="nearest", rounding=rounding, steps=60)
        errors.append((trained(held_out) - model(held_out)).square().mean())
    assert errors[0] < 0.8 * errors[1]
