import tempfile

import pytest
import torch
import torch.nn.functional as F
from helpers import Net, batches, conv, count, images, quantized, small_resnet, snr, unit
from torch import nn

import fxquant as fq
from fxquant.algorithms import Mse, moments
from fxquant.algorithms.metrics import output_loss, squared_error
from fxquant.distillation import fast
from fxquant.distillation.blocks import chosen_blocks, find_blocks, is_model_layer
from fxquant.distillation.solving import Budget
from fxquant.distillation.trainer import Trainer
from fxquant.formats import IntFormat
from fxquant.graph.layers import Geometry
from fxquant.passes import Distill, Equalize, Repair


def calibrated(model, example, data, precision="w3a8"):
    return fq.recipe(data, precision).without(Distill)(fq.capture(model, example))


def unet():
    def forward(self, x):
        top = self.enter(x)
        middle = self.down(F.max_pool2d(top, 2))
        bottom = self.up(self.bottom(F.max_pool2d(middle, 2)))
        middle = self.merge(torch.cat([bottom, middle], 1))
        return self.head(self.leave(torch.cat([F.interpolate(middle, scale_factor=2.0), top], 1)))

    parts = {"enter": unit(3, 8), "down": unit(8, 8), "bottom": unit(8, 8), "merge": unit(16, 8), "leave": unit(16, 8)}
    return Net(forward, **parts, up=nn.ConvTranspose2d(8, 8, 2, 2), head=conv(8, 2))


def shared_head():
    def forward(self, x):
        x = self.stem(x)
        return [self.out(self.head(level)) for level in (x, F.avg_pool2d(x, 2))]

    return Net(forward, stem=unit(3, 8), head=unit(8, 8), out=conv(8, 2))


def opaque_parent():
    return Net(lambda self, x: self.body(x) * (1 if x.isfinite().all() else 0), body=small_resnet())


def writes_through_a_view():
    def forward(self, x):
        y = self.a(x)
        half = y[:, :4]
        z = self.b(y.clone())
        half.mul_(2)
        return self.d(self.c(y) + z)

    return Net(forward, a=conv(3, 8), b=unit(8, 8), c=unit(8, 8), d=conv(8, 2))


@pytest.mark.parametrize("build", [small_resnet, unet, shared_head, opaque_parent, writes_through_a_view])
def test_distillation_beats_calibration_on_batches_of_different_sizes(build):
    model, data, x = build(), batches(4) + batches(4, size=12), images(32)
    student = calibrated(model, images(), data)
    before = snr(model, student, x)
    assert snr(model, fq.distill(model, student, data), x) > before + 2
    assert snr(model, student, x) == before
    assert snr(model, fq.distill(model, student, data, "thorough", steps=5), x) > before + 2


def test_thorough_beats_fast_at_few_bits():
    model = nn.Sequential(unit(3, 16), *(unit(16, 16) for _ in range(3)), conv(16, 4)).eval()
    data, x = batches(16), images(128)
    student = fq.quantize(model, x[:2], data, "w2a4")
    assert snr(model, fq.distill(model, student, data, "thorough", steps=100), x) > snr(model, student, x) + 0.2


def test_a_loss_that_misleads_cannot_make_the_student_worse_by_that_loss():
    model, data, seen = small_resnet(), batches(), set()
    student = quantized(model, precision="w4a8")

    def wrong_way(ours, theirs):
        seen.add(ours.dim())
        error = F.mse_loss(ours, theirs)
        return 2 * error.detach() - error

    x = torch.cat(data)
    assert snr(model, fq.distill(model, student, data, loss=wrong_way, steps=20), x) >= snr(model, student, x)
    assert seen == {2, 4}


def test_new_data_gives_new_ranges():
    model, data = small_resnet(), [10 * x for x in batches()]
    student = quantized(model)
    assert snr(model, student, data[0]) < 15 < 25 < snr(model, fq.distill(model, student, data), data[0])


