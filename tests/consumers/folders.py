"""Folders in the real tools, each against the float model. `make test-consumers` installs the tools and runs this."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pretrained_models as models
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import fxquant as fq
from fxquant.export.onnx import saving
from fxquant.graph.comparing import Noise

HERE = Path(__file__).parent
TOOLS = Path(os.environ.get("CONSUMERS", "build/consumers")).resolve()
STEPS = 4
LEAST_DB = 20  # The students reach about 30 dB. A wrong mask, position or cache gives less than 15.

# By name: the kind of case, the model, its precision, and the options of the export.
CASES = {
    "llama": ("causal", models.causal, "w8g16", {}),
    "llama-last-logits": ("causal", models.causal, "w8a8-dynamic-token", {"last_logits": True}),
    "t5": ("text", models.t5, "w8a8", {}),
    "bart": ("text", models.bart, "w8g16", {}),
    "whisper": ("sound", models.whisper, "w8a8-dynamic", {}),
    "trocr": ("picture", models.trocr, "w8a8-dynamic", {}),
    "vit": ("classifier", models.vit, "w8a8", {}),
    "embedder": ("embedder", None, "w8a8", {}),
}
WITH_EXTERNAL_DATA = ("llama-last-logits", "bart")
CONSUMERS = {
    "optimum": ([sys.executable, HERE / "in_optimum.py"], list(CASES)),
    "genai": ([sys.executable, HERE / "in_genai.py"], [name for name in CASES if CASES[name][0] == "causal"]),
    "transformers.js": (["node", HERE / "in_transformers_js.mjs"], list(CASES)),
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Gives a case's float model, and what a consumer is told of it."""
    root = tmp_path_factory.mktemp("folders")
    torch.manual_seed(0)
    Image.fromarray(torch.randint(256, (32, 32, 3), dtype=torch.uint8).numpy()).save(root / "picture.png")
    picture = {"picture": str(root / "picture.png")}
    inputs = {"picture": picture, "classifier": picture, "sound": {"sound": (torch.randn(16_000) / 8).tolist()}}

    @functools.cache
    def export(name):
        kind, make, precision, options = CASES[name]
        torch.manual_seed(0)
        source = root / f"{name}-source"
        model = models.saved(make(), source) if make else models.saved_embedder(source)
        example = models.example_for(model, rows=64)
        student = fq.quantize(model, example, [example], precision)
        with pytest.MonkeyPatch.context() as patch:
            if name in WITH_EXTERNAL_DATA:
                patch.setattr(saving, "_LARGEST_PROTOBUF", 0)
            folder = fq.export_pretrained(student, example, root / name, **options)
        assert bool(list(folder.glob("onnx/*.onnx_data"))) == (name in WITH_EXTERNAL_DATA or kind == "causal")
        assert (folder / "onnx/model_genai.onnx").exists() == (kind == "causal")
        given = inputs.get(kind, {"texts": models.TEXTS})
        return model, {"kind": kind, "folder": str(folder), "steps": STEPS} | given

    return export


@pytest.fixture(scope="module")
def results(exported, request):
    """A tool starts once, and runs all its cases that were selected."""
    selected = [item.callspec.params for item in request.session.items if item.module is request.module]

    @functools.cache
    def run(consumer):
        command, _ = CONSUMERS[consumer]
        names = [each["name"] for each in selected if each["consumer"] == consumer]
        cases = json.dumps({name: exported(name)[1] for name in names})
        folder = TOOLS / consumer
        settings = os.environ | {"PYTHONPATH": str(folder), "HF_HUB_OFFLINE": "1"}
        done = subprocess.run(command, input=cases, cwd=folder, env=settings, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout.splitlines()[-1])

    return run


def samples_of(model, case):
    """Each sample alone, and so without padding."""
    parts = models.preprocessors_of(model)
    if "picture" in case:
        return [parts[-1](Image.open(case["picture"]), return_tensors="pt")]
    if "sound" in case:
        return [parts[-1](case["sound"], sampling_rate=16_000, return_tensors="pt")]
    return [parts[0](text, return_tensors="pt") for text in case["texts"]]


def logits_along(model, sample, chosen):
    """The model's logits at each step, without a cache, if it had chosen the tokens that the consumer chose."""
    if model.config.is_encoder_decoder:
        start = torch.tensor([model.config.decoder_start_token_id])
        return model(**sample, decoder_input_ids=torch.cat([start, chosen[:-1]])[None], use_cache=False).logits[0]
    ids = torch.cat([sample["input_ids"][0], chosen[:-1]])
    return model(ids[None], use_cache=False).logits[0, -len(chosen) :]


@pytest.mark.parametrize(("consumer", "name"), [(tool, name) for tool in CONSUMERS for name in CONSUMERS[tool][1]])
def test_the_tool_gives_the_results_of_the_model(consumer, name, exported, results):
    model, case = exported(name)
    result = results(consumer)[name]
    for row, sample in enumerate(samples_of(model, case)):
        if "steps" in result:
            actual = torch.tensor(result["steps"])[:, row]
            assert len(actual) == STEPS
            expected = logits_along(model, sample, actual.argmax(1))
        else:
            actual = torch.tensor(result["values"])[row]
            output = model(**sample)[0][0]
            expected = F.normalize(output[0], dim=0) if case["kind"] == "embedder" else output
        assert Noise().add(expected.detach(), actual).decibels > LEAST_DB
