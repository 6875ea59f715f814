"""A sentence encoder in LiteRT, at batch 1 and 64 tokens. It calibrates on 64 paragraphs, and scores 128 others."""

import tempfile
from pathlib import Path

import torch
from tabulate import tabulate

import fxquant as fq
from benchmarks.text import encoder
from fxquant.runtimes.catalog import built_in

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_CALIBRATED_BATCHES = 8
_FLOAT_BYTES = 4


@torch.no_grad()
def main() -> None:
    torch.set_num_threads(1)
    subject = encoder(MODEL)
    model, data = subject.model.eval(), subject.data[:_CALIBRATED_BATCHES]
    student = fq.quantize(model, data[0], data, target="litert")
    example = {name: x[:1] for name, x in data[0].items()}
    exact = torch.cat([model(**batch) for batch in subject.held_out])
    samples = [
        sample for batch in subject.held_out for sample in zip(*(x.split(1) for x in batch.values()), strict=True)
    ]
    float_bytes = _FLOAT_BYTES * sum(x.numel() for x in model.parameters())
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for all_integer in (None, True):
            path = fq.export_litert(student, example, Path(folder) / "model.tflite", all_integer=all_integer)
            run = built_in("litert").load(path)
            cosines = torch.cosine_similarity(exact, torch.cat([run(list(sample))[0] for sample in samples]))
            share = path.stat().st_size / float_bytes
            rows.append([str(all_integer), f"{cosines.mean():.4f}", f"{cosines.min():.4f}", f"{share:.3f}"])
    print(
        tabulate(rows, ["all_integer", "Mean cosine", "Least cosine", "Size / float"], "github", disable_numparse=True)
    )


if __name__ == "__main__":
    main()
