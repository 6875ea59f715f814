import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import Net, batches, conv, images, snr, unit
from text_models import llama, token_batches
from torch import nn

import fxquant as fq


def test_threads_get_the_students_that_one_would_and_leave_torch_as_it_was():
    def state():
        flags = torch.backends.cudnn.enabled, torch.backends.mha.get_fastpath_enabled()
        return *flags, torch.compiler.is_compiling, torch.get_rng_state().tolist()

    models, data = [nn.Sequential(unit(), conv(4)).eval() for _ in range(4)], batches()
    expected, before = [fq.quantize(model, data[0], data)(data[0]) for model in models], state()
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda model: fq.quantize(model, data[0], data)(data[0]), models))
    assert all(map(torch.equal, expected, found)) and state() == before


def test_another_thread_is_not_told_that_it_is_being_compiled():
    answers = set()

    def forward(self, x):
        with ThreadPoolExecutor(1) as pool:
            answers.add(pool.submit(lambda: torch.compiler.is_compiling()).result())
        return self.conv(x)

    fq.capture(Net(forward, conv=conv()), images())
    assert answers == {False}


def test_autocast_around_a_call_changes_nothing(tmp_path):
    model, data = nn.Sequential(unit(), conv(4)).eval(), batches()
    with torch.autocast("cpu"):
        student = fq.quantize(model, data[0], data)
        figure = fq.report(model, student, data).output_snr_db
        fq.export_torchscript(student, data[0], tmp_path / "model.pt")
        assert torch.is_autocast_enabled("cpu")
    assert torch.equal(student(data[0]), fq.quantize(model, data[0], data)(data[0]))
    assert figure == fq.report(model, student, data).output_snr_db


def test_any_legal_module_name_works(tmp_path):
    names = ["class", 'a"b', "a\\b", "größe", "graph", "code", "meta", "example", "torch"]

    def forward(self, x):
        return sum(self._modules[name](x) + self.heads[name](x) for name in names)

    model = Net(
        forward,
        heads=nn.ModuleDict({name: nn.Linear(4, 4) for name in names}),
        **{name: nn.Linear(4, 4) for name in names},
    )
    student = fq.quantize(model, x := torch.randn(64, 4), x, overrides={"graph": "w7a8"})
    assert str(student.get_submodule("graph").precision) == "w7a8" and snr(model, student, x) > 30
    assert torch.equal(fq.load(model, x, fq.save(student, tmp_path / "student"))(x), student(x))
    for export in (fq.export_onnx, fq.export_torchscript, fq.export_program):  # each verifies its file
        assert export(student, x, tmp_path / "file").exists()


def test_a_message_that_quotes_a_long_value_stays_short():
    x = images(2, 64)
    with pytest.raises(fq.DataError, match=r"does not fit the example.* not a 4-D tensor$") as caught:
        fq.quantize(unit(), x, [x.tolist()])
    assert len(str(caught.value)) < 700


def contents(student):
    """The identity of all that each module holds."""
    holders = (holder for module in student.modules() for holder in (vars(module), module._parameters, module._buffers))
    return [{name: id(value) for name, value in holder.items()} for holder in holders]


@pytest.mark.parametrize("cell", [nn.LSTM, nn.GRU])
def test_a_recurrent_student_is_unchanged_in_the_middle_of_a_call(cell):
    model = Net(lambda self, x: self.head(self.cell(x)[0]), cell=cell(32, 48, batch_first=True), head=nn.Linear(48, 2))
    student = fq.quantize(model, x := torch.randn(8, 5, 32), [x])
    before, seen = contents(student), []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), kwargs=None):
            seen.append(contents(student) == before)
            return function(*args, **kwargs or {})

    with Watching():
        student(x)
    assert all(seen) and contents(student) == before and hasattr(student.cell, "matrices")


def test_threads_that_generate_at_once_leave_no_rounded_weights_behind():
    student = fq.quantize(llama(), token_batches(1, use_cache=False)[0], None, "w8g16")
    prompt, inside, may_go = torch.ones(1, 3, dtype=torch.long), threading.Semaphore(0), threading.Event()

    def generate(wait):
        def pause(_, logits):
            inside.release()
            assert wait(60)
            return logits

        return student.generate(prompt, max_new_tokens=1, do_sample=False, logits_processor=[pause])

    expected, before = generate(lambda _: True), contents(student)
    inside.acquire()
    with ThreadPoolExecutor(2) as pool:  # the first to begin is the first to end
        first = pool.submit(generate, may_go.wait)
        inside.acquire()
        second = pool.submit(generate, lambda seconds: first.result(seconds) is not None)
        inside.acquire()
        may_go.set()
    assert torch.equal(first.result(), expected) and torch.equal(second.result(), expected)
    assert contents(student) == before


class Trainer(Net):
    def train(self, data=None, epochs=100):
        pytest.fail("a training run began")

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "body" not in self._modules or name.startswith("__"):
                raise
            return getattr(self.body, name)

    def eval(self):
        if self._modules and "is_built" in vars(self):
            pytest.fail("an evaluation began")


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("run", [lambda self, x: self.body(x), lambda self, x: self.body(x) if x.max() < 99 else x])
def test_no_call_starts_a_wrappers_own_train_or_eval(run, is_nested, tmp_path):
    (model := Trainer(run, body=nn.Sequential(unit(), nn.Dropout()))).is_built = True
    model, data = nn.Sequential(model) if is_nested else model, batches(2)
    student = fq.distill(model, fq.quantize(model, data[0], data), data)
    student = fq.load(model, data[0], fq.save(student, tmp_path / "student"))
    assert fq.report(model, student, data).output_snr_db > 25
    assert all(module.training for module in student.train().modules())
    assert not any(module.training for module in student.eval().modules())
    fq.fold_batchnorm(model, data[0])


def test_a_wrapper_without_a_forward_is_told_what_to_pass():
    with pytest.raises(fq.ModelError, match="such as its `model`"):
        fq.quantize(nn.ModuleDict({"model": unit()}), images(), batches())
