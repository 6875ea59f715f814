"""Adapters of PEFT, as a model and as a folder."""

import copy

import onnxruntime
import peft
import pytest
import torch
import transformers
from text_models import bert, llama, token_batches, word_tokenizer

import fxquant as fq
from fxquant.cli import main
from fxquant.cli.hugging_face import pretrained_model, tokenizer_of

pytestmark = pytest.mark.slow


def lora(model, targets=("q_proj", "v_proj"), **options):
    config = peft.LoraConfig(target_modules=list(targets), init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).eval()


def ia3(model):
    config = peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[], init_ia3_weights=False)
    return peft.get_peft_model(model, config).eval()


def injected(model):
    model.add_adapter(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    return model.eval()


def switched_off(model):
    model = lora(model)
    model.disable_adapter_layers()
    return model


def merged_already(model):
    model = lora(model, use_dora=True)
    model.merge_adapter()
    return model


def on_a_tied_head(model):
    with pytest.warns(UserWarning, match="tie_word_embeddings"):
        return lora(model, ["lm_head"])


@pytest.mark.parametrize("adapt", [ia3, injected, switched_off, merged_already, on_a_tied_head])
def test_the_graph_computes_what_the_adapted_model_does(adapt):
    model, example = adapt(llama()), {"input_ids": torch.randint(300, (2, 5)), "use_cache": False}
    before = copy.deepcopy(model.state_dict())
    graph = fq.capture(model, example)
    torch.testing.assert_close(graph(**example).logits, model(**example).logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert not any("base_layer" in name or not x.requires_grad for name, x in graph.named_parameters())


def test_a_lora_student_reports_loads_and_generates(tmp_path):
    model, data = lora(llama(), task_type="CAUSAL_LM"), token_batches(1)
    student = fq.quantize(model, data[0], data, "w8g32")
    assert fq.report(model, student, token_batches(1)).outputs[0].snr_db > 30
    fq.save(student, tmp_path / "s.safetensors")
    loaded = fq.load(model, data[0], tmp_path / "s.safetensors")
    prompt = data[0]["input_ids"][:1]
    assert torch.equal(*(each.generate(prompt, max_new_tokens=2, do_sample=False) for each in (student, loaded)))


def test_what_cannot_be_merged_is_named():
    model = peft.get_peft_model(llama(), peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(fq.ModelError, match="PREFIX_TUNING adapter cannot be merged"):
        fq.quantize(model, token_batches(1)[0], None, "w4g32")
    model = lora(llama(), task_type="CAUSAL_LM", alora_invocation_tokens=[1, 2])
    with pytest.raises(fq.ModelError, match=r"q_proj` cannot be merged"):
        fq.quantize(model, token_batches(1)[0], None, "w4g32")


def test_a_folder_of_a_classifier_brings_its_head_and_the_base_its_tokenizer(tmp_path):
    bert().save_pretrained(tmp_path / "base")
    word_tokenizer(pad_token="_").save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=5)
    model, ids = lora(base, ["query", "value"], task_type="SEQ_CLS"), torch.randint(50, (2, 5))
    model.save_pretrained(tmp_path / "adapter")
    name = f"hf:{tmp_path / 'adapter'}"
    torch.testing.assert_close(pretrained_model(name, "")(ids).logits, model(ids).logits)
    assert tokenizer_of(name, "").pad_token == "_"


def test_the_command_writes_an_adapted_language_model_with_a_cache(tmp_path, capsys):
    llama().save_pretrained(tmp_path / "base")
    model = lora(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), task_type="CAUSAL_LM")
    model.save_pretrained(tmp_path / "adapter")
    word_tokenizer().save_pretrained(tmp_path / "adapter")
    command = ["quantize", f"hf:{tmp_path / 'adapter'}", "--precision", "w8g32", "-o"]
    assert main([*command, str(tmp_path / "m.onnx")]) == 0
    ids = torch.randint(50, (1, 6))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": torch.arange(6)[None]}
    inputs |= {f"past_key_values.0.{part}": torch.zeros(1, 2, 0, 8) for part in ("key", "value")}
    found = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {k: x.numpy() for k, x in inputs.items()})[0]
    expected = model(ids).logits
    assert (torch.tensor(found) - expected).norm() < 0.05 * expected.norm()

    assert main([*command, str(tmp_path / "adapter/adapter_model.safetensors")]) == 1
    assert "would be overwritten" in capsys.readouterr().err
    (tmp_path / "base").rename(tmp_path / "gone")
    assert main([*command, str(tmp_path / "m.onnx")]) == 1
    assert "base_model_name_or_path" in capsys.readouterr().err
