import json

import pytest
import torchvision
from google.protobuf.text_format import ParseError
from helpers import Net, conv, images, norm, unit
from torch import nn

from fxquant import amct


def plain():
    layers = [
        unit(3, 4),
        unit(4, 4, nn.Sigmoid),
        nn.MaxPool2d(2),
        conv(4),
        nn.Flatten(),
        nn.Linear(64, 5),
        nn.Softmax(1),
    ]
    return nn.Sequential(*layers).eval()


@pytest.fixture
def made(tmp_path):
    def make(text=None, model=None, size=8):
        source = None if text is None else tmp_path / "simple.cfg"
        if source:
            source.write_bytes(text if isinstance(text, bytes) else text.encode())
        amct.create_distill_config(
            tmp_path / "new/config.json", model or plain(), images(size=size), config_defination=source
        )
        return json.loads((tmp_path / "new/config.json").read_text())

    return make


def entry(channel_wise, enabled=True, data=(), **weight):
    return {
        "quant_enable": enabled,
        "distill_data_config": {"algo": "ulq_quantize", "dst_type": "INT8", **dict(data)},
        "distill_weight_config": {"algo": "arq_distill", "channel_wise": channel_wise, "dst_type": "INT8"} | weight,
    }


def test_the_default_config(made, tmp_path):
    groups = [["0.0", "0.1", "0.2"], ["1.0", "1.1", "1.2"], ["3"], ["5", "6"]]
    expected = {"version": 1, "batch_num": 1, "group_size": 1, "data_dump": False, "distill_group": groups}
    expected |= {"0.0": entry(True), "1.0": entry(True), "3": entry(True), "5": entry(False)}
    assert list(made().items()) == list(expected.items())
    assert (tmp_path / "new/config.json").read_text().startswith('{\n    "version": 1,')


def test_the_groups_of_a_basic_block(made):
    shortcut = nn.Sequential(conv(3, 4, 1), norm(4))
    block = torchvision.models.resnet.BasicBlock(3, 4, downsample=shortcut).eval()
    rest = [["downsample.0", "downsample.1"]]
    assert made(None, block)["distill_group"] == [["conv1", "bn1", "relu"], ["conv2", "bn2"], *rest]
    assert made("group_size: 5", block)["distill_group"] == [["conv1", "bn1", "relu", "conv2", "bn2"], *rest]


def test_which_layers_are_quantizable(made):
    def forward(self, x):
        x = self.twice(self.twice(self.reflecting(self.first(x))))
        return self.last(self.line(self.tied(self.twin(x)).flatten(2)))

    layers = {name: conv(4) for name in ("twice", "tied", "twin", "unused")}
    model = Net(
        forward,
        **layers,
        first=conv(),
        reflecting=conv(4, padding_mode="reflect"),
        line=nn.Conv1d(4, 4, 1),
        last=nn.Linear(64, 2),
    )
    model.twin.weight = model.tied.weight
    assert list(made(None, model))[5:] == ["first", "last"]
    with pytest.raises(ValueError, match="no quantizable layer"):
        made(None, nn.Sequential(nn.ReLU()))


PRECEDENCE = """
batch_num: 4  # of calibration
data_dump: true
distill_data_quant_config: { ulq_quantize: { fixed_min: true dst_type: INT4 } }
distill_weight_quant_config { ulq_distill { channel_wise: true } }
quant_skip_layers: "3"
distill_override_layer_types { layer_type: "Linear" distill_weight_quant_config { arq_distill { dst_type: INT4 } } }
distill_override_layers {
  layer_name: "0.0"
  distill_data_quant_config { ulq_quantize { clip_max_min { clip_max: 6 clip_min: -0.1 } } }
}
"""


def test_precedence_and_that_an_override_replaces_both_halves(made):
    config, everywhere = made(PRECEDENCE), {"data": {"fixed_min": True, "dst_type": "INT4"}, "algo": "ulq_distill"}
    assert (config["batch_num"], config["data_dump"]) == (4, True)
    assert config["0.0"] == entry(True, data={"clip_max": 6.0, "clip_min": -0.1})
    assert (config["1.0"], config["3"]) == (entry(True, **everywhere), entry(True, False, **everywhere))
    assert config["5"] == entry(False, dst_type="INT4") and ["3"] in config["distill_group"]


