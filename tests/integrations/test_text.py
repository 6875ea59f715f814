"""Embeddings, dynamic scales, weights in groups, and quantizing without data."""

import pytest
import torch
from helpers import Net, Pair, exported, needs_blocks, snr
from torch import nn

import fxquant as fq


def tagger(width=32):
    layers = {"words": nn.Embedding(300, width, padding_idx=0), "mix": nn.Linear(width, 48), "head": nn.Linear(48, 5)}
    layers["words"].weight.data *= torch.logspace(-3, 0, 300)[:, None]
    return Net(lambda self, x: (self.head(self.mix(y := self.words(x)).tanh()), y), **layers)


def tokens(count=4):
    return torch.randint(300, (count, 7))


def test_an_embedding_is_stored_with_a_scale_for_each_row(tmp_path):
    student = fq.quantize(model := tagger(), tokens(), [tokens(64)])
    student = fq.load(model, tokens(), fq.save(student, tmp_path / "student"))
    every = torch.arange(294).view(-1, 7)
    rows, wanted = exported(student, tokens(), tmp_path)(every)[1], model(every)[1]
    assert torch.equal(rows, student(every)[1]) and not torch.equal(rows, wanted)
    assert ((rows - wanted).abs() <= wanted.abs().amax(-1, keepdim=True) / 220).all()
    assert (tmp_path / "model.onnx").stat().st_size < 2 * 300 * 32
    report = fq.report(model, student, [tokens()])
    assert "words" not in dict(report.left_float)
    for export in (fq.export_torchscript, fq.export_program):  # each verifies its file
        export(student, tokens(), tmp_path / "file")


def test_an_embedding_trains_and_can_be_kept_float():
    student = fq.quantize(model := tagger(), tokens(), [tokens(64)])
    student.train()(torch.tensor([[0, 5]]))[1].sum().backward()
    assert student.words.weight.grad.any(1).nonzero().tolist() == [[5]]
    student.words.weight.data += 1
    assert fq.report(model, student, [tokens()]).output_snr_db < 0
    kept = fq.quantize(model, tokens(), [tokens(64)], overrides={nn.Embedding: "float"})
    assert torch.equal(kept(x := tokens())[1], model(x)[1])


@needs_blocks
def test_a_bag_pools_rounded_rows(tmp_path):
    def forward(self, x, y):
        return self.head(bags := self.bag(x, offsets=y, per_sample_weights=x / 300)), bags

    model = Pair(forward, bag=nn.EmbeddingBag(300, 16, mode="sum", include_last_offset=True), head=nn.Linear(16, 4))
    example, other = (tokens(1)[0], torch.tensor([0, 3, 7])), (tokens().flatten(), torch.tensor([0, 0, 9, 20, 28]))
    file = exported(fq.quantize(model, example, None, "w8g16"), example, tmp_path)
    assert 35 < snr(model, file, other) < 55


def test_offsets_are_not_taken_for_samples():
    def forward(self, x, y):
        return self.head(x + self.bag(*y))

    def inputs():
        return torch.randn(32, 16), (torch.randint(300, (100,)), torch.arange(32) * 3)

    model = Pair(forward, bag=nn.EmbeddingBag(300, 16), head=nn.Linear(16, 4))
    student = fq.quantize(model, inputs(), [inputs() for _ in range(4)])
    assert student.batch_axes is None and fq.report(model, student, [inputs()]).output_snr_db > 30


def test_a_sound_may_have_any_length_that_gives_two_frames(tmp_path):
    def forward(self, x):
        frames = self.conv(x)
        return frames.softmax(2) if frames.shape[2] > 1 else frames

    model, x = Net(forward, conv=nn.Conv1d(1, 4, 8, 4)), torch.randn(16, 1, 40)
    file = exported(fq.quantize(model, x, [x]), x, tmp_path, free_dims={"x": {2: "length"}})
    assert snr(model, file, torch.randn(3, 1, 12)) > 30
    with pytest.raises(Exception, match="guard_against_unsupported_size"):
        file(torch.randn(3, 1, 11))


@pytest.mark.parametrize(
    ("precision", "kernel", "least"),
    [
        ("w8a8-dynamic", "DynamicQuantizeMatMul", 33),
        ("w8a8-dynamic-token", "MatMulIntegerToFloat", 33),
        ("w8a8-dynamic-token-asymmetric", "MatMulIntegerToFloat", 36),
        pytest.param("w8g16", "MatMulNBits", 40, marks=needs_blocks),
        pytest.param("w4g16", "MatMulNBits", 18, marks=needs_blocks),
    ],
)
@pytest.mark.parametrize("has_data", [False, True])
def test_a_linear_without_a_fixed_range_has_a_kernel(precision, kernel, least, has_data, tmp_path):
    model, x = nn.Sequential(nn.Linear(40, 48), nn.GELU(), nn.Linear(48, 32, bias=False)).eval(), torch.randn(64, 9, 40)
    student = fq.quantize(model, x[:2], [x] if has_data else None, precision, overrides={"*": precision})
    file, x = exported(student, x[:2], tmp_path), torch.randn(3, 9, 40)
    assert file.kernels()[kernel] == 2 and snr(model, student, x) > least
    assert snr(student, file, x) > (60 if "dynamic" in precision else 38)  # MatMulNBits rounds its input too


def test_fixed_ranges_need_data():
    with pytest.raises(fq.DataError, match=r"no data.*w8a8-dynamic"):
        fq.quantize(tagger(), tokens(), None)
    with pytest.raises(fq.ConfigError, match="need data"):
        fq.quantize(tagger(), tokens(), None, "w4g32", effort="thorough")


def test_indices_and_their_weights_have_one_free_length(tmp_path):
    def inputs(count):
        return torch.randint(300, (count,)), (torch.tensor([0, 5, 9]), torch.rand(count))

    model = Pair(lambda self, x, y: self.bag(x, *y), bag=nn.EmbeddingBag(300, 16, mode="sum"))
    assert 35 < snr(model, exported(fq.quantize(model, inputs(37), None), inputs(37), tmp_path), inputs(12)) < 60
