"""Causal language models with weights in groups: the default, the sensitive layers, and mixed widths."""

import pytest
import torch
import transformers

import fxquant as fq
from fxquant.nn import QuantLayer


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=200, max_position_embeddings=16, tie_word_embeddings=True, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    model.model.layers[1].mlp.down_proj.weight.data *= 100  # This layer now decides the logits.
    return model


DATA = [{"input_ids": rows} for rows in torch.randint(200, (3, 8, 16), generator=torch.Generator().manual_seed(0))]
SENSITIVE = "model.layers.1.mlp.down_proj"


def precisions(student):
    return {name: str(layer.precision) for name, layer in student.named_modules() if isinstance(layer, QuantLayer)}


@pytest.fixture(scope="module")
def narrow():
    return fq.quantize(llama(), DATA[0], DATA, "w4g32")


def test_a_causal_model_gets_groups_by_default_and_w8a8_when_that_is_named():
    assert set(precisions(fq.quantize(llama(), DATA[0], None)).values()) == {"w8g32"}
    with pytest.raises(fq.DataError, match="no data to fix"):
        fq.quantize(llama(), DATA[0], None, "w8a8")


def test_the_most_sensitive_layer_gets_8_bits_and_the_report_says_so(narrow):
    widened = [name for name, _, _ in fq.report(llama(), narrow, DATA[:1]).repairs]
    assert widened == [SENSITIVE]
    assert precisions(narrow)[SENSITIVE] == "w8g32"


def test_an_override_is_never_widened():
    student = fq.quantize(llama(), DATA[0], DATA, "w4g32", overrides={SENSITIVE: "w4g32"})
    assert precisions(student)[SENSITIVE] == "w4g32"


def test_no_bias_is_fitted_to_the_calibration_text(narrow):
    layers = [layer for layer in narrow.modules() if isinstance(layer, QuantLayer)]
    assert layers
    assert not any(layer.weight_quantizer.bias_corrections.any() for layer in layers)


def test_mixed_widths_lie_in_groups_and_keep_a_tied_head_at_8_bits():
    chosen = fq.choose_precisions(llama(), DATA[0], DATA, bits=5)
    assert chosen.pop("lm_head") == "w8g32"
    assert all(precision.endswith("g32") for precision in chosen.values())
    assert chosen[SENSITIVE] == max(chosen.values()) > min(chosen.values())
