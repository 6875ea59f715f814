"""`inspect`, `quantize` and `compare`."""

import argparse
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

import torch
from tabulate import tabulate
from torch import Tensor

import fxquant as fq
from fxquant.algorithms.metrics import centred, divergences
from fxquant.cli.files import KINDS, kind_of, target_for
from fxquant.cli.subjects import Subject, subject_of
from fxquant.errors import summary
from fxquant.files import staged
from fxquant.graph.calls import Call
from fxquant.graph.trees import Noise, map_tensors, tensors_in, without_caches
from fxquant.passes import Distill, Equalize, Repair

_LONGEST_SIDE = 16_384


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _size(text: str) -> tuple[int, int]:
    sides = [_positive(side) for side in re.split("[xX,\u00d7]", text, maxsplit=1)]
    if max(sides) > _LONGEST_SIDE:
        raise argparse.ArgumentTypeError(f"{text!r} has a side of more than {_LONGEST_SIDE} pixels")
    return sides[0], sides[-1]


def _with_sizes_joined(words: Sequence[str]) -> list[str]:
    """An option with a varying number of values would also take a file name that follows it."""
    joined: list[str] = []
    for word in words:
        is_width = joined[-2:-1] == ["--size"] and word.isdecimal() and joined[-1].isdecimal()
        joined.append(f"{joined.pop()}x{word}" if is_width else word)
    return joined


def _decibels(text: str) -> float | str | None:
    return {"auto": "auto", "none": None}[text.lower()] if text.lower() in ("auto", "none") else float(text)


def _override(text: str) -> tuple[str, str]:
    if "=" not in text:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=PRECISION, such as fc=float")
    return text.rpartition("=")[::2]


