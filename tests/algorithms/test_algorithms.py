import pytest
import torch
from helpers import batches, conv, images, quantized, small_resnet, snr, unit
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fxquant as fq
from fxquant import Scheme, amct
from fxquant.algorithms import Ifmr, MinMax, Moments, Mse, Nearest, Percentile
from fxquant.algorithms.solvers import SOLVERS, why_invalid
from fxquant.formats import E4M3FN, IntFormat, PairLimit
from fxquant.graph.layers import Geometry
from fxquant.passes import Calibrate, Distill

INT8, UINT8 = Scheme(IntFormat(8, True), symmetric=True), Scheme(IntFormat(8, False))


def input_range(student):
    return next(student.quantizers.children()).ends()


def range_of(estimator, data, scheme=UINT8):
    for x in data:
        estimator.add(x)
    return [float(end) for end in estimator.range(scheme)]


def test_each_stock_estimator_gives_what_its_name_says():
    data = (torch.randn(2_000_000) * torch.randn(2_000_000)).split(250_000)
    x = torch.cat(data)
    assert range_of(MinMax(), data) == [x.min(), x.max()]
    assert range_of(Percentile(99), data) == pytest.approx(x.quantile(torch.tensor([0.01, 0.99])).tolist(), rel=0.05)
    assert max(map(abs, range_of(Ifmr(), data, INT8))) == pytest.approx(amct.ifmr(data)[1], rel=0.03)
    low, high = range_of(Mse(), data, Scheme(IntFormat(4, True), symmetric=True))
    assert 3 < max(-low, high) < 0.6 * x.max()


@pytest.mark.parametrize("cls", [MinMax, Percentile, Ifmr, Mse])
def test_merged_estimators_equal_one_that_saw_all(cls):
    data, first, second = [torch.randn(500) * scale for scale in (1, 3, 20, 0)], cls(), cls()
    range_of(first, data[:2])
    range_of(second, data[2:])
    first.merge(second)
    assert range_of(first, []) == pytest.approx(range_of(cls(), data))


class Halved:
    def __init__(self):
        self.peak = 0.0

    def add(self, x):
        self.peak = max(self.peak, float(x.abs().max()))

    def range(self, scheme):
        return -self.peak / 2, self.peak / 2


def test_an_estimator_is_taken_everywhere_and_copied_for_each_range():
    model, data, estimator = nn.Sequential(unit(), conv(4)).eval(), batches(), Halved()
    half = float(torch.cat(data).abs().max()) / 2
    students = [
        fq.quantize(model, images(), data, ranges=estimator, min_snr_db=None),
        fq.recipe(data, ranges=Halved, min_snr_db=None)(fq.capture(model, images())),
        Calibrate(data, ranges=estimator)(quantized(model)),
        fq.distill(model, quantized(model), data, ranges=estimator),
    ]
    assert all(input_range(student) == pytest.approx((-half, half), rel=0.01) for student in students)
    assert estimator.peak == 0 and len({each.ends() for each in students[0].quantizers.children()}) == 3


def test_amct_can_run_its_own_algorithms(tmp_path):
    model, data, config = nn.Sequential(conv(), nn.ReLU(), conv(4)).eval(), batches(), tmp_path / "config.json"
    amct.create_distill_config(config, model, data[0])
    student = amct.create_distill_model(config, model, data[0])
    amct.distill(model, student, config, data, lr=0, ranges="ifmr", solver="arq")
    layer = student.get_submodule("0")
    assert layer.input_quantizer.ends() == pytest.approx(range_of(Ifmr(), data), rel=0.03)
    torch.testing.assert_close(layer.integers(None).scales, amct.arq(model[0].weight)[1], rtol=0.01, atol=0)


def test_each_solver_beats_the_one_before():
    model, data, x = nn.Sequential(unit(3, 16), unit(16, 16), unit(16, 16), conv(16, 8)).eval(), batches(16), images(64)
    names = ["nearest", "gptq", "ridge", "annealing"]
    found = [snr(model, fq.quantize(model, x, data, "w3a8", solver=name), x) for name in names]
    assert found == sorted(set(found)) and snr(model, fq.quantize(model, x, data, "w3a8"), x) == found[2]


schemes = st.builds(
    Scheme,
    st.sampled_from([IntFormat(2, True), IntFormat(4, False), IntFormat(8, True), E4M3FN]),
    st.sampled_from(["tensor", "channel", 4]),
    st.booleans(),
    st.booleans(),
)


