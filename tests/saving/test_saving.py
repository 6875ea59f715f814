import copy
import dataclasses
import json
import os
import pickle
from typing import NamedTuple

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from helpers import Net, batches, conv, images, quantized, small_resnet, snr, unit
from stored.students import Squash, Switch, gated, harden, trained
from torch import nn

import fxquant as fq
from fxquant.formats import IntFormat, Precision
from fxquant.graph.comparing import difference
from fxquant.graph.info import info_of
from fxquant.passes import Pass
from fxquant.patterns import Replace, op, rule
from fxquant.saving.allowed import allowed, find_allowed
from fxquant.tensor_files import read_tensors, write_tensors


def round_trip(student, model, folder, example=None, **options):
    path = fq.save(student, folder / "student.safetensors")
    return fq.load(model, images() if example is None else example, path, **options)


def assert_same(student, loaded, x=None):
    x = images(4) if x is None else x
    assert difference(student(x), loaded(x), 0) is None


def with_pass(model, step, place=1):
    pipeline = fq.recipe(batches())
    pipeline.passes.insert(place, step)
    return pipeline(fq.capture(model, images()))


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (gated, {"overrides": {"1": "w3a6", "2": "w8a16", "4": "float", "7": "hif8"}}),
        (gated, {"target": "openvino", "precision": "w4a8"}),
        (small_resnet, {"target": fq.Target("mine", quantizes_conv_outputs=True, pair_limit=100)}),
    ],
)
def test_a_student_comes_back_exactly_and_trains_on(build, options, tmp_path, monkeypatch):
    student, x = quantized(build(), **options), images(4)
    monkeypatch.setattr(Pass, "apply", None)  # no pass may run
    loaded = round_trip(student, build(), tmp_path)  # other weights: the file has them all
    assert torch.equal(student(x), loaded(x)) and loaded.code == student.code
    assert info_of(loaded).target == info_of(student).target and fq.refusals(loaded) == fq.refusals(student)
    for each in (student, loaded):
        trained(each, [x])
    assert torch.equal(student(x), loaded(x))
    assert torch.equal(student(x), round_trip(loaded, build(), tmp_path)(x))


def test_a_branch_that_only_the_data_took_comes_back_and_has_its_teacher(tmp_path):
    model, data = Switch().eval(), [images(8) - 3, images(8) + 3]
    student = trained(fq.quantize(model, data[1], data), data)
    loaded = round_trip(student, model, tmp_path, data[1])
    assert all(torch.equal(loaded(x), student(x)) for x in data)
    for each in (loaded, pickle.loads(pickle.dumps(student))):
        assert fq.report(model, each, data[:1]).output_snr_db == pytest.approx(snr(model, student, data[0]), abs=0.1)


def test_a_pass_of_the_users_is_not_needed_again(tmp_path):
    def prune_and_soften(graph):
        first, second = graph.get_submodule("0"), graph.get_submodule("2")
        kept = torch.rand(8).topk(5).indices  # as if chosen on data
        first.weight, first.bias = nn.Parameter(first.weight[kept]), nn.Parameter(first.bias[kept])
        second.weight = nn.Parameter(second.weight[:, kept])
        graph.add_module("1", nn.Softplus(beta=3))
        graph.gain, output = torch.rand(()), graph.graph.output_node()
        with graph.graph.inserting_before(output):
            gain = graph.graph.create_node("get_attr", "gain")
            output.args = (graph.graph.call_function(torch.ops.aten.mul.Tensor, (output.args[0], gain)),)
            output.args = (graph.graph.call_function(torch.Tensor.tanh, output.args),)

    prune_and_soften.exact = False
    model = nn.Sequential(conv(3, 8), nn.ReLU(), conv(8, 4)).eval()
    student = with_pass(model, prune_and_soften)
    assert_same(student, round_trip(student, model, tmp_path))


def doubled(x):
    return x + x


def double_output(graph):
    output = graph.graph.output_node()
    with graph.graph.inserting_before(output):
        output.args = (graph.graph.call_function(doubled, output.args),)


double_output.exact = False


