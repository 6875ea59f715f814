"""What the shared decompositions write reaches each phone's file, and stays near the float model there."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import Net
from torch import nn

import fxquant as fq
from fxquant.graph.comparing import Noise
from fxquant.runtimes.catalog import built_in

pytestmark = [pytest.mark.runtime, pytest.mark.slow]
EXPORTS = {"litert": fq.export_litert, "executorch": fq.export_executorch, "qnn": fq.export_onnx}


def file_of(target, model, data, folder):
    """The file as a function of one sample, and its path."""
    runtime = built_in(target)
    if not runtime.is_installed:
        pytest.skip(f"{runtime.package} is not installed")
    student = fq.quantize(model, data[:2], data, target=target, solver="nearest", min_snr_db=None)
    path = EXPORTS[target](student, data[:1], folder / f"model{runtime.suffix}")
    run = runtime.load(path)
    return lambda batch: torch.cat([run([x])[0] for x in batch.split(1)]), path


def decibels(model, run, batch):
    return Noise().add(model(batch), run(batch)).decibels


@pytest.mark.parametrize("target", EXPORTS)
def test_a_mask_holds_even_if_calibration_saw_no_padding(target, tmp_path):
    def attend(self, ids):
        q, k, v = self.qkv(self.norm(self.table(ids))).unsqueeze(1).chunk(3, -1)
        bias = torch.zeros_like(ids, dtype=torch.float32).masked_fill(ids == 0, -math.inf)
        return self.head(F.scaled_dot_product_attention(q, k, v, bias[:, None, None]))

    torch.manual_seed(0)
    model = Net(attend, table=nn.Embedding(20, 8), norm=nn.RMSNorm(8), qkv=nn.Linear(8, 24), head=nn.Linear(8, 4))
    ids = torch.randint(1, 20, (64, 6))
    run, _ = file_of(target, model, ids, tmp_path)
    assert decibels(model, run, ids[:8] * (torch.arange(6) < 3)) > 18


def test_a_softmax_behind_a_conv_keeps_its_axis_in_executorch(tmp_path):
    model, x = Net(lambda self, x: self.conv(x).softmax(-1), conv=nn.Conv2d(3, 4, 1)), torch.randn(16, 3, 4, 4)
    run, _ = file_of("executorch", model, x, tmp_path)
    assert decibels(model, run, x[:4]) > 25


@pytest.mark.parametrize("target", EXPORTS)
def test_the_steps_of_an_lstm_share_their_integer_weights(target, tmp_path):
    torch.manual_seed(0)
    lstm = nn.LSTM(8, 128, batch_first=True)
    model, x = Net(lambda self, x: self.lstm(x)[0], lstm=lstm), torch.randn(32, 3, 8)
    run, path = file_of(target, model, x, tmp_path)
    assert decibels(model, run, x[:8]) > 25
    assert path.stat().st_size < 1.7 * sum(weight.numel() for weight in lstm.parameters())


def test_a_gather_from_one_repeated_row_reaches_litert(tmp_path):
    def run(self, ids):
        kinds = torch.gather(self.kinds.expand(ids.size(0), -1), 1, ids)
        return self.head(self.table(kinds))

    torch.manual_seed(0)
    model = Net(run, table=nn.Embedding(3, 8), head=nn.Linear(8, 4)).eval()
    model.register_buffer("kinds", torch.arange(9)[None] % 3)
    ids = torch.randint(9, (32, 5))
    assert decibels(model, file_of("litert", model, ids, tmp_path)[0], ids[:4]) > 30


def test_a_negation_and_a_fill_with_zero_reach_qnn(tmp_path):
    def run(self, ids):
        return self.head((-self.table(ids)).masked_fill((ids == 0)[..., None], 0.0))

    torch.manual_seed(0)
    model, ids = Net(run, table=nn.Embedding(5, 8), head=nn.Linear(8, 4)).eval(), torch.randint(5, (32, 5))
    assert decibels(model, file_of("qnn", model, ids, tmp_path)[0], ids[:4]) > 30


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.gru, self.mask = nn.Conv1d(16, 24, 3), nn.GRU(24, 24, batch_first=True), nn.Linear(24, 16)

    def forward(self, x, cache, state):
        window = torch.cat([cache, x.unsqueeze(-1)], 2)
        y, state = self.gru(F.relu(self.conv(window)).transpose(1, 2), state)
        return x * self.mask(y[:, 0]).sigmoid(), window[:, :, 1:], state


def test_the_search_for_an_arena_survives_sizes_that_crash_the_runtime(tmp_path):
    pytest.importorskip("tflite_micro")
    torch.manual_seed(0)
    model, example = Denoiser().eval(), (torch.zeros(1, 16), torch.zeros(1, 16, 2), torch.zeros(1, 1, 24))
    streams = fq.Streams([torch.randn(20, 1, 16) for _ in range(6)], state={"cache": 1, "state": 2})
    student = fq.quantize(model, example, streams, target="litert-micro")
    assert 0 < fq.arena_bytes(fq.export_litert(student, example, tmp_path / "model.tflite")) < 32_768
