"""docs/troubleshooting.md quotes messages that exist, and its ways out work."""

import ast
import itertools
import re
from functools import cache
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fxquant as fq
from fxquant.patterns import op, rule

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/troubleshooting.md").read_text()
QUOTES = re.findall(r"\*\*(.+?)\*\*", PAGE)


@cache
def source_trees():
    return [ast.parse(path.read_text()) for path in ROOT.glob("fxquant/**/*.py")]


def strings_in(node):
    """Each string but the docstrings. An f-string has a NUL in place of each value."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "\0" for part in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from strings_in(child)


def as_pattern(quote):
    return ".*".join(re.escape(part.strip()) for part in quote.split("…"))


def test_each_quote_stands_in_one_string_of_the_source():
    strings = "\n".join(text for tree in source_trees() for text in strings_in(tree))
    assert QUOTES
    assert [quote for quote in QUOTES if not re.search(as_pattern(quote), strings)] == []


def test_the_page_names_each_class_of_error_and_warning():
    classes = [node for tree in source_trees() for node in tree.body if isinstance(node, ast.ClassDef)]
    names = set()
    while True:
        bases = names | {"Error", "UserWarning"}
        found = {node.name for node in classes if any(ast.unparse(base) in bases for base in node.bases)}
        if found == names:
            break
        names = found
    assert {"DataError", "AccuracyWarning", "TiedToSizes"} <= names
    assert [name for name in names if not name.startswith("_") and f"`{name}`" not in PAGE] == []


def raises_as_quoted(kind, quote):
    """Expect an error that the page quotes, under a heading that names its class."""
    (section,) = (text for text in PAGE.split("\n## ") if f"**{quote}**" in text)
    assert f"`{kind.__name__}`" in section.partition("\n")[0]
    return pytest.raises(kind, match=as_pattern(quote))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.act, self.head = nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.act(self.body(x)))


class CropsOddLengths(Net):
    def forward(self, x):
        if x.shape[1] % 2:
            x = x[:, 1:]
        return self.body(x)


class TrainsWithHead(Net):
    def forward(self, x):
        return self.head(self.body(x)) if self.training else self.body(x)


class BranchesOnValues(Net):
    def forward(self, x):
        y = self.body(x)
        if y.sum() > 0:
            return y
        return -y


class LoopsOverBatch(Net):
    def forward(self, x):
        return torch.stack([row.cumsum(0) for row in self.body(x)])


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(32, 6, 4)


def test_labels_stay_out_of_the_example(x):
    batch = (x, torch.zeros(len(x)))
    with raises_as_quoted(fq.DataError, "the model does not run on example_inputs"):
        fq.quantize(Net(), batch, [batch])
    assert fq.quantize(Net(), x, [batch])(x).shape == x.shape


def test_a_dataset_needs_a_loader(x):
    with raises_as_quoted(fq.DataError, "does not fit the example"):
        fq.quantize(Net(), x, TensorDataset(x))
    assert fq.quantize(Net(), x, DataLoader(TensorDataset(x), 8))(x).shape == x.shape


def test_the_side_that_lacks_a_batch_axis_is_named():
    model, rows = nn.Sequential(nn.Linear(4, 4)), torch.randn(16, 4)
    with pytest.raises(fq.DataError, match="If the example is one sample"):
        fq.quantize(model, rows[0], [rows])
    with pytest.raises(fq.DataError, match="wrap it in a DataLoader"):
        fq.quantize(model, rows, TensorDataset(rows))


def test_a_rule_that_takes_a_function_for_a_module_is_told_so():
    class Pooled(nn.Module):
        def forward(self, x):
            return nn.functional.max_pool2d(x, 2)

    graph, pool = fq.capture(Pooled(), torch.randn(2, 3, 4, 4)), fq.patterns.op(nn.MaxPool2d)("pool")
    for function in (lambda pool: nn.Sequential(pool.module), lambda pool: pool.module.stride):
        with pytest.raises(fq.PassError, match=r"rule .*max_pool2d.* is a function call, so its `module` is None"):
            fq.passes.Rewrite(fq.patterns.rule(pool)(function))(graph)


def test_dynamic_scales_need_no_data(x):
    with raises_as_quoted(fq.DataError, "there is no data to fix the activations' ranges"):
        fq.quantize(Net(), x, None)
    assert fq.quantize(Net(), x, None, "w8a8-dynamic")(x).shape == x.shape


def test_a_student_is_distilled_and_not_quantized_again(x):
    model = Net()
    student = fq.quantize(model, x, x)
    with raises_as_quoted(fq.ModelError, "the model is already quantized"):
        fq.quantize(student, x, x)
    assert fq.distill(model, student, x)(x).shape == x.shape


def test_a_global_counter_cannot_be_captured(x):
    counter = itertools.count(1)

    class Counts(Net):
        def forward(self, x):
            return self.body(x) * next(counter)

    with raises_as_quoted(fq.CaptureError, "the captured graph gives … although each module's own graph is right"):
        fq.quantize(Counts(), x, x)


def test_an_override_names_a_layer(x):
    with raises_as_quoted(fq.ConfigError, "the override … matches no conv, Linear, embedding or recurrent layer"):
        fq.quantize(Net(), x, x, overrides={"act": "float"})
    assert isinstance(fq.quantize(Net(), x, x, overrides={"head": "float"}).head, nn.Linear)


def test_one_sample_needs_a_batch_axis(x):
    student = fq.quantize(Net(), x, x)
    with raises_as_quoted(fq.GuardError, "but the graph was captured for"):
        student(x[0])
    assert student(x[0].unsqueeze(0)).shape == (1, 6, 4)


def test_a_size_in_the_data_passes_the_guard(x):
    odd = x[:, :5]
    student = fq.quantize(CropsOddLengths(), x, [x])
    with raises_as_quoted(fq.GuardError, "the graph holds only while"):
        student(odd)
    assert fq.quantize(CropsOddLengths(), x, [x, odd])(odd).shape == (32, 4, 8)


def test_trainable_keeps_the_path_of_train_mode(x):
    student = fq.quantize(TrainsWithHead(), x, x)
    with raises_as_quoted(fq.GuardError, "takes another path in train mode"):
        student.train()(x)
    assert fq.quantize(TrainsWithHead(), x, x, trainable=True).train()(x).shape == x.shape


def test_torchscript_keeps_a_branch_on_values(x, tmp_path):
    student = fq.quantize(BranchesOnValues(), x, x)
    with raises_as_quoted(fq.ExportError, "it needs tensor values in Python"):
        fq.export_onnx(student, x, tmp_path / "model.onnx")
    assert fq.export_torchscript(student, x, tmp_path / "model.pt").exists()


def test_a_loop_over_the_batch_exports_at_a_fixed_size(x, tmp_path):
    student = fq.quantize(LoopsOverBatch(), x[:4], x[:4])
    with raises_as_quoted(fq.ExportError, "as a plain number, as a loop over it does"):
        fq.export_onnx(student, x[:4], tmp_path / "model.onnx")
    assert fq.export_onnx(student, x[:4], tmp_path / "model.onnx", free_batch=False).exists()


def test_load_takes_only_what_save_wrote(x, tmp_path):
    student, path = fq.quantize(Net(), x, x), tmp_path / "student"
    torch.save(student.state_dict(), path)
    with raises_as_quoted(fq.CheckpointError, "is truncated, or not written by fxquant.save"):
        fq.load(Net(), x, path)
    fq.save(student, path)
    assert torch.equal(fq.load(Net(), x, path)(x), student(x))


def test_a_rule_that_changes_values_must_say_so(x):
    def make_leaky(act):
        return nn.LeakyReLU()

    with raises_as_quoted(fq.PassError, "changed the output"):
        fq.quantize(Net(), x, x, rules=[rule(op(nn.ReLU)("act"))(make_leaky)])
    student = fq.quantize(Net(), x, x, rules=[rule(op(nn.ReLU)("act"), exact=False)(make_leaky)])
    assert any(isinstance(module, nn.LeakyReLU) for module in student.modules())
