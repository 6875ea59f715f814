"""What must not pass for a good student: offsets, quiet parts and samples, flipped decisions, and another teacher."""

import math

import pytest
import torch
import torch.nn.functional as F
import torchvision
from helpers import Net, OnnxModel, Pair, conv, count, images, unit
from narrow_target import ONLY_INT8
from torch import nn

import fxquant as fq
from fxquant.accuracy.tallies import Tallies
from fxquant.algorithms import MinMax
from fxquant.algorithms.kinds import VALUES
from fxquant.formats import IntFormat, Precision
from fxquant.graph.calls import Call
from fxquant.graph.info import info_of
from fxquant.passes import Pass
from fxquant.patterns import linear, rule
from fxquant.running.batches import Batches
from fxquant.running.graph_pairs import OutputPair
from fxquant.running.ranks import Ranks
from fxquant.runtimes.qnn.write import QNN

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.AccuracyWarning")


def mlp(*sizes, bias=True):
    layers = [m for index in range(len(sizes) - 1) for m in (nn.Linear(*sizes[index : index + 2], bias), nn.ReLU())]
    return nn.Sequential(*layers[:-1]).eval()


def varying_db(expected, actual):
    """Signal to noise without the mean over the samples. NaN fails any comparison."""
    expected, actual = expected.detach().double(), actual.detach().double()
    return 10 * math.log10((expected - expected.mean(0)).square().sum() / (expected - actual).square().sum())


def from_file(student, x, tmp_path):
    return OnnxModel(fq.export_onnx(student, x, tmp_path / "m.onnx"))


def thermometer():
    model = nn.Sequential(unit(3, 8), conv(8, 3)).eval()
    model[1].bias.data += torch.tensor([290.0, 0, -1013])
    return model


def test_an_offset_comes_off_before_an_output_is_rounded(tmp_path):
    model, x = thermometer(), images(16)
    student = fq.quantize(model, x, images(64), min_snr_db=None)
    file = from_file(loaded := fq.load(model, x, fq.save(student, tmp_path / "s")), x, tmp_path)
    assert all(varying_db(model(x)[:, c], file(x)[0][:, c]) > 28 for c in range(3))
    assert file.kernels()["QLinearConv"] == 2 and torch.equal(loaded(x), student(x))
    assert varying_db(model(x), fq.distill(model, loaded, images(64))(x)) > 28


def test_a_cut_at_such_an_output_has_its_offset():
    model, x = Net(lambda self, x: self.body(x).exp().log1p(), body=thermometer()), images(16)
    model.body[1].bias.data /= 10
    model.body[1].bias.data[0] = 60
    student = fq.quantize(model, x, images(64), min_snr_db=None)
    assert count(student, fq.nn.ChannelShift) == 1
    assert varying_db(model.body(x), fq.cut(student, x, last="body.1").graph(x)["body.1"]) > 25


def test_a_target_that_cannot_hold_an_offset_refuses_and_says_why():
    with pytest.raises(fq.AccuracyError, match=r"(?s)output of `1` causes.*large offset") as caught:
        fq.quantize(thermometer(), images(), images(64), target=ONLY_INT8)
    assert caught.value.report.worst_db < 6 and f"SNR {caught.value.report.worst_db:.1f} dB" in str(caught.value.report)


@pytest.mark.parametrize("where", ["input", "inside"])
def test_an_offset_anywhere_is_repaired(where):
    def series():
        return 1000 * (where == "input") + torch.randn(256, 12).cumsum(1)

    def forward(self, x):
        return self.last(self.first(x) + 500 * (where == "inside")) + x[:, -1:] * (where == "input")

    model, x = Net(forward, first=nn.Linear(12, 16), last=nn.Linear(16, 3)), series()
    assert varying_db(model(x), fq.quantize(model, x[:2], series())(x)) > 15


@pytest.mark.parametrize("target", ["onnxruntime", "litert"])
def test_the_level_that_a_forecast_passes_on_is_no_signal(target):
    model = Net(lambda self, x: self.change(x) + x[:, -1:], change=nn.Linear(12, 3))
    model.change.weight.data -= model.change.weight.data.mean(1, keepdim=True)
    data, x = 500 * torch.rand(2, 256, 1) + torch.randn(2, 256, 12).cumsum(2) / 4
    if target == "litert":
        with pytest.raises(fq.AccuracyError, match="what the layers add to the input in `output` is"):
            fq.quantize(model, x, data, target=ONLY_INT8)
    else:
        assert varying_db(model.change(x), fq.quantize(model, x, data)(x) - x[:, -1:]) > 15


