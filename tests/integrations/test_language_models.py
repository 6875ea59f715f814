"""`generate`, the KV cache in a file, tied embeddings, and the decompositions that make transformers fast."""

import contextlib
import copy
import gc
import pickle
import weakref

import onnx
import pytest
import torch
import transformers
from helpers import Net, Pair, count, exported, needs_blocks, snr
from text_models import bert, gemma, gpt2, llama, token_batches
from torch import nn

import fxquant as fq
from fxquant.export.onnx import writing
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.comparing import Noise
from fxquant.running.sweep import Stream

pytestmark = pytest.mark.slow

GREEDY = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def decibels(expected, actual):
    return Noise().add(expected, actual).decibels


@pytest.mark.parametrize(("make", "precision"), [(llama, "w4g16"), (gpt2, "w8a8"), (gemma, "w8g16")])
def test_a_student_generates_with_its_own_numbers(make, precision, tmp_path):
    model, data, prompt = make(), token_batches(use_cache=False), torch.randint(1, 300, (2, 4))
    student = fq.load(model, data[0], fq.save(fq.quantize(model, data[0], data, precision), tmp_path / "student"))
    student = pickle.loads(pickle.dumps(copy.deepcopy(student)))
    made = student.generate(prompt, **GREEDY, eos_token_id=None)
    with torch.no_grad():
        whole, exact = (each(made.sequences[:, :-1], use_cache=False).logits[:, 3:] for each in (student, model))
    assert decibels(whole, torch.stack(made.logits, 1)) > decibels(exact, whole) + 10
    assert student.config.vocab_size == 300
    student.train()(input_ids=prompt, labels=prompt).loss.backward()
    assert student.eval().lm_head.weight.grad.any()
    first = student(prompt[:, :1], attention_mask=torch.ones(2, 1), return_dict=True)  # not as it was traced
    assert decibels(student(prompt, use_cache=False).logits[:, :1], first.logits) > 40


def test_generate_refuses_layers_that_it_cannot_put_back():
    class Talker(Net):
        def generate(self, x):
            return self(x)

    model = Talker(lambda self, x: x @ self.table.weight.T @ self.table.weight, table=nn.Linear(16, 16))
    student = fq.quantize(model, x := torch.randn(32, 16), [x])
    with pytest.raises(fq.ModelError, match="generate"):
        student.generate(x)


@pytest.mark.parametrize(
    ("make", "precision"), [pytest.param(llama, "w4g16", marks=needs_blocks), (gpt2, "w8a8"), (gemma, "w8a8-dynamic")]
)
def test_one_file_serves_the_prompt_and_later_tokens(make, precision, tmp_path):
    model, data = make(), token_batches()
    student = fq.quantize(model, data[0], data, precision)
    file = exported(student, data[0], tmp_path, kv_cache=True)
    inputs, outputs = (
        [port.name for port in ports] for ports in (file.session.get_inputs(), file.session.get_outputs())
    )
    assert inputs[:5] == [
        "input_ids",
        "attention_mask",
        "position_ids",
        "past_key_values.0.key",
        "past_key_values.0.value",
    ]
    assert outputs[:3] == ["logits", "present.0.key", "present.0.value"]
    ids, mask = torch.randint(300, (3, 10)), (torch.arange(10) >= torch.tensor([[0], [3], [1]])).long()
    positions, steps = (mask.cumsum(1) - 1).clamp(min=0), []
    past = [torch.zeros(3, port.shape[1], 0, port.shape[3]) for port in file.session.get_inputs()[3:]]
    for start, end in [(0, 5), (5, 6), (6, 10)]:
        logits, *past = file(ids[:, start:end], mask[:, :end], positions[:, start:end], past)
        steps.append(logits)
    with torch.no_grad():
        own, exact = (
            each(ids, attention_mask=mask, position_ids=positions).logits[mask > 0] for each in (student, model)
        )
    assert decibels(exact, torch.cat(steps, 1)[mask > 0]) > decibels(exact, own) - 3 > 10
    with pytest.raises(Exception, match="guard_against_unsupported_size"):
        file(ids[:, :1], mask, positions[:, :1], past)
    with_gap = torch.tensor([[1, 1, 0] + [1] * 8] * 3)
    with pytest.raises(Exception, match="guard_against") if make is gemma else contextlib.nullcontext():
        file(ids[:, :1], with_gap, positions[:, :1], past)  # A sliding window would count the gap as text.


