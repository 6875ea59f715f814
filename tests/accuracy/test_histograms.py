import torch
from helpers import Net
from torch import nn

import fxquant as fq
from fxquant.accuracy.histograms import BINS_OUTSIDE


def test_dynamic_quantizers_embeddings_and_recurrent_layers_have_histograms():
    def forward(self, tokens):
        return self.fc(self.rnn(self.embedding(tokens))[0])

    layers = {"embedding": nn.Embedding(128, 32), "rnn": nn.GRU(32, 32, batch_first=True), "fc": nn.Linear(32, 4)}
    model, tokens = Net(forward, **layers).eval(), torch.randint(40, (16, 6))
    student = fq.quantize(model, tokens, tokens, "w8a8-dynamic", min_snr_db=None)
    found = fq.report(model, student, tokens).histograms
    assert {"embedding", "rnn.weight_hh_l0", "fc"} <= {each.name for each in found if each.clipped is None}
    (dynamic,) = [each for each in found if each.clipped is not None]
    assert dynamic.clipped == 0
    for each in (dynamic, found[0]):  # Each row's range is its own, so its peak lies at an end, and nothing beyond.
        assert each.heights[BINS_OUTSIDE] and each.heights[-BINS_OUTSIDE - 1]
        assert not any(each.heights[:BINS_OUTSIDE] + each.heights[-BINS_OUTSIDE:])
