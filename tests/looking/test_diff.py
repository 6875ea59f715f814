import copy
import math

import pytest
import torch
from helpers import Net, batches, conv, norm, quantized, small_resnet
from torch import fx, nn

import fxquant as fq
from fxquant.looking import diff
from fxquant.passes import FoldBatchNorm, InsertQAT, Pipeline

X = torch.ones(2, 3, 8, 8)


def graph_of(*modules):
    return fq.capture(nn.Sequential(*modules).eval(), X)


def test_a_copy_has_no_change_even_with_nan_and_objects():
    student = quantized(small_resnet())
    student.get_submodule("6").layer.weight.data[0, 0] = math.nan
    student.get_submodule("6").note = [object(), {1, 2}]
    found = diff(student, copy.deepcopy(student))
    assert not found and str(found) == "no change"


def test_ops_wiring_and_weights_have_the_models_names():
    before = graph_of(nn.Conv2d(3, 4, 1, bias=False), norm(4), nn.ReLU())
    after = FoldBatchNorm()(before)
    found = diff(before, after)
    assert (found.added, found.removed) == ([], [("1", "BatchNorm2d of 0")])
    changed = dict(found.changed)
    assert changed.keys() == {"0", "2"} and changed["2"] == "reads 1 -> 0"
    assert changed["0"].startswith("weight moved by") and changed["0"].endswith("bias added")
    assert diff(after, before).added == found.removed


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda layer: layer.weight.data.mul_(1.5), "weight moved by 50% (at most 1)"),
        (lambda layer: layer.weight.data[0].fill_(math.nan), "weight changed in values that are NaN or Inf"),
        (lambda layer: setattr(layer, "stride", (2, 2)), "stride (1, 1) -> (2, 2)"),
        (lambda layer: setattr(layer, "bias", nn.Parameter(torch.ones(5))), "bias [4] -> [5]"),
        (lambda layer: setattr(layer, "origin", "/home/someone/weights.pt"), "origin unset -> 'weights.pt'"),
    ],
)
def test_an_edit_of_a_module_is_told_with_its_size(edit, expected):
    before = graph_of(nn.Conv2d(3, 4, 1))
    before.get_submodule("0").weight.data.fill_(2)
    after = copy.deepcopy(before)
    edit(after.get_submodule("0"))
    assert diff(before, after).changed == [("0", expected)]


def test_a_removed_op_is_not_also_changed_when_a_rule_edits_and_moves_its_module():
    @fq.patterns.rule(fq.patterns.batch_norm("bn") >> fq.patterns.conv("c"), exact=False)
    def drop_norm(bn, c):
        c.module.weight.data *= 2
        return c.module

    before = graph_of(norm(3), nn.Conv2d(3, 4, 1))
    found = diff(before, fq.passes.Rewrite(drop_norm)(before))
    assert dict(found.removed).keys() == {"1"} and dict(found.changed).keys() == {"0", "output"}


def test_renumbered_nodes_are_no_change_but_arguments_and_their_order_are():
    before = fx.symbolic_trace(lambda x, y: (x + 1 + 2 + 3 - y).softmax(0))
    assert diff(before, fx.symbolic_trace(lambda x, y: (x + 1 + 2 + 3 - y).softmax(1))).changed == [
        ("softmax", "softmax(_, 0) -> softmax(_, 1)")
    ]
    swapped = fx.symbolic_trace(lambda x, y: (y - (x + 1 + 2 + 3)).softmax(0))
    assert diff(before, swapped).changed == [("sub", "reads add_2, y -> y, add_2")]
    before = fx.symbolic_trace(lambda x: (x + 0, x + 1 + 2)[1])
    found = diff(before, fx.symbolic_trace(lambda x: x + 1 + 2))
    assert (found.added, found.removed, found.changed) == ([], [("add", "add(_, 0) of x")], [])


def test_changes_below_an_opaque_module_are_found():
    gate = Net(lambda self, x: self.body(x) if x.sum() > 0 else x, body=nn.Sequential(conv(3, 3), norm(3)))
    before = graph_of(gate)
    found = diff(before, InsertQAT()(before))
    assert [name for name, _ in found.removed] == ["0.body.1"]
    assert dict(found.changed)["0.body.0"] == "Conv2d -> QuantLayer(w8a8)"


def test_the_text_is_bounded_and_the_lists_are_whole():
    before = graph_of(*(module for _ in range(20) for module in (conv(3, 3, 1), norm(3))))
    found = diff(before, FoldBatchNorm()(before))
    assert len(found.removed) == 20 and "- and 8 more" in str(found) and "more" not in found.text(limit=None)
    with pytest.raises(fq.ConfigError, match="capture first"):
        diff(nn.ReLU(), before)


def test_a_pipeline_prints_what_each_pass_did_in_place(capsys):
    def double(graph):
        graph.get_submodule("0").weight.data.mul_(2)

    graph = fq.capture(nn.Sequential(conv(3)), batches()[0])
    Pipeline(double)(graph)
    assert not capsys.readouterr().out
    Pipeline(double, FoldBatchNorm(), print_diffs=True)(graph)
    printed = capsys.readouterr().out
    assert printed.startswith("double: 0 added, 0 removed, 1 changed\n~ 0: weight moved by 100%")
    assert printed.endswith("FoldBatchNorm: no change\n")


def test_a_module_in_place_of_a_function_is_one_change():
    before = fq.capture(Net(lambda self, x: x.sigmoid() + x), X)
    after = fq.passes.Rewrite(fq.patterns.rule(fq.patterns.op("sigmoid"))(lambda: nn.Tanh()))(before)
    found = diff(before, after)
    assert not found.added and not found.removed and found.changed == [("sigmoid", "sigmoid -> Tanh")]


def test_only_the_operands_that_changed_are_named():
    before = fx.symbolic_trace(lambda x, y, z: x - y)
    after = fx.symbolic_trace(lambda x, y, z: x - z)
    assert diff(before, after).changed == [("sub", "reads _, y -> _, z")]