@needs_blocks
def test_a_decoder_exports_without_a_mask_or_a_cache(tmp_path):
    student = fq.quantize(model := gpt2(), example := token_batches(use_cache=False)[0], None, "w8g16")
    file = exported(student, example, tmp_path, free_dims={"input_ids": {1: "length"}})
    x = torch.randint(300, (3, 20))
    assert decibels(model(x).logits, file(x)[0]) > 25


def test_a_float_model_exports_with_a_cache_too(tmp_path):
    file = exported(fq.capture(llama(), example := token_batches()[0]), example, tmp_path, kv_cache=True)
    assert not any(node.domain for node in onnx.load(tmp_path / "model.onnx").graph.node) and file.kernels()["Softmax"]


def test_a_cache_is_for_causal_models(tmp_path):
    student = fq.quantize(bert(), (data := token_batches())[0], None, "w8a8-dynamic")
    with pytest.raises(fq.ConfigError, match="causal language model"):
        fq.export_onnx(student, data[0], tmp_path / "model.onnx", kv_cache=True)


@pytest.mark.parametrize("precision", ["w8a8", "w8a8-dynamic", pytest.param("w4g16", marks=needs_blocks)])
def test_a_tied_table_is_stored_once(precision, tmp_path):
    words, head = nn.Embedding(900, 32), nn.Linear(32, 900, bias=False)
    words.weight = head.weight
    uneven = torch.logspace(0, 1, 32)
    model = Net(
        lambda self, x: self.head(self.mix(self.words(x) * 9) * uneven), words=words, mix=nn.Linear(32, 32), head=head
    )
    student = fq.quantize(model, (x := torch.randint(900, (64, 6)))[:2], [x], precision)
    assert snr(model, exported(student, x[:2], tmp_path), x) > 30
    stored = onnx.load(tmp_path / "model.onnx").graph.initializer
    assert sum(len(each.raw_data) >= 900 * 16 for each in stored) == 1
    assert fq.report(model, student, [x]).model_bytes < 1.6 * 900 * 32
    student.train()(x).sum().backward()
    assert student.words.weight is student.head.weight and student.words.weight.grad.any()


@pytest.mark.parametrize("norm", [nn.LayerNorm(32), nn.RMSNorm(32)])
def test_smoothing_goes_into_the_norm_and_siblings_join(norm, tmp_path):
    nn.init.uniform_(norm.weight, 0.1, 9)
    layers = {name: nn.Linear(32, width) for name, width in {"q": 32, "k": 8, "v": 8}.items()}
    model = Net(lambda self, x: (self.q(y := self.norm(x)), self.k(y).tanh(), self.v(y)), norm=norm, **layers)
    student = fq.quantize(model, (x := torch.randn(64, 5, 32))[:2], [x])
    file = exported(student, x[:2], tmp_path)
    assert count(student, fq.nn.ChannelScale) == 1 and snr(student, file, x) > 50
    assert (file.kernels()["MatMulIntegerToFloat"], file.kernels()["Mul"]) == (1, 0)


@pytest.mark.parametrize("mask", ["none", "causal", "bool", "float", "grouped"])
def test_attention_has_a_fast_form(mask, tmp_path):
    def forward(self, x, keep):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 4)).permute(2, 0, 3, 1, 4)
        masks = {"bool": keep[:, None], "float": (keep * x[..., :1].mT).masked_fill(~keep, -torch.inf)[:, None]}
        k, v = (k[:, :2], v[:, :2]) if mask == "grouped" else (k, v)
        options = {"is_causal": mask == "causal", "enable_gqa": mask == "grouped"}
        return nn.functional.scaled_dot_product_attention(q, k, v, masks.get(mask), **options)

    def inputs(batch, length):
        return torch.randn(batch, length, 16) * 3, torch.rand(batch, length, length) > 0.6

    student = fq.quantize(Pair(forward, qkv=nn.Linear(16, 48)), inputs(2, 5), [inputs(16, 5)], min_snr_db=None)
    file = exported(student, inputs(2, 5), tmp_path, free_dims={"x": {1: "n"}, "y": {1: "n", 2: "n"}})
    assert file.kernels()["MultiHeadAttention" if mask in ("none", "grouped") else "FusedMatMul"] == 1
    assert not file.kernels()["IsNaN"] and snr(student, file, inputs(9, 3)) > 60