def test_a_deep_network_with_random_weights_keeps_its_integer_kernels():
    layers = [m for _ in range(10) for m in (nn.Linear(16, 16), nn.ReLU())]
    model, x = nn.Sequential(*layers, nn.Linear(16, 4)).eval(), torch.randn(256, 16)
    with pytest.warns(fq.AccuracyWarning, match="hardly depends on its input"):
        report = fq.report(model, fq.quantize(model, x, x), x)
    assert not report.repairs and report.worst_db < 6 < 30 < report.output_snr_db


def detector(join):
    def forward(self, x):
        x = self.stem(x)
        return join(self.boxes(x).sigmoid() * 416, self.scores(x).sigmoid())

    return Net(forward, stem=unit(3, 8), boxes=conv(8, 4, 1), scores=conv(8, 20, 1))


def by_anchor(boxes, scores):
    return torch.cat([boxes.flatten(2), scores.flatten(2)], 1).transpose(1, 2)


def test_litert_joins_boxes_and_scores_in_float(tmp_path):
    pytest.importorskip("ai_edge_litert")
    from ai_edge_litert.interpreter import Interpreter

    model, x = detector(by_anchor), images(8)
    student = fq.quantize(model, x, images(64), target="litert")
    run = Interpreter(str(fq.export_litert(student, x, tmp_path / "m.tflite", channels_last=False)))
    (found,) = run.get_signature_runner()(x=x.numpy()).values()
    assert varying_db(model(x)[..., 4:], torch.from_numpy(found)[..., 4:]) > 20
    assert fq.report(model, student, x).outputs[0].parts["[:, :, 4:24]"] > 20
    with pytest.raises(fq.ExportError, match="joins very different ranges"):
        fq.export_litert(student, x, tmp_path / "m.tflite", io_dtype=torch.int8)


def test_qnn_joins_boxes_and_scores_in_16_bits(tmp_path):
    pytest.importorskip("onnxruntime_qnn")
    model, x = detector(by_anchor), images(8)
    student = fq.quantize(model, x, images(64), target="qnn")
    (found,) = QNN().load(fq.export_onnx(student, x, tmp_path / "m.onnx"))([x])
    assert varying_db(model(x)[..., 4:], found[..., 4:]) > 15


def test_parts_that_one_layer_makes_are_judged_apart():
    model, x = mlp(8, 32, 24), torch.randn(256, 8)
    for tensor in (model[2].weight, model[2].bias):
        tensor.data[::3] *= 1000
    with pytest.raises(fq.AccuracyError, match=r"`output\[:, \[1, 2, ...\]\]`, whose values are far smaller"):
        fq.quantize(model, x, x, target=ONLY_INT8)


@pytest.mark.parametrize("width", [17, 100])
def test_many_targets_in_raw_units_are_judged_apart(width):
    model, x = mlp(8, 32, width), torch.randn(256, 8)
    units = torch.logspace(0, 3, width)[torch.randperm(width)]
    model[2].weight.data *= units[:, None]
    with pytest.raises(fq.AccuracyError, match="far smaller"):
        fq.quantize(model, x, x, target=ONLY_INT8)


def test_rare_positives_are_the_signal_of_probabilities():
    model, x = nn.Sequential(nn.Linear(4, 2), nn.Softmax(1)).eval(), torch.randn(512, 4)
    model[0].weight.data, model[0].bias.data = torch.tensor([[0.0, 0, 0, 0], [1, 0, 0, 0]]), torch.tensor([0.0, -10])
    x[:8, 0] += 12
    assert (fq.quantize(model, x, x, target="litert")(x) - model(x)).abs().max() < 0.05
    with pytest.raises(fq.ConfigError, match="holds probabilities"):
        fq.quantize(model, x, x, output_kinds="classes")


def test_features_that_are_all_but_dead_are_no_part():
    model, x = mlp(8, 32, 128), torch.randn(256, 8)
    model[2].weight.data[[5, 22, 23, 40]] *= 1e-3
    assert not fq.report(model, fq.quantize(model, x, x, target="litert"), x).outputs[0].parts


