"""`finetune` and `param_groups`, on tiny nets that have learned a made-up task."""

import functools
import itertools
import logging
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import Net, exported
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, TensorDataset

import fxquant as fq
from fxquant.finetuning.data import Chunk, Reader
from fxquant.finetuning.numbering import answers_in, why_misnumbered
from fxquant.finetuning.objective import Objective
from fxquant.finetuning.training import Training
from fxquant.finetuning.verdict import by_held_out
from fxquant.graph.copying import clone
from fxquant.running.ranks import Ranks


@functools.cache
def task():
    """A model, its 2-bit student, and 1,024 images with their labels."""
    torch.manual_seed(0)
    y = torch.randint(4, (1024,))
    x = 0.5 * torch.randn(4, 2, 4, 4)[y] + torch.randn(1024, 2, 4, 4)
    units = [(nn.Conv2d(inputs, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU()) for inputs in (2, 6)]
    model = nn.Sequential(*itertools.chain(*units), nn.Flatten(), nn.Linear(96, 4))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for images, labels in in_batches(x, y) * 2:
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model.eval(), coarse(model, x), x, y


def coarse(model, x, precision="w2a2"):
    return fq.quantize(model, x[:2], x[:64], precision, overrides={"*": precision}, solver="nearest", min_snr_db=None)


def in_batches(*tensors, size=32):
    return list(zip(*(x.split(size) for x in tensors), strict=True))


@torch.no_grad()
def error(student, model, x):
    return float(F.mse_loss(student(x), model(x)))


def is_same(a, b):
    return all(torch.equal(x, y) for x, y in zip(a.state_dict().values(), b.state_dict().values(), strict=True))


def codes(student, name):
    layers = {op.name: op.module for op in fq.graph.ops.all_ops(student) if isinstance(op.module, fq.nn.QuantLayer)}
    return layers[name].integers(None).codes.detach()


def cross_entropy(outputs, batch):
    return F.cross_entropy(outputs, batch[1])


def always(logits):
    return Net(lambda self, x: logits)


def any_result(student):
    return 0.0


def test_labels_lower_the_loss_of_the_file_and_nothing_that_was_given_changes(tmp_path, caplog):
    model, student, x, y = task()
    copies, state = (clone(model), clone(student)), torch.get_rng_state()
    with caplog.at_level(logging.INFO, "fxquant"), torch.no_grad():
        trained = fq.finetune(model, student, in_batches(x[:768], y[:768]), 40)
    assert is_same(model, copies[0]) and is_same(student, copies[1]) and torch.equal(state, torch.get_rng_state())
    assert not trained.training and "step 40 of 40" in caplog.text and "held-out samples" in caplog.text
    fq.save(trained, tmp_path / "student.safetensors")
    file = exported(fq.load(model, x[:2], tmp_path / "student.safetensors"), x[:2], tmp_path)
    assert F.cross_entropy(file(x[768:])[0], y[768:]) < 0.85 * F.cross_entropy(student(x[768:]), y[768:])


def test_a_tensor_without_labels_brings_the_student_nearer_to_the_model():
    model, student, x, _ = task()
    assert error(fq.finetune(model, student, x[:768], 25), model, x[768:]) < 0.7 * error(student, model, x[768:])


@pytest.mark.parametrize("precision", ["w2a2", "w8a8", "w4g2", "mxfp4"])
def test_the_student_computes_what_was_trained(precision):
    model, _, x, y = task()
    student = coarse(model, x, precision) if precision != "mxfp4" else fq.quantize(model, x[:2], x[:32], precision)
    objective = Objective(model, student, Reader(model, student), None)
    lessons = [objective.lesson(batch) for batch in in_batches(x, y)[:4]]
    start = student(x).detach()
    training = Training(student, objective, 4, 10_000, Ranks())
    with training.running():
        training.ranges.refresh()
        training.is_live = True
        for number, lesson in enumerate(lessons, 1):
            training.step(lesson, number)
        training.measure_statistics(lesson.call for lesson in lessons)
        training.settle()
        training.step(lessons[0], 4)
        training.ranges.refresh()
        in_training = student(x).detach()
    training.finish()
    assert F.mse_loss(student(x), in_training) < 0.1 * F.mse_loss(start, in_training)


@pytest.mark.parametrize("steps", [1, 12])
def test_weights_are_fixed_on_their_grid_by_turns_and_stay_there(steps):
    model, student, x, y = task()
    student = clone(student)
    objective = Objective(model, student, Reader(model, student), None)
    training = Training(student, objective, steps, 10_000, Ranks())
    small, middle, large = (training.fixings[each] for each in training.latents)
    assert small.end <= middle.end <= large.end == training.last_stage and (steps == 1 or small.end < large.end)
    with training.running():
        for number, batch in enumerate(in_batches(x, y)[: training.last_stage], 1):
            before = {each: (each.latent.clone(), ~turn.is_free) for each, turn in training.fixings.items()}
            training.step(objective.lesson(batch), number)
            for each, (latent, was_fixed) in before.items():
                assert torch.equal(each.latent[was_fixed], latent[was_fixed])
                assert training.fixings[each].is_free.sum(1).unique().numel() == 1
                assert torch.equal(each.latent, each.codes()) == (number >= training.fixings[each].end)


def test_the_master_weights_of_a_rotated_layer_follow_its_codes():
    model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32), nn.Linear(32, 4)).eval()
    x = torch.randn(64, 32) * torch.logspace(-1, 1, 32)
    student = fq.quantize(model, x[:2], x, "nvfp4", overrides={"0": "nvfp4"}, min_snr_db=None)
    assert student.get_submodule("0").input_rotation.size > 1
    layer = fq.finetune(model, student, x, 3, evaluate=any_result).get_submodule("0")
    assert layer.weight_quantizer.corrections.abs().max() <= 1


