"""Students in `transformers.pipeline`, and decoders that do not generate."""

import copy
import pickle

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image
from text_models import bert, llama, token_batches, word_tokenizer

import fxquant as fq
from fxquant.cli import main

pytestmark = pytest.mark.slow

TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def both(task, model, student, given, options=None, **parts):
    return [transformers.pipeline(task, model=each, **parts)(given, **options or {}) for each in (model, student)]


def scores(answers):
    return {each.get("label", each.get("token")): each["score"] for each in answers}


def test_text_generation():
    model = llama()
    student = fq.quantize(model, token_batches(1)[0], None, "w8g32")
    options = {"max_new_tokens": 3, "do_sample": False, "return_tensors": True}
    expected, found = both("text-generation", model, student, "a b c", options, tokenizer=word_tokenizer())
    assert found == expected


@pytest.mark.parametrize(
    ("task", "cls"),
    [
        ("text-classification", transformers.BertForSequenceClassification),
        ("fill-mask", transformers.BertForMaskedLM),
        ("feature-extraction", transformers.BertModel),
    ],
)
def test_an_encoder_takes_arguments_that_its_example_lacked(task, cls, tmp_path):
    model, data = cls(bert().config).eval(), token_batches(1)
    student = fq.quantize(model, data[0], data, min_snr_db=None)
    assert not hasattr(student, "generate") and not student.can_generate()
    if task == "text-classification":
        student = fq.load(model, data[0], fq.save(student, tmp_path / "s.safetensors"))
    else:
        student = pickle.loads(pickle.dumps(copy.deepcopy(student)))
    assert type(student).__name__ == cls.__name__
    tokenizer = word_tokenizer(pad_token="_", mask_token="Z")
    options = {"top_k": 300, "batch_size": 2} if task != "feature-extraction" else {}
    expected, found = (x[0] for x in both(task, model, student, ["a Z c", "d e Z f g"], options, tokenizer=tokenizer))
    if task == "feature-extraction":
        assert 0 < np.abs(np.subtract(found, expected)).max() < 0.2
    else:
        assert scores(found) != scores(expected) and scores(found) == pytest.approx(scores(expected), rel=0.05)


def test_image_classification():
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=3, **TINY)
    model, images = transformers.ViTForImageClassification(config).eval(), torch.rand(16, 3, 16, 16) * 2 - 1
    student = fq.quantize(model, images, [images], min_snr_db=None)
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    image = Image.effect_noise((20, 20), 40).convert("RGB")
    expected, found = both("image-classification", model, student, image, image_processor=processor)
    assert scores(found) == pytest.approx(scores(expected), rel=0.05)


def test_speech_recognition():
    sizes = {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 50, "vocab_size": 53}
    sizes |= {f"{side}_{name}": 1 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    sizes |= dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 16)
    tokens = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")}
    config = transformers.Speech2TextConfig(**sizes, **tokens, input_feat_per_channel=8, conv_channels=16)
    model = transformers.Speech2TextForConditionalGeneration(config).eval()
    example = {"input_features": torch.randn(2, 20, 8), "decoder_input_ids": torch.randint(50, (2, 3))}
    student = fq.quantize(model, example | {"use_cache": False}, None, "w8g32")
    extractor = transformers.SeamlessM4TFeatureExtractor(feature_size=8, num_mel_bins=8, stride=1)
    parts = {"tokenizer": word_tokenizer(), "feature_extractor": extractor}
    sound, options = torch.randn(4000).numpy(), {"generate_kwargs": {"max_new_tokens": 3, "min_new_tokens": 3}}
    expected, found = both("automatic-speech-recognition", model, student, sound, options, **parts)
    assert found == expected and found["text"]


def test_a_decoder_that_embeds_returns_no_cache():
    model, example = llama().model, token_batches(1)[0]
    student = fq.quantize(model, example, None, "w8g32")
    assert list(student(**example)) == ["last_hidden_state"] and model.config.use_cache
    assert [row.name for row in fq.report(model, student, [example]).outputs] == ["output.last_hidden_state"]


def test_a_decoder_that_classifies_is_right_under_padding(tmp_path, capsys):
    model = transformers.LlamaForSequenceClassification(llama().config).eval()
    model.save_pretrained(tmp_path / "m")
    word_tokenizer(eos_token="Z").save_pretrained(tmp_path / "m")
    (tmp_path / "a.csv").write_text("text\n" + "\n".join("a b c d e f"[: 3 + index % 9] for index in range(20)))
    words = ["--text", str(tmp_path / "a.csv"), "--length", "8", "--precision", "w8g32", "-o", str(tmp_path / "m.onnx")]
    assert main(["quantize", f"hf:{tmp_path / 'm'}", *words]) == 0
    assert "pad each batch with `Z` (id 52)" in capsys.readouterr().err
    ids = torch.tensor([[5, 6, 7, 52, 52], [52, 52, 5, 6, 7]])
    inputs = {"input_ids": ids.numpy(), "attention_mask": (ids != 52).long().numpy()}
    (found,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, inputs)
    torch.testing.assert_close(torch.tensor(found), model(ids[:1, :3]).logits.expand(2, 2), atol=0.01, rtol=0)
