import copy
import json
import os
import tempfile
import threading

import numpy as np
import onnx
import pytest
import torch
from helpers import Net, OnnxModel, batches, conv, images, small_resnet, snr, unit
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fxquant as fq
from fxquant import amct
from fxquant.distillation.snapshot import Snapshot

pytestmark = pytest.mark.slow

W4 = "distill_weight_quant_config { arq_distill { dst_type: INT4 } }"
A4 = "distill_data_quant_config { ulq_quantize { dst_type: INT4 } }"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def created(model, text="", example=None, groups=True, **options):
    with open("simple.cfg", "w") as file:
        file.write(text)
    example = images() if example is None else example
    amct.create_distill_config("config.json", model, example, "simple.cfg")
    if not groups:
        with open("config.json") as file:
            config = json.load(file)
        with open("config.json", "w") as file:
            json.dump(config | {"distill_group": []}, file)
    return amct.create_distill_model("config.json", model, example, **options)


def distilled(model, text="", data=None, groups=True, **options):
    return amct.distill(model, created(model, text, groups=groups), "config.json", data or batches(), **options)


def state_of(module):
    return copy.deepcopy(module.state_dict())


def assert_same(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0)


class AscendQuant(OpRun):
    op_domain = ""

    def _run(self, x, scale, offset, dst_type):
        half = {"INT8": 128, "INT4": 8}[dst_type]
        return (np.clip(np.rint(x * scale) + offset, -half, half - 1) - offset,)  # the compiler takes the offset off


class AscendDequant(OpRun):
    op_domain = ""

    def _run(self, x, parameter, dtype):
        assert parameter.dtype == np.uint64 and dtype == 0 and np.array_equal(x, np.rint(x))
        return (x.astype(np.float32) * parameter.astype(np.uint32).view(np.float32).reshape(-1, *[1] * (x.ndim - 2)),)


def on_ascend(path, x):
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        if tensor.data_type in (onnx.TensorProto.INT8, onnx.TensorProto.INT32):  # the reference wants one type
            tensor.CopyFrom(
                onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype(np.float32), tensor.name)
            )
    (y,) = ReferenceEvaluator(model, new_ops=[AscendQuant, AscendDequant]).run(
        None, {model.graph.input[0].name: x.numpy()}
    )
    return torch.from_numpy(y)


def assert_files_match(model, student, x):
    amct.save_distill_model(student, "out/net", x, "out/record.txt")
    for y in (OnnxModel("out/net_fake_quant_model.onnx")(x)[0], on_ascend("out/net_deploy_model.onnx", x)):
        assert (y - student(x)).norm() < 0.3 * (model(x) - student(x)).norm()


def test_an_amct_script(folder):
    model, x = small_resnet(), images(4)
    loader = DataLoader(TensorDataset(images(32), torch.zeros(32)), batch_size=8, shuffle=True)
    amct.create_distill_config("config.json", model, x)
    student = amct.create_distill_model("config.json", model, x)
    assert amct.distill(model, student, "config.json", loader) is student and snr(model, student, x) > 35
    amct.save_distill_model(
        student, "out/net", x, input_names=["in"], output_names=["out"], dynamic_axes={"in": [0], "out": [0]}
    )
    written = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    assert written == {
        "config.json",
        "out/net_fake_quant_model.onnx",
        "out/net_deploy_model.onnx",
        "amct_log/scale_offset_record.txt",
    }
    layer = student.get_submodule("1.a.0")
    assert {name.rpartition(".")[2] for name, _ in layer.named_parameters()} >= {
        "acts_clip_max",
        "acts_clip_min",
        "wts_scales",
        "wts_offsets",
    }
    assert OnnxModel("out/net_fake_quant_model.onnx")(images(7))[0].shape == (7, 10)
    assert not any("Linear" in node.op_type for node in onnx.load("out/net_fake_quant_model.onnx").graph.node)

    deployed = onnx.load("out/net_deploy_model.onnx")
    nodes, stored = {node.name: node for node in deployed.graph.node}, {t.name: t for t in deployed.graph.initializer}
    assert [nodes[f"1.a.0{end}"].op_type for end in (".quant", "", ".dequant")] == [
        "AscendQuant",
        "Conv",
        "AscendDequant",
    ]
    assert [stored[name].data_type for name in nodes["6"].input[1:]] == [onnx.TensorProto.INT8, onnx.TensorProto.INT32]
    assert list(stored[nodes["6"].input[1]].dims) == [8, 10] and list(stored["6.dequant.param"].dims) == [1]
    assert [entry.version for entry in deployed.opset_import] == [11]
    record = (folder / "amct_log/scale_offset_record.txt").read_text().split("record {")[2]
    assert (
        'key: "1.a.0"' in record
        and "offset_d: -128" in record
        and record.count("scale_w") == record.count("offset_w: 0") == 8
    )
    assert float(record.split("scale_d:")[1].split()[0]) == pytest.approx(
        layer.input_quantizer.acts_clip_max.item() / 255
    )
    assert_same(fq.load(model, x, fq.save(student, "student.safetensors"))(x), student(x))


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.out = unit(), unit(), nn.Linear(8, 3)

    def forward(self, a, b):
        return self.out(self.left(a) + self.right(b))


