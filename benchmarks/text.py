"""Text models from their ONNX files, beside ONNX Runtime's `quantize_dynamic`, on the prose of Python's own help."""

import argparse
import re
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import onnx
import onnxruntime
import torch
import transformers
from onnxruntime import quantization
from tabulate import tabulate
from torch import Tensor, nn

import fxquant as fq
from benchmarks.measures import in_turns
from fxquant.algorithms.metrics import divergences

LENGTH, BATCH, BATCHES = 64, 8, 16
MODELS = ["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"]


class _Encoder(nn.Module):
    """A classifier's scores, or else the mean of the last states."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.classifies = "Classification" in transformers.AutoConfig.from_pretrained(name).architectures[0]
        kind = transformers.AutoModelForSequenceClassification if self.classifies else transformers.AutoModel
        self.model = kind.from_pretrained(name)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        result = self.model(input_ids=ids, attention_mask=mask)[0]
        return result if self.classifies else (result * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def _batches(name: str) -> list[tuple[Tensor, Tensor]]:
    parts = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    prose = list(dict.fromkeys(part for part in parts if re.fullmatch(r"[A-Z][^=|>]{80,}\.", part)))
    chosen = [prose[index] for index in torch.randperm(len(prose), generator=torch.Generator().manual_seed(0))]
    options = {"padding": "max_length", "truncation": True, "max_length": LENGTH, "return_tensors": "pt"}
    encoded = transformers.AutoTokenizer.from_pretrained(name)(chosen[: 2 * BATCH * BATCHES], **options)
    return list(zip(encoded.input_ids.split(BATCH), encoded.attention_mask.split(BATCH), strict=True))


def _measure(name: str, settings: list[str], folder: Path) -> None:
    model, batches = _Encoder(name).eval(), _batches(name)
    data, held_out, free = batches[:BATCHES], batches[BATCHES:], {key: {1: "length"} for key in ("ids", "mask")}
    paths = {tool: folder / f"{tool}.onnx" for tool in ("float", "quantize_dynamic", *settings)}
    fq.export_onnx(fq.capture(model, data[0]), data[0], paths["float"], free_dims=free)
    (source := onnx.load(paths["float"])).graph.ClearField("value_info")  # its quantizer trips over these
    started = time.process_time()
    quantization.quantize_dynamic(source, paths["quantize_dynamic"], per_channel=True, reduce_range=True)
    seconds = {"float": 0.0, "quantize_dynamic": time.process_time() - started}
    for setting in settings:
        precision, started = setting.removesuffix("-no-data"), time.process_time()
        student = fq.quantize(model, data[0], data if precision == setting else None, precision)
        fq.export_onnx(student, data[0], paths[setting], free_dims=free)
        seconds[setting] = time.process_time() - started
    (one_thread := onnxruntime.SessionOptions()).intra_op_num_threads = 1
    sessions = {tool: onnxruntime.InferenceSession(path, one_thread) for tool, path in paths.items()}

    def run(tool: str, ids: Tensor, mask: Tensor) -> Tensor:
        return torch.as_tensor(sessions[tool].run(None, {"ids": ids.numpy(), "mask": mask.numpy()})[0])

    results = {tool: torch.cat([run(tool, *batch) for batch in held_out]) for tool in paths}
    times = in_turns({tool: lambda tool=tool: run(tool, *(x[:1] for x in data[0])) for tool in paths}, 30)
    rows = []
    for tool, found in results.items():
        exact = results["float"]
        errors = divergences(exact, found) if model.classifies else 1 - torch.cosine_similarity(exact, found)
        size, share = paths[tool].stat().st_size / 1e6, times[tool] / times["float"]
        rows.append((tool, f"{errors.mean():.5f}", f"{size:.1f}", f"{share:.2f}", f"{seconds[tool]:.0f}"))
    headers = (name, "KL" if model.classifies else "1 - cosine", "MB", "time", "CPU seconds to make")
    print(tabulate(rows, headers, "github", disable_numparse=True), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, help="Hugging Face names of encoders")
    parser.add_argument("--settings", nargs="+", default=["w8a8", "w8a8-dynamic-no-data"])
    options = parser.parse_args()
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            _measure(name, options.settings, Path(folder))


if __name__ == "__main__":
    main()
