import pytest
import torch
from helpers import Net, batches, conv, images, snr
from torch import nn

import fxquant as fq
from fxquant.runtimes.openvino.write import RUNTIME

pytest.importorskip("openvino")


def test_a_squeeze_excite_block_is_right_for_one_sample_of_a_dynamic_batch(tmp_path):
    def forward(self, x):
        x = self.stem(x)
        return self.head(x * self.gate(x.mean((2, 3), keepdim=True)))

    stem = nn.Sequential(conv(3, 32), nn.SiLU())
    stem[0].weight.data *= torch.logspace(-1, 1, 32).view(-1, 1, 1, 1)  # Equalization then scales the mean's channels.
    gate = nn.Sequential(nn.Conv2d(32, 8, 1), nn.SiLU(), nn.Conv2d(8, 32, 1), nn.Sigmoid())
    model, x = Net(forward, stem=stem, gate=gate, head=nn.Conv2d(32, 16, 1)).eval(), images(1)
    student = fq.quantize(model, x, batches(), target="openvino", min_snr_db=None)
    run = RUNTIME.load(fq.export_onnx(student, x, tmp_path / "model.onnx"))
    assert snr(student, Net(lambda _, x: run([x])[0]), x) > 50