def test_a_trained_student_is_compared_with_the_model_and_not_with_itself():
    model, data = small_resnet(), batches()
    student = quantized(model)
    student.get_submodule("1.b.0").weight.data.normal_()
    assert snr(model, student, data[0]) < 20
    assert fq.report(model, student, data).output_snr_db < 20
    assert snr(model, fq.distill(model, student, data), data[0]) > 30
    with pytest.raises(fq.ModelError, match="not made from this model"):
        fq.distill(small_resnet(width=4), student, data)
    with pytest.raises(fq.ModelError, match="not a student"):
        fq.distill(model, model, data)


def block_names(student, blocks=()):
    found = find_blocks(student, chosen_blocks(student, blocks))
    return [[op.name for op in block if is_model_layer(op)] for block in found]


def test_blocks_close_where_the_graph_does_or_where_the_caller_says():
    student = quantized(small_resnet())
    assert block_names(student) == [["0.0", "1.a.0", "1.b.0"], ["3.a.0", "3.b.0"], ["6"]]
    assert block_names(student, [["1.b", "3.a.*"]]) == [["0.0", "1.a.0"], ["1.b.0", "3.a.0"], ["3.b.0", "6"]]
    with pytest.raises(fq.ConfigError, match="'stage9'"):
        block_names(student, ["stage9"])


def samples_per_layer(job, depth, monkeypatch):
    sizes, compute = [], fq.nn.QuantLayer.compute
    with monkeypatch.context() as patch:
        patch.setattr(
            fq.nn.QuantLayer, "compute", lambda layer, x, *rest: sizes.append(len(x)) or compute(layer, x, *rest)
        )
        job(nn.Sequential(*(unit(3, 3) for _ in range(depth))).eval())
    return sum(sizes) / depth


@pytest.mark.parametrize("depth", [2, 10])
def test_the_data_passes_each_layer_under_four_times(depth, monkeypatch):
    data = batches(64, 64, size=4)  # in 16 batches, once they are cut anew
    assert 1 < samples_per_layer(lambda model: fq.quantize(model, images(size=4), data), depth, monkeypatch) / 4096 < 4


def test_a_report_runs_each_layer_as_often_at_any_depth(monkeypatch):
    def reported(depth):
        model = nn.Sequential(*(unit(3, 3) for _ in range(depth))).eval()
        student = quantized(model)
        return samples_per_layer(lambda _: fq.report(model, student, batches()), depth, monkeypatch)

    assert reported(10) == pytest.approx(reported(2), rel=0.1)  # A run may stop short of the last layer.


def test_a_lack_of_memory_is_not_taken_for_a_lack_of_gradients(monkeypatch):
    def exhausted(*_, **__):
        torch.empty(1 << 60, dtype=torch.uint8)

    monkeypatch.setattr(torch.autograd, "grad", exhausted)
    with pytest.raises(fq.PassError, match="allocate memory"):
        quantized(small_resnet())


def test_training_varies_the_data_as_the_caller_says():
    model, data = small_resnet(), batches()
    student = calibrated(model, images(), data, "w2a8")
    varied = Distill(data, "thorough", steps=30, augment=lambda x: x.flip(3))(student)
    plain = Distill(data, "thorough", steps=30, augment=False)(student)
    assert not torch.equal(varied(data[0]), plain(data[0]))


@pytest.mark.parametrize(("precision", "variations"), [("w2a8", 1), ("w8a4", 2)])
def test_coarse_layers_train_on_more_variations(precision, variations):
    model, data, seen = small_resnet(), batches(), []
    student = calibrated(model, images(), data, precision)
    Distill(data, "thorough", steps=2, augment=lambda x: seen.append(x) or x.flip(3))(student)
    assert len(seen) == 7 * variations + 3


@pytest.mark.parametrize(
    ("precision", "asked", "taken"),
    [("w4a8", None, 150), ("w4g8", None, 150), ("w2a4", None, 150), ("w4a4", None, 400), ("w8a4", 7, 7)],
)
def test_training_is_longer_where_activations_are_the_coarsest(monkeypatch, precision, asked, taken):
    model, data, found = nn.Sequential(unit(3, 8), unit(8, 8), unit(8, 8), conv(8, 4)).eval(), batches(), set()
    monkeypatch.setattr(Trainer, "train", lambda self, task: found.add(self.steps))
    Distill(data, "thorough", steps=asked)(calibrated(model, images(), data, precision))
    assert found == {taken}


