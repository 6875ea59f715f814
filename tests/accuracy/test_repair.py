import math
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from helpers import Net, OnnxModel, batches, conv, count, images, quantized, small_resnet, snr, unit
from narrow_target import ONLY_INT8
from torch import nn

import fxquant as fq
from fxquant import Kernel, Scheme
from fxquant.accuracy import OutputRow
from fxquant.accuracy.judge import Judgement
from fxquant.accuracy.repair import repairer
from fxquant.accuracy.repair.automatic import AutomaticPolicy
from fxquant.accuracy.repair.policy import Verdict
from fxquant.accuracy.repair.widening import Plan
from fxquant.accuracy.verdict import Reading, is_good
from fxquant.distillation.problem import LayerProblem
from fxquant.formats import IntFormat
from fxquant.passes import Distill, Repair

pytestmark = pytest.mark.filterwarnings("error::fxquant.AccuracyWarning")


def mlp(*sizes):
    layers = nn.Sequential(*(m for pair in pairwise(sizes) for m in (nn.Linear(*pair), nn.GELU())))[:-1]
    for layer in layers[::2]:
        nn.init.kaiming_normal_(layer.weight)
    return layers.eval()


def phases(after=lambda y: y):
    """The first layer's output goes round the circle hundreds of times."""
    body = mlp(16, 16, 16, 8)
    return Net(lambda self, x: after(self.body((300 * self.angle(x)).sin())), angle=nn.Linear(4, 16), body=body)


def rows(count=256, width=4):
    return torch.randn(count, width)


def test_the_one_layer_that_ruins_a_student_is_widened_and_named(tmp_path):
    model, data = phases(), rows()
    unjudged = fq.quantize(model, data, data, min_snr_db=None)
    change = r"`angle` now has 16-bit weights, takes a float input, and runs in float \(w16\): rounding its"
    with pytest.warns(fq.AccuracyWarning, match=change) as told:
        student = fq.quantize(model, data, data)
    x = rows()
    assert (
        len(told) == 1
        and snr(model, unjudged, x) < 20
        and snr(model, OnnxModel(fq.export_onnx(student, x, tmp_path / "m.onnx")), x) > 28
    )
    loaded = fq.load(model, x, fq.save(student, tmp_path / "student"))
    report = fq.report(model, loaded, x)
    assert [row.precision for row in report.layers[:3]] == ["w16", "w8a8", "w8a8"] and report.repairs[0][:2] == (
        "angle",
        "w16",
    )


def test_a_repair_keeps_the_ranges_that_it_need_not_change():
    model, data = phases(), rows()
    student = fq.recipe(data, min_snr_db=None).without(Distill)(fq.capture(model, data))
    for quantizer in student.quantizers.children():
        quantizer.acts_clip_max.data *= 1.1
    with pytest.warns(fq.AccuracyWarning):
        repaired = Repair(data)(student)
    kept = {each.ends() for each in repaired.quantizers.children() if not each.scheme.dynamic}
    assert kept and kept < {each.ends() for each in student.quantizers.children()}
    assert not repaired.get_submodule("body.0").weight_quantizer.corrections.any()


@pytest.mark.parametrize("loud", ["sample", "token"])
def test_a_linear_with_outliers_first_gets_dynamic_scales(loud, tmp_path):
    def inputs():
        batches = [torch.randn(8, 12, 16) for _ in range(8)]
        for x in batches[1::4] if loud == "sample" else (x[:, 0] for x in batches):
            x *= 300
        return batches

    model = Net(lambda self, x: self.mix(x)[:, 1:], mix=nn.Linear(16, 16, bias=False))
    with pytest.warns(fq.AccuracyWarning, match=r"`mix` now finds a scale for each token .*\(w8a8-dynamic-token\):"):
        student = fq.quantize(model, (data := inputs())[0], data)
    file = OnnxModel(fq.export_onnx(student, data[0], tmp_path / "m.onnx"))
    assert min(snr(model, file, x) for x in inputs()[:2]) > 30


