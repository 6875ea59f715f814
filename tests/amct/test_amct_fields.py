"""What the fields of a config do, seen as a user sees it. test_amct_flow.py has batch_num and data_dump."""

import json
import re
from pathlib import Path

import pytest
import torch
from helpers import batches, conv, images
from torch import nn

from fxquant import amct

W4 = "distill_weight_quant_config { arq_distill { dst_type: INT4 } }"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def distilled(model, data, text="", edits=(), **options):
    """From the .cfg `text`, with `edits` then made to the JSON."""
    Path("simple.cfg").write_text(text)
    path = Path("config.json")
    amct.create_distill_config(path, model, data[0], "simple.cfg")
    path.write_text(json.dumps(json.loads(path.read_text()) | dict(edits)))
    return amct.distill(model, amct.create_distill_model(path, model, data[0]), path, data, **options)


def toward_double(output, target):
    """Training is kept only if it gains, which a few steps on the usual loss may not."""
    return (output - 2 * target).square().mean()


def parameter(student, layer, name):
    (found,) = (value for path, value in student.get_submodule(layer).named_parameters() if path.endswith(name))
    return found


def clips(student, layer):
    return tuple(parameter(student, layer, name).item() for name in ("acts_clip_min", "acts_clip_max"))


def weight_bits(student, layer):
    codes = student.get_submodule(layer).integers(None).codes
    return 4 if -8 <= codes.min() <= codes.max() <= 7 else 8


def record_of(student):
    """For each layer, the values of each field."""
    amct.save_distill_model(student, "net", images(), "record.txt")
    layers = {}
    for field, value in re.findall(r'(\w+): "?([^"\n]+)', Path("record.txt").read_text()):
        if field == "key":
            fields = layers[value] = {}
        else:
            fields.setdefault(field, []).append(value)
    return layers


def inputs(fields):
    return f"distill_data_quant_config {{ ulq_quantize {{ {fields} }} }}"


def by_name(name, fields):
    return f'distill_override_layers {{ layer_name: "{name}" {fields} }}'


def test_each_field_of_a_layer_reaches_the_record():
    settings = {
        "pinned": inputs("fixed_min: true clip_max_min { clip_min: -0.5 clip_max: 2.55 }"),
        "narrow": inputs("fixed_min: false dst_type: INT4 clip_max_min { clip_min: -0.5 clip_max: 1 }"),
        "arq": "distill_weight_quant_config { arq_distill { dst_type: INT4 channel_wise: false } }",
        "ulq": "distill_weight_quant_config { ulq_distill { dst_type: INT4 channel_wise: false } }",
        "skipped": W4,
    }
    model = nn.Sequential()
    for name in settings:
        model.add_module(name, conv(3, 3))
    text = "".join(by_name(*setting) for setting in settings.items()) + 'quant_skip_layers: "skipped"'
    student = distilled(model, batches(), text, {"distill_group": []})
    record = record_of(student)

    assert record.keys() == settings.keys() - {"skipped"}
    grids = {name: (float(fields["scale_d"][0]), int(fields["offset_d"][0])) for name, fields in record.items()}
    assert grids["pinned"] == pytest.approx((0.01, -128))
    assert grids["narrow"] == pytest.approx((0.1, -3))
    assert (record["narrow"]["act_type"], record["narrow"]["wts_type"]) == (["INT4"], ["INT8"])
    assert (len(record["narrow"]["scale_w"]), weight_bits(student, "narrow")) == (3, 8)
    for name in ("arq", "ulq"):
        assert (len(record[name]["scale_w"]), weight_bits(student, name)) == (1, 4)
        assert (record[name]["act_type"], record[name]["wts_type"]) == (["INT8"], ["INT4"])


def test_a_skipped_layer_computes_in_float():
    model, x = nn.Sequential(conv(), nn.Linear(8, 8)), images()
    student = distilled(model, batches(), 'quant_skip_layer_types: "Linear"')
    assert torch.equal(student.get_submodule("1")(x), model[1](x)) and not torch.equal(student(x), model(x))


def test_an_override_by_name_beats_one_by_type_which_beats_the_global_fields():
    def clipped(size):
        return inputs(f"clip_max_min {{ clip_min: -{size} clip_max: {size} }}")

    model = nn.Sequential(conv(), nn.Linear(8, 8), nn.Linear(8, 8))
    by_type = f'distill_override_layer_types {{ layer_type: "Linear" {clipped(2)} {W4} }}'
    student = distilled(model, batches(), clipped(1) + by_type + by_name("2", clipped(3)), {"distill_group": []})
    assert [clips(student, name) for name in "012"] == [(-1, 1), (-2, 2), (-3, 3)]
    assert [weight_bits(student, name) for name in "012"] == [8, 4, 8]


def test_in_a_group_clips_start_from_the_config_and_a_fixed_min_stays():
    text = inputs("clip_max_min { clip_min: -20 clip_max: 30 } dst_type: INT4") + by_name(
        "1", inputs("fixed_min: true")
    )
    student = distilled(nn.Sequential(conv(), conv(4)), batches(), text, loss=toward_double)
    assert clips(student, "0") != (-20, 30) and clips(student, "0") == pytest.approx((-20, 30), rel=0.2)
    assert clips(student, "1")[0] == 0


def test_ulq_distill_moves_the_weight_steps_and_arq_distill_does_not():
    model, data = nn.Sequential(conv()), batches()
    for algorithm in ("arq_distill", "ulq_distill"):
        student = distilled(model, data, W4.replace("arq_distill", algorithm), loss=toward_double)
        assert (parameter(student, "0", "wts_scales") != 1).any() == (algorithm == "ulq_distill")


def test_a_group_trains_as_one_and_group_size_counts_only_in_the_cfg():
    model, data, x = nn.Sequential(conv(), conv(4)), batches(), images()

    def output(text="", **edits):
        return distilled(model, data, W4 + text, edits, loss=toward_double)(x)

    apart, together = output(), output(distill_group=[["0", "1"]])
    assert not torch.equal(apart, together)
    assert torch.equal(output("group_size: 2"), together)
    assert torch.equal(output(group_size=2), apart)


def test_a_layer_in_no_group_is_only_calibrated():
    model, data = nn.Sequential(conv(), conv(4)), batches()
    students = [distilled(model, data, W4, {"distill_group": groups}) for groups in ([], [["1"]])]
    for name, is_same in [("0", True), ("1", False)]:
        assert torch.equal(*(student.get_submodule(name).integers(None).codes for student in students)) == is_same
