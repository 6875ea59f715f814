from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import Net, batches, conv, images, snr, unit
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