def test_a_table_that_ruins_a_student_stays_float(tmp_path):
    def forward(self, x):
        return self.mix((self.angles(x) * 200).sin() + self.words(x))

    model = Net(forward, angles=nn.Embedding(300, 16), words=nn.Embedding(300, 16), mix=nn.Linear(16, 8))
    with pytest.warns(fq.AccuracyWarning, match="`angles` now stays in float") as told:
        student = fq.quantize(model, (x := torch.randint(300, (64, 5)))[:2], x)
    assert "words" not in str(told[0].message) and "angles" in dict(fq.report(model, student, x).left_float)
    assert snr(model, OnnxModel(fq.export_onnx(student, x, tmp_path / "m.onnx")), x) > 30


def test_an_offset_does_not_hide_a_ruined_language_model():
    model = Net(
        lambda self, x: self.head((300 * self.angle(x)).sin()) * 9 - 900,
        angle=nn.Linear(4, 8),
        head=nn.Linear(8, 10_000),
    )
    with pytest.warns(fq.AccuracyWarning, match=r"KL divergence(.|\n)*`angle` now has 16-bit weights"):
        fq.quantize(model, (x := torch.randn(16, 4, 4))[:2], x, output_kinds="tokens")


def best_rows(_, y):
    return (y[y[:, 0] > y[:, 0].median()], y[:, 0].argsort()) if y.isfinite().all() else None


@pytest.mark.parametrize(
    "decide",
    [
        lambda _, y: y.argmax(1),
        lambda _, y: (y > 0).float(),
        lambda _, y: y.topk(2).indices,
        lambda _, y: y.round(),
        best_rows,
    ],
    ids=["argmax", "threshold", "topk", "round", "python"],
)
def test_behind_a_decision_the_last_floats_are_judged(decide):
    model, data = nn.Sequential(phases(), Net(decide)), rows()
    with pytest.warns(fq.AccuracyWarning, match="angle"):
        student = fq.quantize(model, data, data)
    assert 25 < fq.report(model, student, rows()).output_snr_db < 80


def test_a_loud_output_or_sample_hides_nothing():
    quiet = Net(lambda self, x: (1e4 * self.loud(x), self.faint(x)), loud=nn.Linear(4, 4), faint=phases())
    with pytest.warns(fq.AccuracyWarning, match="faint.angle"):
        fq.quantize(quiet, x := rows(), x)
    model = nn.Sequential(nn.Linear(4, 4, bias=False))
    x[::8] *= 300
    report = fq.report(model, fq.quantize(model, x, x, min_snr_db=None), x)
    assert report.outputs[0].snr_db < 10 and report.output_snr_db > 30


def test_damage_that_is_spread_thin_is_told_once_and_left():
    branches = nn.ModuleList(nn.Linear(16, 16, bias=False) for _ in range(24))
    for first, second in zip(branches[::2], branches[1::2], strict=True):
        second.weight.data = 0.06 * torch.randn(16, 16) * first.weight.std() - first.weight.data
    model = Net(lambda self, x: sum(branch(x) for branch in self.branches), branches=branches)
    with pytest.warns(fq.AccuracyWarning, match=r"is 1\d.\d dB .* held-out samples\nPass min_snr_db") as told:
        student = fq.quantize(model, x := rows(width=16), x)
    assert len(told) == 1 and {row.precision for row in fq.report(model, student, x).layers} == {"w8a8"}


@pytest.mark.parametrize(("dynamic_db", "final_db"), [(17.5, 22.0), (19.5, 19.5)])
def test_a_badly_hurt_student_is_slowed_if_dynamic_scales_gain_too_little_to_be_kept(dynamic_db, final_db):
    student = quantized(unit())

    def verdict(figure):
        return Verdict(student, None, Judgement([], []), [Reading("output", figure, 0, "", 8)])

    class Remedies:
        """Dynamic scales reach `dynamic_db`, and slower layers would then halve the noise."""

        def free_stored_layers(self, first):
            return first

        def widen(self, best, first_stage, *later_stages):
            if later_stages:
                return verdict(dynamic_db)
            return verdict(22.0) if first_stage.is_worthwhile(Plan({}, {}, 0.5, True)) else best

    assert AutomaticPolicy().repair(verdict(13.0), Remedies()).figure == final_db


