from dataclasses import replace

import onnx
import pytest
import torch
import torch.nn.functional as F
from helpers import Net, OnnxModel, conv, count, images, quantized, small_resnet, snr, unit
from onnx.numpy_helper import to_array
from torch import nn

import fxquant as fq
from fxquant import FixedRange, Kernel, Scheme, Target
from fxquant.formats import IntFormat, Precision
from fxquant.graph.ops import ops
from fxquant.passes import FitTarget, InsertQAT, Normalize, Pipeline
from fxquant.placement import Planner, float_ops, quantizers_of
from fxquant.targets import LITERT, ONNXRUNTIME

INT8, WEIGHTS = Scheme(IntFormat(8, True)), Scheme(IntFormat(8, True), "channel", symmetric=True)
TABLE = {
    **dict.fromkeys(("conv", "linear"), Kernel(INT8, WEIGHTS)),
    "add": Kernel(INT8),
    **dict.fromkeys(("concat", "adaptive_avg_pool", "maximum"), Kernel(INT8, output="same")),
    "sigmoid": Kernel(INT8, output=FixedRange(1 / 256, -128)),
}
PHONE = Target("phone", kernels=TABLE, allows_float=False)


def branching():
    def forward(self, x):
        y = self.a(F.pad(x, (1, 1, 1, 1)))
        joined = torch.cat([y, torch.maximum(self.b(y), self.c(y)), self.d(y).sigmoid()], 1)
        return self.head(F.adaptive_avg_pool2d(joined, 1).flatten(1)).sigmoid()

    return Net(forward, a=unit(), b=conv(4), c=conv(4), d=conv(4), head=nn.Linear(12, 5))


def test_shared_and_fixed_ranges_and_quantized_outputs_reach_the_file(tmp_path):
    model, x = branching(), images(16)
    student = quantized(model, target=PHONE)
    graph = onnx.load(path := fq.export_onnx(student, x, tmp_path / "model.onnx")).graph
    stored, made = {t.name: to_array(t).tolist() for t in graph.initializer}, {n.output[0]: n for n in graph.node}

    def grids(node):
        (after,) = (other for other in graph.node if node.output[0] in other.input)
        sides = [*(made[name] for name in node.input), after]
        assert [side.op_type for side in sides] == ["DequantizeLinear"] * len(node.input) + ["QuantizeLinear"]
        return [tuple(stored[name] for name in side.input[1:]) for side in sides]

    sharing = [
        node
        for node in graph.node
        if node.op_type in ("Concat", "Max", "GlobalAveragePool")
        and node.input[0] in made
        and made[node.input[0]].op_type == "DequantizeLinear"
    ]
    assert len(sharing) == 3 and len({grid for node in sharing for grid in grids(node)}) == 1
    assert [grids(node)[1] for node in graph.node if node.op_type == "Sigmoid"] == [(1 / 256, -128)] * 2
    assert made[graph.output[0].name].op_type == "DequantizeLinear" and snr(model, OnnxModel(path), x) > 35
    assert not float_ops(ops(student)) and not fq.report(model, student, x).left_float
    assert torch.equal(fq.load(model, x, fq.save(student, tmp_path / "student"))(x), student(x))


def test_a_shared_range_covers_all_its_tensors():
    model = Net(lambda self, x: torch.cat([self.a(x), self.b(x)], 1), a=unit(), b=conv())
    model.b.bias.data -= 20
    student = quantized(model, target=PHONE)
    assert count(student, fq.nn.ActivationQuantizer) == 2 and snr(model, student, images()) > 35


def test_an_output_kernel_quantizes_the_results_of_float_ops():
    model = nn.Sequential(conv(), nn.GELU()).eval()
    for table, most in ((TABLE, 10_000), (TABLE | {"output": Kernel(Scheme(IntFormat(4, True)))}, 16)):
        assert most / 100 < len(quantized(model, target=Target("t", kernels=table))(images(16)).unique()) <= most