class FromDict(amct.DistillSampleBase):
    @staticmethod
    def get_model_input_data(samples):
        return samples["pair"]


def test_several_inputs_and_a_sample_instance():
    model, example = TwoInputs().eval(), (images(), images())
    data = [{"pair": [images(8), images(8)], "name": "x"} for _ in range(3)]
    student = amct.distill(model, created(model, example=example), "config.json", data, sample_instance=FromDict())
    amct.save_distill_model(student, "out/", example)
    assert snr(student, OnnxModel("out/fake_quant_model.onnx"), example) > snr(model, student, example) + 6 > 36
    with pytest.raises(RuntimeError, match="sample_instance must give"):
        amct.distill(model, student, "config.json", [{"pair": 3}], sample_instance=FromDict())


def test_another_target_gives_a_file_for_that_runtime():
    model, x = nn.Sequential(unit(3, 8, nn.ReLU6), unit(8, 8, nn.SiLU), conv(8)).eval(), images()
    student = amct.distill(model, created(model, target="onnxruntime"), "config.json", batches())
    amct.save_distill_model(student, "net", x)
    assert OnnxModel("net_deploy_model.onnx").kernels()["QLinearConv"] == 4 and snr(model, student, x) > 25
    fresh = created(model, target="onnxruntime")
    fresh.load_state_dict(student.state_dict())
    assert_same([fresh(x), fq.load(model, x, fq.save(student, "student.safetensors"))(x)], [student(x)] * 2)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"epochs": 0}, ValueError, "epochs"),
        ({"epochs": 1.5}, TypeError, "epochs"),
        ({"lr": "0.1"}, TypeError, "lr"),
        ({"loss": 3}, TypeError, "loss"),
        ({"optimizer": torch.optim.SGD}, TypeError, "optimizer"),
        ({"config_file": "absent.json"}, OSError, "absent.json"),
        ({"config_file": "folder/"}, ValueError, "must name a file"),
        ({"train_loader": []}, ValueError, "empty"),
        ({"train_loader": [("text",)]}, ValueError, "does not fit"),
        ({"train_loader": [torch.full((2, 3, 8, 8), torch.nan)]}, RuntimeError, "NaN"),
        ({"compress_model": nn.ReLU()}, RuntimeError, "not a student"),
        ({"model": unit(3, 5)}, RuntimeError, "not made from this model"),
    ],
)
def test_bad_arguments_have_amcts_types(change, error, cause):
    model = unit()
    arguments = {
        "model": model,
        "compress_model": created(model),
        "config_file": "config.json",
        "train_loader": batches(),
    }
    with pytest.raises(error, match=cause):
        amct.distill(**arguments | change)


def test_bad_models_and_exports_have_amcts_types(folder):
    model = unit()
    with pytest.raises(FileNotFoundError):
        amct.create_distill_config("config.json", model, images(), "absent.cfg")
    with pytest.raises(RuntimeError, match="already quantized"):
        amct.create_distill_model("config.json", created(model), images())
    with pytest.raises(RuntimeError, match="call distill"):
        amct.save_distill_model(created(model), "out/net", images())
    for options in ({"dynamic_axes": {"input": [-1]}}, {"output_names": [3]}):
        with pytest.raises(RuntimeError):
            amct.save_distill_model(distilled(model), "net", images(), "record.txt", **options)
    assert {path.name for path in folder.iterdir()} == {"config.json", "simple.cfg"}


