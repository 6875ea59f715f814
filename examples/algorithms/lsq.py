"""A quantizer of your own, for weights or activations: LSQ (Esser et al., 2020, "Learned Step Size Quantization")."""

import torch
from torch import nn

import fxquant as fq
from fxquant.formats import IntFormat, Precision


def round_pass(x):
    return (x.round() - x).detach() + x


def grad_scale(x, factor):
    return (x - x * factor).detach() + x * factor


class LSQ(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.step = nn.Parameter(start.scale)
        self.register_buffer("zero_point", start.zero_point)
        self.lowest, self.highest = start.lowest, start.highest
        self.is_of_weights = start.weights is not None

    def forward(self, v):
        count = v.numel() if self.is_of_weights else v[0].numel()
        step = grad_scale(self.step, (count / self.step.numel() * self.highest) ** -0.5)
        codes = (v / step).clamp(self.lowest - self.zero_point, self.highest - self.zero_point)
        return round_pass(codes) * step

    def scale_and_zero_point(self):
        return self.step, self.zero_point


def test_the_steps_train_and_the_student_exports(tmp_path):
    model, x = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8)), torch.randn(256, 16)
    weights = fq.Scheme(IntFormat(3, signed=True), "channel", symmetric=True, quantizer=LSQ)
    activations = fq.Scheme(IntFormat(3, signed=False), quantizer=LSQ)
    student = fq.quantize(model, x, x, overrides={"2": Precision(weights, activations)}, min_snr_db=None)
    steps = [module.step for module in student.modules() if isinstance(module, LSQ)]
    for step in steps:
        step.data *= 2
    optimizer, losses = torch.optim.Adam(steps, 0.01 * float(steps[0].detach().mean())), []
    for _ in range(60):
        losses.append((student(x) - model(x).detach()).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert len(steps) == 2 and losses[-1] < 0.7 * losses[0]
    fq.export_torchscript(student, x, tmp_path / "model.pt")