def test_a_choice_is_undone_only_with_a_number():
    model, data = phases(lambda y: y - y.mean(0)), rows()
    with pytest.raises(fq.AccuracyError, match="dB from the model") as caught:
        fq.quantize(model, data, data, overrides={"angle": "w8a8"})
    assert caught.value.report.ranking[0].name == "angle" and snr(model, caught.value.student, data) < 6
    with pytest.warns(fq.AccuracyWarning, match="min_snr_db"):
        assert str(fq.quantize(model, data, data, "w4a8").get_submodule("body.2").precision) == "w4a8"


def test_a_number_is_met_or_raises():
    model, x = small_resnet(), images(64)
    student, plain = fq.quantize(model, x, batches(16), "w2a4", min_snr_db=25), quantized(model, precision="w2a4")
    assert fq.report(model, student, x).worst_db > 24 > fq.report(model, plain, x).worst_db
    with pytest.raises(fq.AccuracyError, match="min_snr_db=150 is out of reach"):
        quantized(unit(), min_snr_db=150)
    with pytest.raises(fq.ConfigError, match="min_snr_db must be"):
        quantized(model, min_snr_db="high")


def test_a_number_out_of_reach_gives_no_worse_a_student_than_one_within_reach():
    model = Net(lambda self, x: self.head((300 * self.angle(x)).sin()), angle=nn.Linear(4, 16), head=nn.Linear(16, 8))
    data = rows()
    with pytest.warns(fq.AccuracyWarning, match="widened"):
        within_reach = fq.quantize(model, data, data, min_snr_db=25)
    with pytest.raises(fq.AccuracyError, match="out of reach") as caught:
        fq.quantize(model, data, data, min_snr_db=150)
    assert snr(model, caught.value.student, data) >= snr(model, within_reach, data)


def test_a_target_without_float_ops_is_repaired_with_its_own_wider_kernels():
    weights = Scheme(IntFormat(8, True), "channel", symmetric=True)
    kernels = [Kernel(Scheme(IntFormat(bits, True)), weights) for bits in (8, 16)]
    target = fq.Target("t", kernels={"linear": kernels}, allows_float=False)
    model, x = nn.Sequential(nn.Linear(4, 4, bias=False)), rows()
    x[::16] *= 300
    with pytest.warns(fq.AccuracyWarning, match=r"now takes an input of 16 bits \(w8a16\)"):
        assert not fq.report(model, fq.quantize(model, x, x, target=target), x).left_float


def test_the_advice_names_the_students_own_target():
    model, x = nn.Sequential(nn.Linear(4, 4)), rows()
    model[0].bias.data += 1e4
    with pytest.raises(fq.AccuracyError, match="The target 'litert' runs nothing wider"):
        fq.quantize(model, x, x, target=ONLY_INT8)


def test_dynamic_scales_are_tried_once_on_each_student(monkeypatch):
    students, find = [], repairer.helpful_schemes
    monkeypatch.setattr(repairer, "helpful_schemes", lambda *given: students.append(given[0]) or find(*given))
    with pytest.warns(fq.AccuracyWarning, match="angle"):
        fq.quantize(phases(), x := rows(), x)
    assert len(students) == len(set(students)) > 0


def test_no_solver_sees_the_samples_that_judge(monkeypatch):
    seen, add = [], LayerProblem.add
    monkeypatch.setattr(LayerProblem, "add", lambda self, x, *rest: seen.append(len(x)) or add(self, x, *rest))
    fq.quantize(nn.Linear(4, 4), x := rows(64), x)
    assert sum(seen) == 56


