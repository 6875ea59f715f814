"""LSTMs and GRUs in 8 bits."""

import pytest
import torch
from helpers import IS_OLDEST_TORCH, Net, Pair, exported, needs_blocks, snr
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fxquant as fq

FREE = {"x": {1: "length"}}


def sequences(batch=2, length=6):
    return torch.randn(batch, length, 24) + torch.randn(batch, 1, 1)


def tagger(cell):
    head = nn.Linear(40 * (1 + cell.bidirectional), 8)
    return Net(lambda self, x: self.head(self.cell(x)[0]), cell=cell, head=head)


@pytest.mark.parametrize(
    ("cell", "precision", "kernel"),
    [
        (lambda: nn.LSTM(24, 40, 2, batch_first=True, bidirectional=True), "w8a8", "DynamicQuantizeLSTM"),
        pytest.param(lambda: nn.LSTM(24, 40, 2, batch_first=True, bias=False), "w8g16", "LSTM", marks=needs_blocks),
        (lambda: nn.GRU(24, 40, 2, batch_first=True, bidirectional=True), "w8a8", "GRU"),
    ],
)
def test_a_recurrent_layer_is_stored_in_8_bits(cell, precision, kernel, tmp_path):
    model = tagger(cell())
    student = fq.quantize(model, sequences(), [sequences(64)], precision)
    student = fq.load(model, sequences(), fq.save(student, tmp_path / "student"))
    file, weights = exported(student, sequences(), tmp_path, free_dims=FREE), sum(map(torch.numel, model.parameters()))
    assert file.kernels()[kernel] == 2 and 30 < snr(model, file, sequences(3, 19)) < 70
    report = fq.report(model, student, [sequences()])
    assert (tmp_path / "model.onnx").stat().st_size < 2.2 * weights and weights < report.model_bytes < 1.5 * weights
    assert "cell" not in dict(report.left_float)


def test_states_and_packed_sequences_pass(tmp_path):
    def forward(self, x, lengths):
        start = x[None, :, 0, :1].expand(-1, -1, 40).tanh()
        y, (state, _) = self.cell(pack_padded_sequence(x, lengths, True, enforce_sorted=False), (start, -start))
        return pad_packed_sequence(y, True, total_length=x.shape[1])[0], state[0]

    def inputs(batch=3):
        return sequences(batch), torch.randint(1, 7, (batch,))

    model = Pair(forward, cell=nn.LSTM(24, 40, batch_first=True))
    student = fq.quantize(model, inputs(), [inputs(8) for _ in range(8)])
    file = exported(student, inputs(), tmp_path)
    assert file.kernels()["DynamicQuantizeLSTM"] == 1 and 30 < snr(model, file, inputs(5)) < 70


def test_solving_beats_rounding_to_nearest_and_the_weights_train(tmp_path):
    def similar(batch):
        return sequences(batch)[..., :3].repeat(1, 1, 8) + 0.05 * sequences(batch)

    model = Net(lambda self, x: self.cell(x)[0], cell=nn.LSTM(24, 40, batch_first=True))
    solved, nearest = fq.quantize(model, similar(2), [similar(256)]), fq.quantize(model, similar(2), None)
    x = similar(32)
    assert snr(model, solved, x) > snr(model, nearest, x) + 3
    assert fq.export_torchscript(solved, x, tmp_path / "file").exists()  # Each export verifies its file.
    if not IS_OLDEST_TORCH:
        assert fq.export_program(solved, x, tmp_path / "file").exists()
    solved.train()(x).sum().backward()
    assert solved.cell.weight_hh_l0.grad.any()


@pytest.mark.parametrize("has_data", [True, False])
def test_loud_features_keep_an_lstm_from_the_integer_kernel(has_data, tmp_path, recwarn):
    model, loud = tagger(nn.LSTM(24, 40, batch_first=True)), torch.tensor([100.0] + [1.0] * 23)
    model.cell.weight_ih_l0.data[:, 0] = 0
    student = fq.quantize(model, sequences() * loud, [sequences(64) * loud] if has_data else None, "w8a8-dynamic")
    file = exported(student, sequences() * loud, tmp_path)
    assert file.kernels()["LSTM"] == 1 and snr(model, file, sequences() * loud) > 30
    assert any("slower float kernels" in str(each.message) for each in recwarn) != has_data


def test_an_opaque_module_gets_its_tables_and_cells_quantized():
    def forward(self, x):
        y = self.cell(self.words(x))[0]
        return y if y.sum() > -1e9 else -y

    model, x = Net(forward, words=nn.Embedding(300, 24), cell=nn.GRU(24, 40)), torch.randint(300, (6, 8))
    student = fq.quantize(model, x, [x])
    assert student.is_opaque and isinstance(student.words, fq.nn.QuantEmbedding) and 30 < snr(model, student, x) < 70
    assert type(fq.quantize(model, x, [x], overrides={"cell": "float"}).cell) is nn.GRU


def test_thorough_solves_a_recurrent_layer_beside_a_linear():
    model, x = tagger(nn.LSTM(24, 40, batch_first=True)), sequences(128)[..., :3].repeat(1, 1, 8)
    nearest = fq.recipe([x], min_snr_db=None).without(fq.passes.Distill)(fq.capture(model, x[:2]))
    solved = fq.passes.Distill(x.split(16), "thorough", steps=2)(nearest)
    assert snr(model.cell, solved.cell, x) > snr(model.cell, nearest.cell, x) + 3


def test_every_call_of_a_recurrent_layer_counts():
    loud = torch.tensor([100.0] + [1.0] * 23)
    model = Net(lambda self, x: self.cell(x * loud)[0] + self.cell(x)[0], cell=nn.LSTM(24, 40, batch_first=True))
    model.cell.weight_ih_l0.data[:, 0] = 0
    assert not fq.quantize(model, sequences(), [sequences(64)]).cell.rounds_inputs


def test_an_lstm_in_a_branch_exports(tmp_path):
    def forward(self, x):
        return torch.cond(x.sum() > -1e9, lambda x: self.cell(x)[0], lambda x: x[..., :1].repeat(1, 1, 40), (x,))

    student = fq.quantize(Net(forward, cell=nn.LSTM(24, 40, batch_first=True)), sequences(), None)
    assert 30 < snr(student, exported(student, sequences(), tmp_path), sequences(3)) < 70
