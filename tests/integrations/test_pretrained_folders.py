"""`export_pretrained`, and the lengths of a text model's file. tests/consumers runs folders in the real tools."""

import json

import onnx
import onnxruntime
import pretrained_models as models
import pytest
import tokenizers
import torch
import transformers
from helpers import Net, needs_blocks
from text_models import bert
from torch import nn

import fxquant as fq
from fxquant.export.onnx import saving
from fxquant.graph.comparing import Noise

pytestmark = pytest.mark.slow


def decibels(expected, actual):
    return Noise().add(expected.detach(), actual).decibels


def session(path):
    loaded = onnxruntime.InferenceSession(path)

    def run(inputs):
        outputs = loaded.run(None, {port.name: inputs[port.name].numpy() for port in loaded.get_inputs()})
        return {port.name: torch.tensor(y) for port, y in zip(loaded.get_outputs(), outputs, strict=True)}

    run.shapes = {port.name: port.shape for port in loaded.get_inputs()}
    return run


def student_of(model, example=None):
    return fq.quantize(model, example or models.example_for(model), None, "w8a8-dynamic")


def test_an_embedder_comes_with_its_modules_and_with_no_path(tmp_path, monkeypatch):
    model = models.saved_embedder(tmp_path / "private-project")
    model.config.update({"trained_on": str(tmp_path / "texts.csv"), "id2label": {0: "/m/09x0r", 1: "bike_path"}})
    example = models.example_for(model)
    monkeypatch.setattr(saving, "_LARGEST_PROTOBUF", 0)
    with pytest.warns(UserWarning, match="not for pairs"):
        folder = fq.export_pretrained(student_of(model), example, tmp_path / "out")

    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert {"tokenizer.json", "modules.json", "1_Pooling/config.json", "onnx/model.onnx_data"} <= files.keys()
    assert not [name for name, content in files.items() if tmp_path.name.encode() in content]
    config = json.loads(files["config.json"])
    assert config["id2label"] == {"0": "/m/09x0r", "1": "bike_path"}
    assert config["transformers.js_config"] == {"dtype": "fp32", "use_external_data_format": {"model.onnx": 1}}
    tokens = models.tokenizer()(models.TEXTS, padding=True, return_tensors="pt")
    assert decibels(model(**tokens)[0], session(folder / "onnx/model.onnx")(tokens)["last_hidden_state"]) > 25


def test_the_folders_tokenizer_does_not_keep_the_lengths_of_calibration(tmp_path):
    model, tokenizer, text = bert(), models.tokenizer(), " ".join(models.TEXTS)
    whole = tokenizer(text)["input_ids"]
    tokenizer(models.TEXTS, truncation=True, padding="max_length", max_length=4)
    with pytest.warns(UserWarning, match="not for pairs"):
        folder = fq.export_pretrained(student_of(model), models.example_for(model), tmp_path / "out", tokenizer)
    assert len(whole) > 4 and tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids == whole


def test_what_the_tools_could_not_use_is_refused(tmp_path):
    model, out, tokenizer = bert(), tmp_path / "out", models.tokenizer()
    example = models.example_for(model)
    without_mask = {"input_ids": example["input_ids"]}
    with pytest.raises(fq.ConfigError, match="padding for text"):
        fq.export_pretrained(fq.capture(model, without_mask), without_mask, out, tokenizer)
    graph = fq.capture(model, example)
    with pytest.raises(fq.ConfigError, match="causal language model"):
        fq.export_pretrained(graph, example, out, tokenizer, last_logits=True)
    with pytest.raises(fq.ConfigError, match="must be a tokenizer"):
        fq.export_pretrained(graph, example, out, 3)
    with pytest.raises(fq.ConfigError, match="cannot load a tokenizer"):
        fq.export_pretrained(graph, example, out, tmp_path)
    with pytest.raises(fq.ModelError, match="no `config`"):
        fq.export_pretrained(fq.capture(nn.Sequential(nn.Linear(2, 2)), x := torch.ones(2, 2)), x, out)
    assert not list(tmp_path.iterdir())


