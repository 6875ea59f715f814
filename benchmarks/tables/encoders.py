"""A text and an image encoder at default settings, beside ONNX Runtime's `quantize_dynamic`.

The rival runs with and without `reduce_range`, and its better error counts. Its seconds are those of the float export
and one of these runs.
"""

import dataclasses
from functools import partial
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

from benchmarks import text
from benchmarks.bench import Bench, Table, figure
from benchmarks.measures import costs_of, in_turns
from benchmarks.prose import other_paragraphs
from benchmarks.subjects import BATCH, RESNET18
from benchmarks.versus_dynamic import RIVALS, Subject, first_of, mean_errors, opened, write

_MINILM, _DINO = "sentence-transformers/all-MiniLM-L6-v2", "facebook/dinov2-small"
_TITLES = {_MINILM: "all-MiniLM-L6-v2", _DINO: "DINOv2-Small"}
_ROUNDS = {_MINILM: 60, _DINO: 10}
_IMAGES = 64
_OURS = "w8a8"


class _ClassToken(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model(pixels)[0][:, 0]


def _subject(name: str, bench: Bench) -> tuple[Subject, list[dict[str, Tensor]]]:
    """The model with its data, and batches that are unlike its calibration data."""
    options = bench.sized({}, {"num_hidden_layers": 1})
    if name == _MINILM:
        subject, unlike = text.encoder(name, **options), text.encoded(name, other_paragraphs(bench.other_text))
    else:
        # DINOv2 normalizes its images as ResNet-18 does.
        photos = dataclasses.replace(bench.subject(RESNET18, _IMAGES), scored=_IMAGES)
        parts = photos.batches("calib"), photos.batches("val"), photos.unlike_photos().split(BATCH)
        data, held_out, unlike = ([{"pixels": x} for x in part] for part in parts)
        model = _ClassToken(transformers.AutoModel.from_pretrained(name, **options)).eval()
        subject = Subject(model, data, held_out, text.cosine_distance)
    if bench.is_tiny:
        return dataclasses.replace(subject, data=subject.data[:2], held_out=subject.held_out[:1]), unlike[:1]
    return subject, unlike


def by_quantize_dynamic(folder: Path, name: str, bench: Bench) -> dict[str, float]:
    (subject, _), (first, second) = _subject(name, bench), RIVALS
    costs = costs_of(lambda: [write(tool, subject, folder / f"{tool}.onnx") for tool in ("float", first)])
    write(second, subject, folder / f"{second}.onnx")
    return costs


def encoder_file(folder: Path, name: str, bench: Bench, rivals: Path) -> dict[str, object]:
    """Writes fxquant's file, and scores all files."""
    subject, unlike = _subject(name, bench)
    costs = costs_of(lambda: write(_OURS, subject, folder / f"{_OURS}.onnx"))
    torch.save(first_of(subject.held_out[0], 1), folder / "sample.pt")
    runs = {tool: opened(path, may_saturate=tool not in RIVALS) for tool, path in _paths(rivals, folder).items()}
    kinds = {"like": subject.held_out, "unlike": unlike}
    return costs | {kind: mean_errors(subject, runs, batches) for kind, batches in kinds.items()}


def _paths(rivals: Path, ours: Path) -> dict[str, Path]:
    return {tool: rivals / f"{tool}.onnx" for tool in ("float", *RIVALS)} | {_OURS: ours / f"{_OURS}.onnx"}


def time_encoder(_: Path, rivals: Path, ours: Path, rounds: int) -> dict[str, float]:
    sample = torch.load(ours / "sample.pt")
    return in_turns({tool: partial(opened(path), sample) for tool, path in _paths(rivals, ours).items()}, rounds)


def encoders(bench: Bench) -> Table:
    table = Table(["Model", "Error, like data", "Error, unlike data", "MB", "Time / float", "Seconds to make"])
    given = dataclasses.replace(bench, run=None)  # A step's arguments are pickled.
    for name, rounds in _ROUNDS.items():
        theirs = bench.run(by_quantize_dynamic, name, given, tool="onnxruntime")
        ours = bench.run(encoder_file, name, given, theirs["folder"])
        times = bench.run(time_encoder, theirs["folder"], ours["folder"], bench.sized(rounds, 1), alone=True)
        sizes = {tool: path.stat().st_size / 1e6 for tool, path in _paths(theirs["folder"], ours["folder"]).items()}
        shares = {tool: times[tool] / times["float"] for tool in (*RIVALS, _OURS)}
        pairs = [_pair(figures) for figures in (ours["like"], ours["unlike"], sizes, shares)]
        pairs.append((theirs["seconds"], ours["seconds"]))
        table.rows.append([_TITLES[name], *(" → ".join(map(figure, pair)) for pair in pairs)])
        if name == _MINILM:
            rival, own = _pair(ours["unlike"])
            table.add_headline("MiniLM, 8 bits", "1 - cosine, unlike text", own, {"`quantize_dynamic`": rival})
    return table


def _pair(figures: dict[str, float]) -> tuple[float, float]:
    """The rival's better figure, then fxquant's."""
    return min(figures[tool] for tool in RIVALS), figures[_OURS]
