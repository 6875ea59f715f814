"""The check of a file whose output has too few values for its error to average out."""

import torch
from torch import nn

import fxquant as fq
from fxquant.export import verify
from fxquant.graph.calls import Call


def test_other_flipped_roundings_pass_with_one_output_value_and_a_real_error_does_not():
    layers = [nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()) for _ in range(6)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(256 * 64, 1)).eval()
    data = torch.randn(8, 256, 64)
    student, call = fq.quantize(model, data[:1], data, solver="nearest", min_snr_db=None), Call.of(data[:1])
    expected = [student(data[:1]).detach()]
    files = [verify._outputs_with_flips(student, call, verify._CLOSE_NUDGE, seed) for seed in range(100, 120)]
    assert not any(torch.equal(file[0], expected[0]) for file in files)
    assert [verify.mismatch(student, call, expected, file, closely=True) for file in files] == [None] * len(files)
    assert verify.mismatch(student, call, expected, [expected[0] + 0.05], closely=True)
