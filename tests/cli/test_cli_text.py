"""The command on models of transformers."""

import json
import re
import string

import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from text_models import bert, gpt2, llama, word_tokenizer

import fxquant as fq
from fxquant.cli import main
from fxquant.cli.options import parse
from fxquant.cli.pairs import as_pairs
from fxquant.cli.subjects import subject_of
from fxquant.cli.texts import read_text
from fxquant.errors import DataError
from fxquant.runtimes import catalog

pytestmark = pytest.mark.slow

TEXT = "\n".join(
    " ".join(string.ascii_letters[(line * 7 + word**2) % 52] for word in range(3 + line % 9)) for line in range(60)
)


def stored(model, folder, has_segments=False):
    names = ["input_ids", "attention_mask", *["token_type_ids"] * has_segments]
    word_tokenizer(pad_token="_", model_input_names=names).save_pretrained(folder)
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
    scored = r"Scored on \d+ texts that it was not quantized on, of (\d to )?\d tokens;"
    printed = capsys.readouterr().out
    assert re.search(scored, printed) and re.search(r"m.onnx takes [\d.]+ ms in ONNX Runtime for \d+ tokens", printed)
    assert onnxruntime.InferenceSession("m.onnx").get_inputs()[-1].name == last_input
    for file in ("m.onnx", "m.safetensors"):
        assert main(["compare", name, file, *text[:3], "11"]) == 0 and 20 < decibels(capsys) < 70


def test_some_precisions_need_no_text(home, capsys):
    command = ["quantize", stored(bert(), home / "model"), "-o", "m.safetensors"]
    assert main(command) == 1 and "give --images or --text" in capsys.readouterr().err
    assert main([*command, "--precision", "w8a8-dynamic"]) == 0 and "without data" in capsys.readouterr().out
    assert main([*command, "-o", "m.pt"]) == 1 and "only .onnx" in capsys.readouterr().err


@pytest.mark.runtime
def test_an_encoder_is_written_for_executorch_and_takes_any_length_up_to_its_longest(home, capsys):
    pytest.importorskip("executorch")
    model = bert()
    name, text = stored(model, home / "model"), ["--text", "text.txt", "--length", "8", "--count", "16"]
    assert main(["quantize", name, *text, "-o", "m.pte"]) == 0

    run = catalog.built_in("executorch").load(home / "m.pte")
    for length in (3, model.config.max_position_embeddings):
        ids = torch.arange(length)[None] % 20 + 1
        expected = model(ids, torch.ones_like(ids))[0].detach()
        assert (run([ids, torch.ones_like(ids)])[0] - expected).norm() < 0.1 * expected.norm()
    assert main(["compare", name, "m.pte", *text[:3], "11"]) == 0 and decibels(capsys) > 20
    assert main(["quantize", stored(llama(), home / "causal"), *text, "-o", "m.pte"]) == 1
    assert "needs a KV cache" in capsys.readouterr().err


def test_float16_is_for_a_target_on_a_gpu(home, capsys):
    command = ["quantize", stored(bert(), home / "model"), "--text", "text.txt", "--count", "16", "-o", "m.onnx"]
    assert main([*command, "--float16"]) == 1 and "is for a GPU's target" in capsys.readouterr().err
    assert not (home / "m.onnx").exists()
    for options in ([], ["--float16"]):
        assert main([*command, "--target", "tensorrt", *options]) == 0
        types = {tensor.data_type for tensor in onnx.load("m.onnx").graph.initializer}
        assert (onnx.TensorProto.FLOAT16 in types) == bool(options)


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
    assert read_text(path) == "déjà\nvu\n"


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


def subject(name, *words):
    return subject_of(parse(["compare", name, "m.onnx", "--text", "text.txt", *words]))


def lengths(batches):
    return {int(length) for batch in batches for length in batch["attention_mask"].sum(1)}


def test_no_output_replaces_a_file_of_the_models_folder(home, capsys):
    name = stored(bert(), folder := home / "model")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for path in before:
        option = ["--report", str(path), "-o", "m.onnx"] if path.suffix == ".json" else ["-o", str(path)]
        assert main(["quantize", name, "--text", "text.txt", *option]) == 1
        assert "would be overwritten" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_options_for_pictures_are_refused(home, capsys):
    assert main(["inspect", stored(bert(), home / "model"), "--size", "8"]) == 1
    assert "--size is for pictures" in capsys.readouterr().err


def test_a_causal_model_holds_at_its_last_positions_and_is_saved_with_all_its_logits(home, capsys):
    (config := gpt2().config).n_positions = 600
    model = transformers.GPT2LMHeadModel(config).eval()
    model.transformer.wpe.weight.data[400:, 3] = 0.3
    assert main(["quantize", stored(model, home / "model"), "--text", "text.txt", "-o", "m.safetensors"]) == 0
    assert "too little text" in capsys.readouterr().err
    ids = torch.randint(1, 53, (1, 600))
    example = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    student = fq.load(model, example, "m.safetensors")
    with torch.no_grad():
        exact, found = model(**example).logits[0], student.forward(**example).logits[0]
    early, late = ((exact - found)[part].square().mean() for part in (slice(128), slice(-128, None)))
    assert late < 4 * early < 4e-3 * exact.square().mean()


