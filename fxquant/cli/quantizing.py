"""`fxquant quantize`."""

import argparse
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import fxquant as fq
from fxquant.cli.files import kind_of, target_for
from fxquant.cli.finetuning import training_data
from fxquant.cli.inputs import keep_imported_code
from fxquant.cli.logits import fewer_logits, with_all_logits
from fxquant.cli.sampling import spread
from fxquant.cli.subjects import Subject, require_suitable_files, shortened_text, subject_of
from fxquant.files import keep, staged
from fxquant.graph.calls import Call
from fxquant.graph.devices import own_device
from fxquant.graph.module import Captured
from fxquant.graph.trees import map_tensors, tensors_in
from fxquant.passes import Batches
from fxquant.running.holding_out import choose_held_out, extents
from fxquant.running.ranks import Ranks

_SPARE = 1 / 8  # Up to this share of the samples is held out for the report, so that many more are read.


def quantize(options: argparse.Namespace) -> None:
    """Quantize on images or text, write the files, and print the report."""
    options.device = str(own_device(options.device))
    target = target_for(options.output, options.target)
    if options.weights not in (None, "random"):
        keep(Path(options.weights).expanduser())
    _require_writable([*options.output, *options.report])
    subject = subject_of(options, spare=_SPARE)
    require_suitable_files(subject, options.output)

    samples = [sample for batch in subject.batches for sample in _samples_of(batch)]
    example = _example_from(samples[0], subject, options.device)
    fewer = fewer_logits(subject.model, samples[0])
    data, held_out = _split([_with(sample, fewer) for sample in samples], subject.wanted)
    training = training_data(subject, data, held_out, options) if options.finetune else None
    keep_imported_code()
    _require_writable([*options.output, *options.report])  # Only now are all the files known that the run reads.

    has_data = bool(options.images or options.text)
    batches = Batches(data, joins_rows=not options.length) if has_data else None
    student = _student(subject, _with(example, fewer), batches, target, options)
    if options.finetune:
        student = fq.finetune(subject.model, student, training, options.finetune, checkpoint=options.checkpoint)
    if int(os.environ.get("RANK", 0)) != 0:  # Under `torchrun`, only the first process writes.
        return
    _write(with_all_logits(student, fewer, example), example, subject, options.output)
    if has_data:
        report = _report(subject, student, held_out, data)
        print(report)
        for path in options.report:
            report.save(path)

    how = f"on {len(data)} {subject.noun}s" if has_data else "without data, and so not judged"
    written = [f"{path} ({path.stat().st_size / 1e6:.2f} MB)" for path in options.output]
    print(f"quantized {how}; wrote", ", ".join([*written, *map(str, options.report)]))
    if subject.preparation:
        print(f"inputs are float32 {list(example.shape[1:])}, prepared by:", *subject.preparation.split())


def _require_writable(paths: Sequence[Path]) -> None:
    """Try each path ahead of the long work."""
    for index, path in enumerate(paths):
        for earlier in paths[:index]:
            if earlier.resolve() == path.resolve():
                raise fq.ConfigError(f"`{earlier}` and `{path}` are one file")
        with staged(path):
            pass


def _samples_of(batch: Any) -> Iterator[Any]:
    """Each sample as a batch of one: a tensor of one picture, or a dict of one text's tokens."""
    call = Call.of(batch)
    axes = (0,) * len(tensors_in(call))
    for index in torch.arange(call.batch_size(axes)).split(1):
        sample = call.rows(axes, index)
        yield sample.kwargs or sample.args[0]


def _example_from(sample: Any, subject: Subject, device: str) -> Any:
    if subject.onnx_options.get("kv_cache"):
        sample = shortened_text(sample)
    return map_tensors(lambda x: x.to(device), sample)


def _with(sample: Any, arguments: dict[str, Any]) -> Any:
    return sample | arguments if arguments else sample


def _split(samples: list[Any], wanted: int) -> tuple[list[Any], list[Any]]:
    """Up to `wanted` samples to quantize on, and the samples that are held out for the report."""
    places = choose_held_out([extent for sample in samples for extent in extents(Call.of(sample), None)], Ranks())
    held_out = [samples[place] for place in sorted(places)]
    others = [sample for place, sample in enumerate(samples) if place not in places]
    return [others[place] for place in spread(len(others), wanted)], held_out


def _student(
    subject: Subject, example: Any, data: Batches | None, target: str, options: argparse.Namespace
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
        )
    except fq.DataError as error:
        if data is not None:
            raise
        raise fq.DataError(f"give --images or --text, since {error}") from None


def _write(student: Captured, example: Any, subject: Subject, paths: Sequence[Path]) -> None:
    """A saved student goes first. It cannot be refused, so the work is kept even if an export fails."""
    for path in sorted(paths, key=lambda path: path.suffix.lower() != ".safetensors"):
        export_options = subject.onnx_options if path.suffix.lower() == ".onnx" else {}
        kind_of(path).write(student, example, path, **export_options)


def _report(subject: Subject, student: Captured, held_out: list[Any], data: list[Any]) -> fq.Report:
    """Only a lone sample leaves nothing to hold out."""
    samples = held_out or data
    noun = subject.noun if len(samples) == 1 else f"{subject.noun}s"
    relation = "that it was not quantized on" if held_out else "that it was quantized on"
    report = fq.report(subject.model, student, samples)
    return replace(report, data=f"{len(samples)} {noun} {relation}, {_size_of(samples, subject)}")


def _size_of(samples: list[Any], subject: Subject) -> str:
    if not subject.takes_text:
        is_one_shape = all(sample.shape == samples[0].shape for sample in samples)
        return f"of shape {list(samples[0].shape[1:])}" if is_one_shape else "of several shapes"
    lengths = [int(sample["attention_mask"].sum()) for sample in samples]
    if min(lengths) == max(lengths):
        return f"of {max(lengths):,} tokens"
    return f"of {min(lengths):,} to {max(lengths):,} tokens"
