"""all-MiniLM-L6-v2 as a `.pte` of any length up to 256 tokens, at batch 1 on one thread."""

import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from tabulate import tabulate
from torch import Tensor

import fxquant as fq
from benchmarks.measures import in_turns
from benchmarks.text import cosine_distance, encoder
from fxquant.runtimes.executorch.run import load

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The cat slept on the warm windowsill all afternoon.",
    "How do I reset my password?",
    "Interest rates rose for the third time this year, and markets fell.",
    "Best pizza near me",
    "She was awarded the prize for her work on protein folding.",
    "The train to Lyon leaves at half past six.",
    "I did not enjoy this film at all.",
    "Rain is expected in the north, with sunny spells later.",
]
"""These are short, and unlike the paragraphs of Python's manual that calibrate."""


def _unpadded(batches: list[dict[str, Tensor]]) -> list[list[Tensor]]:
    rows = [(ids, mask) for batch in batches for ids, mask in zip(*batch.values(), strict=True)]
    return [[ids[mask > 0][None], mask[mask > 0][None]] for ids, mask in rows]


def main() -> None:
    torch.set_num_threads(1)
    subject = encoder(NAME)
    model, data = subject.model, subject.data[:8]
    encoded = transformers.AutoTokenizer.from_pretrained(NAME)(SENTENCES, padding=True, return_tensors="pt")
    scored = {"paragraphs": subject.held_out[:4], "sentences": [{key: encoded[key] for key in data[0]}]}
    example = {key: x[:1] for key, x in data[0].items()}
    free_dims = {key: {1: fq.FreeDim("length", max=256)} for key in example}

    student = fq.quantize(model, data[0], data, target="executorch")
    with tempfile.TemporaryDirectory() as folder:
        path = fq.export_executorch(student, example, Path(folder, "model.pte"), free_dims=free_dims)
        rows = [("Size / float", path.stat().st_size / sum(each.nbytes for each in model.parameters()))]
        run = load(str(path), threads=1)
    with torch.no_grad():
        for name, batches in scored.items():
            texts = _unpadded(batches)
            exact, found = torch.cat([model(*text) for text in texts]), torch.cat([run(text)[0] for text in texts])
            rows.append((f"Cosine, {name}", float(1 - cosine_distance(exact, found))))
        times = in_turns({"file": partial(run, list(example.values())), "torch": partial(model, **example)}, rounds=10)
    rows.append(("Time / PyTorch's", times["file"] / times["torch"]))
    print(tabulate(rows, tablefmt="plain", floatfmt=".4f"))


if __name__ == "__main__":
    main()