def test_own_classes_and_functions_are_named_when_missing_and_found_through_their_rule_or_pass(tmp_path):
    model = nn.Sequential(unit(act=nn.Tanh), conv(4)).eval()
    student = with_pass(model, fq.passes.Pipeline(fq.passes.Rewrite(harden), double_output))
    for name, options in {"Squash": {}, "doubled": {"rules": [harden]}}.items():
        with pytest.raises(fq.CheckpointError, match=f"{name}`.*extensions="):
            round_trip(student, model, tmp_path, **options)
    for options in {"rules": [harden], "extensions": [double_output]}, {"extensions": [Squash, doubled]}:
        assert_same(student, round_trip(student, model, tmp_path, **options))


def test_an_inlined_module_leaves_no_class_behind(tmp_path):
    class Soft(nn.Module):
        def forward(self, x):
            return x * torch.tensor(2.0).mul(x).sigmoid()

    soften = rule(op(nn.ReLU), exact=False)(lambda: Replace(Soft(), inline=True))
    model = Net(lambda self, x: self.body(x) if x.max() < 99 else x, body=nn.Sequential(unit(), conv(4)))
    student = quantized(model, rules=[soften])
    assert_same(student, round_trip(student, model, tmp_path))


@dataclasses.dataclass(frozen=True)
class Floor(IntFormat):
    lift: float = 0.0

    def nearest(self, x):
        return (x + self.lift).floor()


@pytest.mark.parametrize(
    "precision", [Precision(Floor(8, True), IntFormat(8, False)), Precision(*[Floor(8, False, 0.2)] * 2)]
)
def test_a_subclass_of_a_format_comes_back_as_itself_or_not_at_all(precision, tmp_path, monkeypatch):
    student = quantized(model := unit(), overrides={"*": Precision(Floor(8, True), precision.activations)})
    assert_same(student, round_trip(student, model, tmp_path, extensions=[precision]))
    path = tmp_path / "student.safetensors"
    with pytest.raises(fq.CheckpointError, match="Floor`"):
        fq.load(model, images(), path)
    monkeypatch.setattr(Floor, "nearest", IntFormat.nearest)
    with pytest.raises(fq.CheckpointError, match="the format Floor"):
        fq.load(model, images(), path, extensions=[Floor])


def test_the_quantized_result_is_checked(tmp_path, monkeypatch):
    path = fq.save(quantized(model := small_resnet()), tmp_path / "student.safetensors")
    monkeypatch.setattr(IntFormat, "nearest", lambda _, x: x.floor())
    with pytest.raises(fq.CheckpointError, match="gives other values"):
        fq.load(model, images(), path)


def test_a_model_may_change_where_the_file_does_not_need_it(tmp_path):
    def before(self, x):
        return self.last(self.first(x) + self.leaf(x[:, :1]))

    def after(self, x):
        _ = x.shape[2] + 1
        return self.head(torch.add(self.stem(x), self.moved(x[:, :1])))

    student = quantized(Net(before, first=unit(), leaf=Squash(0.5), last=conv(4)))
    edited = Net(after, unused=nn.Linear(3, 3), head=conv(4), moved=Squash(9.0), stem=unit(act=nn.ReLU6))
    assert_same(student, round_trip(student, edited, tmp_path))


class Window(fq.Leaf):
    def __init__(self):
        super().__init__()
        self.power, self.taps, self.shape = 1, torch.rand(8), lambda x: x.abs()

    def forward(self, x):
        return self.shape(x) ** self.power * self.taps


def test_a_leaf_has_its_settings_from_the_file_and_its_code_from_the_model(tmp_path):
    def build():
        return nn.Sequential(conv(), Window(), conv(4)).eval()

    student, changed = quantized(build()), build()
    student.get_submodule("1").power = 2
    assert_same(student, round_trip(student, build(), tmp_path))
    changed[1].shape = F.relu
    with pytest.raises(fq.CheckpointError, match="`1`, at _1 gives other values"):
        round_trip(student, changed, tmp_path)


def test_opaque_code_may_change_only_if_it_gives_the_same(tmp_path):
    def build(gain):
        return Net(lambda self, x: gain * self.body(x) if x.max() < 99 else x, body=unit())

    with pytest.raises(fq.CheckpointError, match="output 0 of the model gives other values"):
        round_trip(student := quantized(build(1.0)), build(1.1), tmp_path)
    with pytest.raises(fq.CheckpointError, match=r"no longer be computed.*'renamed'"):
        round_trip(student, Net(lambda self, x: self.renamed(x), renamed=unit()), tmp_path)
    edited = Net(lambda self, x: self.drop(self.body(x)) * self.gain, body=unit(), drop=nn.Dropout())
    edited.register_buffer("gain", torch.ones(()))
    assert_same(student, round_trip(student, edited, tmp_path))


