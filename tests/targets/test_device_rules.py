"""Each shared decomposition removes its op and keeps the float numbers, at the example's sizes and at others."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import Net
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fxquant as fq
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.fixed import fixed_by_sizes
from fxquant.graph.ops import ops
from fxquant.graph.trees import tensors_in
from fxquant.passes import FitTarget, InsertQAT, Normalize
from fxquant.targets import INTEGER_RULES, LITERT
from fxquant.targets.device_rules import DEVICE_RULES, RULES_WITHOUT_FLOAT
from fxquant.workflow import teacher_of

WITH_FLOAT = replace(LITERT, rules=DEVICE_RULES)
WITHOUT_FLOAT = replace(LITERT, rules=(*RULES_WITHOUT_FLOAT, *INTEGER_RULES))
LOWEST = torch.finfo(torch.float32).min


def decomposed(model, example, target=WITHOUT_FLOAT, **options):
    graph = fq.capture(model.eval(), example)
    assert not graph.is_opaque
    for step in (Normalize(), InsertQAT(**options), FitTarget(target)):
        graph = step.apply(graph)
    return graph


def varying_ops(graph):
    found = ops(graph)
    fixed = fixed_by_sizes(found)
    return [op for op in found if op.node not in fixed]


def kinds(graph):
    return {op.kind for op in varying_ops(graph)}


def assert_same(model, graph, *inputs):
    for x in inputs:
        torch.testing.assert_close(tensors_in(graph(x)), tensors_in(model(x)), atol=2e-5, rtol=1e-4)


def after_linear(function, **children):
    torch.manual_seed(0)
    return Net(lambda self, x: function(self, self.first(x)), first=nn.Linear(4, 8), **children)


def sequences(batch=2, length=5):
    return torch.randn(batch, length, 4)


def tokens(batch=3, length=5):
    """Zeros pad each row but the first, on the right."""
    lengths = torch.randint(1, length, (batch, 1)).index_fill(0, torch.tensor(0), length)
    return torch.randint(1, 9, (batch, length)) * (torch.arange(length) < lengths)


# Attention


def causal(length):
    return torch.full((length, length), -math.inf).triu(1)


def distances(length):
    return -(torch.arange(length) - torch.arange(length)[:, None]).abs().float()


def is_token(ids):
    return (ids != 0)[:, None, None]


def additive(ids, fill):
    return torch.zeros_like(is_token(ids), dtype=torch.float32).masked_fill(~is_token(ids), fill)


def written_in_place(length):
    mask = torch.zeros(length, length)
    mask[:2, 2:] = -100.0
    return mask


FUSED = {
    "no mask": lambda ids: {},
    "scale": lambda ids: {"scale": 0.3},
    "causal": lambda ids: {"is_causal": True},
    "boolean": lambda ids: {"attn_mask": is_token(ids)},
    "rows without a key": lambda ids: {"attn_mask": is_token(ids) & is_token(ids).transpose(2, 3)},
    "fixed rows without a key": lambda ids: {"attn_mask": torch.ones(ids.size(1), ids.size(1)).tril(-1).bool()},
    "additive": lambda ids: {"attn_mask": additive(ids, -math.inf)},
    "finite rows without a key": lambda ids: {"attn_mask": additive(ids, LOWEST).transpose(2, 3) + causal(1)},
    "bias": lambda ids: {"attn_mask": distances(ids.size(1))},
    "causal bias": lambda ids: {"attn_mask": distances(ids.size(1)) + causal(ids.size(1))},
    "reshaped sum": lambda ids: {"attn_mask": (distances(ids.size(1)) + additive(ids, -1e9))[:, 0].unsqueeze(1)},
}
WRITTEN = {
    "filled": lambda logits, ids: logits.masked_fill(~is_token(ids), -math.inf),
    "filled, then scaled": lambda logits, ids: logits.masked_fill(~is_token(ids), -1e20) / 8,
    "chosen": lambda logits, ids: torch.where(is_token(ids), logits, torch.full((), LOWEST)),
    "product": lambda logits, ids: logits + (1.0 - is_token(ids).float()) * -10000.0,
    "two masks": lambda logits, ids: logits + causal(ids.size(1)) + additive(ids, LOWEST),
    "windows": lambda logits, ids: (logits + written_in_place(ids.size(1))).flatten(0, 1).unflatten(0, (-1, 2)),
}


def attender(attend, key_heads=2):
    def run(self, ids):
        q, k, v = self.qkv(self.table(ids)).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4).unbind()
        return attend(q, k[:, :key_heads], v[:, :key_heads], ids)

    torch.manual_seed(0)
    return Net(run, table=nn.Embedding(9, 8), qkv=nn.Linear(8, 24))


def assert_fits_integer_ranges(graph, x):
    """No tensor that gets a quantizer holds -inf, and a softmax reads nothing like it."""
    values = {}
    analysis.run(graph, Call((x,)), values.__setitem__)
    for op in varying_ops(graph):
        if op.is_float:
            lowest = min(values[node].min() for node in (op.node, *op.node.all_input_nodes) if op.at(node).is_float)
            assert lowest > (-200 if op.kind == "softmax" else -1e4), op


@pytest.mark.parametrize("name", FUSED)
def test_fused_attention_keeps_its_numbers_with_any_mask(name):
    model = attender(lambda q, k, v, ids: F.scaled_dot_product_attention(q, k, v, **FUSED[name](ids)))
    x = tokens()
    for target in (WITH_FLOAT, WITHOUT_FLOAT):
        graph = decomposed(model, x, target)
        assert "scaled_dot_product_attention" not in kinds(graph)
        assert_same(model, graph, x, tokens(2, 7))
    assert_fits_integer_ranges(graph, x)


@pytest.mark.parametrize("name", WRITTEN)
def test_attention_that_is_written_out_loses_its_huge_values(name):
    model = attender(lambda q, k, v, ids: WRITTEN[name](q @ k.transpose(2, 3), ids).softmax(-1) @ v)
    graph = decomposed(model, x := tokens())
    assert_same(model, graph, x, tokens(2, 7))
    assert_fits_integer_ranges(graph, x)


def test_grouped_queries_share_their_keys():
    model = attender(lambda q, k, v, ids: F.scaled_dot_product_attention(q, k, v, enable_gqa=True), key_heads=1)
    assert_same(model, decomposed(model, tokens()), tokens(2, 7))


def test_a_large_factor_on_distances_is_no_mask():
    model = attender(lambda q, k, v, ids: (q + k.abs() * -100.0).softmax(-1))
    assert_same(model, decomposed(model, tokens()), tokens())


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_takes_both_of_its_masks(need_weights):
    def run(self, ids):
        x, mask = self.table(ids), distances(5) + causal(5)
        padding = additive(ids, -math.inf)[:, 0, 0]
        return self.attention(x, x, x, padding, need_weights, mask)

    model = Net(run, table=nn.Embedding(9, 8), attention=nn.MultiheadAttention(8, 2, 0.1, batch_first=True))
    graph = decomposed(model, x := tokens())
    assert_same(model, graph, x, tokens(2))
    assert_fits_integer_ranges(graph, x)
    assert not torch.equal(graph.train()(x)[0], graph(x)[0])


def test_a_mask_may_be_an_input():
    class Model(nn.TransformerEncoderLayer):
        def forward(self, x, mask):
            return super().forward(x, mask)

    model, inputs = Model(4, 2, 8, batch_first=True), (sequences(), distances(5) + causal(5))
    graph = decomposed(model, inputs)
    torch.testing.assert_close(graph(*inputs), model(*inputs))
    mask = graph.graph.find_nodes(op="placeholder")[1]
    assert [op.kind for op in ops(graph) if op.is_float and mask in op.node.all_input_nodes] == ["clamp"]


# Products, powers and roots

FORMULAS = {
    "bmm": lambda y: torch.bmm(y, y.transpose(1, 2)),
    "baddbmm": lambda y: (
        torch.baddbmm(y, y @ y.transpose(1, 2), y, beta=0.5, alpha=2)
        + torch.baddbmm(y.new_empty(1), y @ y.transpose(1, 2), y, beta=0)
    ),
    "addmm": lambda y: torch.addmm(y[0, 0], y[0].transpose(0, 1), y[1]),
    "addcmul": lambda y: torch.addcmul(y, y, y.relu(), value=0.5),
    "outer": lambda y: (
        torch.outer(y[0, 0], y[1, 0]) + y[0, 0].dot(y[1, 1]) + (y[0, :, 0] @ y).sum() + (y @ y[0, 0]).sum()
    ),
    "einsum": lambda y: torch.einsum("...ic,...jc", y, y[:1]),
    "rms_norm": lambda y: F.rms_norm(y, (8,), eps=1e-3),
    "pow": lambda y: sum((y.abs() + 1) ** exponent for exponent in (-2, -1, -0.5, 0.5, 1, 1.5, 2, 3, 4)),
    "reciprocal": lambda y: (y.square() + 1).reciprocal(),
    "var": lambda y: y.var(2) + y.var((1, 2), unbiased=False, keepdim=True)[..., 0],
    "std_mean": lambda y: torch.std_mean(y, dim=-1, correction=2),
    "norm": lambda y: y.norm(dim=1) + y.norm(1, 1) + torch.norm(y),
    "linalg_vector_norm": lambda y: torch.linalg.vector_norm(y, dim=(1, 2), keepdim=True),
    "div": lambda y: y / (y.pow(2).mean(-1, keepdim=True) + 1e-3).sqrt(),
    "zeros_like": lambda y: y + torch.zeros_like(y) + torch.full_like(y, 2.0) + torch.ones_like(y, dtype=torch.long),
    "new_ones": lambda y: (
        y + y.new_ones(y.size(1), 1) + y.new_ones(y.size(2)) + y.new_ones(y.shape) + y.new_zeros((1,))
    ),
    "new_tensor": lambda y: y * y.new_tensor([2.0]) + y.new_full((8,), 3),
    "type_as": lambda y: y + torch.arange(y.size(2)).type_as(y).expand_as(y),
    "roll": lambda y: torch.roll(y, (-2, 11), (1, -1)) + y.roll(y.size(1) // 2, 1) + y.roll(8, 2),
    "flip": lambda y: y.flip(1, -1) + torch.flip(y, [0]),
    "getattr": lambda y: y.mT.sum(1)[0] + y[0].T.sum(0) + y[0].t()[0] + y.moveaxis(1, 0).swapdims(1, 2)[:, 0, 0],
    "repeat_interleave": lambda y: (y.repeat_interleave(2, -2), torch.repeat_interleave(y, y.size(0))),
    "unfold": lambda y: (y.unfold(1, 2, 1), y.unfold(-1, 5, 2), F.unfold(y[None], (2, 3), (2, 1), 1, 2)),
    "tril": lambda y: y.tril(-1) + torch.triu(y),
    "max_pool": lambda y: F.max_pool2d(y[None], 2, (1, 2), dilation=2),
    "pad": lambda y: F.pad(y, (0, 1, y.size(1) - 3, 0), value=1.0),
    "setitem": lambda y: assigned(y * 1),
    "glu": lambda y: F.glu(y) + F.softmin(F.tanhshrink(y), 1)[..., :4],
    "logsumexp": lambda y: y.logsumexp(1) + F.cosine_similarity(y, y.relu() + 1) + y.amin(1),
    "lerp": lambda y: torch.lerp(y, y.clamp_min(0.1), y.clamp_max(0.2)) + torch.special.expit(y).negative().absolute(),
    "multiply": lambda y: torch.multiply(y, y).subtract(y, alpha=2).true_divide(3) + torch.rsub(y, 1),
    "min": lambda y: (torch.min(y, y * y), torch.max(y), y.min(), y.min(1).values, *y.max(-1, True), y.min(0)[1]),
    "clamp": lambda y: y.clamp(y[:, :1], y[:, :1] + 0.5),
    "erf": lambda y: y * 0.5 * (1 + torch.erf(y / math.sqrt(2))),
}


def assigned(y):
    y[..., :2] = y[..., 2:4] * 2
    y[:, 1, 3:5] += y[:, 0, :2].sigmoid()
    y[:, -1] = torch.arange(8)
    y[:, 1 : y.size(1) - 1, 6:8] = 0.5
    return y


@pytest.mark.parametrize("kind", FORMULAS)
def test_a_formula_keeps_its_numbers(kind):
    model = after_linear(lambda self, y: FORMULAS[kind](y))
    graph = decomposed(model, x := sequences())
    assert kind not in kinds(graph)
    assert_same(model, graph, x, sequences(3, 6))


def test_an_assignment_that_a_view_could_see_stays():
    def run(self, y):
        view = y[:, 0]
        y[..., :2] = 0.0
        return view * 2

    graph = decomposed(model := after_linear(run), sequences())
    assert "setitem" in kinds(graph)
    assert_same(model, graph, sequences())


AT_ONE_SIZE = {
    "adaptive_avg_pool": lambda y: (F.adaptive_avg_pool2d(y[None], (3, 11)), F.adaptive_avg_pool1d(y, 3)),
    "avg_pool": lambda y: F.avg_pool2d(y[None], 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "resize": lambda y: (
        F.interpolate(y[None], (7, 3), mode="bicubic", align_corners=True),
        F.interpolate(y[None], scale_factor=(0.7, 1.3), mode="bilinear", antialias=True),
        F.interpolate(y, scale_factor=1.3, mode="linear"),
        F.interpolate(y, 3, mode="area"),
    ),
}


@pytest.mark.parametrize("kind", AT_ONE_SIZE)
def test_resampling_by_matrices_keeps_its_numbers_at_the_examples_size(kind):
    model = after_linear(lambda self, y: AT_ONE_SIZE[kind](y))
    graph = decomposed(model, sequences())
    assert kind not in kinds(graph)
    assert_same(model, graph, sequences(3))
    with pytest.raises(fq.GuardError):
        graph(sequences(2, 6))


def test_index_tensors_become_one_and_no_padding_is_infinite():
    def run(self, y):
        picked = y[torch.arange(y.size(0)), y[..., 0].argmax(1) - 2], y[:, torch.tensor([[-1], [0]]), torch.arange(3)]
        return picked, F.max_pool2d(F.pad(y[None], (0, 1, 1, 2), value=-math.inf), 3, 2), F.elu(y, 0.5)

    graph = decomposed(model := after_linear(run), sequences())
    assert_same(model, graph, sequences(3, 6))
    assert all(len(op.node.all_input_nodes) <= 2 for op in ops(graph) if op.kind == "getitem")
    assert [op.option("mode") for op in ops(graph) if op.kind == "pad"] == ["replicate"]


def test_alpha_and_a_stored_rms_norm_become_products():
    norm = nn.RMSNorm(8)
    nn.init.uniform_(norm.weight)
    model = after_linear(lambda self, y: torch.add(y, self.norm(y), alpha=0.2).sub(y.tanh(), alpha=3), norm=norm)
    graph = decomposed(model, sequences())
    assert "RMSNorm" not in kinds(graph) and not any("alpha" in op.node.kwargs for op in ops(graph))
    assert_same(model, graph, sequences(3, 6))


@st.composite
def equations(draw):
    """Up to three operands, over five letters that each have one size."""
    terms = draw(st.lists(st.permutations("abcde").flatmap(prefixes), min_size=1, max_size=3))
    letters = draw(st.permutations(sorted(set("".join(terms)))))
    return terms, "".join(letters[: draw(st.integers(0, len(letters)))])


def prefixes(letters):
    return st.integers(1, len(letters)).map(lambda count: "".join(letters[:count]))


@settings(max_examples=15)
@given(equations())
def test_any_einsum_keeps_its_numbers(equation):
    terms, result = equation
    sizes = {"a": 2, "b": 3, "c": 1, "d": 2, "e": 4}

    def run(self, y):
        shapes = [[sizes[letter] for letter in term] for term in terms]
        operands = [y.flatten()[index:][: math.prod(shape)].view(shape) for index, shape in enumerate(shapes)]
        return torch.einsum(f"{','.join(terms)}->{result}", *operands)

    model = after_linear(run)
    graph = decomposed(model, x := sequences())
    assert "einsum" not in kinds(graph)
    assert_same(model, graph, x)


# Recurrent layers


@settings(max_examples=15)
@given(
    cls=st.sampled_from([nn.LSTM, nn.GRU, nn.RNN]),
    layers=st.integers(1, 2),
    length=st.integers(1, 3),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans(), st.booleans()),
    state=st.sampled_from([None, "zeros", "given"]),
)
def test_an_unrolled_recurrent_layer_keeps_its_numbers(cls, layers, length, flags, state):
    bias, batch_first, bidirectional, is_unusual = flags
    unusual = {nn.LSTM: {"proj_size": 3}, nn.RNN: {"nonlinearity": "relu"}}.get(cls, {}) if is_unusual else {}
    recurrent = cls(8, 4, layers, bias=bias, batch_first=batch_first, bidirectional=bidirectional, **unusual)

    def run(self, y):
        first = y[:, 0, :4].expand(layers * (1 + bidirectional), -1, -1).cumsum(0)
        if state == "zeros":
            first = torch.zeros_like(first)
        if cls is nn.LSTM:
            first = (first[..., : recurrent.proj_size or 4].contiguous(), first)
        return self.recurrent(y if batch_first else y.transpose(0, 1), first if state else None)

    model = after_linear(run, recurrent=recurrent)
    graph = decomposed(model, x := sequences(2, length), WITH_FLOAT)
    assert cls.__name__ not in kinds(graph)
    assert_same(model, graph, x, sequences(3, length))


@pytest.mark.parametrize("cls", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_all_calls_of_a_cell_share_its_two_layers(cls):
    model = Net(lambda self, x: self.cell(x[:, 2], self.cell(x[:, 1], self.cell(x[:, 0]))), cell=cls(4, 6))
    graph = decomposed(model, sequences(), WITH_FLOAT)
    assert sorted({op.name for op in ops(graph) if op.kind == "quant_layer"}) == ["cell.hh", "cell.ih"]
    assert_same(model, graph, sequences(3))


def test_an_unrolled_layer_refuses_another_length():
    graph = decomposed(Net(lambda self, x: self.gru(x)[0], gru=nn.GRU(4, 4, batch_first=True)), sequences(2, 3))
    with pytest.raises(fq.GuardError, match=r"`gru` holds only while axis 1 has the example's size 3"):
        graph(sequences(2, 4))


def test_an_override_reaches_a_recurrent_layer():
    model = after_linear(lambda self, y: self.b(self.a(y)[0])[0], a=nn.GRU(8, 4), b=nn.LSTM(4, 4))
    target = fq.Target("any", rules=DEVICE_RULES)
    graph = decomposed(model, sequences(), target, overrides={"a": "w8a16", nn.LSTM: "float"})
    assert "LSTM" in kinds(graph)
    assert graph.a.hh_l0.precision.input_scheme.bits == 16


def test_a_student_with_masks_and_unrolled_steps_is_saved_and_trained(tmp_path):
    def run(self, y):
        return self.gru(F.scaled_dot_product_attention(y, y, y, is_causal=True))[0]

    model, x = after_linear(run, gru=nn.GRU(8, 4, batch_first=True)), sequences(16, 2)
    student = fq.quantize(model, x[:2], x, target="litert", solver="nearest", min_snr_db=None)
    fq.save(student, tmp_path / "student.safetensors")
    assert torch.equal(fq.load(model, x[:2], tmp_path / "student.safetensors")(x), student(x))

    student.train()(x).square().mean().backward()
    assert student.gru.hh_l0.weight.grad.any()
    torch.optim.SGD(student.parameters(), 0.1).step()
    assert teacher_of(model, student.eval()).graph.gru.hh_l0.weight.equal(model.gru.weight_hh_l0)


def test_a_cell_alone_is_nothing_to_quantize_where_it_is_not_unrolled():
    with pytest.raises(fq.ModelError, match="nothing to quantize"):
        decomposed(nn.GRUCell(4, 4), torch.randn(2, 4), "onnxruntime")


# Constants


def test_a_layer_that_reads_no_input_stays_float():
    def run(self, y):
        return y + self.b(self.a(torch.arange(y.size(1)).float()[:, None]).relu())

    model = after_linear(run, a=nn.Linear(1, 4), b=nn.Linear(4, 8))
    graph = decomposed(model, sequences())
    assert [op.name for op in ops(graph) if op.kind == "quant_layer"] == ["first"]
    assert_same(model, graph, sequences(3, 6))


def test_a_tensor_is_fixed_only_while_all_that_is_written_into_it_is():
    def run(self, y):
        steps, filled = torch.zeros(y.size(1), 8), torch.zeros(y.size(1), 8)
        steps[1:] = 1.0
        filled[0] = y[0, 0]
        return steps.sin() + self.a(filled.cos())

    graph = decomposed(after_linear(run, a=nn.Linear(8, 8)), sequences())
    assert kinds(graph) & {"sin", "cos"} == {"cos"} and graph.a.fx_kind == "quant_layer"


POSITIONS = {
    "range": (lambda y: torch.arange(y.size(1))[:, None] * 0.5, True),
    "filled with a size": (lambda y: y.new_full((1,), y.size(1)), True),
    "running sum": (lambda y: torch.ones(y.size(1), 1).cumsum(0), True),
    "sinusoid": (lambda y: torch.arange(y.size(1))[:, None].sin(), False),
    "mask": (lambda y: (torch.arange(y.size(1))[:, None] > 2).float().expand(y.size(0), -1, -1), False),
}


@pytest.mark.parametrize("name", POSITIONS)
def test_a_constant_that_outgrows_its_range_raises_at_another_size(name):
    positions, grows = POSITIONS[name]
    model, x = after_linear(lambda self, y: y + positions(y)), sequences(16)
    student = fq.quantize(model, x[:1], x, target=WITHOUT_FLOAT, min_snr_db=None)
    assert (student(x) - model(x)).abs().mean() < 0.05
    if grows:
        with pytest.raises(fq.GuardError, match="grow with the size of the input"):
            student(sequences(2, 9))
    else:
        assert (student(longer := x.repeat(1, 2, 1)) - model(longer)).abs().mean() < 0.05
