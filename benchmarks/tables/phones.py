"""ExecuTorch and LiteRT files, beside those of each runtime's own quantizer. All run on XNNPACK."""

from pathlib import Path

import torch

import fxquant as fq
from benchmarks.bench import Bench, Table, figure
from benchmarks.image_files import kl_between, milliseconds, score_file
from benchmarks.steps import Result
from benchmarks.subjects import MOBILENET_V2, Subject
from benchmarks.tables.images import exact_result

_IMAGES = 64
_TITLES = {"executorch": "ExecuTorch", "litert": "LiteRT"}
_RIVALS = {"executorch": "PT2E", "litert": "`ai-edge-quantizer`"}
_SUFFIXES = {"executorch": ".pte", "litert": ".tflite"}


def by_pt2e(folder: Path, subject: Subject) -> None:
    from benchmarks.pt2e import write_as_it_is, write_with_pt2e

    model, samples = subject.model(), [(photo,) for photo in torch.cat(list(subject.batches("calib"))).split(1)]
    write_as_it_is(model, samples[0], folder / "float.pte")
    write_with_pt2e(model, samples, folder / "model.pte")
    score_file(subject, "executorch", folder / "model.pte")


def by_ai_edge_quantizer(folder: Path, subject: Subject) -> None:
    import litert_torch
    from ai_edge_quantizer import quantizer, recipe

    photos = torch.cat(list(subject.batches("calib"))).permute(0, 2, 3, 1).contiguous().split(1)
    model = litert_torch.to_channel_last_io(subject.model(), args=[0]).eval()
    litert_torch.convert(model, photos[:1]).export(str(folder / "float.tflite"))
    rival = quantizer.Quantizer(str(folder / "float.tflite"), recipe.static_wi8_ai8())
    ranges = rival.calibrate({"serving_default": [{"args_0": photo.numpy()} for photo in photos]}, num_threads=1)
    rival.quantize(ranges).export_model(str(folder / "model.tflite"))
    score_file(subject, "litert", folder / "model.tflite")


def for_a_phone(folder: Path, subject: Subject, runtime: str) -> None:
    data = list(subject.batches("calib"))
    student = fq.quantize(subject.model(), data[0][:2], data, target=runtime)
    export = fq.export_litert if runtime == "litert" else fq.export_executorch
    score_file(subject, runtime, export(student, data[0][:1], folder / f"model{_SUFFIXES[runtime]}"))


def rivals_result(bench: Bench, subject: Subject, runtime: str) -> Result:
    if runtime == "executorch":
        return bench.run(by_pt2e, subject, tool="executorch")
    return bench.run(by_ai_edge_quantizer, subject, tool="ai-edge-quantizer", needs="litert-torch")


def phones(bench: Bench) -> Table:
    subjects = bench.subjects([MOBILENET_V2], _IMAGES)
    cases, groups = [], []
    for subject in subjects:
        for runtime, suffix in _SUFFIXES.items():
            rival, ours = rivals_result(bench, subject, runtime), bench.run(for_a_phone, subject, runtime)
            cases.append((subject, runtime, rival, ours))
            paths = {
                "float": rival["folder"] / "float",
                "rival": rival["folder"] / "model",
                "ours": ours["folder"] / "model",
            }
            groups.append({label: (runtime, path.with_suffix(suffix)) for label, path in paths.items()})
    timed = bench.run(milliseconds, groups, alone=True)["groups"]

    table, candidates = Table(["Model", "Runtime", "KL, photos", "KL, unlike images", "Time / float"]), []
    for (subject, runtime, rival, ours), times in zip(cases, timed, strict=True):
        exact = exact_result(bench, subject.name)
        like, unlike = ([kl_between(exact, each, kind) for each in (rival, ours)] for kind in ("like", "unlike"))
        shares = [times[label] / times["float"] for label in ("rival", "ours")]
        table.rows.append(
            [subject.title, _TITLES[runtime], *(" → ".join(map(figure, x)) for x in (like, unlike, shares))]
        )
        if subject is subjects[0]:
            candidates.append((*unlike, runtime))
    theirs, own, runtime = min(candidates)
    table.add_headline(
        f"{subjects[0].title} in {_TITLES[runtime]}", "KL, unlike images", own, {_RIVALS[runtime]: theirs}
    )
    return table