def test_columns_in_raw_units_and_a_loud_channel_need_no_repair():
    units, table = torch.logspace(-2, 5, 6), mlp(6, 16, 16, 4)
    table[0].weight.data /= units
    table[2].weight.data[0] *= 2000
    table[4].weight.data[:, 0] /= 2000
    assert snr(table, fq.quantize(table, x := torch.rand(256, 6) * units, x), torch.rand(64, 6) * units) > 30
    bands = unit(3, 8)
    bands[0].weight.data /= units[::2, None, None]
    assert (
        snr(bands, fq.quantize(bands, x := images(64) * units[::2, None, None], x), images(8) * units[::2, None, None])
        > 30
    )
    assert not count(quantized(small_resnet()), fq.nn.ChannelScale)


def test_the_quiet_channels_of_a_head_keep_their_detail_and_its_integer_kernel(tmp_path):
    model, x = nn.Sequential(unit(3, 8), conv(8, 4)).eval(), images(16)
    model[1].weight.data[:2] *= 200
    file = OnnxModel(fq.export_onnx(quantized(model), x, tmp_path / "m.onnx"))
    assert snr(Net(lambda _, x: model(x)[:, 2:]), Net(lambda _, x: file(x)[0][:, 2:]), x) > 30
    assert file.kernels()["QLinearConv"] == 2


def test_rows_that_reach_no_output_do_not_steer_the_solver():
    def frames():
        return torch.randn(64, 8, 16).masked_fill((torch.arange(8) > torch.randint(1, 8, (64, 1)))[..., None], -8000)

    model = Net(lambda self, x: self.body(x) * (x[..., :1] > -900), body=mlp(16, 16, 8))
    change = r"`body.0` now takes a float input, and runs in float \(w8\): .* lets the weights round more finely"
    with pytest.warns(fq.AccuracyWarning, match=change):
        assert snr(model, fq.quantize(model, frames(), frames()), frames()) > 35
    assert snr(model, fq.quantize(model, frames(), frames(), overrides={"*": "w4g8"}, solver="ridge"), frames()) > 15


def test_the_student_hardly_depends_on_how_samples_of_differing_sizes_arrive():
    model = nn.Sequential(nn.Conv1d(4, 32, 3), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), mlp(32, 32, 8)).eval()
    clips, x = (torch.randn(64, 4, 90) + 2 * torch.randn(64, 4, 1) for _ in range(2))
    singles = [clip[None, :, : 26 + index] for index, clip in enumerate(clips)]
    assert snr(model, fq.quantize(model, singles[0], singles), x) > snr(model, fq.quantize(model, x, clips), x) - 4


def test_data_that_cannot_calibrate_is_named():
    model, data = unit(), batches()
    with pytest.raises(fq.DataError, match=r"constant: every value is 0\.0"):
        fq.quantize(model, images(), [0 * x for x in data])
    model[1].momentum = None
    with torch.no_grad():
        model.train()(torch.cat(data))
    fq.quantize(model.eval(), images(), data)
    for wrong in (lambda x: 60 * x + 120, lambda x: 0.22 * x + 0.45):
        with pytest.warns(fq.AccuracyWarning, match="first BatchNorm, at `0`"):
            fq.quantize(model, images(), map(wrong, data), min_snr_db=None)


