import functools
import logging
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import Net, batches, conv, snr
from torch import nn

import fxquant as fq
from examples.algorithms.lsq import LSQ
from fxquant.algorithms import LayerCodes, Progressive, Rounding, SoftCodes, StraightThrough
from fxquant.distillation.descent import adam
from fxquant.distillation.trainer import Trainer
from fxquant.formats import IntFormat, Precision
from fxquant.formats.float8 import FLOAT8_FORMATS
from fxquant.passes import Distill, Repair

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.AccuracyWarning")


@functools.cache
def subject(precision="w2a8"):
    """Two blocks, `0..2` and `3..5`, rounded to nearest."""
    torch.manual_seed(0)
    layers = [nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4)]
    model, x = nn.Sequential(*layers).eval(), torch.randn(128, 8).cumsum(1)
    return model, fq.recipe([x], precision).without(Distill, Repair)(fq.capture(model, x)), x


def trained(precision="w2a8", steps=3, **options):
    _, student, x = subject(precision)
    return Distill([x], "thorough", solver="nearest", steps=steps, **options)(student)


def are_same(left, right):
    return all(map(torch.equal, left.state_dict().values(), right.state_dict().values()))


class Shifted(Rounding):
    """The float weights plus a learned shift, which a penalty holds near the grid."""

    def __init__(self, strength=1.0):
        super().__init__()
        self.strength = strength

    def start(self, codes):
        self.codes, self.shift = codes, nn.Parameter(torch.zeros_like(codes.exact))

    def forward(self):
        return self.codes.exact + self.shift

    def penalty(self, step, steps):
        return self.strength * step / steps * (self() - self.commit()).abs().mean()

    def commit(self):
        return self.codes.nearest(self())


def test_the_stock_method_is_one_rounding_and_one_optimizer():
    assert are_same(trained(), trained(rounding=SoftCodes(), optimizer=lambda p, rates, steps: adam(p, rates, steps)))
    assert not are_same(trained(), trained(rounding="straight_through"))


def with_scheduler(parameters, rates, steps):
    optimizer = torch.optim.AdamW([{"params": [x], "lr": rate} for x, rate in zip(parameters, rates, strict=True)])
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)


def lbfgs(parameters, names):
    scales = [x for x, name in zip(parameters, names, strict=True) if name.endswith("wts_scales")]
    return torch.optim.LBFGS(scales, max_iter=4, line_search_fn="strong_wolfe")


@pytest.mark.parametrize(
    ("rounding", "optimizer", "steps"),
    [(Shifted(), None, 30), (Shifted, with_scheduler, 30), ("straight_through", None, 30), (None, lbfgs, 2)],
)
def test_roundings_and_optimizers_compose(rounding, optimizer, steps):
    model, student, x = subject()
    result = fq.distill(model, student, [x], solver="nearest", rounding=rounding, optimizer=optimizer, steps=steps)
    assert (snr(model, result, x) - snr(model, student, x)) > 0.5


def test_the_penalty_counts_and_the_commit_is_what_the_layer_holds(monkeypatch):
    finals = []

    class Pushed(Shifted):
        def penalty(self, step, steps):
            return 1e6 * self.shift.sum()

        def commit(self):
            finals.append((self.shift.clone(), super().commit()))
            return finals[-1][1]

    monkeypatch.setattr("fxquant.distillation.snapshot.Snapshot.finish", lambda self, keep: None)
    monkeypatch.setattr("fxquant.distillation.thorough.fast", lambda job: None)
    student = trained(rounding=Pushed(), steps=10)
    shift, codes = finals[1]
    assert (shift < -0.2).all() and torch.equal(student.get_submodule("2").integers(None).codes, codes)


def test_a_loss_and_an_optimizer_get_what_they_name():
    seen, made = [], []

    def loss(ours, theirs, *, block, step, steps):
        seen.append((block, step, steps, torch.is_grad_enabled()))
        return F.mse_loss(ours, theirs)

    def optimizer(parameters, names, block):
        made.append((block, dict(zip(names, parameters, strict=True))))
        return torch.optim.SGD(parameters, 1e-3)

    trained(loss=loss, optimizer=optimizer)
    assert {entry[:3] for entry in seen if entry[3]} == {(b, step, 3) for b in ("0..2", "3..5") for step in range(3)}
    assert {entry[:3] for entry in seen if not entry[3]} == {(block, 2, 3) for block in ("0..2", "3..5", "")}
    assert [block for block, _ in made] == ["0..2", "3..5"] and made[0][1]["2.rounding.positions"].shape == (16, 16)