def test_a_kernel_fuses_the_activations_that_it_lists():
    def quantizers(**options):
        table = {"conv": Kernel(INT8, WEIGHTS, **options), "hardswish": Kernel(INT8), "relu6": Kernel(INT8)}
        model = nn.Sequential(unit(act=nn.Hardswish), unit(4, act=nn.ReLU6)).eval()
        return count(quantized(model, target=Target("t", kernels=table, allows_float=False)), fq.nn.ActivationQuantizer)

    assert [quantizers(fuses=()), quantizers(), quantizers(fuses={"relu6", "hardswish"})] == [5, 4, 3]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Sequential(unit(act=nn.GELU), conv(4)), {}, "`0.2`: the table has no kernel for 'gelu'"),
        (Net(lambda self, x: self.a(x).sort(1)[0], a=conv()), {}, "what `sort` gives"),
        (Net(lambda self, x: self.b(self.a(x).flatten(2))[0], a=conv(), b=nn.GRU(64, 2)), {}, "no kernel for 'GRU'"),
        (unit(), {"precision": Precision(WEIGHTS, IntFormat(4, False))}, "cannot run"),
        (nn.Sequential(conv(), conv(4)), {"overrides": {"1": "float"}}, "`1`: it is not a quantized layer"),
        (Net(lambda self, x: self.a(x if x.sum() > 0 else -x), a=conv()), {}, "runs its own Python"),
        (nn.Sequential(nn.ConvTranspose2d(3, 3, 2)), {}, "For a conv_transpose it has no kernel"),
        (unit(), {"precision": "w8a16"}, "cannot run `0` with w8a16"),
        (unit(), {"precision": Precision(WEIGHTS, IntFormat(8, False))}, "inputs of uint8 per tensor"),
        (unit(), {"precision": Precision(replace(WEIGHTS, symmetric=False), INT8)}, "int8 per channel, symmetric"),
    ],
)
def test_what_a_target_cannot_do_is_named(model, options, message):
    with pytest.raises(fq.ConfigError, match=message):
        quantized(model.eval(), target=PHONE, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Target("t", integer_ops={"addd"}), "'add'"),
        (lambda: Target("t", kernels={"cat": Kernel(INT8)}), "write 'concat'"),
        (lambda: Target("t", kernels={nn.Conv2d: Kernel(INT8)}), "write 'conv'"),
        (lambda: Target("t", kernels={"add": INT8}), "must be a Kernel"),
        (lambda: Target("t", kernels={"add": Kernel(INT8, WEIGHTS)}), "has no weights"),
        (lambda: Kernel(INT8, fuses={"rleu"}), "'relu'"),
        (lambda: Kernel(INT8, output="shared"), "output must be"),
        (lambda: Kernel(INT8, output=FixedRange(1, 200)), "zero point that int8 holds"),
        (lambda: Kernel(replace(INT8, dynamic=True)), "needs output='float'"),
    ],
)
def test_a_malformed_table_is_named(make, message):
    with pytest.raises(fq.ConfigError, match=message):
        make()


def test_a_name_gives_the_widths_and_the_table_the_rest():
    layer = quantized(small_resnet(), target=PHONE, precision="w4a6").get_submodule("1.a.0")
    assert layer.precision == Precision(replace(WEIGHTS, format=IntFormat(4, True)), Scheme(IntFormat(6, True)))


def test_keywords_edit_a_table():
    kinds = ("add", "mul", "concat", "avg_pool", "adaptive_avg_pool", "mean", "sigmoid", "leaky_relu")
    fixed = tuple(each for each in ONNXRUNTIME.kernels["linear"] if not (each.inputs and each.inputs.dynamic))
    assert Target("t", (), True, kinds, 128).kernels == ONNXRUNTIME.kernels | {"linear": fixed}
    codes = quantized(unit(), target=replace(ONNXRUNTIME, pair_limit=None)).get_submodule("0").integers(None).codes
    assert (codes[:, :-1:2] + codes[:, 1::2]).abs().max() > 128


def test_a_new_target_evens_out_float_tensors_by_default():
    model = nn.Sequential(unit(3, 8, nn.Hardswish), conv(8, 8, groups=8)).eval()
    targets = (Target("t"), Target("t", scales_channels_freely=False))
    assert [count(quantized(model, target=target), fq.nn.ChannelScale) for target in targets] == [1, 0]


def test_one_weight_scale_for_a_layer_is_equalized_for():
    model, uneven = nn.Sequential(unit(3, 8), conv(8, 8, groups=8)).eval(), torch.logspace(0, 1.5, 8)
    with torch.no_grad():  # a large bias keeps the activations even, while the weights are not
        model[0][0].weight /= uneven[:, None, None, None]
        model[0][1].bias += 3
        model[1].weight *= uneven[:, None, None, None]
    precision = Precision(Scheme(IntFormat(5, True), symmetric=True), IntFormat(16, False))
    layer = quantized(model, overrides={"*": precision}, solver="nearest", min_snr_db=None).get_submodule("1")
    assert layer.integers(None).codes.abs().amax(1).min() >= 8


def test_a_file_for_a_target_without_a_pair_limit_is_written_with_a_warning(tmp_path):
    model, x = nn.Sequential(conv(8, 8), conv(8, 8)).eval(), torch.rand(16, 8, 6, 6)
    model[0].weight.data.fill_(0.1)
    with pytest.warns(UserWarning, match="pair_limit=128"):
        path = fq.export_onnx(fq.quantize(model, x, x, "w8a8", PHONE), x, tmp_path / "model.onnx")
    assert snr(model, OnnxModel(path, optimize=False), x) > 30


def test_a_table_decides_the_types_and_a_fixed_output_and_takes_plain_numbers():
    wide = Scheme(IntFormat(16, True))
    table = {"conv": Kernel(wide, WEIGHTS), "mul": Kernel(wide), "output": Kernel(wide, output=FixedRange(0.25))}
    model, target = Net(lambda self, x: self.a(x) * 8, a=conv()), Target("t", kernels=table, allows_float=False)
    with pytest.raises(fq.ConfigError, match="inputs of int16"):
        quantized(model, target=target)
    steps = quantized(model, target=target, precision="w8a16")(x := images()) * 4
    assert torch.equal(steps, steps.round()) and (steps - 4 * model(x)).abs().max() < 2