@needs_blocks
def test_last_logits_are_those_of_each_rows_last_token(tmp_path):
    model = models.causal()
    example = models.example_for(model)
    folder = fq.export_pretrained(student_of(model), example, tmp_path / "out", models.tokenizer(), last_logits=True)
    ids, mask = example["input_ids"][:2, :5], torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 0, 0]])
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    past = {f"past_key_values.0.{part}": torch.zeros(2, 2, 0, 8) for part in ("key", "value")}
    decoder = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
    # genai passes a buffer that is longer than the tokens in it.
    buffers = {name: torch.randn(2, 2, 9, 8) for name in past}
    for file, cache in [("onnx/model.onnx", past), (decoder["filename"], buffers)]:
        logits = session(folder / file)(inputs | cache)["logits"]
        assert logits.shape == (2, 1, 300) and decibels(model(**inputs).logits[[0, 1], [4, 2]], logits[:, 0]) > 25
        assert [node.op_type for node in onnx.load(folder / file).graph.node].count("RotaryEmbedding") == 2
    nodes = onnx.load(folder / decoder["filename"]).graph.node
    (attention,) = (node for node in nodes if node.op_type == "GroupQueryAttention")
    assert not {node.op_type for node in nodes if attention.output[0] in node.input} & {"Reshape", "Mul"}
    assert (decoder["num_key_value_heads"], decoder["head_size"], decoder["num_hidden_layers"]) == (2, 8, 1)


def test_an_encoder_decoder_reads_its_source_once(tmp_path):
    model = models.t5()
    example = models.example_for(model)
    with pytest.warns(UserWarning, match="writes no tokenizer.json"):
        folder = fq.export_pretrained(student_of(model), example, tmp_path / "out", transformers.ByT5Tokenizer())
    encoder, decoder = (session(folder / f"onnx/{name}.onnx") for name in ("encoder_model", "decoder_model_merged"))
    for file in folder.glob("onnx/*.onnx"):  # Each holds the tied embedding once, in 8 bits.
        tables = [each for each in onnx.load(file).graph.initializer if sorted(each.dims) == [32, 300]]
        assert [each.data_type for each in tables] == [onnx.TensorProto.INT8]
    source, target = models.tokenizer()(models.TEXTS, padding=True, return_tensors="pt"), torch.randint(300, (2, 5))
    states = encoder(source)["last_hidden_state"]
    inputs = {"encoder_hidden_states": states, "encoder_attention_mask": source["attention_mask"]}
    inputs |= {name: torch.zeros(1, 2, 0, 16) for name in decoder.shapes if name.startswith("past")}
    steps = []
    for start, end in [(0, 2), (2, 3), (3, 5)]:
        outputs = decoder(inputs | {"input_ids": target[:, start:end], "use_cache_branch": torch.tensor([start > 0])})
        steps.append(outputs.pop("logits"))
        inputs |= {name.replace("present", "past_key_values"): x for name, x in outputs.items() if x.numel()}
        inputs["encoder_hidden_states"] = torch.zeros_like(states)
    assert decibels(model(**source, decoder_input_ids=target).logits, torch.cat(steps, 1)) > 25


class Tagger(Net):
    def forward(self, input_ids, attention_mask):
        return self.function(self, self.table(input_ids) * attention_mask[..., None])


def test_a_texts_length_is_dynamic_unless_the_user_or_the_model_fixes_it(tmp_path):
    def length_of(function, **options):
        example = {"input_ids": torch.randint(9, (2, 6)), "attention_mask": torch.ones(2, 6).long()}
        graph = fq.capture(Tagger(function, table=nn.Embedding(9, 4)), example)
        file = session(fq.export_onnx(graph, example, tmp_path / "model.onnx", **options))
        return {shape[1] for shape in file.shapes.values()}

    assert length_of(lambda _, x: x.relu(), input_names=["ids", "mask"]) == {"length"}
    assert length_of(lambda _, x: x.relu(), free_dims={}) == {6}
    with pytest.warns(UserWarning, match="only texts of the example's length"):
        lengths = length_of(lambda _, x: sum(x[:, index] for index in range(x.shape[1])))
    assert lengths == {6}
