"""Image models below 8 bits, and in the 8-bit float formats."""

from pathlib import Path

from torch import Tensor, nn

import fxquant as fq
from benchmarks.bench import Bench, Table, figure, megabytes
from benchmarks.image_files import kl_between, logits_of, score_file
from benchmarks.measures import agreement
from benchmarks.steps import Result
from benchmarks.subjects import MOBILENET_V2, Subject
from benchmarks.tables.images import FILE, brevitas_result, exact_result

_SCORES = ["KL, photos", "KL, unlike images", "Agreement"]
_IMAGES = 64


def _mixed_at_the_size_of(name: str, model: nn.Module, example: Tensor, data: list[Tensor]) -> dict[str, str]:
    precision = fq.formats.Precision.of(name)
    first, *inner, last = (x.weight.numel() for x in model.modules() if isinstance(x, nn.Conv2d | nn.Linear))
    bits = (8 * (first + last) + precision.weights.bits * sum(inner)) / (first + last + sum(inner))
    return fq.choose_precisions(model, example, data, bits=bits, activation_bits=precision.activations.bits)


def at_precision(folder: Path, subject: Subject, precision: str, is_mixed: bool = False) -> None:
    model, data = subject.model(), list(subject.batches("calib"))
    example = data[0][:2]
    overrides = _mixed_at_the_size_of(precision, model, example, data) if is_mixed else None
    student = fq.quantize(model, example, data, precision, overrides=overrides)
    if precision == "hif8":  # No file holds this format.
        subject.save_logits(student, folder)
    else:
        score_file(subject, "onnxruntime", fq.export_onnx(student, example, folder / FILE))


def _scores(exact: Result, result: Result) -> list[str]:
    errors = [figure(kl_between(exact, result, kind)) for kind in ("like", "unlike")]
    return [*errors, agreement(logits_of(exact, "like"), logits_of(result, "like"))]


def low_bits(bench: Bench) -> Table:
    table = Table(["Model", "Method", *_SCORES, "MB"])
    for subject in bench.subjects([MOBILENET_V2], _IMAGES):
        exact, rival = exact_result(bench, subject.name), brevitas_result(bench, subject, "w4a8")
        table.rows.append([subject.title, "Brevitas, W4A8", *_scores(exact, rival), ""])
        for precision, is_mixed in (("w4a8", False), ("w4a8", True), ("w4a4", False)):
            result = bench.run(at_precision, subject, precision, is_mixed)
            method = f'`"{precision}"`, mixed' if is_mixed else f'`"{precision}"`'
            table.rows.append(["", method, *_scores(exact, result), megabytes(result["folder"] / FILE)])
    return table


def float8(bench: Bench) -> Table:
    (subject,) = bench.subjects([MOBILENET_V2], _IMAGES)
    exact, table = exact_result(bench, subject.name), Table(["Precision", *_SCORES])
    for precision in ("fp8_e4m3", "fp8_e5m2", "hif8"):
        table.rows.append([f'`"{precision}"`', *_scores(exact, bench.run(at_precision, subject, precision))])
    return table
