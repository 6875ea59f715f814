import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import Net, batches, conv, count, images, norm, norms_in, small_resnet, snr, unit
from safetensors.torch import load_file
from torch import fx, nn
from torchvision.ops import FrozenBatchNorm2d

import fxquant as fq
from fxquant.passes import Distill, FoldBatchNorm, Normalize, Pass, Pipeline
from fxquant.testing import assert_equivalent


class Standardized(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight / self.weight.std((1, 2, 3), keepdim=True), self.bias)


class NormThenAct(nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels)
        self.act = nn.PReLU()

    def forward(self, x):
        return self.act(super().forward(x))


class SpelledOut(FrozenBatchNorm2d):
    def forward(self, x):
        mean, var, weight, bias = (
            v[:, None, None] for v in (self.running_mean, self.running_var, self.weight, self.bias)
        )
        return (weight * ((x - mean) / (var + 1e-3).sqrt()) + bias).relu()


def shared(self, x):
    return self.a(self.conv(x)), self.b(self.conv(-x)), self.conv(2 * x)


FOLDABLE = {
    "conv1d": lambda: (nn.Sequential(nn.Conv1d(3, 4, 3), norm(4, nn.BatchNorm1d)), torch.randn(2, 3, 8)),
    "conv3d": lambda: (nn.Sequential(nn.Conv3d(3, 4, 2), norm(4, nn.BatchNorm3d)), torch.randn(2, 3, 3, 3, 3)),
    "linear": lambda: (nn.Sequential(nn.Linear(3, 4), norm(4, nn.BatchNorm1d, affine=False)), torch.randn(2, 3)),
    "transposed": lambda: (nn.Sequential(nn.ConvTranspose2d(4, 6, 3, 2, groups=2), norm(6)), images(channels=4)),
    "reflect": lambda: (unit(padding_mode="reflect"), images()),
    "sync": lambda: (nn.Sequential(conv(), norm(4, nn.SyncBatchNorm)), images()),
    "frozen": lambda: (nn.Sequential(conv(), norm(4, FrozenBatchNorm2d, eps=0.1)), images()),
    "spelled_out": lambda: (nn.Sequential(conv(), norm(4, SpelledOut)), images()),
    "norm_subclass": lambda: (nn.Sequential(conv(), norm(4, NormThenAct)), images()),
    "conv_subclass": lambda: (nn.Sequential(Standardized(3, 4, 3), norm(4)), images()),
    "two_norms": lambda: (nn.Sequential(conv(), nn.Identity(), norm(4), norm(4)), images()),
    "shared_conv": lambda: (Net(shared, conv=conv(), a=norm(4), b=norm(4)), images()),
    "shared_norm": lambda: (Net(lambda s, x: s.n(s.a(x)) + s.n(s.b(x)), a=conv(), b=conv(), n=norm(4)), images()),
    "in_opaque": lambda: (Net(lambda self, x: self.unit(x) if x.sum() > 0 else -self.unit(x), unit=unit()), images()),
}


@pytest.mark.parametrize("build", FOLDABLE.values(), ids=FOLDABLE)
def test_folds(build):
    model, x = build()
    folded = fq.fold_batchnorm(model.eval(), x)
    assert norms_in(folded) == [] and fq.refusals(folded) == []
    assert_equivalent(model, folded, torch.randn(3, *x.shape[1:]))


KEPT = {
    "also feeds `add`": lambda: (Net(lambda s, x: s.norm(y := s.conv(x)) + y, conv=conv(), norm=norm(4)), images()),
    "statistics of each batch": lambda: (nn.Sequential(conv(), norm(4, track_running_stats=False)), images()),
    "not the channel axis": lambda: (nn.Sequential(nn.Linear(4, 4), norm(4, nn.BatchNorm1d)), torch.randn(2, 4, 4)),
    "directly before": lambda: (nn.Sequential(norm(3), conv()), images()),
    "computed at run time": lambda: (
        Net(lambda s, x: s.norm(F.conv2d(x, s.conv.weight * x.mean())), conv=conv(), norm=norm(4)),
        images(),
    ),
}


@pytest.mark.parametrize(("reason", "build"), KEPT.items(), ids=KEPT)
def test_a_norm_that_must_stay_is_reported(reason, build):
    model, x = build()
    folded = fq.fold_batchnorm(model.eval(), x)
    ((name, given),) = fq.refusals(folded)
    assert [name] == norms_in(folded) and reason in given
    assert_equivalent(model, folded, torch.randn(3, *x.shape[1:]))


def test_a_layer_that_is_called_twice_stays_one_layer():
    model = Net(lambda self, x: self.unit(self.unit(x)), unit=unit(3, 3))
    assert count(fq.fold_batchnorm(model, images()), nn.Conv2d) == 1


