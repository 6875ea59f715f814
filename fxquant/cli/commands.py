"""`inspect`, `quantize` and `compare`."""

import argparse
import os
import sys
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch import nn

import fxquant as fq
from fxquant.accuracy.evidence import decide_output_kinds
from fxquant.accuracy.result import least_db
from fxquant.accuracy.tally import Tally, output_row
from fxquant.cli.files import kind_of, target_for
from fxquant.cli.inputs import keep_imported_code, keeping_what_is_read
from fxquant.cli.logits import fewer_logits, with_all_logits
from fxquant.cli.options import parse
from fxquant.cli.sampling import spread
from fxquant.cli.subjects import Subject, subject_of
from fxquant.errors import summary
from fxquant.files import keep, staged
from fxquant.graph.calls import Call
from fxquant.graph.info import info_of
from fxquant.graph.trees import map_tensors, named_tensors, tensors_in, without_caches
from fxquant.passes import Batches, Distill, Equalize, Repair
from fxquant.running.holding_out import choose_held_out, extents
from fxquant.running.outputs import stored_kind
from fxquant.running.ranks import Ranks

_LONGEST_EXAMPLE = 128


def inspect(options: argparse.Namespace) -> None:
    """List the groups that would be quantized, and what would stay float and why."""
    model, (example,), *_ = subject_of(options)
    recipe = fq.recipe(example, options.precision, target_for((), options.target), overrides=dict(options.override))
    graph = fq.capture(model, example)
    groups = [(match.kind, ", ".join(match.names)) for match in fq.find_groups(graph)]
    print(tabulate(groups, ("group", "modules"), disable_numparse=True), end="\n\n")
    report = fq.report(model, recipe.without(Equalize, Distill, Repair)(graph), example)
    if report.left_float:
        print(tabulate(report.left_float, ("left float", "reason"), disable_numparse=True), end="\n\n")
    print(f"{len(groups)} groups; {report.quantized_share:.1%} of the weights would be quantized")


def quantize(options: argparse.Namespace) -> None:
    """Quantize on images or text, write the files, and print the report."""
    target = target_for(options.output, options.target)
    if options.weights not in (None, "random"):
        keep(Path(options.weights).expanduser())
    _check_writable([*options.output, *options.report])
    subject = subject_of(options, spare=1 / 8)
    _check_kinds(subject, options.output)
    samples = [_row(batch, index) for batch in subject.batches for index in range(len(tensors_in(batch)[0]))]
    example, fewer = samples[0], fewer_logits(subject.model, samples[0])
    if subject.onnx_options.get("kv_cache"):  # Capture and export run the example many times.
        example = map_tensors(lambda x: x[:, :_LONGEST_EXAMPLE], example)
    example = map_tensors(lambda x: x.to(options.device), example)
    samples = [sample | fewer for sample in samples] if fewer else samples
    places = choose_held_out([extent for sample in samples for extent in extents(Call.of(sample), None)], Ranks())
    held_out, has_data = [samples[place] for place in sorted(places)], bool(options.images or options.text)
    data = [sample for place, sample in enumerate(samples) if place not in places]
    data = [data[place] for place in spread(len(data), subject.wanted)]
    keep_imported_code()
    _check_writable([*options.output, *options.report])  # again, now that all inputs have been read
    model, first = subject.model.to(options.device), example | fewer if fewer else example
    settings = (options.precision, target, options.effort, dict(options.override))
    more = {"min_snr_db": options.min_snr_db, "output_kinds": options.output_kind, "checkpoint": options.checkpoint}
    batches = Batches(data, joins_rows=not options.length) if has_data else None
    try:
        student = fq.quantize(model, first, batches, *settings, **more)
    except fq.DataError as error:
        raise error if has_data else fq.DataError(f"give --images or --text, since {error}") from None
    if int(os.environ.get("RANK", 0)):
        return
    whole = with_all_logits(student, fewer, example)
    # First the one form that cannot be refused.
    for path in sorted(options.output, key=lambda path: path.suffix.lower() != ".safetensors"):
        kind_of(path).write(whole, example, path, **subject.onnx_options if path.suffix.lower() == ".onnx" else {})
    if has_data:
        scored = f"{subject.noun}s that it was not" if held_out else f"the one {subject.noun} that it was"
        print(report := fq.report(model, student, held_out or data, data_name=f"{scored} quantized on"))
        for path in options.report:
            report.save(path)
    how = f"on {len(data)} {subject.noun}s" if has_data else "without data, and so not judged"
    written = [f"{path} ({path.stat().st_size / 1e6:.2f} MB)" for path in options.output]
    print(f"quantized {how}; wrote", ", ".join([*written, *map(str, options.report)]))
    if subject.preparation:
        print(
            f"inputs are float32 {list(tensors_in(example)[0].shape[1:])}, prepared by:", *subject.preparation.split()
        )