def test_asking_for_steps_is_asking_for_training(monkeypatch):
    model, data, found = small_resnet(), batches(), set()
    monkeypatch.setattr(Trainer, "train", lambda self, task: found.add(self.steps))
    fq.distill(model, calibrated(model, images(), data, "w4a8"), data, steps=3)
    assert found == {3}


@pytest.mark.parametrize(
    ("precision", "side", "count", "per_step"),
    [("w4a4", 32, 64, 1), ("w4a4", 8, 64, 4), ("w4a4", 2, 64, 8), ("w4a4", 2, 8, 2), ("w4a8", 2, 64, 2)],
)
def test_a_step_takes_more_batches_where_they_have_few_positions(monkeypatch, precision, side, count, per_step):
    monkeypatch.setattr("fxquant.running.reading.FEWEST_BATCHES", count)  # or small batches are joined
    data, drawn = list(torch.randn(count, 4, 3, side, side)), set()
    student = calibrated(nn.Sequential(conv(3, 4), conv(4, 4), conv(4, 4)).eval(), data[0], data, precision)
    monkeypatch.setattr(Trainer, "mean_loss", lambda self, task, step, own, *_: drawn.add(len(own)) or torch.zeros(()))
    Distill(data, "thorough", steps=2, augment=lambda x: -x)(student)
    assert drawn == {per_step}


def test_spilling_to_disk_changes_nothing_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    saves, save = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: saves.append(0) or save(**options))
    model, data = writes_through_a_view(), batches()
    student = calibrated(model, images(), data)
    assert torch.equal(Distill(data, memory=0)(student)(data[0]), Distill(data)(student)(data[0]))
    assert saves and not list(tmp_path.iterdir())


def test_progress_is_quiet_when_not_on_a_terminal(capfd):
    quantized(unit())
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("act", [nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish])
def test_equalization_rescues_small_channels(act):
    model, data = nn.Sequential(unit(3, 8, act), conv(8, 8, groups=8)).eval(), batches()
    with torch.no_grad():
        for tensor in (model[0][1].weight, model[0][1].bias):
            tensor[1:] /= 30
        model[0][1].weight[0] *= 3
        model[1].weight[1:] *= 60
    graph, x = fq.capture(model, images()), images(16)
    assert snr(model, fq.recipe(data)(graph), x) > snr(model, fq.recipe(data).without(Equalize, Repair)(graph), x) + 6


def test_equalization_evens_out_what_a_squeeze_excite_gate_made_uneven():
    gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), conv(8, 8, 1), nn.Hardsigmoid())
    model = Net(lambda self, x: self.out((y := self.unit(x)) * self.gate(y)), unit=unit(3, 8), gate=gate, out=conv(8))
    with torch.no_grad():
        gate[1].weight *= 0.01
        gate[1].bias.copy_(torch.tensor([2.0] + [-2.9] * 7))
        model.out.weight[:, 1:] *= 50
    graph, data, x = fq.capture(model, images()), batches(), images(16)
    assert snr(model, fq.recipe(data)(graph), x) > snr(model, fq.recipe(data).without(Equalize, Repair)(graph), x) + 6


@pytest.mark.parametrize(
    "layer",
    [
        nn.Linear(4, 6),
        nn.Conv1d(4, 6, 4, padding="same", padding_mode="circular"),
        nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2),
        nn.Conv3d(4, 4, 2, groups=4),
        nn.ConvTranspose2d(4, 6, (3, 2), stride=(2, 3), padding=(1, 2), output_padding=(1, 0), groups=2),
        nn.ConvTranspose1d(4, 6, 3, dilation=2),
    ],
    ids=str,
)
def test_patches_times_rows_is_the_layer(layer):
    geometry = Geometry.of(layer)
    x = torch.randn(2, 4, *[5] * len(geometry.kernel))
    expected = layer(x).movedim(1, -1).flatten(0, -2) - layer.bias
    found = moments.patches(geometry, moments.windows(geometry, x), torch.arange(len(expected)))
    rows = geometry.to_rows(layer.weight).unflatten(0, (geometry.groups, -1))
    torch.testing.assert_close((found @ rows.mT).transpose(0, 1).flatten(1), expected)