class Noisy(TensorDataset):
    """It augments, so no sample comes twice."""

    def __getitem__(self, index):
        x, *rest = super().__getitem__(index)
        return x + 0.01 * torch.randn_like(x), *rest


def at_random(*tensors):
    while True:
        chosen = torch.randint(len(tensors[0]), (32,))
        yield tuple(x[chosen] for x in tensors)


SOURCES = {
    "list": in_batches,
    "one-shot": lambda *tensors: iter(in_batches(*tensors)),
    "endless": at_random,
    "shuffling loader": lambda *tensors: DataLoader(Noisy(*tensors), 32, shuffle=True),
}


def samples_seen(data, steps=14):
    """The numbers of the samples that were trained on, and of those that the verdict was on."""
    model, student, *_ = task()
    calls = []

    def loss(outputs, batch):
        calls.append((torch.is_grad_enabled(), batch[2].tolist()))
        return cross_entropy(outputs, batch)

    result = fq.finetune(model, student, data, steps, loss)
    last = max(place for place, (is_step, _) in enumerate(calls) if is_step)
    assert sum(is_step for is_step, _ in calls) == steps
    return result, *({n for _, numbers in part for n in numbers} for part in (calls[: last + 1], calls[last + 1 :]))


@pytest.mark.filterwarnings("ignore:training gave no clear gain")
@pytest.mark.parametrize("source", SOURCES)
def test_the_verdict_is_on_enough_samples_that_no_step_has_seen(source):
    _, _, x, y = task()
    _, trained_on, held_out = samples_seen(SOURCES[source](x[:160], y[:160], torch.arange(160)))
    assert trained_on.isdisjoint(held_out) and len(held_out) >= 35 and len(trained_on) >= 100


def test_a_worse_student_is_not_returned():
    model, student, x, y = task()

    def misleading(outputs, batch):
        return cross_entropy(outputs, batch) * (-1 if torch.is_grad_enabled() else 1)

    def ruinous(outputs, batch):
        return cross_entropy(outputs, batch) * (torch.nan if torch.is_grad_enabled() else 1)

    figures = iter([1.0, 0.1, 0.99])  # The second is for the ruined copy.
    for options in ({"loss": misleading}, {"loss": ruinous}, {"evaluate": lambda _: next(figures)}):
        with pytest.warns(fq.AccuracyWarning, match="returned as it was") as caught:
            result = fq.finetune(model, student, in_batches(x[:128], y[:128]), 6, **options)
        assert is_same(result, student) and result is not student
        assert ("return its negative" in str(caught[-1].message)) == ("evaluate" in options)


