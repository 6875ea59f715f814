"""Students whose passes change the function, the basis or the shapes are fitted to the model, and judged against it."""

from itertools import pairwise

import pytest
import torch
from helpers import Net, batches, conv, images, small_resnet, snr, unit
from torch import fx, nn

import fxquant as fq
from fxquant.distillation import recovery
from fxquant.distillation.blocks import find_blocks, is_model_layer
from fxquant.graph.info import info_of
from fxquant.passes import Distill, Normalize, Pipeline, Recover, Repair
from fxquant.patterns import Replace, op, rule
from passes.channel_pruning import PruneChannels
from passes.hadamard_rotation import Rotate, small_llama
from passes.low_rank import LowRank

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.AccuracyWarning")


def mlp(*widths):
    layers = [each for pair in pairwise(widths) for each in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1]).eval()


def tied(model, x, *passes):
    """The labels of the model's nodes that are tied. They are found on the example alone."""
    student = fq.quantize(model, x, None, "w8a8-dynamic", passes=passes, min_snr_db=None)
    return {label.removesuffix("#0") for label in info_of(student).ties.values()} - {":output"}


def changed(model, x, *passes):
    return Pipeline(Normalize(), *passes)(fq.capture(model, x))


def swap_two_channels(graph):
    first, second = graph.get_submodule("0"), graph.get_submodule("2")
    order = [1, 0, *range(2, len(first.weight))]
    first.weight.data, first.bias.data = first.weight.data[order], first.bias.data[order]
    second.weight.data = second.weight.data[:, order]


def scale_a_little(graph):
    for parameter in graph.get_submodule("0").parameters():
        parameter.data *= 1.3
    graph.get_submodule("2").weight.data /= 1.3


def zero_some_weights(graph):
    weight = graph.get_submodule("2").weight.data
    weight[weight.abs() < weight.abs().median()] = 0


@pytest.fixture(scope="module")
def pruned():
    torch.manual_seed(0)
    model, data = small_resnet(12), batches(4)
    return model, data, fq.quantize(model, images(), data, passes=[PruneChannels(0.5)])


@pytest.mark.parametrize("basis", [swap_two_channels, scale_a_little])
@pytest.mark.parametrize("loss", [[], [zero_some_weights]], ids=["exact", "lossy"])
def test_a_tensor_with_an_error_is_tied_and_one_in_another_basis_is_not(basis, loss):
    assert tied(mlp(8, 32, 32, 4), torch.randn(64, 8), basis, *loss) == {"2", "3", "4"}


def test_the_end_of_a_pruned_block_is_tied_and_its_inside_is_not(pruned):
    model, data, student = pruned
    assert {"1.b.1#0", "1:add#0", "3:relu#0", "6#0"} <= set(info_of(student).ties.values())
    assert [row.name for row in fq.report(model, student, data[:1]).layers if not row.is_tied] == ["1.a.0", "3.a.0"]


def test_the_second_factor_of_a_split_layer_is_tied_to_the_layer():
    model = nn.Sequential(unit(3, 12), unit(12, 12), conv(12, 2)).eval()
    assert tied(model, images(4), LowRank(0.6, ["0", "1"])) == {"0.1", "0.2", "1.1", "1.2", "2"}


def test_a_block_trains_toward_the_models_tensor():
    model, x, targets = mlp(8, 16, 16, 16, 4), torch.randn(8, 8), []

    def loss(ours, theirs):
        targets.append(theirs)
        return (ours - theirs).square().mean()

    recipe = fq.recipe(x, passes=zero_some_weights).without(Distill, Repair, fq.passes.Equalize)
    fq.distill(model, recipe(fq.capture(model, x)), x, loss=loss, steps=1)
    inner = torch.cat([each for each in targets if each.shape[1] == 16])
    assert torch.cdist(inner, model[:4](x), compute_mode="donot_use_mm_for_euclid_dist").amin(1).max() < 1e-5


def test_blocks_end_at_tied_tensors():
    model, x = mlp(8, 16, 16, 16, 16, 4), torch.randn(32, 8)
    student = fq.recipe(x, passes=LowRank(1, "2")).without(Distill, Repair)(fq.capture(model, x))
    blocks = [[each.name for each in block if is_model_layer(each)] for block in find_blocks(student, {})]
    assert blocks == [["0", "2.0", "2.1"], ["4", "6"], ["8"]]


def test_distillation_wins_back_what_pruning_lost(pruned):
    model, data, student = pruned
    x = images(64)
    alone = snr(model, changed(model, x, PruneChannels(0.5)), x)
    assert student.get_submodule("1.b.0").weight.shape[1] == 6 and snr(model, student, x) > alone + 10
    calibrated = fq.recipe(data, passes=[PruneChannels(0.5)]).without(Distill, Repair)(fq.capture(model, x))
    assert snr(model, calibrated, x) < alone + 1 and snr(model, fq.distill(model, calibrated, data), x) > alone + 10


def test_nothing_is_passed_again_after_training_saving_and_loading(pruned, tmp_path):
    model, data, student = pruned
    trained, x = fq.load(model, images(), fq.save(student, tmp_path / "student.fxq")), images(32)
    trained.get_submodule("1.b.0").weight.data *= -1
    loaded = fq.load(model, images(), fq.save(trained, tmp_path / "trained.fxq"))
    assert info_of(loaded).ties == info_of(student).ties

    rows = {row.name: row for row in fq.report(model, loaded, x).layers}
    assert rows["1.b.0"].snr_db < 15 < 30 < rows["0.0"].snr_db  # Against its own float form, each would be above 30.
    assert snr(model, fq.distill(model, loaded, data), x) > snr(model, loaded, x) + 10