def test_a_report_has_a_row_for_each_output_and_the_size_of_the_whole_model():
    def forward(self, tokens):
        y = self.head(self.rnn(self.embed(tokens))[0][:, -1])
        return {"scores": y, "vector": F.normalize(y[:, :3])}

    model = Net(forward, embed=nn.Embedding(500, 8), rnn=nn.LSTM(8, 8, batch_first=True), head=nn.Linear(8, 12))
    data, x = torch.randint(500, (2, 64, 5))
    student, metric = fq.quantize(model, data, data), lambda actual, expected: (actual - expected).abs().mean()
    report = fq.report(model, student, x, metrics={"L1": metric}, data_name="<held out>")
    (scores, vector), (actual, expected) = report.outputs, (each(x) for each in (student, model))
    assert (scores.name, vector.name, scores.samples) == ("output.scores", "output.vector", 64)
    kl = F.kl_div(
        *(side["scores"].double().log_softmax(1) for side in (actual, expected)), reduction="batchmean", log_target=True
    )
    assert scores.kl == pytest.approx(kl.item(), rel=1e-3) and scores.metrics["L1"] == pytest.approx(
        metric(actual["scores"], expected["scores"]).item()
    )
    assert vector.cosine == pytest.approx(F.cosine_similarity(actual["vector"], expected["vector"]).mean().item())
    assert report.float_model_bytes == 4 * sum(p.numel() for p in model.parameters())
    assert report.model_bytes == report.float_model_bytes - 4 * (96 + 12) + report.size_bytes
    assert all(text in report.to_html() for text in ("Net", "onnxruntime", "64 samples", "&lt;held out&gt;", "L1"))


def test_the_gain_of_a_layer_is_what_widening_it_brings():
    model, x, options = mlp(16, 32, 32, 16), rows(512, 16), {"overrides": {"2": "w5a8"}, "min_snr_db": None}
    report = fq.report(model, fq.quantize(model, x, x, **options), fresh := rows(512, 16))
    widened = snr(model, fq.quantize(model, x, x, overrides={"2": "float"}), fresh)
    assert report.ranking[0].name == "2" and all(row.alone_db >= report.output_snr_db for row in report.layers)
    assert report.ranking[0].gain_db == pytest.approx(widened - report.output_snr_db, abs=4)


def test_an_error_budget_is_checked_behind_an_argmax():
    model, x = Net(lambda self, x: self.body(x).argmax(1), body=mlp(4, 16, 16, 8)), rows()
    loose, tight = (fq.choose_precisions(model, x, x, snr_db=decibels) for decibels in (15, 30))
    assert sum(int(name[1]) for name in loose.values()) < sum(int(name[1]) for name in tight.values())


def test_confident_scores_may_be_noisier():
    head = nn.Linear(8, 200, bias=False)
    model = Net(
        lambda self, x: self.a(x) - self.b(x) + 20 * F.one_hot((1000 * x[:, 0].abs()).long() % 200, 200),
        a=head,
        b=nn.Linear(8, 200, bias=False),
    )
    model.a.weight.data *= 300
    model.b.weight.data = model.a.weight.data + 0.01 * torch.randn(200, 8)
    x, options = rows(width=8), {"overrides": {"*": "w8a8"}, "solver": "nearest"}
    assert 12 < snr(model, fq.quantize(model, x, x, **options), x) < 20


@pytest.mark.parametrize("precision", ["w4a8", "w8a8"])
def test_an_offset_on_the_scores_does_not_hide_that_answers_changed(precision):
    model = Net(lambda self, x: 5 * self.a(x) - 5 * self.b(x) + 500, a=nn.Linear(8, 200), b=nn.Linear(8, 200))
    model.a.weight.data *= 300
    model.b.weight.data = model.a.weight.data + 0.3 * torch.randn(200, 8)
    x = rows(width=8)
    with pytest.raises(fq.Error if precision == "w8a8" else fq.AccuracyWarning, match=r"is -?\d+.\d dB") as told:
        fq.quantize(model, x, x, overrides={"*": precision}, output_kinds="classes")
    assert precision == "w8a8" or "same top-1 class for" in str(told.value)


def test_a_loud_embedding_is_not_taken_for_lost_scores():
    model, x = nn.Linear(8, 200), rows(width=8)
    model.weight.data *= 3000
    output = fq.report(model, fq.quantize(model, x, x, overrides={"*": "w4a8"}), x).outputs[0]
    assert output.kl > 0.1 * output.certainty and output.snr_db > 20


def test_one_held_out_value_near_zero_condemns_no_student():
    model, x = nn.Linear(4, 1), rows(8)
    model.bias.data -= model(x[0]).detach() - 1e-6
    assert not fq.report(model, fq.quantize(model, x, x), x).repairs