def test_a_setting_of_an_opaque_module_is_saved(tmp_path):
    def build():
        return Net(
            lambda self, x: (y := self.body(x))[y > self.least][: self.most].tolist() or x,
            body=unit(),
            least=0.5,
            most=9,
        )

    student = quantized(build())
    student.least, student.most = 0.7, 5
    loaded = round_trip(student, build(), tmp_path)
    assert (loaded.least, loaded.most) == (0.7, 5)


def test_hooks_on_the_student_are_left_out_unless_they_change_values(tmp_path):
    student = quantized(model := small_resnet())
    student.get_submodule("6").register_forward_hook(lambda *_: None)
    assert_same(student, round_trip(student, model, tmp_path))
    student.register_forward_hook(lambda _, __, y: -y)
    with pytest.raises(fq.CheckpointError, match="hooks that change values"):
        fq.save(student, tmp_path / "student.safetensors")


def test_state_and_chance_do_not_make_a_file_unloadable(tmp_path):
    def counting(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return self.conv(x) * min(self.calls, 3)

    def build():
        return nn.Sequential(Net(lambda _, x: x + torch.randn_like(x)), Net(counting, conv=conv())).eval()

    student = quantized(build())
    for _ in range(5):
        student(images())
    loaded = round_trip(student, build(), tmp_path)
    assert_same(student.get_submodule("1.conv"), loaded.get_submodule("1.conv"))


@torch.library.custom_op("tests::flipped", mutates_args=())
def flipped(x: torch.Tensor) -> torch.Tensor:
    return x.flip(-1)


def test_the_model_brings_hooks_result_classes_operators_and_scripted_parts(tmp_path):
    class Result(NamedTuple):
        top: torch.Tensor
        state: tuple

    def forward(self, x):
        y = torch.ops.tests.flipped(self.scripted(self.body(x))).flatten(2)
        return Result(y.max(1), self.recur(y)[1])

    def build(seen):
        model = Net(forward, body=unit(), scripted=torch.jit.script(conv(4)), recur=nn.LSTM(64, 3, batch_first=True))
        model.body[0].register_forward_hook(lambda *call: seen.append(call[2].shape))
        return model

    student, shapes = quantized(build([])), []
    loaded = round_trip(student, build(shapes), tmp_path)
    shapes.clear()
    assert_same(student, loaded)
    assert shapes == [(4, 4, 8, 8)]
    (unhooked := build([])).body[0]._forward_hooks.clear()
    assert_same(student, round_trip(loaded, unhooked, tmp_path))


def test_ties_frozen_weights_types_and_train_mode_are_kept(tmp_path):
    def build():
        model = nn.Sequential(conv(3, 3), nn.Dropout(), conv(3, 3), conv()).eval()
        model[2].weight = model[0].weight
        model[3].requires_grad_(False)
        return model

    student = quantized(build()).bfloat16()
    loaded, x = round_trip(student, build(), tmp_path), images().bfloat16()
    assert_same(student, loaded, x)
    assert loaded.get_submodule("2").weight is loaded.get_submodule("0").weight
    assert not loaded.get_submodule("3").weight.requires_grad and not torch.equal(loaded.train()(x), student(x))


def test_a_student_of_torchs_own_tracer_is_saved(tmp_path):
    student = fq.recipe(batches())(torch.fx.symbolic_trace(model := small_resnet()))
    assert_same(student, round_trip(student, model, tmp_path))


def test_bad_files_and_wrong_models_are_named(tmp_path):
    model, path = small_resnet(), tmp_path / "student.safetensors"
    content = fq.save(quantized(model), path).read_bytes()
    for wrong in (small_resnet(4), unit()):
        with pytest.raises(fq.CheckpointError, match=r"had a weight of shape \["):
            fq.load(wrong, images(), path)
    with pytest.raises(fq.CheckpointError, match="model and example"):
        fq.load(model, images(channels=5), path)
    flipped = bytearray(content)
    flipped[-100] ^= 1
    damaged = [
        ("truncated", content[:-10]),
        ("checksum", flipped),
        ("checksum", content.replace(b"uint8", b"uint4", 1)),
        ("checksum", content.replace(b'"F32"', b'"I32"', 1)),
        ("newer", safetensors.torch.save({}, {"fxquant": json.dumps({"format": 99})})),
        ("not written by", safetensors.torch.save({}, {"fxquant": json.dumps({"format": "2"})})),
        ("not written by", safetensors.torch.save(model.state_dict())),
    ]
    for cause, changed in damaged:
        path.write_bytes(changed)
        with pytest.raises(fq.CheckpointError, match=cause):
            fq.load(model, images(), path)
    with pytest.raises(fq.CheckpointError, match="cannot read"):
        fq.load(model, images(), tmp_path / "absent")


X = {"node": "input_1"}
ROWS = [
    *(["extra", "call_function", name, [], {}, {}] for name in ("posix:getpid", "builtins:print", "torch.load")),
    *(["extra", "call_function", name, ["x"], {}, {}] for name in ("torch.from_file", "torch.ops.aten.save")),
    ["extra", "call_function", "getattr", [X, "__class__"], {}, {}],
    ["extra", "call_function", "fxquant.when_training", [True, "__reduce__", X], {}, {}],
    ["extra", "call_function", "torch.relu", [X], {"a=print(), b": 1}, {}],
    ["extra", "call_function", "torch.relu", [{"named": "torch.relu"}], {}, {}],
    ["extra", "call_method", "relu(); print", [X], {}, {}],
    ["extra", "call_method", "untyped_storage", [X], {}, {}],
    ["extra", "get_attr", "forward.__globals__", [], {}, {}],
    ["extra", "placeholder", "a=print()", [], {}, {}],
    ["print(); extra", "call_method", "relu", [X], {}, {}],
]


def test_a_file_can_name_only_what_is_allowed(tmp_path, capsys):
    path = fq.save(quantized(model := unit()), tmp_path / "student.safetensors")
    description, tensors = read_tensors(path)

    def load_with(change):
        change((changed := copy.deepcopy(description))["modules"])
        write_tensors(path, changed, tensors)
        return fq.load(model, images(), path, extensions=[double_output])

    load_with(lambda modules: modules[0]["graph"].insert(1, ["extra", "call_method", "relu", [X], {}, {}]))
    changes = [lambda modules, row=row: modules[0]["graph"].insert(1, row) for row in ROWS]
    changes += [lambda modules: modules[1].update({"class": "torch.fx.graph_module:GraphModule"})]
    changes += [lambda modules, name=name: modules[1]["fields"].update({name: 1}) for name in ("forward", "__dict__")]
    for change in changes:
        with pytest.raises(fq.CheckpointError, match=r"may not|is not in the model|no name|belongs to Python|'named'"):
            load_with(change)
    assert not capsys.readouterr().out


def test_what_is_allowed_computes_and_does_nothing_else():
    assert all(map(find_allowed, ["torch.einsum", "torch.nn.functional.hardsigmoid", "torch.linalg.inv", "math.ceil"]))
    outside = [torch.load, torch.save, torch.compile, torch.manual_seed, torch.from_file, torch.hub.load, os.getpid]
    assert not [item for item in allowed().values() if any(item is other for other in outside)]


def test_attributes_with_the_names_of_methods_come_from_the_model(tmp_path):
    class Pool(fq.Leaf):
        def forward(self, x):
            return x.amax(1) if self.type == "max" else x.mean(1)

    model = nn.Sequential(unit(), nn.Upsample(scale_factor=2), Pool()).eval()
    for layer in model.modules():
        layer.type, layer.half = "max", False
    assert_same(student := quantized(model), round_trip(student, model, tmp_path))


def test_a_file_that_would_not_open_does_not_replace_one_that_does(tmp_path):
    student = quantized(model := unit())
    before = (path := fq.save(student, tmp_path / "student.safetensors")).read_bytes()
    student.get_submodule("0").type = "a layer that a pass made has no model to bring this"
    with pytest.raises(fq.CheckpointError, match=r"`load` would fail.*`type`"):
        fq.save(student, path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path] and fq.load(model, images(), path)


def test_save_does_not_replace_a_models_float_weights(tmp_path):
    safetensors.torch.save_file((model := unit()).state_dict(), path := tmp_path / "model.safetensors")
    with pytest.raises(fq.CheckpointError, match="would be overwritten"):
        fq.save(quantized(model), path)
    assert safetensors.torch.load_file(path).keys() == model.state_dict().keys()
