"""Functions that an exporter refuses, gets wrong or ties to one size reach a file."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from helpers import IS_OLDEST_TORCH, Net, Pair, conv, exported, images, quantized, snr, unit
from torch import nn
from torch.nn.utils import rnn

import fxquant as fq
from fxquant.export.onnx import writing as writer
from fxquant.graph.trees import tensors_in

pytestmark = pytest.mark.slow

LENGTH, SIZE = {"x": {1: "length"}}, {"x": {2: "height", 3: "width"}}


@pytest.fixture
def first_exporter_only(monkeypatch):
    monkeypatch.setattr(writer, "traced_model", lambda *_: pytest.fail("torch.export did not manage"))


def assert_file_is_model(model, draw, free_dims, folder):
    """In float, so that the least error shows."""
    file = exported(fq.capture(model, draw(2, 6)), draw(2, 6), folder, free_dims=free_dims)
    for inputs in (draw(5, 11), draw(1, 3)):
        for found, wanted in zip(file(*inputs), tensors_in(model(*inputs)), strict=True):
            torch.testing.assert_close(found, wanted, atol=2e-5, rtol=1e-4)


def test_recurrent_layers_take_any_length(tmp_path, first_exporter_only):
    def forward(self, x, y):
        projected, (hidden, memory) = self.lstm(x, (y[..., :3], y))
        return self.gru(x), self.plain(x.transpose(0, 1)), projected, hidden, memory

    model = Pair(
        forward,
        lstm=nn.LSTM(4, 5, 2, proj_size=3, bidirectional=True, batch_first=True),
        gru=nn.GRU(4, 3, 2, bias=False, batch_first=True),
        plain=nn.RNN(4, 3, nonlinearity="relu"),
    )
    assert_file_is_model(model, lambda n, t: (torch.randn(n, t, 4), torch.randn(4, n, 5)), LENGTH, tmp_path)


@pytest.mark.skipif(IS_OLDEST_TORCH, reason="there torch.export does not manage them")
def test_packed_sequences_keep_their_lengths(tmp_path, first_exporter_only):
    def forward(self, x, y):
        packed = rnn.pack_padded_sequence(x, y, batch_first=True, enforce_sorted=False)
        output, state = self.lstm(packed._replace(data=packed.data.tanh()))
        whole = rnn.pad_packed_sequence(output, padding_value=7.0, total_length=x.size(1))
        return rnn.pad_packed_sequence(output, batch_first=True), whole, state

    model = Pair(forward, lstm=nn.LSTM(4, 3, bidirectional=True))
    assert_file_is_model(model, lambda n, t: (torch.randn(n, t, 4), torch.randint(1, t, (n,))), LENGTH, tmp_path)


def test_functions_of_a_free_size(tmp_path, first_exporter_only):
    def forward(_, x):
        ramp, heads = torch.linspace(-1, 2, x.size(3)), x.unflatten(1, (2, 2))
        pooled = F.adaptive_avg_pool2d(x, (4, None)), F.adaptive_max_pool1d(x[:, 0], 2)
        pooled += F.avg_pool2d(x, x.shape[2:]), F.max_pool1d(x[:, 0], x.size(3)), F.interpolate(x, (2, 3), mode="area")
        attended = [F.scaled_dot_product_attention(y, y, y, is_causal=True) for y in (x[:, 0], heads)]
        return x * ramp, pooled, attended, torch.cat([x, -x]).chunk(2)

    assert_file_is_model(Net(forward), lambda n, t: (torch.randn(n, 4, t, t + 1),), SIZE, tmp_path)


def test_scattered_means_and_bags(tmp_path, first_exporter_only):
    def forward(self, x, y):
        rows, base = self.max.weight[x], torch.ones(9, 4)
        means = [
            base.scatter_reduce(0, x[:, None].expand_as(rows), rows, "mean", include_self=own) for own in (True, False)
        ]
        return means, self.max(x, y), self.mean(x, y), self.sum(x, y, x / 3), self.mean(x[None])

    def draw(bags, length):
        return torch.randint(7, (length,)), F.pad(torch.randint(length + 1, (bags - 1,)).sort().values, (1, 0))

    bags = {mode: nn.EmbeddingBag(7, 4, mode=mode, padding_idx=2) for mode in ("max", "mean", "sum")}
    assert_file_is_model(Pair(forward, **bags), draw, {"x": {0: "items"}, "y": {0: "bags"}}, tmp_path)


def test_a_spectrum_is_turned_back_into_a_wave(tmp_path, first_exporter_only):
    def forward(_, x):
        options = {"n_fft": 10, "hop_length": 3, "win_length": 7, "window": torch.hamming_window(7), "normalized": True}
        spectrum = torch.stft(x, **options, return_complex=True)
        return torch.istft(spectrum * spectrum.abs().sigmoid(), **options, length=x.size(1))

    assert_file_is_model(Net(forward), lambda n, t: (torch.randn(n, 10 * t),), LENGTH, tmp_path)


def test_each_branch_of_a_cond_is_quantized_and_runs_alone(tmp_path, first_exporter_only):
    model = Net(lambda self, x: torch.cond(x.mean() > 2, self.rare, self.usual, (x,)), rare=unit(), usual=unit())
    student = fq.quantize(model, images(), [images(8), images(8), images(8) + 4])
    file = exported(student, images(), tmp_path)
    assert min(snr(model, file, x) for x in (images(3), images(3) + 4)) > 25
    (choice,) = (node for node in onnx.load(file.optimized).graph.node if node.op_type == "If")
    assert all("QLinearConv" in [node.op_type for node in side.g.node] for side in choice.attribute)


@pytest.mark.skipif(IS_OLDEST_TORCH, reason="there only the name torch.cond can be redirected")
def test_a_cond_that_was_imported_by_name_is_captured_too():
    model = Net(lambda self, x, cond=torch.cond: cond(x.sum() > 0, self.a, self.b, (x,)), a=unit(), b=unit())
    assert len(fq.find_groups(fq.capture(model, images()))) == 2


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_older_exporter_writes_what_torch_export_cannot(tmp_path):
    def forward(self, x):
        return self.scripted(self.conv(x)) / torch.tensor([x.size(3), 1.0]).sum()

    model = Net(forward, conv=conv(), scripted=torch.jit.script(nn.Sequential(nn.ReLU(), conv(4))))
    assert snr(model, exported(quantized(model), images(), tmp_path, free_dims=SIZE), images(3, 11)) > 25
    assert b"/" + tmp_path.parts[1].encode() not in (content := (tmp_path / "model.onnx").read_bytes())
    assert b".py" not in content


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: torch.linalg.svdvals(x), r"test_decompositions.py:\d+.*svdvals.*aten._linalg_svd.*\n.*fxquant.cut"),
        (lambda x: x.double().tan(), r"Tan.*\nThat node is from test_decompositions.py:\d+"),
        (lambda x: x if x.sum() > 0 else -x, r"(?s)test_decompositions.py:\d+.*tensor values in Python.*torch.cond"),
    ],
    ids=range(3),
)
def test_a_refusal_names_the_operation_the_line_and_a_way_out(function, cause, tmp_path):
    student = quantized(nn.Sequential(conv(), Net(lambda _, x: function(x))), min_snr_db=None)
    with pytest.raises(fq.ExportError, match=cause):
        fq.export_onnx(student, images(), tmp_path / "model.onnx")


PRODUCTS = {
    "heads": (lambda x, w: torch.einsum("bthd,hdk->bthk", x, w), (3, 4, 5)),
    "merged": (lambda x, w: torch.einsum("k h d, ... h d", w, x), (5, 3, 4)),
    "tensordot": (lambda x, w: torch.tensordot(x, w, ([3, 2], [0, 2])), (4, 5, 3)),
    "batched": (lambda x, w: x.transpose(1, 2) @ w, (3, 4, 5)),
    "broadcast": (lambda x, w: x[:, :, :1].transpose(1, 2) @ w, (3, 4, 5)),
    "on the left": (lambda x, w: w @ x, (5, 3)),
    "copied": (lambda x, w: torch.baddbmm(w[:1], x[:, :, 0], w.expand(len(x), -1, -1)), (4, 5)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_weight_in_any_product_is_quantized(name):
    function, shape = PRODUCTS[name]
    model = Net(lambda self, x: function(x, self.mix), mix=nn.Parameter(torch.randn(shape)))
    student = fq.quantize(model, torch.randn(2, 6, 3, 4), [torch.randn(32, 6, 3, 4)])
    assert [layer.weight.numel() for layer in student.modules() if isinstance(layer, fq.nn.QuantLayer)] == [
        model.mix.numel()
    ]
    assert 28 < snr(model, student, torch.randn(3, 9, 3, 4)) < 60


def test_options_given_by_position_or_as_zero_are_kept(tmp_path, first_exporter_only):
    def forward(self, x):
        y = self.conv(x)
        return torch.add(y, y.relu(), alpha=0), F.avg_pool2d(y, y.shape[2:], None, 0, False, True, 2)

    student = quantized(Net(forward, conv=conv()))
    assert snr(student, exported(student, images(), tmp_path), images()) > 40
