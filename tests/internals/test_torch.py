"""What each helper in `fxquant.internals.torch` assumes of torch. A new release of torch should fail here first.

The tests of `export_package` cover `aoti_compile`, which needs a C++ compiler.
"""

import copy
import inspect
import io
import pkgutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import cond as cond_imported_by_name
from torch import fx, nn
from torch.nn.utils import prune, rnn
from torch.overrides import TorchFunctionMode

from fxquant.internals import torch as internals


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, _, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **kwargs or {})


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_the_member_dicts_are_the_modules_own():
    module, child = nn.BatchNorm1d(2, affine=False), nn.ReLU()
    internals.child_dict(module).update(first=child, second=child)
    internals.parameter_dict(module)["gain"] = nn.Parameter(torch.ones(1))
    internals.buffer_dict(module)["running_var"] = None
    internals.non_persistent_names(module).add("running_mean")
    assert module.first is module.second is child
    assert list(module.state_dict()) == ["gain", "num_batches_tracked"]
    internals.set_non_persistent_names(module, {"num_batches_tracked"})
    assert list(module.state_dict()) == ["gain", "running_mean"]
    assert internals.member_dicts(module) == tuple(vars(module)[field] for field in internals.MEMBER_FIELDS)


def test_new_member_dicts_leave_a_shallow_copy_alone():
    module = nn.Linear(2, 2)
    twin = copy.copy(module)
    internals.set_member_dicts(twin, parameters={}, buffers={"weight": torch.ones(2, 2)}, children={"act": nn.ReLU()})
    assert list(twin.state_dict()) == ["weight"] and not list(twin.parameters()) and list(twin.children())
    assert list(module.state_dict()) == ["weight", "bias"]


def test_copied_members_lie_in_containers_of_their_own():
    source, destination = nn.Sequential(nn.Linear(2, 2)), nn.Module()
    source.register_buffer("cache", torch.ones(1), persistent=False)
    internals.copy_members(source, destination)
    assert destination.cache is source.cache and list(destination.state_dict()) == ["0.weight", "0.bias"]
    del destination.cache
    assert list(source.buffers()) and "cache" not in source.state_dict()


def test_hooks_are_found_and_copied_with_their_options():
    source, destination = nn.Identity(), nn.Identity()
    assert not internals.has_hooks(source)
    source.register_forward_pre_hook(before := lambda _, args, kwargs: ((args[0] + 1,), kwargs), with_kwargs=True)
    assert internals.has_hooks(source)
    source.register_forward_hook(after := lambda _, args, kwargs, y: y * 2, with_kwargs=True)
    assert list(internals.forward_pre_hooks(source).values()) == [before]
    assert list(internals.forward_hooks(source).values()) == [after]
    internals.copy_hooks(source, destination)
    internals.forward_hooks(source).clear()
    assert (source(1), destination(1)) == (2, 4)


def test_the_base_classes_of_convs():
    for rank in (1, 2, 3):
        conv, transposed = getattr(nn, f"Conv{rank}d"), getattr(nn, f"ConvTranspose{rank}d")
        assert issubclass(conv, internals.ConvNd) and not issubclass(conv, internals.ConvTransposeNd)
        assert issubclass(transposed, internals.ConvNd) and issubclass(transposed, internals.ConvTransposeNd)


def test_a_convs_padding_starts_with_the_last_axis():
    assert internals.conv_padding(nn.Conv2d(1, 1, 3, padding=(1, 2))) == (2, 2, 1, 1)
    assert internals.conv_padding(nn.Conv2d(1, 1, (3, 2), padding="same")) == (0, 1, 1, 1)


def test_recurrent_weights_come_by_direction_with_the_projection_last():
    names = internals.recurrent_weight_names(nn.LSTM(2, 3, proj_size=1, bidirectional=True))
    forward = ["weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0", "weight_hr_l0"]
    assert names == forward + [f"{name}_reverse" for name in forward]


def test_a_pruning_hook_names_its_tensor():
    (hook,) = internals.forward_pre_hooks(prune.identity(nn.Linear(2, 2), "bias")).values()
    assert internals.pruned_tensor_name(hook) == "bias"


def test_torchs_own_integer_layers_are_known():
    assert internals.is_quantized_by_torch(torch.ao.nn.quantized.Linear(2, 2))
    assert not internals.is_quantized_by_torch(nn.Linear(2, 2))


def test_compiling_can_be_undone():
    def backend(*_):
        pytest.fail("the module is still compiled")

    module = Function(torch.relu)
    assert internals.module_inside_compiled(module) is None
    assert internals.module_inside_compiled(torch.compile(module, backend=backend)) is module
    module.compile(backend=backend)
    internals.undo_compile(module)
    module(torch.ones(1))


def test_a_view_shares_its_version_and_its_storage():
    x = torch.ones(4)
    view, before = x[2:], internals.version_of(x)
    view.add_(1)
    assert internals.version_of(x) > before
    assert internals.is_view(view) and not internals.is_view(x)
    assert internals.storage_id(view) == internals.storage_id(x)
    first, second = torch.empty(0), torch.empty(0)
    assert internals.storage_id(first) != internals.storage_id(second)


