"""A student in eval mode keeps its rounded weights between calls, and never uses them once they are stale."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from helpers import Net, conv, images, quantized, unit
from torch import nn
from torch.nn.utils import parametrize, prune

import fxquant as fq
from fxquant.formats import fake_quantize
from fxquant.graph.shortcuts import CALLS_BEFORE_PLAN
from fxquant.graph.state import CACHE, isolated
from fxquant.internals.patching import patched
from fxquant.internals.torch import lazy_clone
from fxquant.nn import caching


@pytest.fixture(scope="module")
def made():
    torch.manual_seed(0)
    model = nn.Sequential(unit(3, 4, nn.Hardswish), unit(4, 4, nn.ReLU6), conv(4, 4)).eval()
    return model, quantized(model)


@pytest.fixture
def student(made):
    return copy.deepcopy(made[1]).eval()


def cached(student, x):
    with torch.no_grad():
        return student(x)


def plain(student, x):
    """With gradients, nothing is cached."""
    with torch.enable_grad():
        return student(x).detach()


def settled(student, x):
    """The result after so many calls that the graph takes its shortcuts, if it ever does."""
    return [cached(student, x) for _ in range(CALLS_BEFORE_PLAN + 2)][-1]


def calls_of(method, student, x):
    count = 0
    usual = getattr(fq.nn.QuantLayer, method)

    def counting(*arguments):
        nonlocal count
        count += 1
        return usual(*arguments)

    with patched(fq.nn.QuantLayer, method, counting):
        cached(student, x)
    return count


def roundings_in(student, x):
    return calls_of("weights", student, x)


def takes_shortcuts(student, x):
    return calls_of("forward", student, x) == 0


def layer_of(student):
    return student.get_submodule("1.0")


def input_range_of(student):
    return next(module for module in student.modules() if type(module) is fq.nn.ActivationQuantizer)


def step(student, **options):
    student(images()).square().sum().backward()
    torch.optim.Adam(student.parameters(), 0.1, **options).step()


def write_then_clone(student):
    """A lazy clone puts back the mark that the write has removed."""
    layer_of(student).weight.data.neg_()
    lazy_clone(layer_of(student).weight.detach())


def halved(student):
    return {name: x / 2 if name.endswith("layer.weight") else x for name, x in student.state_dict().items()}


class Negated(nn.Module):
    def forward(self, weight):
        return -weight


class NegatedLayer(fq.nn.QuantLayer):
    def forward(self, *arguments):
        return -super().forward(*arguments)


def replace_layer(student):
    other = copy.deepcopy(layer_of(student))
    other.weight.data.neg_()
    student.set_submodule("1.0", other)


def before_layer(student, add_node):
    """Edit the graph, by calling `add_node(graph, the layer's node)` ahead of that node."""
    (node,) = student.graph.find_nodes(op="call_module", target="1.0")
    with student.graph.inserting_before(node):
        add_node(student.graph, node)
    student.recompile()


def negate_input(graph, node):
    node.update_arg(0, graph.call_function(torch.neg, node.args[:1]))


EDITS = {
    "optimizer": step,
    "fused optimizer": lambda student: step(student, fused=True),
    "data in place": lambda student: layer_of(student).weight.data[0].neg_(),
    "data replaced": lambda student: setattr(layer_of(student).weight, "data", -layer_of(student).weight.data),
    "data transposed": lambda student: setattr(layer_of(student).weight, "data", layer_of(student).weight.data.mT),
    "numpy": lambda student: layer_of(student).weight.detach().numpy().fill(0.1),
    "lazy clone": write_then_clone,
    "state": lambda student: student.load_state_dict(halved(student)),
    "state assigned": lambda student: student.load_state_dict(halved(student), assign=True),
    "half and back": lambda student: student.bfloat16().float(),
    "statistics": lambda student: layer_of(student).norm.running_var.data.mul_(4),
    "epsilon": lambda student: setattr(layer_of(student).norm, "eps", 3.0),
    "range": lambda student: input_range_of(student).acts_clip_max.data.div_(3),
    "limits": lambda student: setattr(input_range_of(student), "limits", (-0.3, 0.3)),
    "range off": lambda student: setattr(input_range_of(student), "enabled", False),
    "shift": lambda student: layer_of(student).shift_outputs(torch.ones(4)),
    "pruning": lambda student: prune.l1_unstructured(layer_of(student).layer, "weight", 0.5),
    "parametrization": lambda student: parametrize.register_parametrization(
        layer_of(student).layer, "weight", Negated()
    ),
    "hook": lambda student: layer_of(student).weight_quantizer.register_forward_hook(lambda _, __, y: (-y[0], y[1])),
    "layer hook": lambda student: layer_of(student).register_forward_hook(lambda _, __, y: -y),
    "range hook": lambda student: input_range_of(student).register_forward_pre_hook(lambda _, x: -x[0]),
    "root hook": lambda student: student.register_forward_hook(lambda _, __, y: -y),
    "forward replaced": lambda student: setattr(input_range_of(student), "forward", torch.neg),
    "class replaced": lambda student: setattr(layer_of(student), "__class__", NegatedLayer),
    "layer replaced": replace_layer,
    "weights off": lambda student: setattr(layer_of(student).weight_quantizer, "enabled", False),
    "graph": lambda student: before_layer(student, negate_input),
}


@pytest.mark.parametrize("run", [cached, settled])
@pytest.mark.parametrize("edit", EDITS)
def test_no_edit_leaves_the_cache_stale(student, edit, run):
    x = images()
    before = run(student, x)
    assert torch.equal(before, plain(student, x)) and roundings_in(student, x) == 0
    assert takes_shortcuts(student, x) == (run is settled)
    EDITS[edit](student)
    after = cached(student, x)
    assert torch.equal(after, plain(student, x)) and torch.equal(after, run(student, x))
    assert not torch.equal(after, before)


def test_shortcuts_give_way_to_a_global_hook_and_to_a_live_norm(student):
    x, seen = images(), []
    before = settled(student, x)
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        cached(student, x)
    assert layer_of(student) in seen and takes_shortcuts(student, x)
    layer_of(student).is_live = True
    settled(student, x)
    layer_of(student).norm.train()
    assert not torch.equal(cached(student, x), before)


def test_a_graph_that_writes_to_a_weight_takes_no_shortcuts(student):
    before_layer(student, lambda graph, _: graph.call_method("neg_", (graph.get_attr("1.0.layer.weight"),)))
    x = images()
    results = [cached(student, x) for _ in range(2 * CALLS_BEFORE_PLAN)]
    assert not torch.equal(*results[:2]) and all(map(torch.equal, results, results[2:]))


@pytest.mark.parametrize("kind", ["function", "module"])
def test_code_of_the_users_may_change_a_later_layer_at_any_call(student, kind):
    x, pending = images(), []

    def edit():
        while pending:
            pending.pop().data.neg_()

    class Edit(nn.Module):
        def forward(self):
            edit()

    student.edit = Edit()
    before_layer(student, lambda graph, _: graph.call_module("edit") if kind == "module" else graph.call_function(edit))
    before = settled(student, x)
    pending.append(layer_of(student).weight)
    after = cached(student, x)
    assert torch.equal(after, plain(student, x)) and not torch.equal(after, before)


def test_a_layer_may_have_the_name_of_an_attribute_of_the_graph():
    student, x = quantized(Net(lambda net, x: net.b(net.meta(x)), meta=conv(3, 4), b=conv(4, 4))), images()
    assert torch.equal(settled(student, x), plain(student, x)) and roundings_in(student, x) == 0
    student.get_submodule("meta").weight.data.neg_()
    assert torch.equal(cached(student, x), plain(student, x))


def test_shortcuts_serve_other_dtypes_and_stay_out_of_copies(student):
    x = images()
    before = settled(student, x)
    assert torch.equal(cached(student, x.bfloat16()), plain(student, x.bfloat16()))
    for other in (copy.deepcopy(student), pickle.loads(pickle.dumps(student))):
        layer_of(other).weight.data.neg_()
        assert torch.equal(settled(other, x), plain(other, x)) and not torch.equal(cached(other, x), before)
    assert torch.equal(settled(student, x), before) and takes_shortcuts(student, x)


def test_train_mode_frees_the_weights_of_the_shortcuts(student):
    settled(student, images())
    filters = weakref.ref(next(iter(vars(layer_of(student))[CACHE].entries.values())).result[0])
    student.train()
    assert filters() is None


@pytest.mark.parametrize("kind", ["array of the tensor", "tensor of an array", "shared"])
def test_memory_that_others_can_write_to_is_compared(student, kind):
    weight, x = layer_of(student).weight, images()
    if kind == "shared":
        weight.share_memory_()
    array = weight.detach().numpy()
    if kind == "tensor of an array":
        weight.data = torch.from_numpy(array := array.copy())
    before = settled(student, x)
    assert takes_shortcuts(student, x)
    np.negative(array, out=array)
    assert torch.equal(cached(student, x), plain(student, x)) and not torch.equal(cached(student, x), before)


def test_an_average_of_weights_follows_its_updates(student):
    average, x = torch.optim.swa_utils.AveragedModel(student).eval(), images()
    for _ in range(3):
        cached(average, x)
        step(student)
        average.update_parameters(student)
        assert torch.equal(cached(average, x), plain(average, x))


def test_the_cache_moves_no_memory_and_is_never_copied_or_kept(student):
    x, weight = images(), layer_of(student).weight
    gc.collect()
    address, size, spent = weight.data_ptr(), len(pickle.dumps(layer_of(student))), caching.BUDGET.spent
    cached(student, x)
    assert caching.BUDGET.spent > spent and len(pickle.dumps(layer_of(student))) == size
    assert roundings_in(copy.deepcopy(student), x) == 4 and weight.data_ptr() == address
    other = copy.deepcopy(student)
    settled(other, x)
    alive = weakref.ref(layer_of(other).weight)
    del other
    gc.collect()
    assert alive() is None


def test_weights_are_not_cached_in_jobs_in_train_mode_or_past_the_budget(student, monkeypatch):
    x = images()
    with isolated():
        assert roundings_in(student, x) == roundings_in(student, x) == 4
    assert roundings_in(student.train(), x) == roundings_in(student, x) == 4
    monkeypatch.setattr(caching, "MOST_CACHED_BYTES", 0)
    assert roundings_in(student.eval(), x) == roundings_in(student, x) == 4


@pytest.mark.slow
def test_tracers_and_transforms_see_the_weights_and_not_the_cache(student):
    x = images()
    settled(student, x)
    with torch.no_grad():
        compiled = torch.compile(student, backend="eager", fullgraph=True)
        program = torch.export.export(student, (x,)).module()
        compiled(x)
        layer_of(student).weight.neg_()
        assert torch.equal(compiled(x), plain(student, x)) and torch.equal(program(x), plain(student, x))
        negated = {"1.0.layer.weight": -layer_of(student).weight}
        assert not torch.equal(torch.func.functional_call(student, negated, x), cached(student, x))


def test_inference_mode_fills_the_cache_and_leaves_the_student_trainable(student):
    x = images()
    with torch.inference_mode():
        y = student(x)
    assert roundings_in(student, x) == 0 and torch.equal(y, plain(student, x)) and x.untyped_storage().resizable()
    step(student)
    assert layer_of(student).weight.grad.any()


@pytest.mark.parametrize("layout", ["contiguous", "channels last", "strided", "negated by a flag", "empty"])
def test_a_cached_range_rounds_tensors_of_any_layout(student, layout):
    x = images()
    x = {
        "contiguous": x,
        "channels last": x.contiguous(memory_format=torch.channels_last),
        "strided": x[..., ::2],
        "negated by a flag": torch.tensor([1j]).conj().imag,
        "empty": x[:0],
    }[layout]
    quantizer = input_range_of(student)
    with torch.no_grad():
        assert torch.equal(quantizer(x), fake_quantize(x, *quantizer.scale_and_zero_point(), quantizer.grid))
