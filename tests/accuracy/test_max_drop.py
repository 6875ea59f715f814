"""`quantize(evaluate=, max_drop=)`. The test on two ranks starts this file with torchrun."""

import json
import logging
import math
import subprocess
import sys
import warnings
from dataclasses import replace

import pytest
import torch
from helpers import Net, exported
from narrow_target import ONLY_INT8
from torch import fx, nn

import fxquant as fq
from fxquant.accuracy.repair.widening import model_layers
from fxquant.accuracy.scoring import Scores
from fxquant.graph.info import info_of
from fxquant.passes import Repair
from fxquant.runtimes.timing import seconds_of_files

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.AccuracyWarning")
DATA, VALIDATION = torch.randn(2, 64, 8, generator=torch.Generator().manual_seed(0))


def chain(depth=3):
    torch.manual_seed(0)
    return nn.Sequential(*(x for _ in range(depth) for x in (nn.Linear(8, 8), nn.Tanh()))).eval()


class Closeness:
    """Minus the mean squared distance from the model. It keeps each score that it gave."""

    def __init__(self, model):
        self.expected = model(VALIDATION).detach()
        self.scores = []

    def __call__(self, model):
        self.scores.append(-(model(VALIDATION) - self.expected).square().mean().item())
        return self.scores[-1]


def scripted(*scores):
    """The scores in turn, and then the last one again."""
    left = list(scores)
    return lambda model: left.pop(0) if len(left) > 1 else left[0]


def quantize(model, evaluate, max_drop, **options):
    return fq.quantize(model, DATA[:2], options.pop("data", DATA), evaluate=evaluate, max_drop=max_drop, **options)


def usual_drop(model, **options):
    return -Closeness(model)(fq.quantize(model, DATA[:2], DATA, min_snr_db=None, **options))


def widened(student):
    return {name for name, _, _ in info_of(student).repairs}


def test_a_student_that_meets_the_bound_is_left_as_it_is(caplog):
    model = chain()
    with warnings.catch_warnings(), caplog.at_level(logging.INFO, "fxquant"):
        warnings.simplefilter("error")
        student = quantize(model, scripted(0.9, 0.89, math.nan), 0.01)
    assert torch.equal(student(VALIDATION), fq.quantize(model, DATA[:2], DATA)(VALIDATION))
    assert Scores.of(student) == Scores(0.9, 0.89, 0.01, calls=2)
    assert "0.9 for the float model and 0.89 for the student" in caplog.text


@pytest.mark.parametrize("options", [{}, {"precision": "w4a4"}, {"precision": "w4g32"}, {"target": "qnn"}], ids=str)
def test_the_bound_is_met_by_a_student_that_was_evaluated(options):
    model = chain(4)
    bound, evaluate = usual_drop(model, **options) / 2, Closeness(model)
    with pytest.warns(fq.AccuracyWarning, match="(?s)That meets max_drop.*times as long.*were widened, the student sc"):
        student = quantize(model, evaluate, bound, **options)
    scores = Scores.of(student)
    assert scores.calls == len(evaluate.scores) <= 10 and scores.student in evaluate.scores
    assert evaluate(student) == scores.student >= -bound > scores.unwidened
    assert 1 < scores.time_ratio < 1.1  # Layers this small take no longer than it takes to start them.


def test_the_file_the_report_and_the_saved_student_keep_the_score(tmp_path):
    model = chain()
    evaluate = Closeness(model)
    student = quantize(model, evaluate, usual_drop(model) / 4)
    scores = Scores.of(student)
    file = exported(student, DATA[:2], tmp_path)
    assert evaluate(lambda x: file(x)[0]) == pytest.approx(scores.student, rel=0.05)
    fq.save(student, tmp_path / "student.fxq")
    report = fq.report(model, fq.load(model, DATA[:2], tmp_path / "student.fxq"), VALIDATION)
    assert report.scores == scores and report.repairs and str(scores) in str(report)
    assert json.loads(report.to_json())["scores"]["student"] == scores.student
    assert Scores.of(fq.distill(model, student, VALIDATION, ranges="minmax")) is None


class Branches(nn.Module):
    """Two like branches, of which the second works on 64 times as many rows."""

    def __init__(self):
        super().__init__()
        self.small, self.large = nn.Linear(8, 8), nn.Linear(8, 8)
        self.large.load_state_dict(self.small.state_dict())

    def forward(self, x):
        return self.small(x.sin()) + 1.2 * self.large(x.cos()[:, None].repeat(1, 64, 1)).amax(1)


def float_inputs(model):
    layers = model_layers(model) if isinstance(model, fx.GraphModule) else []
    return {op.name for op in layers if op.module.precision.activations is None}