def test_an_argument_that_the_user_has_bound_is_left_alone():
    seen = set()
    trained(loss=functools.partial(lambda a, b, step, block: seen.add(block) or F.mse_loss(a, b), block=32))
    assert seen == {32}


def test_every_parameter_of_a_quantizer_trains_unless_it_is_fixed():
    class Gained(fq.nn.ActivationQuantizer):
        def forward(self, x):
            return super().forward(x) * (self.gain + self.fixed if self.enabled else 1)

    model, student, x = subject()
    student = fq.distill(model, student, [x], solver="nearest")
    quantizer = list(student.quantizers.children())[1]
    quantizer.__class__ = Gained
    quantizer.gain, quantizer.fixed = nn.Parameter(torch.tensor(1.01)), nn.Parameter(torch.zeros(()), False)
    result = list(Distill([x], "thorough", solver="nearest", steps=10)(student).quantizers.children())[1]
    assert 1e-4 < (result.gain - 1.01).abs() < 0.01 and result.fixed == 0


def test_the_user_hears_where_their_method_had_no_effect(tmp_path):
    def uphill(parameters, block):
        return torch.optim.Adam(parameters, 0.02, maximize=block == "3..5")

    for _ in range(2):  # The second run only reads the stages.
        with pytest.warns(fq.AccuracyWarning, match="(?s)your optimizer .*`3..5`: training took its held-out loss"):
            trained(optimizer=uphill, steps=10, checkpoint=tmp_path)
    with pytest.warns(fq.AccuracyWarning, match="all from `0` to `5`"):
        diverged = trained(optimizer=lambda parameters: torch.optim.SGD(parameters, 1e30))
    assert torch.equal(diverged(subject()[2]), subject()[1](subject()[2]))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        trained(steps=1)


def test_the_user_hears_of_a_layer_that_is_never_trained():
    model, data = Net(lambda self, x: self.b(self.b(self.a(x))), a=conv(), b=conv(4)), batches(2, size=4)
    student = fq.quantize(model, data[0], data)
    with pytest.warns(fq.AccuracyWarning, match="`b`: a layer that is called more than once"):
        fq.distill(model, student, data, rounding=Shifted(), steps=1)


def sgd(rate, last_step=9):
    def make(parameters):
        optimizer = torch.optim.SGD(parameters, rate)
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, last_step)

    return make


def weighted_at(chosen):
    return lambda ours, theirs, step: F.mse_loss(ours, theirs) * (2 if step == chosen else 1)


@pytest.mark.parametrize(
    ("option", "first", "second"),
    [
        ("optimizer", sgd(0.01), sgd(0.02)),
        ("optimizer", sgd(0.01), sgd(0.01, last_step=2)),
        ("rounding", None, Shifted()),
        ("rounding", Shifted(1), Shifted(2)),
        ("loss", weighted_at(0), weighted_at(1)),
    ],
)
def test_a_stage_belongs_to_its_method(option, first, second, tmp_path, monkeypatch, caplog):
    blocks, train = [], Trainer.train
    monkeypatch.setattr(Trainer, "train", lambda self, task: blocks.append(task.name) or train(self, task))
    _, made, resumed = (trained(**{option: method}, checkpoint=tmp_path) for method in (first, second, second))
    (line,) = (record.getMessage() for record in caplog.records if record.levelno == logging.WARNING)
    assert len(blocks) == 4 and are_same(made, resumed) and "differ from this run in method" in line


def broken(**methods):
    return type("Broken", (Shifted,), methods)()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rounding": "adaround"}, "unknown rounding 'adaround'"),
        ({"rounding": Rounding()}, "must define `start`"),
        ({"rounding": broken(rate="fast")}, "`rate` of the rounding Broken"),
        ({"rounding": broken(forward=lambda self: self.shift[0])}, r"for `0`: `forward` .* shape \[8\]"),
        ({"rounding": broken(forward=lambda self: self.codes.solved)}, "no gradient"),
        ({"rounding": broken(penalty=lambda self, step, steps: self.shift)}, "`penalty` .* not one number"),
        ({"rounding": broken(penalty=lambda *_: 0, commit=lambda self: self())}, "off the grid"),
        ({"rounding": broken(penalty=lambda *_: 0, commit=lambda self: None)}, "`commit` returned a NoneType"),
        ({"optimizer": "adam"}, r"must be a function of \(parameters\)"),
        ({"optimizer": torch.optim.SGD([torch.zeros(1)])}, "takes a function that makes an optimizer"),
        ({"optimizer": lambda parameters: None}, "must return a torch optimizer"),
        ({"optimizer": lambda parameters: torch.optim.SGD([torch.zeros(1)])}, "other tensors"),
        ({"loss": nn.MSELoss}, "pass an instance"),
        ({"loss": lambda ours, theirs, epoch: 0}, "may also name .*'epoch'"),
        ({"loss": lambda ours, theirs: (ours - theirs).abs()}, "one number"),
    ],
)
def test_a_bad_method_is_named(options, message):
    with pytest.raises(fq.Error, match=message):
        trained(steps=1, **options)


