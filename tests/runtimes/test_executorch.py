import sys
from pathlib import Path

import device_models
import pytest
import torch
import torch.nn.functional as F
from helpers import Net, conv, images, norm, quantized, small_resnet, snr, unit
from torch import nn

import fxquant as fq
from fxquant.export.job import ExportJob
from fxquant.graph.comparing import Noise
from fxquant.graph.info import info_of
from fxquant.graph.ops import ops
from fxquant.graph.trees import tensors_in
from fxquant.nn import QuantLayer
from fxquant.runtimes.executorch.decompositions.registry import OWN_DECOMPOSITIONS, aten
from fxquant.runtimes.executorch.primitives import XnnpackPrimitives
from fxquant.runtimes.executorch.write import RUNTIME

BY_TOKEN = "w8a8-dynamic-token-asymmetric"
LAYERS = {"Conv2d", "DepthwiseConv2d", "ConvTranspose2d", "FullyConnected"}


@pytest.fixture
def pte():
    pytest.importorskip("executorch")
    import pte_contents as pte

    return pte


def run(path, x):
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(path)
    return [y.clone() for y in program.load_method("forward").execute([x])]


def rare_layers():
    """A 3-D conv, a grouped transposed one, a lone norm, reflected padding, and a layer on a constant."""

    def forward(self, x):
        x = self.up(self.volume(x).flatten(1, 2))
        return self.last(self.norm(x.relu())) + self.offset(self.stored)[:, None, None]

    volume, up = nn.Conv3d(2, 2, 3, (2, 1, 1), 1), nn.ConvTranspose2d(4, 4, 2, 2, groups=2)
    last, stored = conv(4, 4, padding_mode="reflect"), nn.Parameter(torch.randn(3))
    return Net(forward, volume=volume, up=up, norm=norm(4), last=last, offset=nn.Linear(3, 4), stored=stored)


def transformer():
    return nn.Sequential(nn.Linear(8, 16), nn.TransformerEncoderLayer(16, 2, 32, activation="gelu")).eval()


MODELS = device_models.MODELS | {"rare_layers": (rare_layers, (2, 4, 5, 5)), "transformer": (transformer, (5, 8))}
FLOAT_INSIDE = {"yolo": set(), "unet": {"StaticResizeBilinear2D"}}


@pytest.mark.runtime
@pytest.mark.parametrize("name", MODELS)
def test_xnnpack_runs_all_of_a_model_as_the_student_does(name, pte, tmp_path):
    torch.manual_seed(0)
    build, shape = MODELS[name]
    model, x = build(), torch.randn(32, *shape)
    student = fq.quantize(model, x[:2], x, target="executorch")
    path = fq.export_executorch(student, x[:2], tmp_path / "model.pte")
    contents = pte.Contents.of(path)
    assert (len(contents.graphs), contents.outside) == (1, [])
    in_float = set(contents.nodes(on_integers=False))
    assert not in_float & LAYERS and in_float == FLOAT_INSIDE.get(name, in_float)
    assert Noise().add(tensors_in(student(x[2:4])), run(path, x[2:4])).decibels > snr(model, student, x[2:4]) + 10