def test_a_model_that_samples_is_solved_on_the_same_draws():
    def forward(self, x):
        mean, spread = self.encode(x).chunk(2, 1)
        return self.decode(mean + torch.randn_like(mean) * spread.exp())

    model = Net(forward, encode=nn.Linear(4, 8), decode=mlp(4, 16, 8))
    assert snr(model, fq.quantize(model, x := rows(), x), rows()) > 24


@pytest.mark.parametrize("fill", [-300, -1e4, torch.finfo(torch.float32).min])
def test_masked_scores_hide_nothing(fill):
    model = phases(lambda y: y.masked_fill(torch.arange(8) < 3, fill))
    with pytest.warns(fq.AccuracyWarning, match="angle"):
        fq.quantize(model, x := rows(), x)


def test_a_filter_bank_stays_above_zero():
    model = Net(
        lambda self, x: self.bank(self.first(x).square()), first=nn.Linear(4, 32), bank=nn.Linear(32, 8, bias=False)
    )
    model.bank.weight.data.clamp_(min=0)
    codes, _, bias, _ = fq.quantize(model, x := rows(), x, overrides={"first": "w3a8"}).bank.integers(None)
    assert codes.min() == 0 and not bias.any()


def test_only_the_last_of_a_chain_of_graphs_is_judged_and_with_the_errors_of_all():
    model = Net(lambda self, x: best_rows(self, self.head(self.body(x))), body=phases(), head=mlp(8, 8, 4))
    report = fq.report(model, fq.quantize(model, x := rows(), x, min_snr_db=None), x)
    assert [row.name for row in report.outputs] == ["head.output"] and report.output_snr_db < 15


def test_tokens_of_one_sign_get_zero_points_too(tmp_path):
    x, model = torch.rand(64, 12, 16), Net(lambda self, x: self.mix(x)[:, 1:], mix=nn.Linear(16, 16, bias=False))
    x[:, 0] *= 300
    with pytest.warns(fq.AccuracyWarning, match=r"`mix` now .*\(w8a8-dynamic-token-asymmetric\):"):
        student = fq.quantize(model, x[:2], [x])
    student = fq.load(model, x[:2], fq.save(student, tmp_path / "student"))
    assert snr(student, OnnxModel(fq.export_onnx(student, x[:2], tmp_path / "m.onnx")), x) > 70


@pytest.mark.parametrize(
    ("snr_db", "kl", "passes"),
    [(11, 0.03, True), (11, 0.08, False), (13, 0.08, True), (8, 0.001, False), (19, 0.2, False), (19, math.nan, False)],
)
def test_a_classifier_whose_probabilities_hold_is_not_made_slower_for_its_low_scores(snr_db, kl, passes):
    assert is_good(OutputRow("output", 8, snr_db, kl, 1, 1, {}, 8000, 1, 1, certainty=5)) == passes


def test_a_badly_hurt_student_is_solved_again_only_when_its_widenings_are_found(monkeypatch):
    """No figure shows how far the first sine is off, so the first plan stops short of the second sine."""
    calls = []
    for owner, name in ((repairer, "plan_widenings"), (Distill, "apply")):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, f=original, name=name: calls.append(name) or f(*given))
    model = Net(
        lambda self, x: self.head((3000 * self.fast(x)).sin() + (30 * self.slow(x.exp())).sin()),
        fast=nn.Linear(4, 16),
        slow=nn.Linear(4, 16),
        head=nn.Linear(16, 8),
    )
    for layer in (model.fast, model.slow):  # These weights lie on the grid, so all the noise is from activations.
        layer.weight.data = torch.eye(4).repeat(4, 1)
    with pytest.warns(fq.AccuracyWarning, match="slow"):
        student = fq.quantize(model, x := rows(), x)
    assert calls.count("plan_widenings") > calls.count("apply") == 2 and snr(model, student, rows()) > 20
