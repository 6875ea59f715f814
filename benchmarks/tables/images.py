"""Image models at 8 bits in ONNX Runtime, beside `quantize_static`, NNCF and Brevitas.

A tool's process has imported the tool, and holds the model and the images, when its clock starts.
"""

from pathlib import Path

import torch

import fxquant as fq
from benchmarks import rivals
from benchmarks.bench import Bench, Table, figure, megabytes
from benchmarks.image_files import kl_between, logits_of, milliseconds, score_file
from benchmarks.measures import agreement, costs_of
from benchmarks.steps import Result
from benchmarks.subjects import CNNS, CONVNEXT, DEIT, RESNET18, TINY, Subject, open_file

STATIC, NNCF, BREVITAS, OURS = "`quantize_static`", "NNCF", "Brevitas", "fxquant"
FILE = "model.onnx"
_TIMED = [*CNNS, DEIT]
_MODELS = [*_TIMED, CONVNEXT]
_WITH_BREVITAS = [RESNET18, TINY]  # It takes minutes for each model.


def in_float(folder: Path, subject: Subject) -> None:
    model = subject.model()
    rivals.write_float(model, next(subject.batches("calib")), folder / FILE)
    subject.save_logits(model, folder)


def _score_rival(subject: Subject, path: Path) -> None:
    run = open_file(path, "onnxruntime", may_saturate=False)
    subject.save_logits(lambda x: run(x.numpy()), path.parent)


def by_quantize_static(folder: Path, subject: Subject) -> dict[str, float]:
    model, data = subject.model(), list(subject.batches("calib"))

    def make() -> None:
        rivals.write_float(model, data[0][:2], folder / "float.onnx")
        rivals.with_quantize_static(folder / "float.onnx", data, folder / FILE)

    costs = costs_of(make)
    _score_rival(subject, folder / FILE)
    return costs


def by_nncf(folder: Path, subject: Subject, source: Path, runtime: str) -> dict[str, str]:
    path = folder / ("model.xml" if runtime == "openvino" else FILE)
    rivals.with_nncf(source, list(subject.batches("calib")), path, subject.is_transformer)
    if runtime == "onnxruntime":
        _score_rival(subject, path)
    return {"file": path.name}


def by_brevitas(folder: Path, subject: Subject, precision: str) -> None:
    from benchmarks.brevitas_ptq import with_brevitas

    subject.save_logits(with_brevitas(subject.model(), torch.cat(list(subject.batches("calib"))), precision), folder)


def by_fxquant(folder: Path, subject: Subject) -> dict[str, float]:
    model, data = subject.model(), list(subject.batches("calib"))
    example = data[0][:2]
    costs = costs_of(lambda: fq.export_onnx(fq.quantize(model, example, data), example, folder / FILE))
    score_file(subject, "onnxruntime", folder / FILE)
    return costs


def exact_result(bench: Bench, name: str) -> Result:
    """The float ONNX file, and the float model's logits."""
    return bench.run(in_float, bench.subject(name), tool="onnxscript")


def static_result(bench: Bench, subject: Subject) -> Result:
    return bench.run(by_quantize_static, subject, tool="onnxruntime", alone=subject.name in _TIMED)


def nncf_result(bench: Bench, subject: Subject, runtime: str = "onnxruntime") -> Result:
    return bench.run(by_nncf, subject, exact_result(bench, subject.name)["folder"] / FILE, runtime, tool="nncf")


def brevitas_result(bench: Bench, subject: Subject, precision: str) -> Result:
    return bench.run(by_brevitas, subject, precision, tool="brevitas")


def _own_result(bench: Bench, subject: Subject) -> Result:
    return bench.run(by_fxquant, subject, alone=subject.name in _TIMED)


def _files(bench: Bench, subject: Subject) -> dict[str, Result]:
    return {NNCF: nncf_result(bench, subject), STATIC: static_result(bench, subject), OURS: _own_result(bench, subject)}


def _errors(bench: Bench, subject: Subject, kind: str) -> dict[str, float]:
    exact, results = exact_result(bench, subject.name), _files(bench, subject)
    if subject.name in _WITH_BREVITAS:
        results[BREVITAS] = brevitas_result(bench, subject, "w8a8")
    return {tool: kl_between(exact, result, kind) for tool, result in results.items()}


def making(bench: Bench) -> Table:
    table = Table(["Model", "Rival, seconds", "fxquant, seconds", "Ratio", "Rival, GB", "fxquant, GB"])
    for subject in bench.subjects(_TIMED):
        both = rival, ours = static_result(bench, subject), _own_result(bench, subject)
        seconds, memory = ([f"{each[cost]:.1f}" for each in both] for cost in ("seconds", "GB"))
        table.rows.append([subject.title, *seconds, f"{ours['seconds'] / rival['seconds']:.2f}", *memory])
    return table


def _accuracy_on(bench: Bench, kind: str) -> Table:
    tools = [STATIC, NNCF, BREVITAS, OURS]
    table = Table(["Model", *tools, "Of the best rival's", "Agreement"])
    for subject in bench.subjects(_MODELS):
        errors = _errors(bench, subject, kind)
        cells = [figure(errors[tool]) if tool in errors else "" for tool in tools]
        ours = errors.pop(OURS)
        logits = (logits_of(each, kind) for each in (exact_result(bench, subject.name), _own_result(bench, subject)))
        table.rows.append([subject.title, *cells, f"{ours / min(errors.values()):.2f}", agreement(*logits)])
        if not table.headlines:
            table.add_headline(f"{subject.title}, 8 bits", f"KL, {kind} images", ours, errors)
    return table


def accuracy(bench: Bench) -> Table:
    return _accuracy_on(bench, "like")


def accuracy_unlike(bench: Bench) -> Table:
    return _accuracy_on(bench, "unlike")


def latency(bench: Bench) -> Table:
    from benchmarks import plot

    subjects, groups = bench.subjects(_MODELS), []
    for subject in subjects:
        results = {"float": exact_result(bench, subject.name), **_files(bench, subject)}
        groups.append({tool: ("onnxruntime", result["folder"] / FILE) for tool, result in results.items()})
    timed = bench.run(milliseconds, groups, alone=True)["groups"]

    table, points = Table(["Model", "Float, ms", STATIC, NNCF, OURS, "Float, MB", "fxquant, MB"]), {}
    for subject, files, times in zip(subjects, groups, timed, strict=True):
        shares = {tool: times[tool] / times["float"] for tool in (STATIC, NNCF, OURS)}
        sizes = [megabytes(files[tool][1]) for tool in ("float", OURS)]
        table.rows.append([subject.title, f"{times['float']:.1f}", *(f"{x:.2f}" for x in shares.values()), *sizes])
        points[subject.title] = (_errors(bench, subject, "like"), _errors(bench, subject, "unlike"), shares)
        if not table.headlines:
            theirs = {tool: times[tool] for tool in (STATIC, NNCF)}
            table.add_headline(f"{subject.title}, 8 bits", "ms in ONNX Runtime", times[OURS], theirs)
    table.picture = plot.as_svg(points)
    return table