@pytest.mark.parametrize("width", [1, 6])
@pytest.mark.parametrize("order", ["sorted", "periodic"])
def test_quiet_samples_are_judged_wherever_they_lie(order, width):
    def samples():
        is_quiet = torch.arange(2048) >= 1700 if order == "sorted" else torch.arange(2048) % 6 == 1
        return torch.randn(2048, 12) * torch.where(is_quiet, 0.003, 1)[:, None], is_quiet

    model, (x, is_quiet) = mlp(12, 32, width, bias=False), samples()
    student = fq.quantize(model, x[:2], samples()[0].split(64))
    assert varying_db(model(x)[is_quiet], student(x)[is_quiet]) > 15
    assert torch.allclose(student(x)[is_quiet], student(x[is_quiet]), atol=1e-7), (
        "it depends on the others in its batch"
    )


def test_a_scalar_near_zero_by_chance_raises_no_alarm():
    model, x = mlp(8, 32, 1), torch.randn(512, 8)
    model[2].bias.data -= model(x).mean().detach()
    assert not fq.report(model, fq.quantize(model, x, x), x).repairs


def test_nothing_is_fitted_to_the_samples_that_judge():
    class Watching(MinMax):
        def add(self, x):
            seen.update(x[:, 0].tolist())
            super().add(x)

    seen, x = set(), torch.randn(256, 4)
    graph, data = fq.capture(nn.Linear(4, 4), x), Batches(x[x.abs().amax(1).argsort()].split(32))
    fq.recipe(data, ranges=Watching())(graph)
    held_out = torch.cat([data.calls(graph)[index].args[0] for index in data.held_out(graph)])
    assert len(held_out) == 16 and len(seen) == 240 and seen.isdisjoint(held_out[:, 0].tolist())
    ranks = (held_out.abs().amax(1)[:, None] > x.abs().amax(1)).sum(1)
    assert (ranks // 16).tolist() == list(range(16))


def test_a_student_that_mixes_samples_is_judged_on_the_batches_as_given():
    model, x = mlp(8, 16, 4, bias=False), torch.randn(256, 8) * torch.tensor([0.003, 1]).repeat_interleave(128)[:, None]
    student = fq.quantize(model, x[:2], None, "w8a8-dynamic")
    apart, mixed = (fq.report(model, student, data).outputs[0].worst_tenth_db for data in (x.split(128), x))
    assert apart > 25 and mixed < 6


def crowded(after):
    """The logits share a part that dwarfs their differences."""
    model = Net(
        lambda self, x: after(self.head(self.stem(x).relu())), stem=nn.Linear(8, 32), head=nn.Linear(32, 6, False)
    )
    model.head.weight.data = 0.01 * model.head.weight.data + torch.randn(32)
    return model


def in_python(y):
    return y.argmax(1) if y.isfinite().all() else None


@pytest.mark.parametrize("decide", [lambda y: y.argmax(1), lambda y: y.topk(3).indices[:, 0], in_python])
def test_a_choice_among_logits_that_share_an_offset_holds(decide):
    model, (data, x) = crowded(decide), torch.randn(2, 512, 8)
    unjudged = fq.report(model, fq.quantize(model, x, data, min_snr_db=None), x)
    assert unjudged.decisions[0].changed > 0.25 and "answers changed" in str(unjudged)
    assert (fq.quantize(model, x, data)(x) == model(x)).float().mean() > 0.9


def test_logits_that_nothing_names_keep_their_order():
    model, (data, x) = crowded(lambda y: y), torch.randn(2, 512, 8)
    assert (fq.quantize(model, x, data)(x).argmax(1) == model(x).argmax(1)).float().mean() > 0.85
    with pytest.raises(fq.AccuracyError, match="the differences within a row of `output`"):
        fq.quantize(model, x, data, target=ONLY_INT8)


def test_a_threshold_on_a_small_difference_is_refused_where_nothing_is_wider():
    torch.manual_seed(1)  # With some seeds the answer is nearly always the same, which only warns.
    model, x = crowded(lambda y: y), torch.randn(512, 8)
    wrapped = Net(lambda self, x: (y := self.inner(x))[:, 0] > y[:, 1], inner=model)
    with pytest.raises(fq.AccuracyError, match="of the decisions in `output` differ"):
        fq.quantize(wrapped, x, x, overrides={"*": "w8a8"})


def test_a_ranking_may_reorder_its_near_ties():
    def forward(self, x):
        y = self.net(x)
        return y.gather(1, y[..., :1].topk(40, 1).indices.expand(-1, -1, 5))

    model, x = Net(forward, net=mlp(8, 16, 5)), torch.randn(32, 200, 8)
    report = fq.report(model, student := fq.quantize(model, x, x), x)
    assert varying_db(model(x), student(x)) < 10 and not report.repairs and report.decisions[0].changed < 0.05


def kinds(model, x, **options):
    report = fq.report(model, fq.quantize(model, x, x, min_snr_db=None, **options), x)
    return {row.name: row.kind for row in report.outputs}


def test_a_kind_comes_from_evidence_and_never_from_a_shape():
    x, ids = torch.randn(8, 4), torch.randint(50, (8, 5))
    assert kinds(nn.Linear(4, 1000), x) == kinds(nn.Linear(4, 12_000), x[:, None]) == {"output": "values"}
    named = Net(lambda self, x: {"logits": self.a(x), "text_embeds": self.a(x), "box": self.a(x)}, a=nn.Linear(4, 4))
    assert list(kinds(named, x).values()) == ["classes", "embedding", "values"]
    assert kinds(Net(lambda self, x: self.a(x), a=nn.Linear(4, 3), num_classes=3), x) == {"output": "classes"}
    assert kinds(Net(lambda self, x: self.a(x), a=nn.Linear(4, 3), num_classes=7), x) == {"output": "values"}
    assert kinds(Net(lambda self, x: F.normalize(self.a(x)), a=nn.Linear(4, 3)), x) == {"output": "embedding"}
    assert kinds(nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50)), ids) == {"output": "tokens"}
    resnet = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, 12).eval()
    resnet.layer2 = resnet.layer3 = resnet.layer4 = nn.Identity()
    resnet.fc = nn.Linear(64, 12)
    assert kinds(resnet, images(4, 16)) == {"output": "classes"}
    assert kinds(nn.Sequential(resnet, nn.Linear(12, 12)), images(4, 16)) == {"output": "values"}