def _check_writable(paths: Sequence[Path]) -> None:
    """Ahead of the long work."""
    for index, path in enumerate(paths):
        if same := [other for other in paths[:index] if other.resolve() == path.resolve()]:
            raise fq.ConfigError(f"`{same[0]}` and `{path}` are one file")
        with staged(path):
            pass


def _row(batch: Any, index: int) -> Any:
    return map_tensors(lambda x: x[index : index + 1], batch)


def _check_kinds(subject: Subject, paths: Sequence[Path]) -> None:
    for path in (path for path in paths if subject.noun == "text" and not kind_of(path).holds_text):
        raise fq.ConfigError(f"`{path}`: for a text model the command takes only .onnx and .safetensors files")


@torch.no_grad()
def compare(options: argparse.Namespace) -> None:
    """Run a quantized file beside the float model. Use other images than it was quantized on."""
    if not options.file.is_file():
        raise fq.ConfigError(f"`{options.file}` does not exist")
    kind = kind_of(options.file)
    subject = subject_of(options, size_of_file=options.images and kind.picture_size(options.file))
    _check_kinds(subject, [options.file])
    model, seconds, quantized = subject.model, [0.0, 0.0], None
    tallies: dict[str, Tally] = {}
    for batch in subject.batches:
        if quantized is None:
            example = map_tensors(lambda x: x[:2], batch)
            quantized, tallies = kind.open(options.file, model, example), _tallies(model, example, options)
        answers = []
        for side, function in enumerate([model, quantized]):
            started = time.perf_counter()
            answers.append(without_caches(Call.of(batch).on(function)))
            seconds[side] += time.perf_counter() - started
        results = list(map(tensors_in, answers))
        shapes = [[list(y.shape) for y in result] for result in results]
        if shapes[0] != shapes[1]:
            raise fq.ModelError(f"`{options.file}` gives shapes {shapes[1]}, but the model gives {shapes[0]}")
        for (name, exact), found in zip(named_tensors(answers[0], "output").items(), results[1], strict=True):
            if subject.noun == "text" and exact.dim() == 3:  # Each token that is no padding is a sample.
                exact, found = (y[batch["attention_mask"] > 0] for y in (exact, found))
            if name in tallies:
                tallies[name].add(found, exact, None, None)
    outputs = [output_row(name, [tally.finish()]) for name, tally in tallies.items()]
    rows = [("output SNR (dB)", f"{least_db(outputs):.1f}")]
    if first := next((row for row in outputs if row.kl is not None and (row.kind != "values" or options.images)), None):
        rows += [("KL divergence from float", f"{first.kl:.4f}")]
        rows += [("top-1 agreement with float", f"{first.agreement:.1%}")]
    size = sum(x.nbytes for x in set(model.state_dict(keep_vars=True).values()))
    rows += [("size, as a share of the float weights", f"{options.file.stat().st_size / size:.2f}")]
    rows += [("time, as a share of the float model's in torch", f"{seconds[1] / seconds[0]:.2f}")]
    print(tabulate(rows, tablefmt="plain", disable_numparse=True))


def _tallies(model: nn.Module, example: Any, options: argparse.Namespace) -> dict[str, Tally]:
    """One for each float output, by its name."""
    if options.text:
        example = map_tensors(lambda x: x[:, :_LONGEST_EXAMPLE], example)
    graph = fq.capture(model, example)
    decide_output_kinds(graph, options.output_kind)
    return {name: Tally(stored_kind(graph, name)) for name in info_of(graph).output_kinds or ()}


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(sys.argv[1:] if arguments is None else arguments, [inspect, quantize, compare])
    try:
        with warnings.catch_warnings(), keeping_what_is_read():
            warnings.showwarning = lambda message, *_: print("fxquant: warning:", message, file=sys.stderr)
            options.command(options)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        message = str(error) if isinstance(error, fq.Error) else summary(error)
        print("fxquant: error:", *message.split(), file=sys.stderr)
        return 1
    return 0
