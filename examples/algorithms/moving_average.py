"""A range estimator of your own: a moving average of each batch's extremes (Jacob et al., 2018)."""

import torch
from torch import nn

import fxquant as fq


class MovingAverage:
    def __init__(self, momentum=0.9):
        self.momentum, self.ends, self.batches = momentum, torch.zeros(2), 0

    def add(self, x):
        self.batches += 1
        weight = max(1 - self.momentum, 1 / self.batches)  # a plain mean at first, so that it does not start from zero
        self.ends = self.ends.lerp(torch.stack(x.aminmax()).float().cpu(), weight)

    def merge(self, other):
        self.batches += other.batches
        self.ends = self.ends.lerp(other.ends, other.batches / self.batches)

    def range(self, scheme):
        return self.ends[0], self.ends[1]


def test_one_outlier_does_not_set_the_range():
    model, data, x = nn.Sequential(nn.Linear(16, 16)), torch.randn(4096, 16), torch.randn(64, 16)
    data[0] = 200
    students = [fq.quantize(model, x, data, ranges=ranges, min_snr_db=None) for ranges in (MovingAverage(), "minmax")]
    averaged, widest = (fq.report(model, student, x).output_snr_db for student in students)
    assert averaged > widest + 10
