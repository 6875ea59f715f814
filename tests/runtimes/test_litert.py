import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from device_models import MODELS
from helpers import Net, conv, images, small_resnet, unit
from litert_cases import CASES, after_conv
from litert_files import assert_near, contents, student_of
from torch import nn

import fxquant as fq
from fxquant.graph.op_table import Trait, kinds_with
from fxquant.graph.ops import ops
from fxquant.graph.trees import tensors_in
from fxquant.placement import quantizers_of
from fxquant.runtimes.litert import layers, table, translation
from fxquant.targets.kinds import LAYER_KINDS

litert = pytest.importorskip("ai_edge_litert.interpreter")
schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
pytestmark = pytest.mark.runtime


KERNELS = [litert.OpResolverType.AUTO, litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES]


def run(path, tensors, kernels=KERNELS[0]):
    """As a user would, who has only the file."""
    interpreter = litert.Interpreter(str(path), experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    for details, x in zip(interpreter.get_input_details(), tensors, strict=True):
        x, (scale, zero_point) = x.permute(0, 2, 3, 1) if x.dim() == 4 else x, details["quantization"]
        x = (x / scale + zero_point).round().clamp(-128, 127).to(torch.int8) if scale else x
        interpreter.set_tensor(details["index"], x.contiguous().numpy())
    interpreter.invoke()
    results = []
    for details in interpreter.get_output_details():
        y, (scale, zero_point) = torch.from_numpy(interpreter.get_tensor(details["index"])), details["quantization"]
        y = (y.float() - zero_point) * (scale or 1)
        results.append(y.permute(0, 3, 1, 2) if y.dim() == 4 else y)
    return results


@pytest.mark.parametrize("name", CASES)
def test_each_op_is_int8_and_near_the_model_with_both_kinds_of_kernel(name, tmp_path):
    model, x = CASES[name](), images(32)
    student = student_of(model, x, solver="nearest")
    path = fq.export_litert(student, x[:2], tmp_path / "model.tflite", io_dtype=torch.int8)
    types = {tensor.type for tensor in contents(path)[0].subgraphs[0].tensors}
    assert types == {schema.TensorType.INT8, schema.TensorType.INT32}
    for kernels in KERNELS:
        assert_near(model(x[:2]), run(path, [x[:2]], kernels), 24)
    assert torch.equal(
        tensors_in(fq.load(model, x[:2], fq.save(student, tmp_path / "saved"))(x))[0], tensors_in(student(x))[0]
    )


@pytest.mark.parametrize("name", MODELS)
def test_a_model_for_a_device_runs_wholly_on_an_ethos_u55(name, tmp_path):
    pytest.importorskip("ethosu.vela")
    build, shape = MODELS[name]
    model, x = build(), torch.randn(32, *shape)
    student = student_of(model, x)
    assert not fq.report(model, student, x).left_float
    path = fq.export_litert(student, x[:1], tmp_path / "model.tflite", io_dtype=torch.int8)
    assert_near(model(x[:1]), run(path, [x[:1]]), 28)
    options = ["--accelerator-config", "ethos-u55-256", "--output-dir", str(tmp_path)]
    assert "CPU operators = 0 " in subprocess.check_output(
        [sys.executable, "-m", "ethosu.vela", path, *options], text=True
    )


def test_the_file_holds_the_integers_of_the_student_aligned_and_nothing_of_the_user(tmp_path):
    student = student_of(small_resnet(), x := images(32))
    path = fq.export_litert(student, x[:2], tmp_path / "model.tflite")
    (model, names), content = contents(path), path.read_bytes()
    assert names[0] == "QUANTIZE" and names[-1] == "DEQUANTIZE" and not {"TRANSPOSE", "MAXIMUM"} & set(names)
    graph, found = model.subgraphs[0], [op for op in ops(student) if op.kind == "quant_layer"]
    written = [
        each for each, name in zip(graph.operators, names, strict=True) if name in ("CONV_2D", "FULLY_CONNECTED")
    ]
    for layer, operator in zip(found, written, strict=True):
        codes, scales, bias, _ = layer.module.integers(*quantizers_of(layer))
        weights, biases = (graph.tensors[index] for index in operator.inputs[1:])
        assert model.buffers[weights.buffer].data.view(np.int8).tolist() == codes.flatten().tolist()
        assert model.buffers[biases.buffer].data.view(np.int32).tolist() == bias.tolist()
        assert weights.quantization.scale.tolist() == scales.tolist() and codes.min() >= -127
        assert content.index(model.buffers[weights.buffer].data.tobytes()) % 16 == 0
    assert torch.allclose(run(path, [x[:2]])[0], student(x[:2]), atol=1e-5)
    assert (
        b".py" not in content and str(tmp_path).encode() not in content and x[0, 0, 0].numpy().tobytes() not in content
    )


def test_named_inputs_and_outputs_in_torchs_order(tmp_path):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = conv(), nn.Linear(5, 4)

        def forward(self, image, extra):
            y = self.a(image) + self.b(extra)[:, :, None, None]
            return {"sum": y, "again": y, "given": extra}

    model, given = Pair().eval(), (images(32), torch.randn(32, 5))
    student, example = fq.quantize(model, given, [given], target="litert"), tuple(x[:1] for x in given)
    path = fq.export_litert(student, example, tmp_path / "a.tflite", channels_last=False, output_names=["y", "z", "e"])
    found = litert.Interpreter(str(path)).get_signature_runner()(image=example[0].numpy(), extra=example[1].numpy())
    assert_near(model(*example), [torch.from_numpy(found[name]) for name in "yze"], 30)
    path = fq.export_litert(student, example, tmp_path / "b.tflite", io_dtype=torch.int8)
    assert_near(model(*example), run(path, example), 30)


def test_narrow_weights_and_activations_stay_within_their_grids(tmp_path):
    student = student_of(small_resnet(), x := images(32), "w4a5")
    assert_near(student(x[:2]), run(fq.export_litert(student, x[:2], tmp_path / "model.tflite"), [x[:2]]), 45)


def test_a_clip_whose_size_is_read_leaves_no_operator(tmp_path):
    model = Net(lambda self, x: (y := self.a(x)).view(y.shape[0], -1, 8, 8), a=unit())
    path = fq.export_litert(student_of(model, x := images(32)), x[:2], tmp_path / "model.tflite")
    assert contents(path)[1] == ["QUANTIZE", "CONV_2D", "DEQUANTIZE"]


def test_a_student_of_another_target_works_or_is_refused(tmp_path):
    path, x = tmp_path / "model.tflite", images(32)
    with pytest.raises(fq.ExportError, match=r"`6`: its result stays float.*target='litert'"):
        fq.export_litert(student_of(small_resnet(), x, target="onnxruntime"), x[:2], path)
    with pytest.raises(fq.ExportError, match="reads a float tensor"):
        fq.export_litert(fq.capture(unit(act=nn.Tanh)[2:], x), x[:2], path)
    assert not path.exists()
    unsigned = student_of(nn.Sequential(unit(), conv(4)), x, "w7a8", target="onnxruntime")
    assert_near(unsigned(x[:2]), run(fq.export_litert(unsigned, x[:2], path), [x[:2]]), 45)


@pytest.mark.parametrize("fault", ["padding", "bias"])
def test_a_faulty_file_is_not_moved_into_place(fault, tmp_path, monkeypatch):
    student = student_of(nn.Sequential(unit(stride=2), unit(4), conv(4)), x := images(32))
    stored = layers.Weights.stored
    if fault == "padding":
        monkeypatch.setattr(layers, "padding_of", lambda windows: "SAME")
    else:
        monkeypatch.setattr(
            layers.Weights, "stored", lambda own, *args: stored(own._replace(bias=own.bias // 2), *args)
        )
    with pytest.raises(fq.ExportError, match=r"`0\.0` is off by \d+ steps"):
        fq.export_litert(student, x[:2], tmp_path / "model.tflite")
    assert not list(tmp_path.iterdir())


def test_the_table_and_the_writers_agree():
    assert fq.targets.LITERT.kernels.keys() - set(LAYER_KINDS) <= translation.WRITERS.keys()
    assert table.BINARY.keys() <= kinds_with(Trait.BINARY)
    for entry in (table.UNARY | table.BINARY).values():
        assert hasattr(schema.BuiltinOperator, entry.builtin.name)
        assert entry.builtin.options is None or hasattr(schema.BuiltinOptions, f"{entry.builtin.options}Options")


def test_bad_options_and_a_missing_runtime_are_named(tmp_path, monkeypatch):
    student = student_of(unit(), x := images(8))
    with pytest.raises(fq.ConfigError, match="io_dtype"):
        fq.export_litert(student, x, tmp_path / "model.tflite", io_dtype=torch.uint8)
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    with pytest.raises(fq.ExportError, match=r"fxquant\[litert\]"):
        fq.export_litert(student, x, tmp_path / "model.tflite")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda y: y.cumprod(1), "no kernel for 'cumprod'"),
        (lambda y: F.max_pool2d(y, 2, padding=1, dilation=2), "no dilation"),
        (lambda y: (y[:, :2].mul_(2), y)[1], "writes into"),
    ],
)
def test_what_litert_lacks_is_named_before_calibration(function, message):
    with pytest.raises(fq.ConfigError, match=message):
        student_of(after_conv(lambda _, y: function(y)), images(8))


def test_a_residual_is_not_overwritten_through_a_reshape(tmp_path):
    def run(self, x):
        y = self.a(x) + self.b(x)
        return y + self.c(y.view(-1, 4, 2).softmax(-1).flatten(1))

    model, x = Net(run, a=nn.Linear(3, 8), b=nn.Linear(3, 8), c=nn.Linear(8, 8)), torch.randn(32, 3)
    fq.export_litert(student_of(model, x), x[:2], tmp_path / "model.tflite")
