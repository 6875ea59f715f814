"""QuaRot's rotation (Ashkboos et al., 2024): turn a Llama's residual stream so that no channel holds an outlier.

An RMSNorm without its weight commutes with a rotation. So each norm's weight moves into the Linears that read the
norm, those Linears undo the rotation, and the embedding and the Linears that write to the stream apply it.
"""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fxquant as fq
from fxquant.passes import Pass


class Rotate(Pass):
    """For a `LlamaForCausalLM`. It edits only weights, so the model's own `generate` runs on them as before."""

    def apply(self, model):
        decoder, head = model.model, model.lm_head
        rotation = hadamard(head.in_features).to(head.weight.device)
        replace(decoder.embed_tokens, "weight", decoder.embed_tokens.weight.double() @ rotation)
        for layer in decoder.layers:
            attention, mlp = layer.self_attn, layer.mlp
            read_rotated(layer.input_layernorm, [attention.q_proj, attention.k_proj, attention.v_proj], rotation)
            read_rotated(layer.post_attention_layernorm, [mlp.gate_proj, mlp.up_proj], rotation)
            write_rotated(attention.o_proj, rotation)
            write_rotated(mlp.down_proj, rotation)
        read_rotated(decoder.norm, [head], rotation)
        return model


def hadamard(size):
    """An orthogonal matrix of Hadamard blocks, each as large as the largest power of two that divides `size`."""
    block = torch.ones(1, 1, dtype=torch.float64)
    while size % (2 * len(block)) == 0:
        block = torch.kron(block.new_tensor([[1, 1], [1, -1]]), block) / 2**0.5
    return torch.block_diag(*[block] * (size // len(block)))


def read_rotated(norm, linears, rotation):
    for linear in linears:
        replace(linear, "weight", (linear.weight.double() * norm.weight) @ rotation)
    replace(norm, "weight", torch.ones_like(norm.weight))


def write_rotated(linear, rotation):
    replace(linear, "weight", rotation.T @ linear.weight.double())
    if linear.bias is not None:
        replace(linear, "bias", linear.bias.double() @ rotation)


def replace(module, name, value):
    """A new parameter, and no edit of the old, since the head may be tied to the embedding."""
    old = getattr(module, name)
    setattr(module, name, nn.Parameter(value.detach().to(old.dtype), old.requires_grad))


def small_llama(width=32, is_tied=False, has_bias=False):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 40, "hidden_size": width, "intermediate_size": 16, "num_attention_heads": 2}
    options = {"tie_word_embeddings": is_tied, "attention_bias": has_bias, "mlp_bias": has_bias}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes, **options))
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model.eval()


@settings(max_examples=3)
@given(width=st.sampled_from([24, 32]), is_tied=st.booleans(), has_bias=st.booleans())
def test_it_keeps_the_logits_and_generate(width, is_tied, has_bias):
    model, tokens = small_llama(width, is_tied, has_bias), torch.randint(3, 40, (2, 5))
    rotated = Rotate()(fq.capture(model, tokens))
    torch.testing.assert_close(rotated(tokens).logits, model(tokens).logits, rtol=1e-4, atol=1e-4)
    assert torch.equal(rotated.generate(tokens, max_new_tokens=4), model.generate(tokens, max_new_tokens=4))


def test_an_outlier_channel_is_spread_over_all():
    model, tokens = small_llama(is_tied=True), torch.randint(3, 40, (2, 5))
    model.model.embed_tokens.weight.data[:, 7] = 50
    peaks = []
    fq.observe(
        Rotate()(fq.capture(model, tokens)), tokens, {"model.embed_tokens": lambda y: peaks.append(y.abs().max())}
    )
    assert peaks[0] < 50 / 4
