"""The files of `compare_targets`, beside the float file and the rivals' files."""

from pathlib import Path

import torch.nn.functional as F

import fxquant as fq
from benchmarks import rivals, yolo
from benchmarks.bench import Bench, Table
from benchmarks.image_files import Files, milliseconds
from benchmarks.subjects import EFFICIENTNET, MOBILENET_V3, RESNET18, Subject
from benchmarks.tables.images import FILE, STATIC, exact_result, nncf_result, static_result

_TARGETS = ["onnxruntime", "openvino", "litert"]
_NNCF = "NNCF in OpenVINO"
_DETECTOR_ROUNDS = 12


def for_each_target(folder: Path, subject: Subject) -> dict[str, str]:
    data = list(subject.batches("calib"))
    rows = fq.compare_targets(subject.model(), data[0][:1], data, folder / "files", targets=_TARGETS)
    if rows.left_out:
        raise RuntimeError(f"some targets have no file: {rows.left_out}")
    return {row.target: str(row.path) for row in rows}


def detector(folder: Path, subject: Subject) -> None:
    """Random weights magnify noise, and would be repaired, so no least SNR is asked for."""
    images = F.interpolate(next(subject.batches("calib"))[:2], yolo.SIDE, mode="bilinear")
    model = yolo.yolo(images)
    rivals.write_float(model, images, folder / "float.onnx")
    rivals.with_quantize_static(folder / "float.onnx", [images], folder / "rival.onnx")
    student = fq.quantize(model, images[:1], [images], min_snr_db=None)
    fq.export_onnx(student, images[:1], folder / FILE, free_batch=False)


def _files(bench: Bench, subject: Subject) -> Files:
    """The rivals' files are those of the other tables."""
    nncf, ours = nncf_result(bench, subject, "openvino"), bench.run(for_each_target, subject)
    return {
        "Float": ("onnxruntime", exact_result(bench, subject.name)["folder"] / FILE),
        STATIC: ("onnxruntime", static_result(bench, subject)["folder"] / FILE),
        _NNCF: ("openvino", nncf["folder"] / nncf["file"]),
        **{f'`"{target}"`': (target, Path(ours[target])) for target in _TARGETS},
    }


def runtimes(bench: Bench) -> Table:
    subjects = bench.subjects([EFFICIENTNET, MOBILENET_V3])
    groups = [_files(bench, subject) for subject in subjects]
    timed = bench.run(milliseconds, groups, alone=True)["groups"]
    by_model = {subject.title: times for subject, times in zip(subjects, timed, strict=True)}

    folder = bench.run(detector, bench.subject(RESNET18))["folder"]
    names = {"Float": "float.onnx", STATIC: "rival.onnx", '`"onnxruntime"`': FILE}
    files = {label: ("onnxruntime", folder / name) for label, name in names.items()}
    (by_model["YOLOv8n"],) = bench.run(milliseconds, [files], yolo.SIDE, _DETECTOR_ROUNDS, alone=True)["groups"]

    table = Table(["Model", *groups[0]])
    for title, times in by_model.items():
        table.rows.append([title, *(f"{times[label]:.2f}" if label in times else "" for label in groups[0])])
    return table