def earlier_view_sees_the_write(self, x):
    y = self.conv(x)
    flat = y.flatten(1)
    y.relu_()
    return flat


def writes_its_input(self, x):
    x.mul_(2)
    return self.conv(x)


@pytest.mark.parametrize("function", [earlier_view_sees_the_write, writes_its_input])
def test_a_write_that_can_be_seen_stays_in_place(function):
    model, x = Net(function, conv=conv()), images()
    graph = Normalize()(fq.capture(model, x))
    for_graph, for_model = x.clone(), x.clone()
    assert torch.equal(graph(for_graph), model(for_model)) and torch.equal(for_graph, for_model)


def test_products_with_a_parameter_become_linears():
    def forward(self, x):
        return torch.addmm(self.bias, x @ self.first.t(), self.second) @ torch.eye(5)

    weights = {"first": (4, 3), "second": (4, 5), "bias": (5,)}
    model = Net(forward, **{name: nn.Parameter(torch.randn(shape)) for name, shape in weights.items()})
    graph = Normalize()(fq.capture(model, torch.randn(2, 3)))
    assert count(graph, nn.Linear) == 2
    assert_equivalent(model, graph, torch.randn(6, 3))


WEIGHTS = {
    "normalized": (lambda self: F.normalize(self.table.weight, dim=1), True),
    "sliced product": (lambda self: (F.normalize(self.table.weight) * self.norm.weight)[:3], True),
    "through a module": (lambda self: self.norm(self.table.weight), True),
    "looked up": (lambda self: self.table(torch.arange(3)), True),
    "dropped in training": (lambda self: self.drop(self.table.weight), False),
    "noisy": (lambda self: torch.normal(self.table.weight, 0.1), False),
}


def classifier(weight):
    children = {"body": nn.Linear(3, 4), "table": nn.Embedding(5, 4), "norm": nn.LayerNorm(4), "drop": nn.Dropout()}
    return Net(lambda self, x: F.linear(self.body(x).relu(), weight(self)), **children)


@pytest.mark.parametrize(("weight", "is_layer"), WEIGHTS.values(), ids=WEIGHTS)
def test_a_pure_function_of_parameters_is_a_weight(weight, is_layer):
    model, x = classifier(weight), torch.randn(2, 3)
    graph = Normalize()(fq.capture(model, x))
    assert count(graph, nn.Linear) == 1 + is_layer
    if is_layer:
        assert [parameter.requires_grad for parameter in graph.parameters()] == [True] * 3
        assert_equivalent(model, graph, x)


def test_a_computed_weight_that_a_file_of_format_1_kept_float_stays_so(tmp_path):
    model = classifier(lambda self: self.norm(F.normalize(self.table.weight)))
    path = Path(__file__).parents[1] / "stored/float_weight/format1.safetensors"
    stored = load_file(path.with_suffix(".answers"))
    student = fq.load(model, stored["inputs"], path)
    assert count(student, fq.nn.QuantLayer) == 1
    for loaded in (student, fq.load(model, stored["inputs"], fq.save(student, tmp_path / "again"))):
        torch.testing.assert_close(loaded(stored["inputs"]), stored["answers"], rtol=0, atol=1e-3)


def test_torchs_own_batch_norm_is_lifted_with_its_order_of_arguments():
    def forward(self, x):
        n = self.norm
        return torch.batch_norm(self.conv(x), n.weight, n.bias, n.running_mean, n.running_var, False, 0.1, 0.5, False)

    model, x = Net(forward, conv=conv(3, 4), norm=norm(4)).eval(), images(2)
    folded = FoldBatchNorm()(Normalize()(fq.capture(model, x)))
    assert [node.op for node in folded.graph.nodes].count("call_module") == 1 and "batch_norm" not in folded.code
    torch.testing.assert_close(folded(x), model(x), rtol=1e-4, atol=1e-5)


def test_options_computed_from_sizes_do_not_keep_a_conv_float():
    def forward(self, x):
        return self.norm(F.conv2d(x, self.weight, None, 2, (x.size(2) % 2, 1), groups=x.size(1)))

    model = Net(forward, weight=nn.Parameter(torch.randn(3, 1, 3, 3)), norm=norm(3))
    folded = fq.fold_batchnorm(model, images())
    assert count(folded, nn.Conv2d) == 1 and norms_in(folded) == []
    assert_equivalent(model, folded, images(3, 7))