def test_a_student_of_another_model_is_refused(pruned):
    model, data, student = pruned
    torch.manual_seed(1)
    for other in small_resnet(12), small_resnet(4), nn.Sequential(*model, nn.Linear(10, 3)):
        with pytest.raises(fq.ModelError, match="not made from this model"):
            fq.report(other, student, data[:1])


def test_training_goes_on_where_the_closed_form_ends_and_zeros_stay(monkeypatch):
    model, data, x = mlp(8, 32, 32, 4), torch.randn(512, 8), torch.randn(256, 8)
    passes, graph = [PruneChannels(0.5), zero_some_weights], fq.capture(model, x)
    trained = Pipeline(*passes, Recover(data))(graph)
    monkeypatch.setattr(recovery, "_MOST_TRAINED_WEIGHTS", 0)
    solved, alone = Pipeline(*passes, Recover(data))(graph), changed(model, x, *passes)
    assert snr(model, trained, x) > snr(model, solved, x) + 1 > snr(model, alone, x) + 4
    assert torch.equal(trained.get_submodule("2").weight == 0, alone.get_submodule("2").weight == 0)


def test_a_pass_that_changes_nothing_gives_the_same_student():
    model, x = mlp(8, 16, 4), torch.randn(64, 8)
    assert torch.equal(fq.quantize(model, x, x, passes=[fx.symbolic_trace])(x), fq.quantize(model, x, x)(x))


def test_graphs_below_an_opaque_module_are_won_back():
    model = Net(lambda self, x: self.body(x) * (1 if x.isfinite().all() else 0), body=mlp(4, 32, 4))
    x = torch.randn(128, 4)
    student = fq.quantize(model, x, x, passes=PruneChannels(0.5))
    assert snr(model, student, x) > snr(model, changed(model, x, PruneChannels(0.5)), x) + 6
    assert [row.is_tied for row in fq.report(model, student, x).layers] == [False, True]


def test_the_floats_before_a_decision_are_judged_against_the_model():
    model, x = Net(lambda self, x: self.body(x).argmax(1), body=mlp(16, 32, 8)), torch.randn(128, 16)
    with pytest.raises(fq.AccuracyError, match="passes or rules that change"):
        fq.quantize(model, x, x, passes=PruneChannels(0.9), min_snr_db=25)


@pytest.mark.parametrize("precision", ["w8a8", "w4a8"])
def test_what_is_not_won_back_is_warned_of_against_the_model(precision):
    model, x = mlp(16, 32, 8), torch.randn(32, 16)
    with pytest.warns(fq.AccuracyWarning, match="^With the passes or rules that change"):
        fq.quantize(model, x, x, precision, overrides={"0": precision}, passes=PruneChannels(0.75))


def test_a_rule_is_not_needed_again_after_training():
    class Gain(nn.Module):
        def forward(self, x):
            return x * 2

    @rule(fq.patterns.linear("layer") >> op(Gain))
    def absorb(layer):
        for parameter in layer.module.parameters():
            parameter.data *= 2
        return Replace(layer.module)

    model, x = nn.Sequential(nn.Linear(8, 16), Gain(), nn.Tanh(), nn.Linear(16, 4)).eval(), torch.randn(256, 8)
    student = fq.quantize(model, x, x, rules=[absorb])
    for name in "03":
        student.get_submodule(name).weight.data.normal_()
    assert snr(model, student, x) < 10 < 25 < snr(model, fq.distill(model, student, x), x)


def test_a_rotated_language_model_with_split_layers_generates_after_loading(tmp_path):
    model, tokens = small_llama(), torch.randint(3, 40, (4, 8))
    passes = [Rotate(), LowRank(1, "*.up_proj")]
    student = fq.recipe(tokens, passes=passes).without(Distill, Repair)(fq.capture(model, tokens))
    loaded = fq.load(model, tokens, fq.save(student, tmp_path / "student.fxq"))
    untied = [
        row.name.removeprefix("model.layers.0.") for row in fq.report(model, loaded, tokens).layers if not row.is_tied
    ]
    assert untied == ["self_attn.o_proj", "mlp.up_proj.0", "mlp.down_proj"]
    assert torch.equal(loaded.generate(tokens, max_new_tokens=1)[:, -1], loaded(tokens).logits[:, -1].argmax(1))


def test_the_search_counts_what_a_pass_loses():
    model, x = mlp(8, 32, 4), torch.randn(16, 8)
    assert list(fq.choose_precisions(model, x, x, bits=6, passes=LowRank(1, "0"))) == ["0.0", "0.1", "2"]
    with pytest.raises(fq.Error, match="dB"):
        fq.choose_precisions(model, x, x, snr_db=25, widths=[8], passes=PruneChannels(0.9))


def test_bad_passes_are_named():
    def drop_a_class(graph):
        graph.get_submodule("2").weight.data = graph.get_submodule("2").weight.data[1:]
        graph.get_submodule("2").bias = None

    model, x = mlp(8, 16, 4), torch.randn(16, 8)
    with pytest.raises(fq.PassError, match=r"drop_a_class.*shape \[2, 3\] instead of \[2, 4\]"):
        fq.quantize(model, x, x, passes=[drop_a_class])
    for wrong in "prune", [PruneChannels], 3:
        with pytest.raises(fq.ConfigError, match="is not a pass"):
            fq.quantize(model, x, x, passes=wrong)
    with pytest.raises(fq.ConfigError, match="against"):
        Recover(x)(fq.capture(model, x))