def test_rows_are_as_long_as_positions_need_and_cost_the_same(home, recwarn):
    (home / "text.txt").write_text(TEXT * 30)
    rows = subject(name := stored(llama(max_position_embeddings=32_000), home / "model")).batches
    assert lengths(rows) == {1024}
    assert 7000 < sum(row["input_ids"].numel() for row in rows) <= 64 * 128 and not recwarn.list
    assert lengths(subject(name, "--length", "20").batches) == {20}


def test_an_encoder_also_sees_texts_as_long_as_it_takes(home):
    config = transformers.RobertaConfig(
        **bert().config.to_diff_dict() | {"max_position_embeddings": 202, "pad_token_id": 1}
    )
    model, batches, *_ = subject(stored(transformers.RobertaModel(config), home / "model"))
    assert max(lengths(batches)) == 200 and min(lengths(batches)) == 3
    assert all(model(**batch)[0].isfinite().all() for batch in batches)


@pytest.mark.parametrize(
    ("labels", "text", "words", "are_pairs"),
    [
        (["score"], TEXT, [], True),
        (["entailment", "neutral"], TEXT, [], True),
        (["good", "bad"], TEXT, [], False),
        (["same", "other"], TEXT.replace("\n", "\ta b\n") + "\ta b", [], True),
        (["score"], TEXT, ["--samples", "lines"], False),
    ],
    ids=["reranker", "entailment", "sentiment", "tabs", "asked"],
)
def test_a_model_of_pairs_gets_pairs(labels, text, words, are_pairs, home):
    (config := bert().config).id2label = dict(enumerate(labels))
    (home / "text.txt").write_text(text)
    batches = subject(stored(transformers.BertForSequenceClassification(config), home / "model", True), *words).batches
    seconds = torch.cat([batch["token_type_ids"].sum(1) for batch in batches])
    assert (seconds > 0).all() if are_pairs else not seconds.any()
    assert "\t" not in text or seconds.median() == 2


def embedder(folder, pooling, *more):
    name, kinds = stored(bert(), folder), ["Transformer", "Pooling", *more]
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds) if index)]
    listed = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in zip(paths, kinds, strict=True)
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 40}')
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return name


def test_each_pooling_mode_reads_only_the_real_tokens(home):
    modes = {
        "lasttoken": lambda x: x[-1],
        "cls": lambda x: x[0],
        "max": lambda x: x.amax(0),
        "mean": lambda x: x.mean(0),
        "mean_sqrt_len_tokens": lambda x: x.sum(0) / len(x) ** 0.5,
        "weightedmean": lambda x: torch.arange(1.0, 5) @ x / 10,
    }
    model, batches, *_ = subject(embedder(home / "model", {"pooling_mode": list(modes)}))
    assert max(lengths(batches)) == 40
    ids, mask = torch.randint(1, 50, (2, 6)), torch.tensor([[1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1]])
    tokens = model.transformer(ids, mask)[0][mask > 0].view(2, 4, -1)
    expected = torch.stack([torch.cat([pool(row) for pool in modes.values()]) for row in tokens])
    assert torch.allclose(model(ids, mask)["sentence_embedding"], expected, atol=1e-5)


def test_the_file_of_a_sentence_transformer_gives_its_embedding(home, capsys):
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}
    name, dense = embedder(folder := home / "model", flags, "Dense", "Normalize"), torch.nn.Linear(64, 12)
    (folder / "2_Dense").mkdir()
    (folder / "2_Dense/config.json").write_text('{"in_features": 64, "out_features": 12}')
    safetensors.torch.save_file(dense.state_dict(prefix="linear."), folder / "2_Dense/model.safetensors")
    assert main(["quantize", name, "--text", "text.txt", "--count", "16", "-o", "m.onnx"]) == 0
    ids, file = torch.randint(1, 50, (3, 9)), onnxruntime.InferenceSession("m.onnx")
    (found,) = file.run(["sentence_embedding"], {"input_ids": ids.numpy(), "attention_mask": (ids > 0).long().numpy()})
    tokens = transformers.AutoModel.from_pretrained(folder)(ids)[0]
    expected = F.normalize(dense(torch.cat([tokens[:, 0], tokens.mean(1)], 1)).tanh())
    assert torch.allclose(torch.tensor(found), expected, atol=0.05)
    assert main(["compare", name, "m.onnx", "--text", "text.txt"]) == 0 and 15 < decibels(capsys) < 70


@pytest.mark.parametrize(
    ("pooling", "more", "named"), [({"pooling_mode": "mean"}, ["LSTM"], "LSTM"), ({"pooling_mode": "mode"}, [], "mode")]
)
def test_an_unknown_step_of_a_sentence_transformer_is_named(pooling, more, named, home, capsys):
    assert main(["inspect", embedder(home / "model", pooling, *more)]) == 1
    assert f"`{named}`" in capsys.readouterr().err


def test_queries_also_meet_passages_that_are_not_theirs():
    pairs = as_pairs([(f"{index}?", f"{index}", "label") for index in range(400)], 100)
    assert len(pairs) == 100 and 75 <= sum(query == f"{passage}?" for query, passage in pairs) < 80