def test_signed_activations_pass_a_pool_in_one_dimension(tmp_path):
    model = nn.Sequential(nn.Conv1d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(8, 4)).eval()
    student = fq.quantize(model, x := torch.randn(64, 3, 12), x, Precision(WEIGHTS, INT8))
    assert snr(model, OnnxModel(fq.export_onnx(student, x, tmp_path / "model.onnx")), x) > 30


def test_the_parts_of_a_split_keep_its_range(tmp_path):
    def forward(self, x):
        left, right = self.a(x).chunk(2, 1)
        return self.b(left) + self.c(right.split([1, 3], 1)[1])

    model, x = Net(forward, a=unit(3, 8), b=conv(4), c=conv(3)), images(16)
    student = quantized(model, target=replace(PHONE, pair_limit=128))
    assert count(student, fq.nn.ActivationQuantizer) == 5 and not float_ops(ops(student))
    assert snr(student, OnnxModel(fq.export_onnx(student, x, tmp_path / "model.onnx")), x) > 50


def test_what_why_not_declines_stays_float_and_is_reported_after_loading(tmp_path):
    def why_not(op):
        return "only images" if op.kind == "add" and len(op.shape) != 4 else None

    model, x = Net(lambda self, x: (y := self.a(x).flatten(1)) + y, a=conv()), images(16)
    student = quantized(model, target=replace(PHONE, allows_float=True, why_not=why_not))
    assert ("add", "only images") in fq.report(model, fq.load(model, x, fq.save(student, tmp_path / "s")), x).left_float
    with pytest.raises(fq.ConfigError, match="`add`: only images"):
        quantized(model, target=replace(PHONE, why_not=why_not))


@pytest.mark.parametrize(("target", "lowest"), [(PHONE, -128), ("litert", -127)])
def test_narrow_weights_never_take_the_lowest_code(target, lowest):
    layer = quantized(unit(), target=target).get_submodule("0")
    layer.weight_quantizer.wts_scales.data.fill_(0.5)  # as training might
    assert layer.integers(None).codes.min() == lowest


def test_without_float_ops_channels_are_evened_out_through_a_transpose():
    model = Net(lambda self, x: self.b(self.a(x).permute(0, 2, 3, 1)), a=conv(3, 8), b=nn.Linear(8, 4))
    uneven = torch.logspace(0, 2, 8)
    model.a.weight.data *= uneven[:, None, None, None]
    model.b.weight.data /= uneven
    assert snr(model, quantized(model, target=PHONE, min_snr_db=None), images(16)) > 30


def test_a_target_with_nothing_wider_says_so():
    model, x = nn.Sequential(nn.Linear(4, 4, bias=False)), torch.randn(256, 4)
    x[::16] *= 100
    with pytest.raises(fq.AccuracyError, match="'phone' runs nothing wider"):
        fq.quantize(model, x, x, target=PHONE)


@pytest.mark.parametrize("squash", [nn.Sigmoid, nn.Tanh])
def test_no_range_is_spent_where_a_last_activation_is_flat(squash):
    model = nn.Sequential(conv(), squash()).eval()
    model[0].weight.data *= 60
    student = quantized(model, target="litert", min_snr_db=None)
    assert quantizers_of(next(op for op in ops(student) if op.kind == "quant_layer"))[1].ends()[1] < 7.1


def test_only_a_silu_with_uneven_channels_keeps_its_gain_if_speed_is_worth_some_noise(tmp_path):
    model = nn.Sequential(unit(3, 8, nn.SiLU), unit(8, 8, nn.SiLU), conv(8)).eval()
    model[0][1].weight.data[0] *= 100
    model[1][0].weight.data[:, 0] /= 100
    student, whole = (quantized(model, target=each) for each in (LITERT, replace(LITERT, noise_for_speed=0)))
    assert [name for name, each in student.named_modules() if isinstance(each, fq.nn.ChannelGain)] == ["0.2.gate"]
    assert count(whole, fq.nn.ChannelGain) == 2 and snr(model, student, x := images(16)) > snr(model, whole, x) - 2
    assert torch.equal(fq.load(model, x, fq.save(student, tmp_path / "student"))(x), student(x))


def test_planning_leaves_the_graph_alone():
    graph = Pipeline(Normalize(), InsertQAT(), FitTarget(PHONE))(fq.capture(branching(), images()))
    before = str(graph.graph)
    assert len(Planner(graph, PHONE).place().kernels) == 5 + 5 and str(graph.graph) == before


def test_a_layer_sees_a_write_that_came_after_another_layer_read_the_tensor():
    def forward(self, x):
        before = self.b(y := self.a(x))
        y[:, :2].mul_(0.25)
        return before + self.c(y)

    model = Net(forward, a=conv(), b=conv(4), c=conv(4))
    assert snr(model, quantized(model, min_snr_db=None), images(16)) > 30
