import copy
import dataclasses
import math
import pickle
import random
import threading
from collections import OrderedDict, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Net, conv, images, norm, small_resnet, unit
from torch import fx, nn
from torch.nn.utils import parametrizations, prune

import fxquant as fq
from fxquant.testing import assert_equivalent


def assert_captures(model, opaque=(), size=8):
    graph = fq.capture(model, images(2, size))
    assert isinstance(graph, fx.GraphModule)
    assert list(fq.opaque_modules(graph)) == list(opaque)
    for batch in (1, 7):
        assert_equivalent(model, graph, images(batch, size))
    return graph


def write_through_view(self, x):
    y = self.conv(x)
    y[:, :2].mul_(3)
    y[:, 3] = x[:, 0]
    return y


def write_under_another_name(self, x):
    y = other = self.conv(x)
    y -= 1
    y.abs_()
    return other


def fill_a_new_tensor(self, x):
    y = torch.zeros(x.size(0), 4, *x.shape[2:], dtype=x.dtype, device=x.device)
    y += self.conv(x)
    return y


SPELLINGS = {
    "len": lambda self, x: self.conv(x).view(len(x), -1),
    "int": lambda self, x: self.conv(x).reshape(int(x.numel() / 192), -1),
    "float": lambda self, x: self.conv(x).sum(0) / float(x.shape[0]),
    "math": lambda self, x: self.conv(x)[..., : math.ceil(x.shape[3] / 3)] / math.sqrt(x.shape[1]),
    "numpy": lambda self, x: self.conv(x).view(-1, np.prod(x.shape[2:])) + torch.tensor(np.arange(64.0)).float(),
    "size_object": lambda self, x: self.conv(x).view(x.shape[:1] + (-1,)) * x.shape[1:].numel(),  # noqa: RUF005
    "isinstance": lambda self, x: self.conv(x) if isinstance(x, torch.Tensor) and isinstance(x.size(1), int) else x,
    "reflected": lambda self, x: 2 / (1 - self.conv(x).sigmoid()) + 2 ** x[:, :1] + x.size(0) * x[:, :1],
    "pieces": lambda self, x: [a * b[:, None] for a, b in zip(self.conv(x).chunk(2, 1), x.unbind(1), strict=False)],
    "max": lambda self, x: self.conv(x).max(1).values + x.mT.amax(1),
    "item": lambda self, x: self.conv(x) * x.mean().item() * self.conv.bias[0].item(),
    "random": lambda self, x: self.conv(x) + torch.randn_like(x[:, :1]),
    "direct_forward": lambda self, x: self.conv.forward(x),
    "view_write": write_through_view,
    "alias_write": write_under_another_name,
    "new_tensor": fill_a_new_tensor,
}


@pytest.mark.parametrize("function", SPELLINGS.values(), ids=SPELLINGS)
def test_python_around_tensors_is_traced_with_a_free_batch(function):
    graph = assert_captures(Net(function, conv=conv()))
    graph.graph.eliminate_dead_code()
    graph.recompile()
    assert_equivalent(Net(function, conv=graph.conv), graph, images(3))
    assert not {"len", "int", "float"} & globals().keys()


def test_nodes_carry_shapes_and_the_tree_keeps_its_names():
    model = Net(lambda self, x: self.body(x), body=small_resnet(), unused=conv())
    graph = fq.capture(model, images())
    assert list(graph.state_dict()) == list(model.state_dict())
    assert graph.body[1].a[0].out_channels == 8
    result = graph.graph.output_node().args[0]
    assert (result.meta["shape"], result.meta["dtype"]) == ((2, 10), torch.float32)
    with pytest.raises(fq.Error, match="call the whole model"):
        graph.body(images())


def pad_to_even(self, x):
    if x.shape[2] % 2:
        x = F.pad(x, (0, 1, 0, 1))
    return self.conv(x)


def test_a_decision_on_a_size_leaves_a_guard_that_survives_passes():
    model = Net(pad_to_even, conv=unit())
    for graph in (fq.capture(model, images()), fq.fold_batchnorm(model, images())):
        assert_equivalent(model, graph, images(3, 12))
        with pytest.raises(fq.GuardError, match=r"x.size\(2\) % 2.*test_capture.py:\d+.*if x.shape\[2\] % 2"):
            graph(images(2, 7))


