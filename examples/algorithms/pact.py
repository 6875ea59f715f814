"""A quantizer of your own, with its own backward pass: PACT learns where an activation is clipped.

Choi et al., 2018, "PACT: Parameterized Clipping Activation for Quantized Neural Networks".
"""

import torch
from torch import nn

import fxquant as fq
from fxquant.formats import IntFormat, Precision


class ClipAndRound(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, alpha, steps_below, steps_above):
        steps = x * (steps_above / alpha)
        ctx.save_for_backward(steps < -steps_below, steps >= steps_above, alpha)
        return steps.clamp(-steps_below, steps_above).round() * (alpha / steps_above)

    @staticmethod
    def backward(ctx, gradient):
        is_below, is_above, alpha = ctx.saved_tensors
        return gradient * ~(is_below | is_above), (gradient * is_above).sum_to_size(alpha.shape), None, None


class PACT(nn.Module):
    """The paper has only tensors behind a ReLU. Any other tensor keeps its calibrated number of steps below zero."""

    def __init__(self, start):
        super().__init__()
        self.lowest, self.highest = start.lowest, start.highest
        self.register_buffer("zero_point", start.zero_point.clamp(max=start.highest - 1))
        self.alpha = nn.Parameter(start.high.maximum(start.scale))

    def forward(self, x):
        return ClipAndRound.apply(x, self.alpha, self.zero_point - self.lowest, self.highest - self.zero_point)

    def scale_and_zero_point(self):
        return self.alpha / (self.highest - self.zero_point), self.zero_point


def test_a_clip_that_is_too_low_rises():
    model, x = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8)), torch.randn(256, 16)
    precision = Precision(IntFormat(8, signed=True), fq.Scheme(IntFormat(4, signed=False), quantizer=PACT))
    student = fq.quantize(model, x, x, overrides={"2": precision}, min_snr_db=None)
    (alpha,) = [module.alpha for module in student.modules() if isinstance(module, PACT)]
    alpha.data /= 4
    optimizer, losses = torch.optim.Adam([alpha], 0.05), []
    for _ in range(30):
        losses.append((student(x) - model(x).detach()).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.2 * losses[0]