@pytest.mark.parametrize("kind", [torch.bool, torch.float32])
def test_a_query_that_may_see_nothing_gives_zeros_in_any_file(kind, tmp_path):
    def forward(self, x, keep):
        mask = keep if kind is torch.bool else keep.float().log()
        return nn.functional.scaled_dot_product_attention(x, x, x, mask)

    x, keep = torch.randn(2, 5, 8), torch.ones(2, 5, 5, dtype=torch.bool)
    file = exported(fq.capture(model := Pair(forward), (x, keep)), (x, keep), tmp_path)
    keep[0, 1] = False
    torch.testing.assert_close(file(x, keep)[0], model(x, keep))


@pytest.mark.parametrize(("precision", "most"), [("w8a8", 1.1), ("w4a8", 0.65), ("w4a8-dynamic", 0.65)])
def test_a_linear_over_tokens_is_one_kernel_at_its_own_width(precision, most, tmp_path):
    model, x = nn.Sequential(nn.Linear(256, 256)), torch.randn(64, 5, 256)
    student = fq.quantize(model, x[:2], [x], overrides={"0": precision})
    file = exported(student, x[:2], tmp_path)
    assert file.kernels().total() <= 3 and not file.kernels()["Reshape"] and snr(student, file, x) > 80
    assert (tmp_path / "model.onnx").stat().st_size < most * 256 * 256


def test_a_cache_is_not_copied_for_heads_that_share_it(tmp_path):
    student = fq.quantize(llama(), example := token_batches()[0], None, "w8a8-dynamic")
    file, graph = exported(student, example, tmp_path, kv_cache=True), onnx.load(tmp_path / "model.onnx").graph
    readers = {node.op_type for node in graph.node if {"present.0.key", "present.0.value"} & {*node.input}}
    assert readers == {"FusedMatMul", "MatMul"} and file.kernels()["SimplifiedLayerNormalization"] == 3


def chain(is_opaque):
    """Python adds each block's result to the stream."""

    def forward(self, x):
        for block in self.blocks if not is_opaque or x.sum() > -1e9 else ():
            x = x + block(x)
        return x

    torch.manual_seed(1)
    blocks = (nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16)) for _ in range(6))
    return Net(forward, blocks=nn.ModuleList(blocks))


def test_errors_carry_below_an_opaque_root_as_in_one_graph():
    x = torch.randn(8000, 16)
    options = {"overrides": {"blocks.0": "w2a8", "blocks.[1-5]": "w8a8"}, "min_snr_db": None}
    opaque, whole = (fq.quantize(chain(kind), x[:4], x[:7000], **options) for kind in (True, False))
    apart = fq.quantize(chain(False), x[:4], x[:7000], solver="gptq", **options)
    figures = [snr(chain(False), student, x[7000:]) for student in (opaque, whole, apart)]
    assert opaque.is_opaque and figures[0] > figures[1] - 0.3 > figures[2]


def test_a_student_takes_no_memory_for_master_weights_until_they_change():
    model, x = nn.Sequential(nn.Linear(256, 256)), torch.randn(64, 256)
    student, before = fq.quantize(model, x, [x]), model[0].weight.detach().clone()
    layer = student.get_submodule("0")
    assert torch._C._data_address(layer.weight) == torch._C._data_address(model[0].weight)
    layer.weight.data += 1
    other = fq.quantize(model, x, None, "w8g32")
    assert torch.equal(model[0].weight, before)
    model[0].weight.data.zero_()
    assert torch.equal(other.get_submodule("0").weight, before)
    as_array = model[0].weight.detach().numpy()
    student = fq.quantize(model, x, None, "w8g32")
    as_array += 1
    assert not student.get_submodule("0").weight.any() and model[0].weight.all()