def test_the_number_of_pieces_is_guarded():
    graph = fq.capture(Net(lambda self, x: sum(self.conv(x).split(4, 2)), conv=conv()), images())
    with pytest.raises(fq.GuardError, match="2 pieces"):
        graph(images(2, 12))


class Options(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = conv()

    def forward(self, x, mask=None, double=False, *, extras=None, **more):
        y = self.conv(x) * more.get("gain", 1) + (extras["shift"][0] if extras else 0)
        y = y if mask is None else y * mask
        return 2 * y if double else y


def test_arguments_keep_their_meaning():
    model, x = Options().eval(), images()
    plain = fq.capture(model, x)
    assert torch.equal(plain(x=x, double=False), model(x))
    with pytest.raises(fq.GuardError, match="`mask` is a 0-D tensor, but the graph was captured for None"):
        plain(x, torch.tensor(2.0))
    with pytest.raises(fq.GuardError, match="3-D tensor"):
        plain(x[0])
    inputs = {"x": x, "double": True, "gain": torch.rand(1), "extras": {"shift": [torch.rand(2, 1, 1, 1)]}}
    full = fq.capture(model, inputs)
    assert_equivalent(model, full, inputs | {"gain": torch.rand(1), "extras": {"shift": [torch.rand(2, 1, 1, 1)]}})
    with pytest.raises(fq.GuardError, match="`double` is False"):
        full(**{key: value for key, value in inputs.items() if key != "double"})


Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Result:
    value: torch.Tensor
    rows: int


def test_results_keep_their_types():
    def forward(self, x):
        y = self.conv(x)
        return OrderedDict(z=Pair(y, None), a=[Result(-y, x.shape[0]), SimpleNamespace(y=y, label="text")])

    result = assert_captures(Net(forward, conv=conv()))(images(3))
    assert type(result) is OrderedDict and list(result) == ["z", "a"]
    assert type(result["z"]) is Pair and type(result["a"]) is list and result["a"][0].rows == 3


def test_hooks_stay_in_the_computation():
    model, seen = unit(), []
    model.register_forward_pre_hook(lambda _, args: args[0] * 2)
    model.register_forward_hook(lambda _, args, y: y + 1)
    model[0].register_forward_hook(lambda _, args, y: y.tanh())
    model[1].register_forward_hook(lambda _, args, y: seen.append(float(y.detach().sum())))
    model[2].register_forward_hook(lambda _, args, y: [y.mul_(3), None][1])
    graph, x = assert_captures(model), images()
    seen.clear()
    model(x), graph(x)
    assert len(seen) == 2 and seen[0] == seen[1]


class TapsItsChild(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.taps = unit(), {}
        self.body[0].register_forward_hook(lambda _, args, y: self.taps.update(y=y))

    def forward(self, x):
        return self.body(x) + self.taps["y"]


def test_a_hook_that_closes_over_the_model_follows_the_copy():
    model = TapsItsChild().eval()
    graph = fq.fold_batchnorm(model, images())
    assert model.taps == {}
    assert_equivalent(model, graph, images(3))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_a_computed_weight_is_read_as_its_value(wrap):
    model = nn.Sequential(wrap(conv()), norm(4)).eval()
    keys = list(model.state_dict())
    assert type(assert_captures(model).get_submodule("0")) is nn.Conv2d
    assert list(model.state_dict()) == keys


class Doubled(nn.ReLU):
    def forward(self, x):
        return 2 * super().forward(x)


def test_a_subclass_is_traced_through_unless_it_is_a_declared_leaf():
    model = unit(act=Doubled)
    assert not any(node.target == "2" for node in assert_captures(model).graph.nodes)
    graph = fq.capture(model, images(), leaves=[Doubled])
    assert [group.kind for group in fq.find_groups(graph)] == ["conv+batch_norm"]


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def without_gradients(self, x):
    with torch.no_grad():
        return self.unit(x)


def counts_calls(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return self.unit(x) * self.calls


OPAQUE = {
    "branches on tensor values": lambda self, x: self.unit(x) if x.mean() > 0 else -self.unit(x),
    "branches on tensor values at": lambda self, x: self.unit(x) * (1 if x[x > 1].shape[0] else 2),
    "reads tensor values": lambda self, x: self.unit(torch.from_numpy(x.detach().numpy() * 2)),
    "size that varies": lambda self, x: torch.cat([self.unit(row[None]) for row in x]),
    "a size that varies": lambda self, x: self.unit(x) * (2 if len(x) == 1 else 1),
    "custom autograd": lambda self, x: Sign.apply(self.unit(x)),
    "no_grad": without_gradients,
    "keeps state": counts_calls,
    "random numbers": lambda self, x: self.unit(x) * random.random(),
}


@pytest.mark.parametrize(("reason", "function"), OPAQUE.items(), ids=OPAQUE)
def test_only_the_guilty_module_goes_opaque_and_its_children_are_captured(reason, function):
    model = nn.Sequential(unit(3, 3, nn.Identity), Net(function, unit=unit()), conv(4, 2)).eval()
    graph = assert_captures(model, opaque=["1"])
    assert reason in fq.opaque_modules(graph)["1"]
    assert isinstance(graph.get_submodule("1.unit"), fx.GraphModule)
    assert list(graph.state_dict()) == list(model.state_dict())
    for x in (images() + 9, images() - 9):
        assert_equivalent(model, graph, x)


def test_a_trace_that_is_wrong_without_failing_is_found_by_running_it():
    model = nn.Sequential(unit(), nn.Sequential(Net(lambda self, x: x * int(str(x.shape[0]))))).eval()
    assert_captures(model, opaque=["1.0"])


def test_an_opaque_model_can_still_read_its_children():
    def forward(self, x):
        assert isinstance(self.conv, nn.Conv2d)
        return self.conv(x) * self.conv.out_channels if x.sum() > 0 else self.body(x) * self.body[0].weight.mean()

    model = Net(forward, conv=conv(), body=unit())
    graph = assert_captures(model, opaque=[""])
    assert isinstance(graph.conv, fx.GraphModule) and isinstance(graph.body, fx.GraphModule)


def test_a_cache_is_not_mistaken_for_state():
    def forward(self, x):
        if self.grid is None:
            self.grid = torch.arange(x.shape[-1])
        return self.conv(x) + self.grid

    model = Net(forward, conv=conv(), grid=None, lock=threading.Lock())
    assert_equivalent(model, assert_captures(model), images())


class DropPath(nn.Module):
    def forward(self, x):
        return x * torch.empty(len(x), 1, 1, 1).bernoulli_(0.5) * 2 if self.training else x


class NormAct(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


IN_BOTH_MODES = {
    "argument": lambda self, x: F.dropout(self.conv(x), 0.5, self.training),
    "literal": lambda self, x: self.conv(x) * (0.5 if self.training else 1.0),
    "guarded_dropout": lambda self, x: F.dropout(self.conv(x), 0.5) if self.training else self.conv(x),
    "drop_path": lambda self, x: self.drop(self.conv(x)),
    "dropout_with_second_reader": lambda self, x: self.dropout(y := self.conv(x)) + y,
    "norm_subclass": lambda self, x: self.norm(self.conv(x)),
}


@pytest.mark.parametrize("function", IN_BOTH_MODES.values(), ids=IN_BOTH_MODES)
def test_one_graph_follows_the_mode(function):
    model = Net(function, conv=conv(), drop=DropPath(), dropout=nn.Dropout(), norm=norm(4, NormAct))
    graph, x = assert_captures(model), images(6)
    in_eval = model(x)
    for module in (model, graph):
        torch.manual_seed(1)
        assert not torch.equal(module.train()(x), in_eval)
    assert_equivalent(model, graph, x)
    torch.testing.assert_close(graph.state_dict(), model.state_dict())


def test_another_path_in_train_mode_raises_unless_trainable():
    branch = Net(lambda self, x: self.main(x) + self.aux(x) if self.training else self.main(x), main=conv(), aux=conv())
    model = nn.Sequential(unit(3, 3), branch).eval()
    with pytest.raises(fq.GuardError, match=r"`1` takes another path.*trainable=True"):
        assert_captures(model).train()(images())
    graph = fq.capture(model, images(), trainable=True)
    assert list(fq.opaque_modules(graph)) == ["1"]
    assert_equivalent(model.train(), graph.train(), images())


class FreezesItsNorm(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        return self


def test_what_the_models_own_train_freezes_stays_frozen():
    model = FreezesItsNorm(conv(), norm(4), norm(4))
    assert_equivalent(model.train(), fq.capture(model, images()).train(), images())


def test_dtype_and_device_follow_the_module():
    graph = fq.capture(Net(fill_a_new_tensor, conv=conv()), images())
    assert graph.double()(images().double()).dtype == torch.float64
    assert graph.to("meta")(images().double().to("meta")).is_meta


def test_copies_and_pickles_are_whole():
    model = Net(pad_to_even, conv=nn.Sequential(Net(write_through_view, conv=conv()), Net(counts_calls, unit=conv(4))))
    graph = fq.capture(model, images())
    for twin in (copy.deepcopy(graph), pickle.loads(pickle.dumps(graph))):
        assert twin.code == graph.code and list(twin.state_dict()) == list(model.state_dict())
        assert_equivalent(model, twin, images(3))
        with pytest.raises(fq.GuardError):
            twin(images(2, 7))


def test_attention_is_opened():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.TransformerEncoder(layer, 1).eval()
    padding = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
    graph = fq.capture(model, {"src": torch.randn(2, 5, 8), "src_key_padding_mask": padding})
    assert not fq.opaque_modules(graph)
    assert sum(group.kind.startswith("linear") for group in fq.find_groups(graph)) == 4
    inputs = {"src": torch.randn(4, 7, 8), "src_key_padding_mask": torch.zeros(4, 7, dtype=torch.bool)}
    assert_equivalent(model, graph, inputs)
    assert_equivalent(model.train(), graph.train(), inputs)


def test_recurrent_state_has_its_batch_on_another_axis():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru, self.fc = nn.GRU(3, 4, batch_first=True), nn.Linear(4, 2)

        def forward(self, x, h):
            y, h = self.gru(x, h)
            return self.fc(y), h

    model = Recurrent().eval()
    graph = fq.capture(model, (torch.randn(2, 5, 3), torch.randn(1, 2, 4)))
    assert graph.batch_axes == (0, 1)
    assert_equivalent(model, graph, (torch.randn(6, 9, 3), torch.randn(1, 6, 4)))


def test_state_outside_the_model_is_an_error():
    calls = []
    model = Net(lambda self, x: self.conv(x) * (calls.append(0) or len(calls)), conv=conv())
    with pytest.raises(fq.CaptureError, match="global state"):
        fq.capture(model, images())


def test_a_very_deep_model_needs_no_recursion():
    model = nn.Sequential(*(module for _ in range(600) for module in (nn.Linear(2, 2), nn.Tanh()))).eval()
    graph = pickle.loads(pickle.dumps(fq.capture(model, torch.randn(2, 2))))
    assert len(fq.find_groups(graph)) == 600


def test_a_parent_that_is_traced_through_may_hold_only_arithmetic():
    model = nn.Sequential(conv(), Net(lambda self, x: 0.5 * x * (1 + x.tanh()))).eval()
    assert_equivalent(model, fq.fold_batchnorm(model, images()), images(3))


def test_a_hook_that_changes_only_some_values_is_not_taken_for_a_watcher():
    model = nn.Sequential(conv(), conv(4)).eval()
    model[0].register_forward_hook(lambda _, __, y: -y if y.abs().max() > 20 else None)
    with pytest.raises(fq.GuardError, match="a forward hook changes values"):
        fq.capture(model, images())(100 * images())
    student = fq.quantize(model, images(), [images(), loud := 100 * images(8)], min_snr_db=None)
    assert torch.cosine_similarity(student(loud).flatten(), model(loud).flatten(), 0) > 0.9