@pytest.mark.parametrize("needed", [{"small", "large"}, {"large"}], ids=["either", "the slow one"])
def test_the_cheapest_layer_that_helps_is_widened(needed):
    def evaluate(model):
        return 0.9 if isinstance(model, Branches) or needed & float_inputs(model) else 0.88

    names = widened(quantize(Branches(), evaluate, 0.01))
    assert names == {"small"} if "small" in needed else "large" in names


@pytest.mark.parametrize("seed", range(2))
def test_a_metric_of_pure_noise_still_gives_a_student_that_met_it(seed):
    draws = torch.rand(8, generator=torch.Generator().manual_seed(seed)).tolist()
    script, seen = scripted(1.0, 0.0, *draws), {}

    def evaluate(model):
        result = script(model)
        seen[model(VALIDATION).sum().item()] = result
        return result

    student = quantize(chain(4), evaluate, 0.6)
    assert len(seen) <= 10 and seen[student(VALIDATION).sum().item()] == Scores.of(student).student >= 0.4


def test_a_bound_that_only_float_meets_is_refused():
    model = chain()
    evaluate = Closeness(model)
    with pytest.raises(
        fq.AccuracyError, match=r"(?s)max_drop=0 is out of reach.*would no longer be quantized"
    ) as caught:
        quantize(model, evaluate, 0)
    assert caught.value.report.scores.student == max(evaluate.scores[1:]) == evaluate(caught.value.student)
    assert any(op.module.precision.weights.bits == 8 for op in model_layers(caught.value.student))


def test_errors_say_why():
    model = chain()
    with pytest.raises(fq.AccuracyError, match=r"(?s)in 2 calls.*'litert' runs nothing wider.*one point is max_drop=1"):
        quantize(model, scripted(76.0, 75.0), 0.01, target=ONLY_INT8)
    with pytest.raises(fq.AccuracyError, match="NaN or an infinity for every student"):
        quantize(chain(1), scripted(0.9, math.inf, math.nan), 0.01)

    def halve(graph):
        output = graph.graph.output_node()
        with graph.graph.inserting_before(output):
            output.args = (graph.graph.call_function(torch.relu, output.args),)

    halve.exact = False
    with pytest.raises(fq.AccuracyError, match=r"(?s)in 3 calls.*passes or rules are the cause"):
        quantize(model, Closeness(model), 1e-4, passes=[halve])


def test_without_data_the_student_is_only_checked():
    model = chain()
    assert Scores.of(quantize(model, Closeness(model), 1e-2, data=None, precision="w8a8-dynamic")).is_met
    with pytest.raises(fq.AccuracyError, match="Give data") as caught:
        quantize(model, Closeness(model), 1e-9, data=None, precision="w4g32")
    assert not Scores.of(caught.value.student).is_met


def test_a_required_figure_holds_too():
    model = chain()
    figure = fq.report(model, fq.quantize(model, DATA[:2], DATA), DATA).worst_db + 5
    student = quantize(model, scripted(0.9), 0.01, min_snr_db=figure)
    assert widened(student) and fq.report(model, student, DATA).worst_db >= figure
    with pytest.raises(fq.AccuracyError, match="min_snr_db=200 is out of reach"):
        quantize(chain(1), scripted(0.9), 0.01, min_snr_db=200)


def test_an_embedding_is_left_in_float_if_it_is_the_cause():
    def forward(self, x):
        return self.mix((self.angles(x) * 200).sin() + self.words(x))

    model = Net(forward, angles=nn.Embedding(300, 16), words=nn.Embedding(300, 16), mix=nn.Linear(16, 8))
    tokens = torch.randint(300, (64, 5))
    expected = model(tokens).detach()
    student = fq.quantize(
        model, tokens, tokens, evaluate=lambda m: -(m(tokens) - expected).square().mean(), max_drop=1e-3
    )
    assert [row[:2] for row in info_of(student).repairs] == [("angles", "float")]


@pytest.mark.parametrize(
    ("evaluate", "max_drop", "words"),
    [
        (None, 0.01, "max_drop needs evaluate"),
        (scripted(1), None, "evaluate needs max_drop"),
        (0.9, 0.01, "must be a function"),
        *((scripted(1), bad, "number of 0 or more") for bad in (-0.01, math.nan, math.inf, "1%", True)),
        (scripted(math.nan), 0.01, "gave nan for the float model"),
        (scripted({"top1": 0.9}), 0.01, r"one of \['top1'\]"),
        (scripted(torch.ones(2)), 0.01, r"Tensor of shape \[2\]"),
        *((scripted(bad), 0.01, "must return one number") for bad in (None, "0.9", (0.9, 0.1))),
    ],
)
def test_bad_arguments_are_refused_before_the_data_is_read(evaluate, max_drop, words):
    data = iter([DATA])
    with pytest.raises(fq.ConfigError, match=words):
        quantize(chain(1), evaluate, max_drop, data=data)
    assert next(data) is DATA