@pytest.mark.parametrize(
    ("right_before", "right_after", "chunks", "is_kept"),
    [(70, 100, 10, True), (100, 100, 10, True), (100, 100, 9, False), (100, 99, 10, False), (70, 70, 10, False)],
)
def test_many_labels_can_keep_a_student_that_moved_away_from_the_model(right_before, right_after, chunks, is_kept):
    def logits(right, margin):
        return torch.where(torch.arange(100)[:, None] < right, 1, -1) * torch.tensor([margin, -margin])

    labels = torch.zeros(100, dtype=torch.long)
    model, student, *_ = task()
    objective = Objective(always(logits(right_before, 0.1)), student, Reader(model, student), None)
    held_out = [Chunk((torch.zeros(100, 2, 4, 4), labels), 100)] * chunks
    sure = always(logits(right_after, 9.0))
    assert by_held_out(objective.teacher, sure, held_out, objective, Ranks()).is_better == is_kept


def test_batches_of_one_class_each_leave_the_statistics_frozen():
    model, _, x, y = task()
    student, order = coarse(model, x, "w8a8"), y.argsort()
    for data, is_live in ((in_batches(x, y), True), (in_batches(x[order], y[order], size=4), False)):
        trained = fq.finetune(model, student, data[:: len(data) // 16], 2, evaluate=any_result)
        assert torch.equal(trained.get_submodule("1").running_mean, model[1].running_mean) != is_live


def test_frozen_layers_and_pruned_zeros_stay():
    model, _, x, y = task()
    model = clone(model)
    model[:2].requires_grad_(False)
    prune.l1_unstructured(model[3], "weight", 0.5)
    student = coarse(model, x, "w4a4")
    trained = fq.finetune(model, student, in_batches(x, y), 20, evaluate=any_result)
    for name, before in student.named_parameters():
        assert before.requires_grad == trained.get_parameter(name).requires_grad
        assert before.requires_grad or torch.equal(before, trained.get_parameter(name)), name
    assert torch.equal(codes(trained, "0"), codes(student, "0"))
    assert torch.equal(trained.get_submodule("1").running_var, model[1].running_var)
    assert not torch.equal(codes(trained, "3"), codes(student, "3"))
    assert not codes(trained, "3")[model[3].weight_mask.movedim(1, -1).flatten(1) == 0].any()


class LearnedStep(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.step = nn.Parameter(start.scale.clone())
        self.register_buffer("lowest", start.lowest - start.zero_point)
        self.register_buffer("highest", start.highest - start.zero_point)

    def forward(self, x):
        return fq.formats.round_through((x / self.step).clamp(self.lowest, self.highest)) * self.step


def test_a_quantizer_of_the_users_own_trains():
    model, _, x, _ = task()
    weights = fq.Scheme(fq.formats.IntFormat(2, signed=True), "channel", quantizer=LearnedStep)
    inputs = fq.Scheme(fq.formats.IntFormat(4, signed=False), quantizer=LearnedStep)
    student = coarse(model, x, fq.formats.Precision(weights, inputs))
    trained = fq.finetune(model, student, x, 20)
    steps = [name for name, _ in student.named_parameters() if name.endswith(".step")]
    assert steps and not any(torch.equal(student.get_parameter(n), trained.get_parameter(n)) for n in steps)
    assert error(trained, model, x) < 0.8 * error(student, model, x)


def test_a_model_that_refuses_channels_last_and_ends_in_a_softmax_trains():
    model, _, x, y = task()
    net = Net(lambda self, x: self.head(self.body(x).view(len(x), -1)).softmax(1), body=model[:6], head=model[7])
    student = coarse(net, x)
    trained = fq.finetune(net, student, in_batches(x, y), 30, evaluate=any_result)
    assert F.nll_loss(trained(x).log(), y) < 0.9 * F.nll_loss(student(x).log(), y)


def test_a_causal_model_of_transformers_is_taught_each_next_token():
    from text_models import gpt2

    model, tokens = gpt2(), torch.randint(1, 30, (16, 6))
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    batch = inputs | {"labels": tokens.masked_fill(torch.arange(6) > 4, -100)}
    student = fq.quantize(model, inputs, [inputs], "w4g8", min_snr_db=None)
    objective = Objective(model, student, Reader(model, student), None)
    terms = objective.terms(model, objective.lesson(batch))
    torch.testing.assert_close((terms.loss - 0.6 * terms.from_teacher) / 0.4, model(**batch).loss)
    trained = fq.finetune(model, student, [batch], 5, evaluate=any_result)
    assert (
        objective.terms(trained, objective.lesson(batch)).loss < objective.terms(student, objective.lesson(batch)).loss
    )


@pytest.mark.parametrize(("source", "last_step"), [("list", 5), ("endless", 9), ("shuffling loader", 5)])
def test_a_resumed_run_ends_as_an_unbroken_one_and_keeps_no_data(source, last_step, tmp_path):
    model, student, x, y = task()
    steps = []

    def run(folder, most_steps=10):
        def loss(outputs, batch):
            steps.extend([1] if torch.is_grad_enabled() else [])
            if len(steps) > most_steps:
                raise KeyboardInterrupt
            return cross_entropy(outputs, batch)

        steps.clear()
        return fq.finetune(model, student, SOURCES[source](x, y), 10, loss, any_result, checkpoint=folder)

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, last_step)
    resumed = run(tmp_path)
    assert len(steps) == 10 - last_step and is_same(resumed, run(None))
    (content,) = (path.read_bytes() for path in tmp_path.iterdir())
    assert str(tmp_path).encode() not in content and not any(row.numpy().tobytes()[:16] in content for row in x)


def test_a_checkpoint_of_other_data_or_a_damaged_one_is_not_used(tmp_path, caplog):
    model, student, x, _ = task()
    run = functools.partial(fq.finetune, model, student, steps=2, evaluate=any_result)
    first = run(x[:64], checkpoint=tmp_path)
    (path,) = tmp_path.iterdir()
    assert is_same(run(x[64:128], checkpoint=tmp_path), run(x[64:128])) and "left alone" in caplog.text
    path.write_bytes(path.read_bytes()[:-9])
    assert is_same(run(x[:64], checkpoint=tmp_path), first) and "truncated" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: {"steps": 0}, "whole number"),
        (lambda x, y: {"student": task()[0]}, "not a student"),
        (lambda x, y: {"student": clone(task()[1]).requires_grad_(False)}, "frozen"),
        (lambda x, y: {"model": task()[0][:3]}, "no float output"),
        (lambda x, y: {"data": iter([])}, "empty"),
        (lambda x, y: {"data": x[:5]}, "only 5 different"),
        (lambda x, y: {"data": in_batches(x, y + 1)}, "the label 4"),
        (lambda x, y: {"loss": lambda outputs, batch: outputs}, "one number"),
        (lambda x, y: {"loss": lambda outputs, batch: outputs.detach().sum()}, "no gradient"),
        (lambda x, y: {"evaluate": lambda student: None}, "one number"),
        (lambda x, y: {"evaluate": lambda _: task()[1](x).mean()}, "ran your student itself"),
        (lambda x, y: {"data": in_batches(x, y), "loss": nn.CrossEntropyLoss()}, "whole batch"),
        (lambda x, y: {"data": in_batches(x, y), "loss": F.cross_entropy}, "whole batch"),
        (lambda x, y: {"loss": lambda outputs, batch: None}, "outputs.loss"),
        (lambda x, y: {"evaluate": lambda each: F.cross_entropy(each(x), y)}, "return its negative"),
        (lambda x, y: {"evaluate": lambda each: (each(x).argmax(1) != y).float().mean()}, "return its negative"),
        (lambda x, y: {"data": (x, y)}, "TensorDataset"),
        (lambda x, y: {"data": TensorDataset(x, y)}, "single samples"),
    ],
)
def test_bad_input_is_named(change, message):
    model, student, x, y = task()
    with pytest.raises(fq.Error, match=message):
        fq.finetune(**{"model": model, "student": student, "data": x[:32], "steps": 1} | change(x[:32], y[:32]))