def test_epochs_lr_and_loss_are_honoured(monkeypatch):
    model, data, steps, rates, losses = unit(), batches(), [], [], []
    step = torch.optim.Adam.step
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: steps.append(self.param_groups[-1]["lr"]) or step(self))
    for epochs, lr in [(1, 1e-3), (3, 1)]:
        steps.clear()
        distilled(model, W4, data, epochs=epochs, lr=lr, loss=lambda a, b: losses.append(0) or (a - b).abs().mean())
        assert len(steps) == 4 * epochs
        rates.append(steps[0])
    assert rates[1] == pytest.approx(1000 * rates[0]) and losses


def test_fault_1_weights_keep_a_float_master_and_inference_changes_nothing():
    model = unit()
    student = distilled(model, W4)
    before = state_of(student)
    student.train()(images())
    student.eval()(images())
    assert_same(student.state_dict(), before)
    assert_same(student.get_submodule("0").weight, model[0].weight)


@pytest.mark.parametrize("algorithm", ["arq_distill", "ulq_distill"])
def test_fault_2_only_ulq_learns_weight_scales(algorithm, monkeypatch):
    monkeypatch.setattr(Snapshot, "finish", lambda self, keep: None)
    scales = distilled(unit(), W4.replace("arq_distill", algorithm)).get_submodule("0").weight_quantizer.wts_scales
    assert bool((scales != 1).any()) == scales.requires_grad == (algorithm == "ulq_distill")


@pytest.mark.parametrize("text", ["", W4, W4 + A4])
def test_fault_3_every_width_is_exported_as_it_was_trained(text, folder):
    model = small_resnet()
    student = distilled(model, text)
    assert_files_match(model, student, images(8))
    assert ('wts_type: "INT4"' in (folder / "out/record.txt").read_text()) == bool(text)


def test_fault_4_cost_is_linear_in_depth(monkeypatch):
    calls, compute = [], fq.nn.QuantLayer.compute
    monkeypatch.setattr(fq.nn.QuantLayer, "compute", lambda *args: calls.append(0) or compute(*args))
    per_layer = []
    for depth in (2, 8):
        calls.clear()
        distilled(nn.Sequential(*(unit(3, 3) for _ in range(depth))))
        per_layer.append(len(calls) / depth)
    assert per_layer[1] < 1.2 * per_layer[0]


def test_fault_5_a_teacher_in_train_mode_is_neither_changed_nor_noisy():
    model = nn.Sequential(unit(), nn.Dropout(), conv(4)).train()
    before, student = state_of(model), distilled(model)
    assert_same(model.state_dict(), before)
    assert model.training and snr(model.eval(), student, images()) > 30


def test_fault_6_a_model_that_cannot_be_deep_copied_is_left_alone():
    model = Net(lambda self, x: self.unit(x), unit=unit())
    model.lock = threading.Lock()
    student = distilled(model)
    amct.save_distill_model(student, "net", images())
    assert type(model.unit[0]) is nn.Conv2d and isinstance(student.get_submodule("unit.0"), fq.nn.QuantLayer)


def test_fault_7_an_input_after_a_relu_uses_all_codes_and_fixed_min_pins_others():
    model = nn.Sequential(unit(), conv(4)).eval()
    lows = [distilled(model).get_submodule(name).input_quantizer.ends()[0] for name in ("0.0", "1")]
    pinned = distilled(model, "distill_data_quant_config { ulq_quantize { fixed_min: true } }")
    assert lows[0] < -2 and lows[1] == 0 == pinned.get_submodule("0.0").input_quantizer.ends()[0]


def test_fault_8_narrow_and_wide_ranges_fare_alike():
    model, data, x = conv(bias=False), batches(), images(8)
    found = [
        snr(model, distilled(nn.Sequential(model), A4, [size * y for y in data]), size * x) for size in (1e-3, 1e3)
    ]
    assert found[0] == pytest.approx(found[1], abs=0.5) and found[0] > 15


def test_fault_9_batch_num_counts_but_a_groups_ranges_see_all_the_data():
    def top(text, groups):
        data = [torch.rand(8, 3, 8, 8) * size for size in (1, 10, 10, 10)]
        return distilled(unit(), text, data, groups).get_submodule("0").input_quantizer.acts_clip_max

    assert (
        top("", False) < 1.5
        and top("batch_num: 2", False) > 9
        and top("batch_num: 99", False) > 9
        and top("", True) > 9
    )
    preset = "distill_data_quant_config { ulq_quantize { clip_max_min { clip_max: 3 clip_min: -1 } } }"
    assert top(preset, False) == 3