def test_a_large_layer_rounded_in_parts_gives_the_same(monkeypatch):
    model, x = nn.Sequential(nn.Linear(64, 50)), torch.randn(64, 64)
    student = fq.quantize(model, x, [x], overrides={"0": "w4g16"})
    whole = student(x)
    monkeypatch.setattr(fq.nn.weights, "_MOST_AT_ONCE", 1000)
    with torch.no_grad():
        assert torch.equal(student(x), whole) and torch.equal(student(x), whole)


def test_a_run_leaves_no_values_to_the_garbage_collector():
    graph = fq.capture(nn.Linear(4, 4), x := torch.randn(2, 4))
    gc.disable()
    try:
        result = weakref.ref(analysis.run(graph, Call((x,))))
        assert result() is None
    finally:
        gc.enable()


def test_a_student_is_used_as_its_model_is():
    student = fq.quantize(llama(), token_batches()[0], None, "w8a8-dynamic")
    student.generation_config = transformers.GenerationConfig(max_new_tokens=2, min_new_tokens=2)
    assert student.generate(torch.ones(1, 3).long().to(student.device)).shape == (1, 5) and student.dtype == torch.float


def test_a_module_that_fills_the_cache_it_is_handed_keeps_its_caller_python():
    class Filler(nn.Module):
        def forward(self, x, cache):
            cache["last"] = x
            return x if x.sum() > -1e9 else -x

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix, self.filler = nn.Linear(4, 4), Filler()

        def forward(self, x, cache):
            return self.filler(self.mix(x), cache)

    model = Net(lambda self, x: (self.block(x, cache := {"last": None}), cache), block=Block())
    graph = fq.capture(model, x := torch.randn(2, 4))
    torch.testing.assert_close(graph(x), model(x))


def test_an_error_that_is_caught_prints_nothing(capsys):
    graph = fq.capture(Pair(lambda self, x, y: x + y), (torch.ones(2, 3), torch.ones(2, 3)))
    with pytest.raises(RuntimeError, match="must match"):
        graph(torch.ones(2, 3), torch.ones(2, 4))
    assert not capsys.readouterr().err


def test_the_older_exporter_keeps_an_input_that_is_not_read(tmp_path, monkeypatch):
    def refuse(*_):
        raise fq.ExportError("refused")

    monkeypatch.setattr(writing, "_exported_model", refuse)
    model, inputs = Pair(lambda self, x, y: self.part(y), part=nn.Linear(4, 4)), (torch.ones(2, 3), torch.randn(2, 4))
    file = exported(fq.capture(model, inputs), inputs, tmp_path)
    assert snr(model, file, (torch.ones(5, 3), torch.randn(5, 4))) > 100


def test_short_rows_are_joined_so_that_late_positions_hold():
    config = transformers.GPT2Config(vocab_size=200, n_positions=288, n_embd=32, n_layer=1, n_head=2, use_cache=False)
    model, text = transformers.GPT2LMHeadModel(config).eval(), torch.randint(200, (2, 288))
    model.transformer.wpe.weight.data[64:, :4] += 0.3  # The early positions leave these channels quiet.
    model.lm_head.weight.data *= 3
    mask = (torch.arange(16) < torch.tensor([[16], [11]])).long()
    data = [{"input_ids": torch.randint(200, (2, 16)), "attention_mask": mask} for _ in range(16)]
    inputs = {"input_ids": text, "attention_mask": torch.ones_like(text)}
    exact, found = (each(**inputs).logits for each in (model, fq.quantize(model, data[0], data, min_snr_db=None)))
    early, late = (Noise().add(exact[:, part], found[:, part]).decibels for part in (slice(16), slice(-16, None)))
    assert late > early - 3 > 20


@pytest.mark.parametrize(
    ("make", "precision", "solver", "batches"),
    [(llama, "w4g16", None, [5]), (llama, "w4a8", "gptq", [8]), (gpt2, "w4g16", None, [7])],
)
def test_a_solver_runs_only_the_sides_and_the_long_rows_that_it_needs(make, precision, solver, batches, monkeypatch):
    asked, peek = {}, Stream.peek

    def noting(stream, position, wanted):
        asked[stream] = len(wanted)
        return peek(stream, position, wanted)

    monkeypatch.setattr(Stream, "peek", noting)
    data = token_batches(use_cache=False)
    fq.quantize(make(), data[0], data, precision, solver=solver, min_snr_db=None)
    assert list(asked.values()) == batches