def test_the_user_has_the_last_word_on_a_kind_and_it_is_stored(tmp_path):
    model, x = Net(lambda self, x: (self.a(x), {"logits": self.a(x)}), a=nn.Linear(4, 3)), torch.randn(16, 4)
    assert list(kinds(model, x, output_kinds="embedding").values()) == ["embedding"] * 2
    student = fq.quantize(model, x, x, output_kinds={0: "classes", "1.logits": "values"})
    loaded = fq.load(model, x, fq.save(student, tmp_path / "s"))
    assert [row.kind for row in fq.report(model, loaded, x).outputs] == ["classes", "values"]
    assert fq.report(model, loaded, x, output_kinds={0: "embedding"}).outputs[0].agreement is None
    for wrong, cause in [
        ("scores", "unknown output kind"),
        ({"logit": "classes"}, "not a float output"),
        ([], "a word"),
    ]:
        with pytest.raises(fq.ConfigError, match=cause):
            fq.quantize(model, x, x, output_kinds=wrong)


def test_logits_may_lose_an_offset_that_values_may_not():
    def forward(self, x):
        return self.classes(x) + 30 * (self.left(x) - self.right(x))

    model, x = Net(forward, classes=nn.Linear(8, 4), left=nn.Linear(8, 1), right=nn.Linear(8, 1)), torch.randn(256, 8)
    model.left.weight.data *= 300
    model.right.load_state_dict(model.left.state_dict())
    model.right.weight.data += 0.02 * torch.randn(8)
    options = {"overrides": {"*": "w8a8"}, "solver": "nearest", "min_snr_db": None}
    assert fq.report(model, fq.quantize(model, x, x, output_kinds="classes", **options), x).worst_db > 30
    assert fq.report(model, fq.quantize(model, x, x, **options), x).worst_db < 6


def cell(is_returned=True):
    def step(self, x, state):
        state = self.fresh(x) + 3 * self.carried(state)
        return (self.head(state), state) if is_returned else self.head(state)

    return Pair(step, fresh=nn.Linear(6, 12), carried=nn.Linear(12, 12), head=nn.Linear(12, 3))


@pytest.mark.parametrize("is_returned", [True, False])
def test_a_state_that_is_always_zero_is_named(is_returned):
    model, x = cell(is_returned), torch.randn(128, 6)
    with pytest.raises(fq.DataError, match="`y` is zero in all the data"):
        fq.quantize(model, (x, zeros := torch.zeros(128, 12)), [(x, zeros)])
    assert not info_of(fq.quantize(model, (x, zeros), [(x, zeros), (x, torch.randn(128, 12))])).repairs


def test_a_zero_input_that_no_range_depends_on_is_taken():
    model, x = Pair(lambda self, x, y: self.a(x) + y, a=nn.Linear(6, 6)), torch.randn(64, 6)
    assert varying_db(model(x, x), fq.quantize(model, (x, 0 * x), [(x, 0 * x)])(x, x)) > 30