def test_fault_10_only_distill_calibrates_and_a_reloaded_student_stays_calibrated():
    model, data, x = unit(), batches(), images()
    smoked = created(model)
    smoked(1000 * x)
    assert_same(amct.distill(model, smoked, "config.json", data).state_dict(), distilled(model, data=data).state_dict())
    fresh = created(model)
    fresh.load_state_dict(smoked.state_dict())
    assert_same(fresh(x), smoked(x))


def test_fault_11_export_reads_the_parameters_as_they_are_now():
    model = unit()
    student = distilled(model)
    student.get_submodule("0").input_quantizer.acts_clip_max.data /= 3
    student.get_submodule("0").weight_quantizer.wts_scales.data *= 3
    assert_files_match(model, student, images(8))


@pytest.mark.parametrize("holds_student", [True, False])
def test_fault_15_an_optimizer_keeps_its_settings(holds_student):
    seen = []

    class Watched(torch.optim.SGD):
        def step(self):
            group = self.param_groups[0]
            seen.append(
                (
                    group["lr"],
                    group["momentum"],
                    group["weight_decay"],
                    any(p.grad is not None for p in group["params"]),
                )
            )
            super().step()

    model = unit()
    student = created(model)
    optimizer = Watched((student if holds_student else model).parameters(), 0.01, momentum=0.7, weight_decay=0.02)
    amct.distill(model, student, "config.json", batches(), optimizer=optimizer)
    assert seen == [(0.01, 0.7, 0.02, True)] * 4 and all(p.grad is None for p in model.parameters())


def test_fault_16_distillation_never_ends_worse_than_calibration():
    model, data, x = small_resnet(), batches(), images(64)
    calibrated = snr(model, distilled(model, W4 + "batch_num: 4", data, groups=False), x)
    student = created(model, W4)
    amct.distill(model, student, "config.json", data, optimizer=torch.optim.SGD(student.parameters(), 1e6))
    assert min(snr(model, student, x), snr(model, distilled(model, W4, data, lr=100), x)) > calibrated + 2


def test_fault_17_a_linear_may_be_channel_wise_and_a_conv_per_tensor():
    model = small_resnet()
    for flag, sizes in [("true", (8, 10)), ("false", (1, 1))]:
        student = distilled(model, f"distill_weight_quant_config {{ arq_distill {{ channel_wise: {flag} }} }}")
        first, last = student.get_submodule("0.0"), student.get_submodule("6")
        assert tuple(len(layer.weight_quantizer.wts_scales) for layer in (first, last)) == sizes
    before_the_norm = first.integers(None).scales / first.gains()
    torch.testing.assert_close(before_the_norm, before_the_norm[:1].expand(8))


def test_fault_18_dumps_go_to_a_temporary_file_and_change_nothing(monkeypatch):
    model, data, spilled, spill = small_resnet(), batches(), [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: spilled.append(0) or spill(**options))
    in_memory = distilled(model, data=data).state_dict()
    assert not spilled
    assert_same(distilled(model, "data_dump: true", data).state_dict(), in_memory)
    assert spilled and sorted(os.listdir()) == ["config.json", "simple.cfg"]


@pytest.mark.parametrize("channel_wise", ["true", "false"])
def test_fault_19_zero_and_negative_gammas_export(channel_wise, folder):
    model = nn.Sequential(unit(), conv(4)).eval()
    model[0][1].weight.data[:2] = torch.tensor([0.0, -1.0])
    student = distilled(model, f"distill_weight_quant_config {{ arq_distill {{ channel_wise: {channel_wise} }} }}")
    assert_files_match(model, student, images(8))
    assert "scale_w: 0\n" not in (folder / "out/record.txt").read_text() and snr(model, student, images()) > 25


def test_fault_20_no_onnx_before_saving_and_no_needless_strictness(folder, monkeypatch):
    monkeypatch.delattr(torch.onnx, "export")
    model, x = unit().double(), images().double()
    amct.create_distill_config(folder / "config.json", nn.DataParallel(model), [x])
    student = amct.create_distill_model(folder / "config.json", model, {"input": x})
    data = ({"input": batch, "label": 0} for batch in batches())
    amct.distill(model, student, folder / "config.json", data, lr=1, loss=lambda a, b: (a - b).abs().mean())
    assert snr(model, student, x) > 30 and os.listdir() == ["config.json"]