def test_an_output_size_is_honoured():
    def forward(self, x):
        return self.up(self.down(x), output_size=x.shape)

    model = Net(forward, down=conv(stride=2), up=nn.ConvTranspose2d(4, 3, 3, 2, 1))
    student = fq.quantize(model, images(), batches())
    assert count(student, fq.nn.QuantLayer) == 2
    assert all(snr(model, student, images(2, size)) > 25 for size in (7, 8))


def swap_relu(graph):
    graph.get_submodule("0").add_module("2", nn.Tanh())


def test_a_pipeline_times_its_passes_and_leaves_its_input_alone():
    graph = fq.capture(small_resnet(), images())
    pipeline = Pipeline(Normalize(), Pipeline(FoldBatchNorm()), lambda g: g, verify=True)
    assert norms_in(pipeline(graph)) == [] and len(norms_in(graph)) == 5
    assert [name[:8] for name, _ in pipeline.timings] == ["Normaliz", "Pipeline", "<lambda>"]


def test_verification_names_the_pass_that_broke_the_model():
    graph = fq.capture(small_resnet(), images())
    with pytest.raises(fq.PassError, match=r"swap_relu changed the output, after Normalize\(\)"):
        Pipeline(Normalize(), swap_relu, FoldBatchNorm(), verify=True)(graph)
    assert count(Pipeline(swap_relu)(graph), nn.Tanh) == 1


def test_a_pass_that_raises_is_named():
    class Broken(Pass):
        def edit(self, graph, prefix):
            raise KeyError("lost")

    with pytest.raises(fq.PassError, match=r"Broken\(\) failed, after no other pass: KeyError"):
        Pipeline(Broken())(fq.capture(unit(), images()))
    with pytest.raises(fq.ConfigError, match="not a pass"):
        Pipeline(Broken)
    with pytest.raises(fq.ConfigError, match="capture first"):
        Normalize()(unit())


def test_passes_accept_a_stock_graph():
    model = small_resnet()
    stock = fx.symbolic_trace(model)
    assert len(fq.find_groups(stock)) == 8
    folded = Pipeline(Normalize(), FoldBatchNorm())(stock)
    assert norms_in(folded) == []
    assert_equivalent(model, folded, images())
    assert snr(model, fq.recipe(batches())(stock), images()) > 25
    with pytest.raises(fq.ConfigError, match="without an example"):
        Pipeline(FoldBatchNorm(), verify=True)(stock)


def test_the_recipe_is_what_quantize_runs():
    model, x, data = small_resnet(), images(), batches()
    pipeline = fq.recipe(iter(data), precision="w4a8")
    assert "InsertQAT('w4a8')" in str(pipeline) and isinstance(pipeline[-2], Distill)
    assert torch.equal(pipeline(fq.capture(model, x))(x), fq.quantize(model, x, data, precision="w4a8")(x))


def test_a_recipe_on_a_generator_serves_models_that_read_it_differently():
    data = [(images(8), torch.randn(8, 4)) for _ in range(4)]
    recipe, (x, extra) = fq.recipe(iter(data)), data[0]

    class TwoInputs(nn.Sequential):
        def forward(self, x, extra):
            return self[1](self[0](x).view(len(x), -1)) + extra - extra.mean(0)

    first, second = nn.Sequential(conv(), conv(4)).eval(), TwoInputs(conv(), nn.Linear(256, 4)).eval()
    with pytest.raises(fq.DataError):
        recipe(fq.capture(nn.Linear(5, 5), torch.randn(2, 5)))
    for model, example in ((first, (x,)), (second, (x, extra)), (copy.deepcopy(first).double(), (x.double(),))):
        graph = fq.capture(model, example)
        assert torch.equal(recipe(graph)(*example), fq.recipe(data)(graph)(*example))


def test_a_recipe_does_not_go_on_with_what_is_left_of_a_broken_generator():
    def broken():
        yield from (images(), images())
        raise OSError("the disk is gone")

    recipe, graph = fq.recipe(broken()), fq.capture(conv(), images())
    for _ in range(2):
        with pytest.raises(fq.Error, match="the disk is gone"):
            recipe(graph)


def test_a_model_that_magnifies_float_error_may_change_by_that_much_and_no_more():
    def scaling(factor):
        def change(graph):
            graph.conv.weight.data *= factor

        return fq.passes.Pipeline(change, verify=True)

    touchy = fq.capture(Net(lambda self, x: (3e3 * self.conv(x)).sin(), conv=conv()), images())
    assert snr(touchy, scaling(1 + 3e-7)(touchy), images()) < 70
    for graph, factor in [
        (touchy, 1.0001),
        (fq.capture(Net(lambda self, x: self.conv(x), conv=conv()), images()), 1.003),
    ]:
        with pytest.raises(fq.PassError, match="changed the output"):
            scaling(factor)(graph)