@given(schemes, st.sampled_from(list(SOLVERS.values())), st.booleans(), st.booleans())
def test_every_stock_solver_keeps_to_any_scheme(scheme, solver, is_limited, has_dead_row):
    weight, bias, x = torch.randn(1, 5, 10), torch.randn(1, 5), torch.randn(200, 10).cumsum(1)
    if has_dead_row:
        weight[0, 0] = 0
    seen = Moments(Geometry(10, 5), weight, bias, solver.needs, 10)
    seen.add(x, x @ weight[0].T + bias, 200)
    seen.finish()
    limit = PairLimit(128, 10) if is_limited and scheme.format == IntFormat(8, True) and scheme.symmetric else None
    result = solver()(weight, bias, seen, scheme, limit)
    assert why_invalid(result, weight, scheme) is None
    assert (result.codes * result.scales - weight).norm() < (0.1 if scheme.bits == 8 else 1.1) * weight.norm()


@pytest.mark.parametrize("widest", [6, 100])
def test_moments_are_those_of_the_patches(widest):
    weight, x, errors = torch.randn(1, 3, 10), torch.randn(3000, 10).cumsum(1) + 50, torch.randn(3000, 3) + 2
    seen = Moments(Geometry(10, 3), weight, torch.ones(1, 3), "covariance", widest)
    for part in torch.arange(3000).split(700):
        seen.add(x[part], x[part] @ weight[0].T + 1 + errors[part], 700)
    seen.finish()
    expected, blocks = torch.cat([x, errors], 1).T.cov(correction=0), torch.arange(10) // widest
    torch.testing.assert_close(seen.covariance[0], expected[:10, :10] * (blocks[:, None] == blocks), rtol=0, atol=1e-3)
    torch.testing.assert_close(seen.error_mean[0, 0], errors.mean(0), rtol=0, atol=1e-3)
    if widest > 10:
        torch.testing.assert_close(seen.with_errors[0], expected[:10, 10:], rtol=0, atol=1e-3)
    else:
        assert seen.with_errors.shape == (1, 0, 3)


class Changed(Nearest):
    def __init__(self, **changes):
        self.changes = changes

    def __call__(self, *problem):
        result = super().__call__(*problem)
        return result._replace(**{name: change(getattr(result, name)) for name, change in self.changes.items()})


def test_a_solver_of_your_own_is_kept_even_if_it_is_worse():
    student = quantized(small_resnet(), solver=Changed(codes=torch.sign, bias=torch.zeros_like), min_snr_db=None)
    integers = student.get_submodule("1.a.0").integers(None)
    assert integers.codes.abs().max() == 1 and not integers.bias.any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"codes": lambda x: x + 0.5}, "not on the grid of int8"),
        ({"codes": lambda x: x[0]}, r"codes of \[4, 27\]"),
        ({"scales": lambda x: x * torch.nan}, "NaN"),
        ({"scales": lambda x: x * (1 + torch.arange(27))}, "more scales"),
        ({"scales": lambda x: x[0].T}, r"scales of \[1, 4\]"),
        ({"zero_points": lambda x: x + 1}, "zero points that"),
        ({"bias": lambda _: None}, "bias of type NoneType"),
    ],
)
def test_a_result_that_the_scheme_cannot_hold_is_named(changes, message):
    with pytest.raises(fq.PassError, match=f"`0`, the solver Changed returned .*{message}"):
        quantized(unit(), solver=Changed(**changes))


def test_unknown_algorithms_and_bad_ranges_are_named():
    for option, message in (("ranges", "'percentile'"), ("solver", "'gptq'")):
        with pytest.raises(fq.ConfigError, match=message):
            fq.recipe(batches(), **{option: "best"})
    with pytest.raises(fq.PassError, match=r"Backwards gave \[1.0, -1.0\]"):
        quantized(unit(), ranges=type("Backwards", (Halved,), {"range": lambda *_: (1, -1)}))


def test_a_student_that_was_left_in_float_is_neither_distilled_nor_exported(tmp_path):
    data = batches()
    student = fq.recipe(data).without(Calibrate, Distill)(fq.capture(unit(), images()))
    with pytest.raises(fq.ExportError, match="weight quantizers are off"):
        fq.export_onnx(student, images(), tmp_path / "model.onnx")
    student.get_submodule("0").weight_quantizer.enabled = True
    with pytest.raises(fq.PassError, match=r"activation quantizers are off.*ranges="):
        Distill(data)(student)


def test_a_checkpoint_knows_its_solver(tmp_path):
    model, data = unit(), batches()
    found = [fq.quantize(model, data[0], data, solver=name, checkpoint=tmp_path) for name in ("nearest", "gptq")]
    assert not torch.equal(found[0](data[0]), found[1](data[0]))
