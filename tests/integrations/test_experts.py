"""Mixtures of experts: their experts are quantized, and each token finds its own in the student and in the file."""

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import fxquant as fq
from fxquant.graph.module import opaque_modules
from fxquant.integrations.transformers.fallback import python_of
from fxquant.nn import QuantLayer

pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.2}


def mixture(name, **options):
    config = getattr(transformers, f"{name}Config")(**SIZES, **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def decibels(expected, found):
    return 10 * (expected.square().sum() / (expected - torch.as_tensor(found)).square().sum()).log10().item()


def branches(path):
    return sum(node.op_type == "If" for node in onnx.load(path).graph.node)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Qwen2Moe", {"num_experts": 3, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}),
        ("GraniteMoe", {"num_local_experts": 3}),
        ("GptOss", {"num_local_experts": 3, "head_dim": 16}),  # Its weights are transposed, and have biases.
    ],
)
def test_fused_experts_become_layers_and_the_router_stays_float(name, options):
    model, ids = mixture(name, **options), torch.randint(300, (2, 6))
    student = fq.quantize(model, {"input_ids": ids, "use_cache": False}, None, "w8g16")
    layers = [path for path, module in student.named_modules() if isinstance(module, QuantLayer)]
    assert sum(".experts." in path for path in layers) == 6
    assert not any(path.endswith(".gate") or "router" in path for path in layers)
    assert decibels(model(ids[:1, :1]).logits, student(ids[:1, :1]).logits) > 25


@pytest.fixture(scope="module")
def mixtral():
    """Only tokens from 290 on reach its last two experts, and the data has none of those."""
    torch.manual_seed(0)
    model, data = mixture("Mixtral", num_local_experts=4), [{"input_ids": torch.randint(300, (16, 8))}]
    router = model.model.layers[0].mlp.gate.weight.data
    model.model.embed_tokens.weight.data[:, 0] = 1.5
    model.model.embed_tokens.weight.data[290:, 0] = -1.5
    model.model.layers[0].self_attn.o_proj.weight.data[0] = 0
    router[:, 0] = torch.tensor([4, 4, -4, -4])
    data[0]["input_ids"] %= 290
    return model, data, fq.quantize(model, data[0], data, min_snr_db=None)


def test_experts_that_the_data_never_reaches_are_calibrated_too(mixtral):
    model, data, student = mixtral
    experts, calls = model.model.layers[0].mlp.experts, []
    with experts.register_forward_pre_hook(lambda _, arguments: calls.append(arguments)):
        model(**data[0])
    x, chosen, weights = calls[0]
    assert chosen.max() == 1
    quantized = python_of(student).model().model.layers[0].mlp.experts
    assert decibels(experts(x, chosen + 2, weights), quantized(x, chosen + 2, weights)) > 33
    report = fq.report(model, student, data)
    assert report.quantized_share > 0.99 and "chooses each token's experts" in str(report.left_float)


def test_a_saved_mixture_generates_as_before(mixtral, tmp_path):
    model, data, student = mixtral
    loaded = fq.load(model, data[0], fq.save(student, tmp_path / "s.safetensors"))
    prompt = torch.tensor([[5, 295, 7]])
    assert torch.equal(*(each.generate(prompt, max_new_tokens=3, do_sample=False) for each in (student, loaded)))


def test_in_the_file_a_token_runs_only_its_own_experts(mixtral, tmp_path):
    _, data, student = mixtral
    fq.export_onnx(student, data[0], tmp_path / "m.onnx", kv_cache=True)
    assert branches(tmp_path / "m.onnx") == 4
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    ids = torch.tensor([[5, 295, 7, 299, 8]])
    past = {f"past_key_values.0.{part}": torch.zeros(1, 2, 0, 16).numpy() for part in ("key", "value")}
    for start, end in [(0, 3), (3, 4), (4, 5)]:
        inputs = {"input_ids": ids[:, start:end], "position_ids": torch.arange(start, end)[None]}
        inputs["attention_mask"] = torch.ones_like(ids[:, :end])
        logits, *present = session.run(None, {name: x.numpy() for name, x in inputs.items()} | past)
        past = dict(zip(past, present, strict=True))
        assert decibels(student(ids).logits[:, start:end], logits) > 35


class ListedExperts(nn.Module):
    """As in transformers 4. With `assigns`, a later expert replaces the result of an earlier one."""

    def __init__(self, assigns=False):
        super().__init__()
        self.assigns = assigns
        self.gate = nn.Linear(16, 4)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, 16)) for _ in range(4))

    def forward(self, x):
        rows = x.view(-1, 16)
        weights, chosen = self.gate(rows).softmax(1).topk(2)
        masks, result = F.one_hot(chosen, 4).permute(2, 1, 0), torch.zeros_like(rows)
        for expert in masks.sum((1, 2)).nonzero():
            slots, tokens = torch.where(masks[expert].squeeze(0))
            y = self.experts[expert](rows[tokens]) * weights[tokens, slots, None]
            if self.assigns:
                result[tokens] = y
            else:
                result.index_add_(0, tokens, y)
        return result.view_as(x)


def test_a_list_of_experts_is_quantized_and_routed_in_the_file(tmp_path):
    model, x = nn.Sequential(ListedExperts()).eval(), torch.randn(4, 9, 16)
    example = x[:2, :2] * 0 + x[0, 0]  # It reaches only two experts.
    student = fq.quantize(model, example, None, "w8a8-dynamic")
    assert sum(isinstance(module, QuantLayer) for module in student.modules()) == 8
    student = fq.load(model, example, fq.save(student, tmp_path / "s.safetensors"))
    fq.export_onnx(student, example, tmp_path / "m.onnx", input_names=["x"], free_dims={"x": {1: "length"}})
    (found,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": x.numpy()})
    assert branches(tmp_path / "m.onnx") == 4 and decibels(model(x), found) > 30


def test_a_loop_of_another_kind_keeps_its_python():
    model, x = nn.Sequential(ListedExperts(assigns=True)).eval(), torch.randn(2, 9, 16)
    graph = fq.capture(model, x)
    assert list(opaque_modules(graph)) == ["0"] and torch.allclose(graph(x), model(x), atol=1e-6)