def test_a_lazy_clone_is_independent_both_ways():
    x = torch.zeros(4)
    first, second = internals.lazy_clone(x), internals.lazy_clone(x)
    first.add_(1)
    x.add_(2)
    assert (x[0], first[0], second[0]) == (2, 1, 0)


def test_a_write_watch_sees_writes_through_data_and_moves_no_memory():
    x = torch.zeros(4)
    address = x.data_ptr()
    watch = internals.WriteWatch([x])
    assert x.sum() == 0 and watch.is_unchanged() and not watch.nbytes
    x.data[0] = 1
    assert x.data_ptr() == address and not watch.is_unchanged()
    assert internals.WriteWatch([x]).is_unchanged() and not watch.is_unchanged()


def test_a_write_watch_needs_no_copy_of_a_tensor_that_torch_loaded():
    torch.save(torch.ones(4), file := io.BytesIO())
    assert not internals.WriteWatch([torch.load(io.BytesIO(file.getvalue()))]).nbytes


def test_only_plain_calls_run_eagerly():
    seen = []

    def look(x):
        seen.append(internals.runs_eagerly(x))
        return x + 1

    x = torch.ones(2)
    look(x)
    with torch.device("cpu"):  # Unlike `set_default_device`, this is a mode like any other.
        look(x)
    with Calls():
        look(x)
    torch.vmap(look)(x)
    internals.make_fx(look, {})(x)
    torch.jit.trace(look, x, check_trace=False)
    with torch.autograd.forward_ad.dual_level():
        look(x)
    assert seen == [True] + [False] * 6


def test_a_quantized_tensor_keeps_its_codes():
    codes = torch.tensor([[1, -128], [3, 127]], dtype=torch.int8)
    x = internals.per_channel_quantized(codes, torch.tensor([0.5, 2.0]).double(), torch.zeros(2).long(), 0)
    assert x.dequantize().tolist() == [[0.5, -64], [6, 254]]


def test_the_mps_generator_can_be_asked_for():
    if torch.backends.mps.is_available():
        assert isinstance(internals.mps_generator(), torch.Generator)
    assert callable(torch.mps._get_default_mps_generator)


def test_the_private_names_that_a_trace_meets_exist():
    assert issubclass(torch.Tensor, internals.TensorBase) and "add" in vars(internals.TensorBase)
    assert all(hasattr(torch.Tensor, name) for name in internals.PRIVATE_TENSOR_QUERIES)
    assert all(callable(getattr(torch, name.removeprefix("torch."))) for name in internals.ASSERTION_CALLS)
    assert internals.NN_BUILTINS.linear is F.linear
    assert internals.NN_BUILTINS.__name__ == "torch._C._nn"  # Saved students hold this name.


def test_a_mode_sees_packing_as_these_functions():
    with Calls() as calls:
        rnn.pad_packed_sequence(rnn.pack_padded_sequence(torch.ones(3, 2, 1), [3, 2]))
    assert internals.pack_padded_sequence in calls.seen and internals.pad_packed_sequence in calls.seen


def test_a_shape_as_a_tensor_follows_the_input_in_a_trace():
    traced = torch.jit.trace(lambda x: internals.shape_as_tensor(x), torch.ones(2, 3))
    assert traced(torch.ones(4, 5)).tolist() == [4, 5]


def test_operators_are_known_and_named():
    packet, overload = torch.ops.aten.add, torch.ops.aten.add.Tensor
    assert [internals.is_operator(item) for item in (packet, overload, torch.add)] == [True, True, False]
    assert [internals.is_operator_packet(item) for item in (packet, overload)] == [True, False]
    assert [internals.operator_name(item) for item in (overload, torch.add, "add")] == ["aten::add", None, None]
    for function in (packet, overload, F.relu):
        assert pkgutil.resolve_name(internals.dotted_name(function)) is function


def test_function_modes_can_be_suspended():
    with Calls() as calls, internals.without_function_modes():
        torch.ones(1)
    assert calls.seen == []


def test_cond_is_redirected_even_if_it_was_imported_by_name():
    if torch.__version__ < (2, 14):
        pytest.skip("older releases may lack the hook")
    with internals.redirecting_cond(lambda: lambda *arguments: arguments):
        x = torch.ones(1)
        assert cond_imported_by_name(x > 0, torch.sin, torch.cos, (x,))[1:] == (torch.sin, torch.cos, (x,))


def test_fx_keeps_an_impure_module_and_marks_what_it_erases():
    @internals.impure_module
    class Impure(nn.Identity):
        pass

    graph = fx.Graph()
    x = graph.placeholder("x")
    pure, impure = graph.call_module("pure", (x,)), graph.call_module("impure", (x,))
    graph.output(x)
    fx.GraphModule({"pure": nn.Identity(), "impure": Impure()}, graph).graph.eliminate_dead_code()
    assert internals.is_erased(pure) and not internals.is_erased(impure)