def test_labels_that_are_not_used_are_named():
    model, student, x, y = task()
    with pytest.warns(fq.AccuracyWarning, match="give loss=") as caught:
        fq.finetune(model, student, in_batches(x, y.float()), 1, evaluate=any_result)
    assert caught[0].filename == __file__


def test_labels_in_another_numbering_are_named_and_not_trained_on():
    model, student, x, y = task()
    trained = []
    for labels in ((y + 1) % 4, y ^ 2):
        with pytest.warns(fq.AccuracyWarning, match="number the classes differently"):
            trained.append(fq.finetune(model, student, in_batches(x, labels), 20))
    assert is_same(*trained) and error(trained[0], model, x) < error(student, model, x)


@pytest.mark.parametrize(
    ("classes", "samples", "relabel", "is_misnumbered"),
    [
        (10, 512, lambda y: y, False),
        (10, 512, lambda y: y.where(torch.rand(len(y)) < 0.5, y.roll(1)), False),
        (2, 512, lambda y: y * (torch.rand(len(y)) < 0.05), False),  # The model finds a rare class far too often.
        (1000, 64, lambda y: y, False),
        (10, 512, lambda y: y.where(y > 1, 1 - y), True),
        (1000, 64, lambda y: y + 1, True),
    ],
    ids=["right", "noisy", "unbalanced", "many classes", "two swapped", "many classes, shifted"],
)
def test_which_labels_count_as_misnumbered(classes, samples, relabel, is_misnumbered):
    torch.manual_seed(0)
    y = torch.randint(classes, (samples,))
    logits = 2 * torch.randn(samples, classes) + 2 * math.log(5 * classes) * F.one_hot(y, classes)
    answers = [each for batch in in_batches(logits, relabel(y)) for each in answers_in(*batch).values()]
    assert bool(why_misnumbered(answers)) == is_misnumbered