@pytest.mark.runtime
def test_the_file_of_a_saved_student_keeps_its_numbers_and_nothing_of_the_users(pte, tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(unit(3, 8), nn.Flatten(), nn.Linear(512, 4)).eval(), images()
    fq.save(quantized(model, target="executorch"), tmp_path / "student")
    student = fq.load(model, x, tmp_path / "student")
    assert not fq.report(model, student, x).left_float
    path = fq.export_executorch(student, x, tmp_path / "model.pte")
    content, lowered = path.read_bytes(), ExportJob(student, x).lowered(XnnpackPrimitives("executorch"))
    for layer in (module for module in lowered.modules() if hasattr(module, "weight_scale")):
        assert layer.weight.min() >= -127
        assert layer.weight.movedim(1, -1).contiguous().numpy().tobytes() in content
        assert layer.weight_scale.numpy().tobytes() in content
    assert torch.equal(run(path, x)[0], student(x))
    for private in (
        x[0, 0, 0].numpy().tobytes(),
        b".py",
        str(Path(__file__).parents[1]).encode(),
        str(tmp_path).encode(),
    ):
        assert private not in content


@pytest.mark.runtime
def test_layers_that_an_override_or_a_repair_leaves_float_are_delegated_too(pte, tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(unit(), unit(4), unit(4), conv(4)).eval(), images()
    student = quantized(model, target="executorch", overrides={"1": "float"}, min_snr_db=38)
    widened = sum(not each.precision.activations for each in student.modules() if isinstance(each, QuantLayer))
    path = fq.export_executorch(student, x, tmp_path / "model.pte")
    contents = pte.Contents.of(path)
    assert widened and not contents.outside and contents.nodes(on_integers=False)["Conv2d"] == 1 + widened
    assert Noise().add(model(x), run(path, x)[0]).decibels > 48


@pytest.mark.runtime
def test_a_student_of_another_target_works_or_is_told_why_not(pte, tmp_path):
    torch.manual_seed(0)
    x, path = images(), tmp_path / "model.pte"
    student = quantized(nn.Sequential(unit(), unit(4), conv(4)).eval(), precision="w8a6")  # unsigned, and narrow
    example = x.contiguous(memory_format=torch.channels_last)
    assert Noise().add(student(x), run(fq.export_executorch(student, example, path), x)[0]).decibels > 55
    with pytest.raises(fq.ExportError, match=r"made for 'onnxruntime'.*`6` in float.*target='executorch'"):
        fq.export_executorch(quantized(small_resnet()), x, path)


@pytest.mark.runtime
def test_a_wrong_file_does_not_replace_the_old_one(pte, tmp_path, monkeypatch):
    compute, path = XnnpackPrimitives.compute, tmp_path / "model.pte"
    monkeypatch.setattr(XnnpackPrimitives, "compute", lambda *arguments: compute(*arguments) * 0.9)
    path.write_bytes(b"old")
    with pytest.raises(fq.ExportError, match="in ExecuTorch the file differs"):
        fq.export_executorch(quantized(unit(), target="executorch"), images(), path)
    assert path.read_bytes() == b"old"


@pytest.mark.runtime
@pytest.mark.slow
def test_a_text_model_takes_any_length_up_to_its_bound_with_integer_weights(pte, tmp_path):
    def forward(self, tokens):
        x = self.table(tokens)
        return self.head(F.scaled_dot_product_attention(self.query(x), x, x, (tokens > 0)[:, None])).sum(1)

    torch.manual_seed(0)
    model = Net(forward, table=nn.Embedding(1000, 64), query=nn.Linear(64, 64), head=nn.Linear(64, 64))
    tokens = torch.randint(1, 1000, (32, 9)) * (torch.arange(9) < torch.randint(2, 10, (32, 1)))
    student = fq.quantize(model, tokens[:2], tokens, target="executorch", overrides={"query": "w8a8"})
    layers = {op.name: str(op.module.precision) for op in ops(student) if isinstance(op.module, QuantLayer)}
    assert layers == {"query": "w8a8", "head": BY_TOKEN}
    path = tmp_path / "model.pte"
    with pytest.raises(fq.ConfigError, match=r"FreeDim\('length', max="):
        fq.export_executorch(student, tokens[:1, :5], path, free_dims={"x": {1: "length"}})
    fq.export_executorch(student, tokens[:1, :5], path, free_dims={"x": {1: fq.FreeDim("length", max=9)}})
    assert RUNTIME.input_shapes(path) == {"x": [1, None]}
    assert path.stat().st_size < 0.35 * sum(each.nbytes for each in model.parameters())
    for text in (tokens[1:2, :1], tokens[1:2]):
        assert Noise().add(model(text), run(path, text)[0]).decibels > 33
    with pytest.raises(RuntimeError):
        run(path, tokens[:1].repeat(1, 2))


@pytest.mark.runtime
@pytest.mark.slow
def test_an_image_takes_other_sizes_and_raises_past_either_bound(pte, tmp_path):
    """The example is grey and channels last, which leaves it odd strides."""
    torch.manual_seed(0)
    model, x = (
        nn.Sequential(conv(1), nn.Upsample(scale_factor=2), nn.AvgPool2d(3, 1, 1), conv(4)),
        torch.randn(16, 1, 8, 6),
    )
    student = fq.quantize(model.eval(), x[:2], x, target="executorch")
    free_dims = {"input": {2: fq.FreeDim("height", max=12), 3: fq.FreeDim("width", max=12)}}
    example = x[:1].to(memory_format=torch.channels_last)
    path = fq.export_executorch(student, example, tmp_path / "model.pte", free_dims=free_dims)
    other = torch.randn(1, 1, 5, 11)
    assert Noise().add(model(other), run(path, other)[0]).decibels > 28
    with pytest.raises(RuntimeError):
        run(path, torch.randn(1, 1, 13, 2))


def test_a_repair_gives_a_linear_dynamic_scales_before_it_gives_up_integers():
    torch.manual_seed(0)
    model, x = nn.Linear(32, 32, bias=False), torch.randn(64, 4, 32) * torch.tensor([1, 1, 1, 30])[:, None]
    student = fq.quantize(nn.Sequential(model), x[:2], x, target="executorch", min_snr_db=34)
    assert [precision for _, precision, _ in info_of(student).repairs] == [BY_TOKEN]


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "executorch", None)
    with pytest.raises(fq.ExportError, match=r"fxquant\[executorch\]"):
        fq.export_executorch(quantized(unit(), target="executorch"), images(), tmp_path / "model.pte")


def test_quantize_names_what_executorch_cannot_run():
    with pytest.raises(fq.ConfigError, match=r"`1`, even in float: it has no aten::avg_pool3d"):
        quantized(nn.Sequential(conv(), nn.AvgPool3d(2)), target="executorch")
    with pytest.raises(fq.ConfigError, match=r"cannot run `0`.*not w8a16"):
        quantized(unit(), target="executorch", precision="w8a16")


GAINS = torch.linspace(-1, 2, 4)
CALLS = [
    (aten.slice.Tensor, 2, 1, None, 3),
    (aten.slice.Tensor, -1, 0, -1, 2),
    (aten.slice_scatter.default, torch.ones(2, 4, 2, 10), 2, -4, -2),
    (aten.copy.default, torch.arange(10.0)),
    (aten.select.int, 1, -1),
    (aten.unsqueeze.default, -2),
    (aten.split_with_sizes.default, [1, 3], 1),
    (aten.expand.default, [3, -1, 4, 7, 10]),
    *((aten.pad.default, [2, 1, -1, 3], mode) for mode in ("constant", "reflect", "replicate", "circular")),
    *((aten.upsample_nearest2d.vec, *sizes) for sizes in [([5, 23], None), (None, [2.0, 3.0]), (None, [1.3, 0.7])]),
    *(
        (op, *rest)
        for op in (aten.mean.dim, aten.sum.dim_IntList, aten.amax.default)
        for rest in [([1], True), ([3, 2],)]
    ),
    (aten.layer_norm.default, [7, 10], torch.linspace(-1, 1, 70).reshape(7, 10)),
    (aten.group_norm.default, 2, GAINS, -GAINS),
    (aten.instance_norm.default, GAINS, None, None, None, True, 0.1, 1e-3, False),
    (aten.instance_norm.default, None, GAINS, GAINS, GAINS.exp(), False, 0.1, 1e-3, False),
    (aten._softmax.default, 1, False),
    (aten._log_softmax.default, 2, False),
    (aten.elu.default, 1.5, 1.2, 0.7),
    (aten.prelu.default, GAINS),
    (aten.softplus.default, 2.0),
    (aten.pow.Tensor_Scalar, 3),
    *((op,) for op in (aten.mish.default, aten.silu.default, aten.hardsigmoid.default)),
    *((aten.avg_pool2d.default, [3], [2], [1], *flags) for flags in [(False, True), (True, True), (True, False)]),
    (aten.avg_pool2d.default, [2], [], [0], True, True, 3),
    (aten.adaptive_avg_pool2d.default, [3, 4]),
    (aten.adaptive_avg_pool2d.default, [7, 2]),
    (aten.adaptive_max_pool2d.default, [1, 5]),
    (aten.max_pool2d.default, [1], [2]),
]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: str(call[0]))
def test_a_decomposition_computes_what_its_op_does(call):
    op, *options = call
    x = 4 * torch.randn(2, 4, 7, 10, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(OWN_DECOMPOSITIONS[op](x, *options), op(x, *options), rtol=1e-5, atol=1e-5)


def test_attention_is_decomposed_right():
    query, key, value = torch.randn(3, 2, 2, 5, 4, generator=torch.Generator().manual_seed(0))
    for options in ({}, {"scale": 2.0}, {"is_causal": True}, {"attn_mask": torch.arange(5).expand(5, 5) < 3}):
        decomposed = OWN_DECOMPOSITIONS[aten.scaled_dot_product_attention.default](
            query, key, value, options.get("attn_mask"), 0.0, "is_causal" in options, scale=options.get("scale")
        )
        torch.testing.assert_close(decomposed, F.scaled_dot_product_attention(query, key, value, **options))