class Rescale(Pass):
    def edit(self, graph, prefix):
        graph.get_submodule("0").weight.data *= 1.5
        graph.get_submodule("0").bias.data *= 1.5
        graph.get_submodule("2").weight.data /= 1.5


def test_a_trained_student_in_a_basis_of_its_own_is_distilled_in_that_basis():
    model, x = mlp(8, 16, 4), torch.randn(256, 8)
    recipe = fq.recipe(x)
    recipe.passes.insert(1, Rescale())
    student = recipe(fq.capture(model, x))
    student.get_submodule("2").weight.data *= 1.005
    again = fq.distill(model, student, x, solver="gptq")
    assert varying_db(model(x), again(x)) > 28 and fq.report(model, student, x).layers[0].snr_db > 30
    assert torch.equal(again.get_submodule("0").weight, student.get_submodule("0").weight)


@rule(linear("layer").where(lambda layer: layer.name == "2"), exact=False)
def drop_inputs(layer):
    layer.module.weight.data[:, :4] = 0
    return layer.module


def test_the_verdict_on_an_inexact_rule_is_against_the_model():
    model, x = mlp(8, 16, 16, 4), torch.randn(256, 8)
    with pytest.raises(fq.AccuracyError, match="rules that change what the model computes"):
        fq.quantize(model, x, x, rules=[drop_inputs], min_snr_db=25)
    with pytest.warns(fq.AccuracyWarning, match="rules that change what the model computes"):
        student = fq.quantize(model, x, x, rules=[drop_inputs])
    report = fq.report(model, student, x, rules=[drop_inputs])
    assert report.worst_db == pytest.approx(varying_db(model(x), student(x)), abs=2) and not report.repairs


def test_a_report_counts_every_weight_and_names_what_computes_in_float():
    def forward(self, x):
        return torch.einsum("bi,eio->bo", self.b(self.a(x)), self.experts * x.mean())

    model = Net(forward, a=nn.Linear(16, 16), b=nn.Linear(16, 48), experts=nn.Parameter(torch.randn(4, 48, 16)))
    x, weights_only = torch.randn(32, 16), Precision(IntFormat(8, True), None)
    report = fq.report(model, fq.quantize(model, x, x, overrides={"b": weights_only}, min_snr_db=None), x)
    assert report.quantized_share == pytest.approx(1 / 4) and "experts" in dict(report.left_float)
    assert (report.float_layers, report.float_work) == (["b"], 0.75) and "In float: `b`" in str(report)


def test_a_number_that_costs_the_speed_says_so():
    model, x = nn.Sequential(*(unit(4, 4) for _ in range(3))).eval(), images(32, channels=4)
    with pytest.warns(fq.AccuracyWarning, match=r"in float, which is \d+% of its multiply-adds. It may be slower"):
        fq.quantize(model, x, x, min_snr_db=41)


@pytest.mark.parametrize("bias", [-4, -12])
def test_probabilities_that_are_all_small_keep_their_detail(bias):
    model, x = nn.Sequential(conv(3, 2, 1), nn.Sigmoid()).eval(), images(64)
    model[0].weight.data *= 1.5
    model[0].bias.data.fill_(bias)
    student = fq.quantize(model, x, x, target="qnn", min_snr_db=None)
    assert varying_db(model(x), student(x)) > 20 and varying_db(model(x), fq.distill(model, student, x)(x)) > 20


def test_options_that_would_do_nothing_are_refused():
    model, ids = nn.Sequential(nn.Embedding(512, 16), nn.Linear(16, 4)).eval(), torch.randint(512, (16, 3))
    with pytest.raises(fq.ConfigError, match="`0` is an embedding"):
        fq.quantize(model, ids, ids, overrides={nn.Embedding: "w4g16"})
    student = fq.quantize(model, ids, ids, overrides={"*": "w4a8"})
    for option in ({"steps": 5}, {"augment": torch.clone}):
        with pytest.raises(fq.ConfigError, match="needs effort='thorough'"):
            fq.distill(model, student, ids, "fast", **option)


@pytest.mark.filterwarnings("error")
def test_an_output_without_rows_is_tallied_without_a_warning():
    """A detector gives such boxes for an image in which it finds nothing."""
    tallies, boxes = Tallies(None, Ranks(), None), torch.randn(5, 4)
    for x in (boxes[:0], boxes):
        tallies.add([OutputPair("boxes", VALUES, 1.01 * x, x)], Call.of(images()))
    assert [row.values for row in tallies.rows()] == [20]