def test_a_student_that_is_no_better_than_a_ruined_one_may_train():
    model, student, x, _ = task()
    figures = iter([0.08, 0.12, 0.9, 0.5])  # They are for the student, its ruined copy, the model and the result.
    assert not is_same(fq.finetune(model, student, x[:32], 1, evaluate=lambda _: next(figures)), student)


@pytest.mark.parametrize("rows", [16, 512], ids=["in float", "quantized"])
def test_a_pruned_embedding_keeps_its_zeros(rows):
    model = nn.Sequential(nn.Embedding(rows, 16), nn.Linear(16, 4)).eval()
    prune.l1_unstructured(model[0], "weight", 0.5)
    tokens = torch.randint(rows, (64, 4))
    student = coarse(model, tokens)
    weight = fq.finetune(model, student, tokens, 2, evaluate=any_result).get_parameter("0.weight")
    assert torch.equal(weight != 0, model[0].weight_mask.bool()) and not torch.equal(weight, model[0].weight)


def test_an_evaluate_may_report_on_its_argument_against_the_model():
    model, student, x, _ = task()

    def by_report(candidate):
        return 0 * fq.report(model, candidate, x[:8]).outputs[0].snr_db

    fq.finetune(model, student, x[:32], 1, evaluate=by_report)


def test_param_groups_hold_each_parameter_once_and_train_a_student():
    model, student, x, _ = task()
    student = clone(student)
    groups = fq.param_groups(student)
    assert [group["params"][0] for group in groups] == [x for x in student.parameters() if x.requires_grad]
    assert [2 * group["lr"] for group in groups] == pytest.approx([g["lr"] for g in fq.param_groups(student, 0.002)])
    assert fq.param_groups(coarse(model, x, "w8a8"))[-1]["lr"] < groups[-1]["lr"]
    before, optimizer = error(student, model, x), torch.optim.AdamW(groups)
    for images in x.split(32):
        optimizer.zero_grad()
        F.mse_loss(student(images), model(images).detach()).backward()
        optimizer.step()
    assert error(student, model, x) < 0.9 * before


def as_one_rank(folder):
    ranks = Ranks.of_all_ranks()
    _, _, x, y = task()
    x, y = torch.cat([x, 0.99 * x, 1.01 * x]), y.repeat(3)  # No rank gets through all of these.
    results = {}
    for name, source in SOURCES.items():
        student, *seen = samples_seen(source(x, y, torch.arange(len(x))), 50)
        results[name] = student.state_dict(), *seen, is_same(student, task()[1])
    torch.save(results, folder / f"{ranks.rank}.pt")


@pytest.mark.slow
def test_two_ranks_end_with_one_student_and_neither_trains_on_what_the_other_holds_out(tmp_path):
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, __file__, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    for name in SOURCES:
        torch.testing.assert_close(first[name][0], second[name][0], rtol=0, atol=0)
        trained_on, held_out = (first[name][place] | second[name][place] for place in (1, 2))
        assert trained_on.isdisjoint(held_out) and first[name][2].isdisjoint(second[name][2])
        assert first[name][1] != second[name][1]
        assert not first[name][3], name


if __name__ == "__main__":
    as_one_rank(Path(sys.argv[1]))
