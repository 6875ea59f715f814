"""The command on models of transformers."""

import re
import string

import onnxruntime
import pytest
import transformers
from PIL import Image
from text_models import bert, llama
from tokenizers import Tokenizer, models, pre_tokenizers

from fxquant.cli import main
from fxquant.cli.texts import read_text
from fxquant.errors import DataError

TEXT = "\n".join(
    " ".join(string.ascii_letters[(line * 7 + word**2) % 52] for word in range(3 + line % 9)) for line in range(60)
)


def stored(model, folder):
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate("_" + string.ascii_letters)}, "_"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_").save_pretrained(folder)
    model.save_pretrained(folder)
    return f"hf:{folder}"


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "text.txt").write_text(TEXT)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def decibels(capsys):
    return float(re.search(r"output SNR \(dB\) +(\S+)", capsys.readouterr().out)[1])


@pytest.mark.parametrize(("make", "last_input"), [(bert, "attention_mask"), (llama, "past_key_values.0.value")])
def test_a_text_model_is_quantized_and_compared(make, last_input, home, capsys):
    name, text = stored(make(), home / "model"), ["--text", "text.txt", "--length", "8", "--count", "16"]
    assert main(["quantize", name, *text, "-o", "m.onnx", "-o", "m.safetensors"]) == 0
    assert "texts that it was not quantized on" in capsys.readouterr().out
    assert onnxruntime.InferenceSession("m.onnx").get_inputs()[-1].name == last_input
    for file in ("m.onnx", "m.safetensors"):
        assert main(["compare", name, file, *text[:3], "11"]) == 0 and 20 < decibels(capsys) < 70


def test_some_precisions_need_no_text(home, capsys):
    command = ["quantize", stored(bert(), home / "model"), "-o", "m.safetensors"]
    assert main(command) == 1 and "give --images or --text" in capsys.readouterr().err
    assert main([*command, "--precision", "w8a8-dynamic"]) == 0 and "without data" in capsys.readouterr().out
    assert main([*command, "-o", "m.pt"]) == 1 and "only .onnx" in capsys.readouterr().err


def test_an_image_model_brings_its_processor(home, capsys):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=10, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained("vit")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("vit")
    for number in range(10):
        Image.effect_noise((20, 24), 20 + 9 * number).save(f"{number}.png")
    assert main(["quantize", "hf:vit", "--images", ".", "-o", "m.safetensors"]) == 0
    assert main(["compare", "hf:vit", "m.safetensors", "--images", "."]) == 0 and 20 < decibels(capsys) < 70
    assert main(["quantize", "hf:vit", "--text", "text.txt", "-o", "m.onnx"]) == 1
    assert "takes --images" in capsys.readouterr().err


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\r\n"), ("utf-8-sig", "\n"), ("utf-8-sig", "\r")])
def test_text_reads_the_same_however_it_was_saved(encoding, end, tmp_path):
    (path := tmp_path / "text").write_bytes(f"déjà{end}vu{end}".encode(encoding))
    assert read_text(path) == "déjà\nvu"


@pytest.mark.parametrize("content", ["déjà".encode("cp1252"), "vu".encode("utf-16"), "vu".encode("utf-16-le"), b" \n"])
def test_other_encodings_and_empty_files_are_named(content, tmp_path):
    (path := tmp_path / "text").write_bytes(content)
    with pytest.raises(DataError, match="not UTF-8" if content.strip() else "holds no text"):
        read_text(path)


def test_a_single_score_has_no_divergence(home, capsys):
    (config := bert().config).num_labels = 1
    model = transformers.BertForSequenceClassification(config)
    name = stored(model, home / "model")
    assert main(["quantize", name, "--precision", "w8a8-dynamic", "-o", "m.safetensors"]) == 0
    assert main(["compare", name, "m.safetensors", "--text", "text.txt"]) == 0
    assert "SNR" in (printed := capsys.readouterr().out) and "KL" not in printed