def test_a_scheduler_that_waits_for_a_plateau_gets_the_loss():
    schedulers = []

    def on_plateau(parameters):
        optimizer = torch.optim.Adam(parameters, 1e-3)
        schedulers.append(torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer))
        return optimizer, schedulers[-1]

    trained(optimizer=on_plateau)
    assert schedulers[-1].last_epoch == 3 and 0 < schedulers[-1].best < 100


def test_a_method_of_training_is_refused_where_nothing_trains():
    with pytest.raises(fq.ConfigError, match="rounding= is an option of gradient training"):
        Distill(batches(), "fast", rounding=Shifted())


@pytest.mark.parametrize(("grid", "zero"), [(IntFormat(3, True), 1.0), (FLOAT8_FORMATS["fp8_e4m3"], 0.0)], ids=str)
def test_the_codes_around_a_value_are_neighbours(grid, zero):
    values = torch.arange(-4.0, 4) - zero
    if not grid.is_uniform:
        values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num().unique()
    x = torch.cat([values, (values[1:] + 2 * values[:-1]) / 3, torch.tensor([-1e4, 1e4])])[None]
    below, above = LayerCodes(x, x, grid, torch.tensor([[zero]])).around(x)
    place = torch.searchsorted(values, x, right=True).clamp(1, len(values) - 1)
    assert torch.equal(below, values[place - 1]) and torch.equal(above, values[place])


class Hasty(StraightThrough):
    rate = 0.04  # At the usual rate, no code gets as far as a boundary in so few steps.


def one_narrow_layer(precision, row_sizes=1):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(64, 32)).eval(), torch.randn(256, 4) @ torch.randn(4, 64)
    model[0].weight.data *= row_sizes
    model.requires_grad_(False)  # That freezes the quantizers too, but not for distillation.
    return model, fq.recipe([x], overrides={"0": precision}).without(Distill, Repair)(fq.capture(model, x)), x


@pytest.mark.parametrize("precision", ["mxfp4", "nvfp4", "wnf4", "w2a2"])
def test_each_stock_rounding_gains_on_other_grids(precision):
    model, student, x = one_narrow_layer(precision)
    gains = {}
    for name, rounding in {"soft": SoftCodes(), "progressive": Progressive(), "straight": Hasty()}.items():
        result = Distill([x], "thorough", solver="nearest", rounding=rounding, steps=30)(student)
        gains[name] = snr(model, result, x) - snr(model, student, x)
    assert gains["progressive"] > 1 and gains["straight"] > 0.5 and gains["soft"] > -0.1


def test_a_quantizer_of_ones_own_trains_each_of_its_steps_by_its_size():
    weights = fq.Scheme(IntFormat(3, True), "channel", symmetric=True, quantizer=LSQ)
    precision = Precision(weights, fq.Scheme(IntFormat(4, False), quantizer=LSQ))
    _, student, x = one_narrow_layer(precision, torch.logspace(-3, 0, 32)[:, None])
    with pytest.warns(fq.AccuracyWarning, match="`0`: its own quantizer rounds its weights"):
        result = Distill([x], "thorough", solver="nearest", rounding=Shifted(), steps=20)(student)
    before, after = ([part.step for part in each.modules() if type(part) is LSQ] for each in (student, result))
    changes = torch.cat([(new / old).flatten() for old, new in zip(before, after, strict=True)]).log().abs()
    assert len(changes) == 32 + 1 and changes.min() > 0 and changes.max() < 0.3
    assert not any(step.requires_grad for step in after)


def test_a_max_pool_reads_only_quantized_values_in_training():
    """Among values of which half stay float, a maximum would pick those that the range would have clamped."""
    model = nn.Sequential(conv(3, 8), nn.ReLU(), conv(8, 8), nn.ReLU(), nn.MaxPool2d(2), conv(8, 8), conv(8, 4)).eval()
    student = fq.quantize(model, batches()[0], batches(), "w4a4", min_snr_db=None)
    levels = []

    def count_levels(_, inputs):
        if inputs[0].requires_grad:
            levels.append(len(inputs[0].unique()))

    student.get_submodule("4").register_forward_pre_hook(count_levels)
    Distill(batches(), "thorough", solver="nearest", steps=2)(student)
    assert levels and max(levels) <= 16