def test_fx_writes_the_targets_of_modules_and_tensors_through_one_function():
    graph = fx.Graph()
    graph.output(graph.call_module("a.b", (graph.get_attr("c"),)))
    with internals.formatting_targets(lambda base, path: f"fetch({base}, {path!r})"):
        source = graph.python_code("self").src
    assert "fetch(self, 'a.b')" in source and "fetch(self, 'c')" in source


def test_make_fx_applies_decompositions():
    graph = internals.make_fx(lambda x: x.square().relu(), {torch.ops.aten.relu.default: torch.abs})(torch.ones(1))
    names = [internals.operator_name(node.target) for node in graph.graph.nodes]
    assert "aten::abs" in names and "aten::relu" not in names


def test_dynamic_sizes_can_be_inspected_and_watched():
    def inspect_sizes(x):
        rows, columns = x.shape
        environment = internals.ShapeEnvironment(rows)
        symbol = internals.symbol_of(columns)
        assert internals.example_value(rows) == 5
        assert internals.as_python_function(internals.expression_of(columns // 2 + 1))({str(symbol): 9}) == 5

        known = len(environment.guards())
        assert internals.statically_known_true(rows + 1 > rows) and not internals.statically_known_true(rows < 9)
        assert len(environment.guards()) == known
        assert internals.guard_or_false(rows < 9)
        assert internals.as_python_function(environment.guards()[-1])({str(internals.symbol_of(rows)): 9}) is False

        count = x.nonzero().shape[0]
        assert internals.example_value(count) is None and not internals.guard_or_false(count > 3)
        internals.assume(count > 3)
        assert internals.statically_known_true(count > 3)

        replaced = {}
        with environment.watching_replacements(replaced.__setitem__):
            int(columns)
        assert replaced == {symbol: 7} and internals.symbol_of(columns) is symbol

        with internals.without_dispatch_modes():
            assert torch.arange(2).tolist() == [0, 1]
        return x

    dynamic = dict.fromkeys((0, 1), torch.export.Dim.AUTO)
    torch.export.export(Function(inspect_sizes), (torch.ones(5, 7),), dynamic_shapes=(dynamic,), strict=False)


class WithAttributes(nn.Module):
    def __init__(self):
        super().__init__()
        self.child, self.weight = nn.ReLU(), nn.Parameter(torch.ones(1))
        self.gain, self.path = 2.0, "/home"

    def forward(self, x):
        return x * self.gain


def test_the_attributes_of_torchscript_can_be_listed_and_changed():
    scripted = torch.jit.script(WithAttributes())
    assert internals.is_scripted(scripted) and not internals.is_scripted(WithAttributes())
    script = internals.CompiledScript(scripted)
    assert 'GetAttr[name="gain"' in script.code() and '"path"' not in script.code()
    assert {"gain", "path", "child", "weight"} & set(script.attribute_names()) == {"gain", "path"}
    script.set("gain", script.get("gain") + 1)
    assert scripted(torch.ones(1)) == 3


def test_tracing_is_noticed():
    answers = [internals.is_jit_tracing()]
    torch.jit.trace(lambda x: answers.append(internals.is_jit_tracing()) or x + 1, torch.ones(1), check_trace=False)
    assert answers == [False, True]


def test_nothing_is_scripted_or_traced_in_a_torch_without_jit(monkeypatch):
    monkeypatch.delattr(torch, "jit")
    assert not internals.is_scripted(nn.ReLU()) and not internals.is_jit_tracing()


def test_the_older_exporter_fails_quietly(capfd):
    with internals.without_older_exporters_log(), pytest.raises(RuntimeError, match="not supported"):
        torch.onnx.export(Function(torch.special.i0e), (torch.ones(1),), io.BytesIO(), dynamo=False)
    assert "graph" not in "".join(capfd.readouterr())
    assert internals.float_tensor_type().with_sizes([2, None]).varyingSizes() == [2, None]


def test_inductor_has_its_entry_points_and_a_cache_folder():
    from torch import _inductor

    assert {"package_path", "inductor_configs"} <= set(inspect.signature(_inductor.aoti_compile_and_package).parameters)
    assert callable(_inductor.aoti_load_package)
    assert Path(internals.inductor_cache_folder()).is_dir()


@pytest.mark.parametrize("output_padding", [None, (1,)])
def test_a_convolution_without_tf32_is_torchs_convolution(output_padding):
    x, weight, bias = torch.randn(2, 4, 9), torch.randn(4, 2, 3), torch.randn(4)
    expected = torch.convolution(x, weight, bias, [2], [1], [3], bool(output_padding), output_padding or [0], 2)
    assert torch.equal(
        internals.convolution_without_tf32(x, weight, bias, ([2], [1], [3], 2), output_padding), expected
    )


def test_recompiling_sets_the_code_fields():
    graph = torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.Tanh()))
    left = {name: value for name, value in vars(graph).items() if name not in internals.CODE_FIELDS}
    vars(graph).clear()
    vars(graph).update(left)
    graph.recompile()
    assert "_code" in vars(graph).keys() - left.keys() <= set(internals.CODE_FIELDS)