def _file_of(*suffixes: str) -> Callable[[str], Path]:
    def read(text: str) -> Path:
        if Path(text).suffix.lower() not in suffixes:
            raise argparse.ArgumentTypeError(f"`{text}` must end in one of {', '.join(suffixes)}")
        return Path(text).expanduser()

    return read


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fxquant", description="Quantize an image or a text model, and see what that did.")
    parser.add_argument("--version", action="version", version=version("fxquant"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (inspect, quantize, compare):
        own = commands.add_parser(command.__name__, help=command.__doc__, description=command.__doc__)
        own.set_defaults(command=command)
        add = own.add_argument
        add("model", help="timm:NAME, hf:NAME, torchvision:NAME, or MODULE:FUNCTION that returns (model, transform)")
        add("--weights", help="a state_dict or training checkpoint in place of the pretrained weights, or 'random'")
        add("--size", type=_size, metavar="HEIGHT [WIDTH]", help="resize and crop to this")
        for name in ("--mean", "--std"):
            add(name, type=float, nargs="+", help="with --size; default: the model's own, or else ImageNet's")
        own.set_defaults(images=None, text=None, count=None, length=None)
        if command is not inspect:
            add_data = own.add_mutually_exclusive_group(required=command is compare).add_argument
            add_data("--images", type=lambda text: Path(text).expanduser(), help="a folder of images")
            add_data("--text", type=lambda text: Path(text).expanduser(), help="a file of UTF-8 text")
            add("--count", type=_positive, help="the most samples to use (default: 256, and 64 for a causal model)")
            add("--length", type=_positive, help="the most tokens in a sample (default: 128)")
        if command is compare:
            add("file", type=_file_of(*KINDS), help="what quantize wrote")
            continue
        add("--precision", default="w8a8", help="such as w8a8 (default), w4a8, w8a8-dynamic or w4g32")
        add("--target", help=f"{', '.join(fq.targets.TARGETS)}; default: that of a .pte or .tflite, or the first")
        add("--override", type=_override, action="append", default=[], metavar="NAME=PRECISION", help="repeatable")
        if command is quantize:
            for flags, suffixes in (("-o", "--output"), list(KINDS)), (("--report",), [".html", ".json"]):
                text, is_required = f"{', '.join(suffixes)}; repeatable", "-o" in flags
                add(*flags, type=_file_of(*suffixes), action="append", default=[], required=is_required, help=text)
            add("--effort", default="fast", help="fast (default) or thorough")
            add("--min-snr-db", type=_decibels, default="auto", help="widen layers until each output has it; or none")
            add("--checkpoint", help="a folder from which a run that was cut short goes on")
            add("--device", default="cpu", help="such as cuda")
    return parser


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
    print(f"{len(groups)} groups; {report.quantized_share:.1%} of conv and Linear weights would be quantized")


def quantize(options: argparse.Namespace) -> None:
    """Quantize on images or text, write the files, and print the report."""
    target = target_for(options.output, options.target)
    for path in (*options.output, *options.report):  # before the long work
        if options.weights and path.resolve() == Path(options.weights).expanduser().resolve():
            raise fq.ConfigError(f"`{path}` holds the float weights, and would be overwritten")
        with staged(path):
            pass
    subject = subject_of(options, spare=1 / 8)
    _check_kinds(subject, options.output)
    samples = [_row(batch, index) for batch in subject.batches for index in range(len(tensors_in(batch)[0]))]
    held_out, has_data = samples[1::9], bool(options.images or options.text)
    data = [sample for index, sample in enumerate(samples) if index % 9 != 1][: subject.wanted]
    if options.report and not has_data:
        raise fq.ConfigError("--report needs --images or --text")
    model, example = subject.model.to(options.device), map_tensors(lambda x: x.to(options.device), data[0])
    settings = (options.precision, target, options.effort, dict(options.override))
    more = {"min_snr_db": options.min_snr_db, "checkpoint": options.checkpoint}
    try:
        student = fq.quantize(model, example, data if has_data else None, *settings, **more)
    except fq.DataError as error:
        raise error if has_data else fq.DataError(f"give --images or --text, since {error}") from None
    if int(os.environ.get("RANK", 0)):
        return
    # First the one form that cannot be refused.
    for path in sorted(options.output, key=lambda path: path.suffix.lower() != ".safetensors"):
        kind_of(path).write(student, example, path, **subject.onnx_options if path.suffix.lower() == ".onnx" else {})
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
    model, noise, seconds, quantized = subject.model, Noise(), [0.0, 0.0], None
    errors: list[Tensor] = []
    agreements: list[Tensor] = []
    for batch in subject.batches:
        quantized = quantized or kind.open(options.file, model, map_tensors(lambda x: x[:2], batch))
        answers = []
        for side, function in enumerate([model, quantized]):
            started = time.perf_counter()
            answers.append(without_caches(Call.of(batch).on(function)))
            seconds[side] += time.perf_counter() - started
        results = list(map(tensors_in, answers))
        shapes = [[list(y.shape) for y in result] for result in results]
        if shapes[0] != shapes[1]:
            raise fq.ModelError(f"`{options.file}` gives shapes {shapes[1]}, but the model gives {shapes[0]}")
        if subject.noun == "text":  # a row for each token that is no padding
            results = [
                [centred(y)[batch["attention_mask"] > 0] if y.dim() == 3 else y for y in each] for each in results
            ]
        noise.add(*results)
        if (
            results[0][0].dim() == 2
            and results[0][0].shape[1] > 1
            and (subject.noun == "image" or hasattr(answers[0], "logits"))
        ):
            exact, found = (result[0] for result in results)
            errors.append(divergences(exact, found))
            agreements.append(exact.argmax(1) == found.argmax(1))
    rows = [("output SNR (dB)", f"{noise.decibels:.1f}")]
    if errors:
        rows += [("KL divergence from float", f"{torch.cat(errors).mean():.4f}")]
        rows += [("top-1 agreement with float", f"{torch.cat(agreements).double().mean():.1%}")]
    size = sum(x.nbytes for x in set(model.state_dict(keep_vars=True).values()))
    rows += [("size, as a share of the float weights", f"{options.file.stat().st_size / size:.2f}")]
    rows += [("time, as a share of the float model's in torch", f"{seconds[1] / seconds[0]:.2f}")]
    print(tabulate(rows, tablefmt="plain", disable_numparse=True))


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(_with_sizes_joined(sys.argv[1:] if arguments is None else arguments))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print("fxquant: warning:", message, file=sys.stderr)
            options.command(options)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        message = str(error) if isinstance(error, fq.Error) else summary(error)
        print("fxquant: error:", *message.split(), file=sys.stderr)
        return 1
    return 0
