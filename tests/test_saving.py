import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import Net, batches, conv, images, quantized, small_resnet, unit
from torch import nn

import fxquant as fq
from fxquant.patterns import op, rule

TESTS = Path(__file__).parent


def mobile():
    gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), conv(8, 8, 1), nn.Sigmoid())
    excite = Net(lambda self, x: x * self.gate(x), gate=gate)
    head = [nn.Flatten(2), nn.LayerNorm(64), nn.Linear(64, 3)]
    return nn.Sequential(
        unit(3, 8, nn.Hardswish), unit(8, 8, nn.ReLU6, groups=8), unit(8, 8, nn.SiLU), excite, conv(8), *head
    ).eval()


def branching():
    return Net(lambda self, x: self.a(x) if x.max() < 50 else self.b(x), a=unit(), b=unit())


def round_trip(student, model, folder, **options):
    return fq.load(model, images(), fq.save(student, folder / "student.safetensors"), **options)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (mobile, {"overrides": {"1": "w3a6", "2": "w8a16", "4": "float", "7": "hif8"}}),
        (mobile, {"target": "openvino", "precision": "w4a8"}),
        (small_resnet, {"target": fq.Target("mine", quantizes_conv_outputs=True, pair_limit=100)}),
    ],
)
def test_a_student_comes_back_exactly_and_trains_on(build, options, tmp_path):
    student, x = quantized(build(), **options), images(4)
    loaded = round_trip(student, build(), tmp_path)  # other weights: the file has them all
    assert torch.equal(student(x), loaded(x))
    for each in (student, loaded):
        each.train()(x).square().sum().backward()
        torch.optim.SGD(each.parameters(), 1e-4).step()
        each.eval()
    assert torch.equal(student(x), loaded(x))
    assert torch.equal(student(x), round_trip(loaded, build(), tmp_path)(x))


def test_a_branch_that_only_the_data_took_comes_back_without_the_data(tmp_path):
    model, data = branching(), [100 * images(8), images(8)]
    student = fq.quantize(model, images(), data)
    loaded = round_trip(student, model, tmp_path)
    assert all(torch.equal(loaded(x), student(x)) and not torch.equal(loaded(x), model(x)) for x in data)


def test_own_rules_and_passes_are_named_when_missing(tmp_path):
    @rule(op(nn.Tanh), exact=False)
    def harden():
        return nn.Hardtanh()

    def audit(graph):
        graph.graph.lint()

    model, x = nn.Sequential(unit(act=nn.Tanh), conv(4)).eval(), images()
    pipeline = fq.recipe(batches(), rules=[harden])
    pipeline.passes.insert(1, audit)
    student = pipeline(fq.capture(model, x))
    with pytest.raises(fq.CheckpointError, match="the pass `audit`, the rule `harden`"):
        round_trip(student, model, tmp_path)
    assert torch.equal(round_trip(student, model, tmp_path, rules=[harden], extensions=[audit])(x), student(x))


def test_bad_files_and_wrong_models_are_named(tmp_path):
    model, path = small_resnet(), tmp_path / "student.safetensors"
    content = fq.save(quantized(model), path).read_bytes()
    other_code = small_resnet()
    other_code[2] = nn.MaxPool2d(4)
    for wrong, cause in [
        (small_resnet(4), r"is \[8.*in the file"),
        (unit(), "not saved from"),
        (other_code, "it gives an error"),
    ]:
        with pytest.raises(fq.CheckpointError, match=cause):
            fq.load(wrong, images(), path)
    flipped = bytearray(content)
    flipped[-100] ^= 1
    damaged = {
        "truncated": content[:-10],
        "checksum": flipped,
        "newer": safetensors.torch.save({}, {"fxquant": json.dumps({"format": 2})}),
        "not written by": safetensors.torch.save(model.state_dict()),
    }
    for cause, changed in damaged.items():
        path.write_bytes(changed)
        with pytest.raises(fq.CheckpointError, match=cause):
            fq.load(model, images(), path)
    with pytest.raises(fq.CheckpointError, match="cannot read"):
        fq.load(model, images(), tmp_path / "absent")


def test_a_file_of_format_1_opens():
    x = torch.linspace(-2, 2, 384).sin().view(2, 3, 8, 8)
    student = fq.load(mobile(), x, TESTS / "fixtures/format1.safetensors")
    expected = json.loads((TESTS / "fixtures/format1.json").read_text())
    assert student(x).flatten().tolist() == pytest.approx(expected, abs=0.02)
    assert str(student.get_submodule("2.0").precision) == "w4a8"
