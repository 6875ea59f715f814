"""`fxquant quantize`."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import fxquant as fq
from fxquant.accuracy.file_judge import FLATTERED
from fxquant.accuracy.tables import ENOUGH_SAMPLES, file_lines, text_of
from fxquant.accuracy.verdict import GOOD_DB
from fxquant.cli.describing import Description, output_lines, public_name
from fxquant.cli.files import kind_of, target_for
from fxquant.cli.finetuning import training_data
from fxquant.cli.inputs import keep_imported_code
from fxquant.cli.logits import fewer_logits, with_all_logits
from fxquant.cli.options import IMAGES, is_folder
from fxquant.cli.sampling import spread
from fxquant.cli.subjects import (
    Subject,
    example_from,
    require_suitable_files,
    samples_of,
    subject_of,
)
from fxquant.cli.timing import file_rows
from fxquant.export.folders import require_writable_folder
from fxquant.files import keep, staged
from fxquant.graph.calls import Call
from fxquant.graph.devices import own_device
from fxquant.graph.module import Captured
from fxquant.graph.trees import tensors_in
from fxquant.passes import Batches
from fxquant.running.holding_out import choose_held_out, extents
from fxquant.running.ranks import Ranks
from fxquant.runtimes.catalog import onnx_reader_for
from fxquant.targets import as_target

_SPARE = 1 / 8  # Up to this share of the samples is held out for the report, so that many more are read.


def quantize(options: argparse.Namespace) -> None:
    """Quantize on images or text, write the files, and print the report."""
    options.device = str(own_device(options.device))
    target = target_for(options.output, options.target)
    if options.float16:
        onnx_reader_for(as_target(target)).in_float16()  # This refuses other targets ahead of the long work.
    if options.weights not in (None, "random"):
        keep(Path(options.weights).expanduser())
    if options.preprocess and any(map(is_folder, options.output)):
        raise fq.ConfigError("--preprocess is not for a folder, whose tools prepare the pictures themselves")
    _require_writable(options)
    spare = max(_SPARE, ENOUGH_SAMPLES / (options.count or IMAGES)) if options.images else _SPARE
    subject = subject_of(options, spare)
    require_suitable_files(subject, options.output)
    description = Description.of(subject, options)

    samples = samples_of(subject)
    example = example_from(samples[0], subject, options.device)
    fewer = fewer_logits(subject.model, samples[0])
    data, held_out = _split([_with(sample, fewer) for sample in samples], subject.wanted)
    training = training_data(subject, data, held_out, options) if options.finetune else None
    keep_imported_code()
    _require_writable(options)  # Only now are all the files known that the run reads.

    has_data = bool(options.images or options.text or options.audio)
    batches = Batches(data, joins_rows=not options.length) if has_data else None
    student = _student(subject, _with(example, fewer), batches, target, description, options)
    if options.finetune:
        student = fq.finetune(subject.model, student, training, options.finetune, checkpoint=options.checkpoint)
    if int(os.environ.get("RANK", 0)) != 0:  # Under `torchrun`, only the first process writes.
        return
    _write(with_all_logits(student, fewer, example), example, subject, options)
    report = _report(subject, student, held_out, data) if has_data else None
    files = file_rows(options.output, target, subject, student, example)
    notes = output_lines(student) + description.input_lines(example, options.output) + _remarks(options.output)
    if report is None:
        print("Verdict: none, since there was no data to judge on", *file_lines(files), *notes, sep="\n")
    else:
        if report.verdict in ("poor", "ruined"):
            notes.append(f"To widen layers until each output is good, give --min-snr-db {GOOD_DB:g}")
        report = replace(report, model=public_name(options.model), files=files, notes=notes)
        print(text_of(report, with_details=options.layers))
        for path in options.report:
            report.save(path)

    how = f"on {len(data)} {subject.noun}s" if has_data else "without data, and so not judged"
    written = [f"{file.name} ({file.size_bytes / 1e6:.2f} MB)" for file in files]
    print(f"\nquantized {how}; wrote", ", ".join([*written, *(path.name for path in options.report)]))
    description.print_unknown_transform(subject)


def _require_writable(options: argparse.Namespace) -> None:
    """Try each path ahead of the long work."""
    paths = [*options.output, *options.report]
    folders = list(filter(is_folder, options.output))
    for index, path in enumerate(paths):
        for earlier in paths[:index]:
            if earlier.resolve() == path.resolve():
                raise fq.ConfigError(f"`{earlier}` and `{path}` are one file")
            if path.resolve() in earlier.resolve().parents or earlier.resolve() in path.resolve().parents:
                raise fq.ConfigError(f"one of `{earlier}` and `{path}` lies in the other; write them side by side")
        if path in folders:
            require_writable_folder(path)
        else:
            with staged(path):
                pass


def _with(sample: Any, arguments: dict[str, Any]) -> Any:
    return sample | arguments if arguments else sample


def _split(samples: list[Any], wanted: int) -> tuple[list[Any], list[Any]]:
    """Up to `wanted` samples to quantize on, and all the others, which are held out for the report."""
    places = choose_held_out([extent for sample in samples for extent in extents(Call.of(sample), None)], Ranks())
    others = [place for place in range(len(samples)) if place not in places]
    fitted = {others[index] for index in spread(len(others), wanted)}
    held_out = [sample for place, sample in enumerate(samples) if place not in fitted]
    return [samples[place] for place in sorted(fitted)], held_out


def _student(
    subject: Subject,
    example: Any,
    data: Batches | None,
    target: str,
    description: Description,
    options: argparse.Namespace,
) -> Captured:
    try:
        return fq.quantize(
            subject.model.to(options.device),
            example,
            data,
            options.precision,
            target,
            options.effort,
            dict(options.override),
            min_snr_db=options.min_snr_db,
            output_kinds=options.output_kind,
            checkpoint=options.checkpoint,
            preprocess=description.preprocess,
            labels=description.labels,
        )
    except fq.DataError as error:
        if data is not None:
            raise
        raise fq.DataError(
            f"give {'--audio' if subject.takes_sound else '--images or --text'}, since {error}"
        ) from None


def _write(student: Captured, example: Any, subject: Subject, options: argparse.Namespace) -> None:
    """A saved student goes first. It cannot be refused, so the work is kept even if an export fails."""
    for path in sorted(options.output, key=lambda path: path.suffix.lower() != ".safetensors"):
        kind_of(path).write(student, example, path, **_export_options(path, subject, options))


def _export_options(path: Path, subject: Subject, options: argparse.Namespace) -> dict[str, Any]:
    if is_folder(path):
        return {"tokenizer": subject.tokenizer, "last_logits": "last_logits" in subject.onnx_options}
    if path.suffix.lower() == ".onnx":
        return subject.onnx_options | {"float16": options.float16}
    return subject.bounded_options() if kind_of(path).needs_bounds else {}


def _remarks(paths: Sequence[Path]) -> list[str]:
    """What each file asks of the place where it runs."""
    lines = []
    for path in paths:
        if is_folder(path) or (runtime := getattr(kind_of(path), "runtime", None)) is None:
            continue
        if release := fq.read_metadata(path).get("needs"):
            lines.append(f"{path.name} needs {release} or later")
        lines += runtime.remarks(path)
    return lines


def _report(subject: Subject, student: Captured, held_out: list[Any], data: list[Any]) -> fq.Report:
    """Only a lone sample leaves nothing to hold out."""
    samples = held_out or data
    noun = subject.noun if len(samples) == 1 else f"{subject.noun}s"
    relation = "that it was not quantized on" if held_out else "that it was quantized on"
    report = fq.report(subject.model, student, samples)
    if report.verdict == "good" and not held_out:
        report = replace(report, verdict="none", reason=FLATTERED)
    return replace(report, data=f"{len(samples)} {noun} {relation}, {_size_of(samples, subject)}")


def _size_of(samples: list[Any], subject: Subject) -> str:
    if not subject.takes_text:
        shapes = {tensors_in(sample)[0].shape[1:] for sample in samples}
        return f"of shape {list(shapes.pop())}" if len(shapes) == 1 else "of several shapes"
    lengths = [int(sample["attention_mask"].sum()) for sample in samples]
    if min(lengths) == max(lengths):
        return f"of {max(lengths):,} tokens"
    return f"of {min(lengths):,} to {max(lengths):,} tokens"