@pytest.mark.parametrize(
    ("scores", "max_drop", "words"),
    [((0.9, 0.5), 1, "One point is 0.01"), ((0.2, 0.5, math.nan), 0.01, "return its negative")],
)
def test_a_bound_that_means_nothing_gets_a_warning(scores, max_drop, words):
    with pytest.warns(fq.AccuracyWarning, match=words):
        quantize(chain(1), scripted(*scores), max_drop)


def test_a_loss_that_is_not_negated_is_refused_and_a_lucky_student_is_not():
    model = chain()
    closeness = Closeness(model)
    with pytest.raises(fq.ConfigError, match=r"ruined with random weights.*return its negative"):
        quantize(model, lambda each: 0.1 - closeness(each), 0.001, precision="w4a4")
    assert Scores.of(quantize(model, scripted(0.9, 0.91, 0.1), 0.01)) == Scores(0.9, 0.91, 0.01, calls=3)


def test_faults_of_evaluate_are_named():
    model = chain(1)
    with pytest.raises(ZeroDivisionError):
        quantize(model, lambda _: 1 / 0, 0.01)
    with pytest.raises(fq.PassError, match="took the float model, but failed on a student: TypeError"):
        quantize(model, len, 0.01)
    with pytest.raises(fq.ConfigError, match="ran your model itself"):
        quantize(model, lambda _: model(DATA).mean(), 0.01)


def test_evaluate_may_change_what_it_is_given():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8)).train()
    before, seen = {key: x.clone() for key, x in model.state_dict().items()}, []

    def evaluate(given):
        seen.append((given.training, float(torch.rand(()))))
        given.double().train()(DATA.double())
        next(given.parameters()).zero_()
        return torch.tensor([0.9])

    student = quantize(model, evaluate, 0.01)
    assert seen[0] == seen[1] and not seen[0][0] and model.training and not student.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(student(DATA), fq.quantize(model, DATA[:2], DATA)(DATA))


def test_evaluate_may_generate():
    from text_models import llama, token_batches

    model, data = llama(), token_batches()
    prompt = data[0]["input_ids"][:1, :4]
    student = fq.quantize(
        model,
        data[0],
        data,
        evaluate=lambda m: m.generate(prompt, max_new_tokens=2, min_new_tokens=2).shape[1],
        max_drop=0,
    )
    assert Scores.of(student).student == 6


def test_a_recipe_and_a_checkpoint_serve_again_with_another_bound(tmp_path):
    model = chain()
    drop = usual_drop(model)
    for bound in (drop / 2, drop / 20):
        pipeline = fq.recipe(DATA, evaluate=Closeness(model), max_drop=bound, checkpoint=tmp_path)
        student = pipeline(fq.capture(model, DATA[:2]))
        assert Closeness(model)(student) >= -bound and "max_drop" in repr(pipeline)


def test_a_measured_time_overrules_the_estimate():
    model = nn.Sequential(*(nn.Conv2d(16, 16, 3, padding=1) for _ in range(3)))
    x = torch.randn(4, 16, 48, 48)
    student = fq.quantize(model, x[:1], x)
    timed = []

    def stopwatch(students):
        timed.extend(students)
        return [1.0, 3.0, 2.0]

    result = Repair(x, evaluate=scripted(0.9, 0.1, 0.9), max_drop=0.01, stopwatch=stopwatch)(student)
    assert len(widened(timed[2])) >= len(widened(timed[1])) and result is timed[2]
    assert Scores.of(result).is_timed and Scores.of(result).time_ratio == 2


def test_files_are_timed_only_in_a_real_runtime():
    student = fq.quantize(chain(1), DATA[:2], DATA)
    measured = next(filter(None, (seconds_of_files([student]) for _ in range(10))))  # A busy machine gives None.
    assert 0 < measured[0] < math.inf
    info_of(student).target = replace(info_of(student).target, runtime="tensorrt")
    assert seconds_of_files([student]) is None


@pytest.mark.slow
def test_ranks_take_the_mean_of_their_scores():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run([*torchrun, "--nproc-per-node=2", __file__], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    own = scripted(1.0, 0.5, 0.75) if torch.distributed.get_rank() else scripted(1.0)
    result = quantize(chain(2), own, 0.2)
    assert Scores.of(result).unwidened == 0.75 and Scores.of(result).student == 0.875 and widened(result)
    torch.distributed.destroy_process_group()