def test_a_cfg_as_people_save_it(made):
    typed = PRECEDENCE.replace("INT4", "int4").replace("\n", "\r\n")
    assert made(b"\xef\xbb\xbf" + typed.encode() + "# 量化".encode("gbk")) == made(PRECEDENCE)
    assert made(PRECEDENCE.replace("\n", "\r")) == made(PRECEDENCE)


@pytest.mark.parametrize("mark", ["", "\N{BYTE ORDER MARK}"])
@pytest.mark.parametrize("encoding", ["UTF-16-LE", "UTF-16-BE", "UTF-32-LE", "UTF-32-BE"])
def test_a_wide_cfg_is_named_and_a_wide_json_reads(encoding, mark, made, tmp_path):
    model = Net(lambda self, x: self.tête(x), tête=conv())
    with pytest.raises(ValueError, match=f"simple.cfg: the file is encoded as {encoding[:6]}.*save it as UTF-8"):
        made(f"{mark}# 量化\nbatch_num: 2".encode(encoding), model)
    path = tmp_path / "edited.json"
    path.write_text(mark + json.dumps(made(None, model), ensure_ascii=False), encoding)
    assert amct.create_distill_model(path, model, images()).tête.weight_quantizer


def test_a_name_that_is_not_utf_8_is_named(made, tmp_path):
    model, text = Net(lambda self, x: self.b(self.tête(x)), tête=conv(), b=conv(4)), 'quant_skip_layers: "tête"'
    config = made(text, model)
    assert not config["tête"]["quant_enable"]
    with pytest.raises(ValueError, match=r"simple\.cfg: a name in the file is not valid UTF-8"):
        made(text.encode("cp1252"), model)
    path = tmp_path / "edited.json"
    path.write_text(json.dumps(config, ensure_ascii=False), "cp1252")
    with pytest.raises(ValueError, match=r"edited\.json: .*'utf-8' codec can't decode byte 0xea"):
        amct.create_distill_model(path, model, images())


@pytest.mark.parametrize(
    ("text", "field"),
    [
        ("batch_num: 1 batch_num: 1", "batch_num"),
        ("data_dump: false data_dump: true", "data_dump"),
        ("distill_data_quant_config {} distill_data_quant_config {}", "distill_data_quant_config"),
        ("distill_data_quant_config { ulq_quantize { clip_max_min { clip_max: 1 clip_max: 2 } } }", "clip_max"),
        ("distill_weight_quant_config { arq_distill { dst_type: INT8 dst_type: INT4 } }", "dst_type"),
        ("distill_weight_quant_config { arq_distill {} ulq_distill {} }", "ulq_distill.*arq_distill"),
        ('distill_override_layers { layer_name: "3" layer_name: "5" }', "layer_name"),
    ],
)
def test_a_field_twice_in_a_cfg_is_named(text, field, made):
    with pytest.raises(ParseError, match=f'simple.cfg:2:.*(multiple|Field) "{field}"'):
        made("\n" + text)


def test_repeated_fields_may_repeat(made):
    skips = 'quant_skip_layers: "3" quant_skip_layers: ["3", "1.0"]' + 'quant_skip_layer_types: "Linear"' * 2
    by_name = "".join(f'distill_override_layers {{ layer_name: "{name}" }}' for name in ("3", "5"))
    by_type = "".join(f'distill_override_layer_types {{ layer_type: "{kind}" }}' for kind in ("Conv2d", "Linear"))
    config = made(skips + by_name + by_type + span("0.0", "0.1") + span("1.0", "3"))
    assert [config[name]["quant_enable"] for name in ("0.0", "1.0", "3", "5")] == [True, False, False, False]
    assert config["distill_group"][:2] == [["0.0", "0.1"], ["1.0", "1.1", "1.2", "3"]]


def span(start, end):
    return f'distill_group {{ start_layer_name: "{start}" end_layer_name: "{end}" }}\n'