def test_a_layer_too_wide_for_one_covariance_is_still_corrected(monkeypatch):
    monkeypatch.setattr(fast, "USUAL", Budget(widest=24))
    model, data, x = small_resnet(), batches(), images(32)
    assert snr(model, fq.quantize(model, x[:2], data, "w3a8"), x) > snr(model, calibrated(model, x[:2], data), x) + 2


def test_a_streamed_range_is_near_the_known_optimum():
    histogram = Mse()
    for x in torch.randn(200_000).abs().sort().values.split(20_000):  # the reach has to grow many times
        histogram.add(torch.cat([x, -x]))
    low, high = histogram.range(fq.Scheme(IntFormat(4, signed=False)))
    x = torch.randn(200_000)

    def error(step):  # of 16 levels, one of them zero; clipping counts three times
        return step**2 / 12 + 3 * (x - x.clamp(-7.5 * step, 8.5 * step)).square().mean()

    assert error((high - low) / 15) < 1.12 * min(map(error, torch.linspace(0.3, 0.5, 21)))


def test_a_residual_stream_is_equalized_as_a_whole():
    model, uneven = small_resnet(), torch.logspace(-2, 0, 8)
    with torch.no_grad():
        for norm in (model[0][1], model[1].b[1], model[3].b[1]):
            norm.weight *= uneven
            norm.bias *= uneven
        for reader in (model[1].a[0], model[3].a[0]):
            reader.weight /= uneven[:, None, None]
        model[6].weight /= uneven
    graph, data, x = fq.capture(model, images()), batches(), images(32)
    assert snr(model, fq.recipe(data)(graph), x) > snr(model, fq.recipe(data).without(Equalize, Repair)(graph), x) + 6


def test_no_range_is_spent_on_what_an_add_and_a_relu_turn_into_zero():
    model = Net(lambda self, x: self.out(((y := self.a(x)) + self.b(y)).relu()), a=unit(), b=conv(4), out=conv(4))
    model.b.bias.data[0] = -100
    student, x = quantized(model), images(16)
    assert snr(model, student, x) > 30 and min(q.ends()[0] for q in student.quantizers.children()) > -20


def test_a_layer_keeps_its_gain_at_few_bits():
    model, data = nn.Sequential(conv(16, 16, bias=False)).eval(), batches(channels=16)
    student, x = fq.quantize(model, data[0], data, overrides={"0": "w2a8"}), images(32, channels=16)
    assert 1 < student(x).var() / model(x).var() < 1.15


def test_timid_scores_do_not_pass_for_better_ones():
    scores = torch.randn(64, 100).index_fill(1, torch.tensor(0), 8)
    timid, noisy = scores.clamp(max=3), scores + 0.6 * torch.randn(64, 100)
    assert squared_error(timid, scores) < squared_error(noisy, scores)
    assert output_loss(timid, scores) > output_loss(noisy, scores)


def test_the_openvino_target_leaves_activations_float_and_pairs_codes_within_a_position():
    model = nn.Sequential(unit(3, 8, nn.SiLU), unit(8, 8, nn.Hardswish, groups=8), conv(8)).eval()
    model[0][0].weight.data.abs_()
    student = quantized(model, target="openvino")
    assert (count(student, fq.nn.QuantLayer), count(student, fq.nn.ChannelScale)) == (3, 2)
    codes = student.get_submodule("0.0").integers(None).codes.view(8, 9, 3)
    assert (codes[..., 0] + codes[..., 1]).abs().max() == 128 and snr(model, student, images()) > 30