@pytest.mark.parametrize(
    ("text", "error", "cause"),
    [
        ("\nbatch_nun: 1", ParseError, r"simple.cfg:2:.*batch_nun"),
        ("batch_num: 0", ValueError, "batch_num must be above 0"),
        ("group_size: 0", ValueError, "group_size must be above 0"),
        ('quant_skip_layers: "0.1"', ValueError, r"simple.cfg: quant_skip_layers: '0.1' matches no .*'0.0'"),
        ('quant_skip_layer_types: ["Conv2d", "Linear"]', ValueError, "nothing to quantize"),
        ('distill_override_layers { layer_name: "3" }' * 2, ValueError, "overridden twice"),
        (
            "distill_data_quant_config { ulq_quantize { clip_max_min { clip_max: 1 } } }",
            ValueError,
            "clip_min must be below 0",
        ),
        (span("1.0", "0.0"), ValueError, "no path leads"),
        (span("0.0", "2"), ValueError, "`2` is not a conv"),
        (span("0.0", "1.0") + span("1.0", "1.2"), ValueError, "overlap in `1.0`"),
    ],
)
def test_a_bad_cfg_is_named(text, error, cause, made, tmp_path):
    with pytest.raises(error, match=cause):
        made(text)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("old", "new", "error", "cause"),
    [
        ('"version": 1', '"version": 2', ValueError, "version must be 1"),
        ('"version": 1,', "", ValueError, "`version` is missing"),
        ('"version": 1', '"version": 1, "version": 1', ValueError, "`version` appears twice"),
        ('"3": {', '"3": {}, "3": {', ValueError, "`3` appears twice"),
        ('"5": {', '"5": {"quant_enable": true, ', ValueError, "5: the key `quant_enable` appears twice"),
        (
            'false, "dst',
            'false, "algo": "", "dst',
            ValueError,
            "5: distill_weight_config: the key `algo` appears twice",
        ),
        ('"version": 1', '"version": 1,,', ValueError, "not valid JSON.*line 1"),
        ('"batch_num": 1', '"batch_num": "1"', TypeError, "batch_num must be a whole number"),
        ('"data_dump": false', '"data_dump": 0', TypeError, "data_dump must be true or false"),
        ('["3"]', '["2"]', ValueError, "distill_group: `2`"),
        ('"3": {', '"2": {', ValueError, "`2` is neither"),
        ('"quant_enable"', '"quant_enabled"', ValueError, r"0.0: the key `quant_enabled` is unknown.*quant_enable"),
        ('"INT8"', '"INT16"', ValueError, "0.0: distill_weight_config: dst_type must be one of"),
        ('"algo": "ulq_quantize"', '"clip_max": 1', ValueError, "go together"),
        ("true", "false", ValueError, "nothing to quantize"),
    ],
)
def test_a_bad_json_is_named(old, new, error, cause, made, tmp_path):
    path = tmp_path / "edited.json"
    path.write_text(json.dumps(made()).replace(old, new))
    with pytest.raises(error, match=f"edited.json: .*{cause}"):
        amct.create_distill_model(path, plain(), images())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_json_as_people_save_it(encoding, made, tmp_path):
    config = made() | {
        "1.0": {"distill_data_config": {"clip_max": 6, "clip_min": -1, "dst_type": "int4"}},
        "batch_num": 2.0,
    }
    del config["3"]
    path = tmp_path / "edited.json"
    path.write_text(json.dumps(config, indent=1), encoding, newline="\r\n")
    student = amct.create_distill_model(str(path), plain(), [images()])
    layer = student.get_submodule("1.0")
    assert (str(layer.precision), layer.input_quantizer.acts_clip_max.item()) == ("w8a4", 6)
    assert type(student.get_submodule("3")) is nn.Conv2d


def test_fault_12_modern_activations_join_groups_and_a_group_may_span_a_residual(made):
    def forward(self, x):
        x = self.a(x)
        return self.head(self.c(x + self.b(x)).mean((2, 3)))

    head = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.GELU())
    model = Net(forward, a=unit(3, 4, nn.ReLU6), b=unit(4, 4, nn.SiLU), c=conv(4), head=head)
    a, b, last = (["a.0", "a.1", "a.2"], ["b.0", "b.1", "b.2"], ["head.0", "head.1", "head.2"])
    assert made(None, model)["distill_group"] == [a, b, ["c"], last]
    assert made(span("a.0", "c"), model)["distill_group"] == [[*a, *b, "c"], last]


def test_fault_13_a_functional_activation_leaves_no_null(made, tmp_path):
    model = Net(lambda self, x: self.b(self.a(x).relu()), a=conv(), b=conv(4))
    assert made("group_size: 2", model)["distill_group"] == [["a", "b"]]
    assert amct.create_distill_model(tmp_path / "new/config.json", model, images()).a.weight_quantizer


def test_fault_14_a_group_that_starts_within_a_unit_is_kept(made):
    assert made(span("0.1", "1.0"))["distill_group"][:2] == [["0.0"], ["0.1", "0.2", "1.0"]]
