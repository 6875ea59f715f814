"""The command's options. Each is used or refused. Nothing here imports torch, so `--help` answers at once."""

import argparse
import math
import os
import re
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

# The library's own tables need torch, so their names are repeated here. A test holds the two equal.
TARGETS = ("onnxruntime", "openvino", "executorch", "litert", "litert-micro", "qnn", "tensorrt", "ascend", "pytorch")
"""The default comes first."""
SUFFIXES = (".onnx", ".pte", ".tflite", ".pt2", ".pt", ".safetensors")
OUTPUT_KINDS = ("values", "classes", "tokens", "embedding")

IMAGES = 256
"""The default of `--count` for pictures. More would steady the ranges a little, and take longer."""
ROWS = 64
"""The default of `--count` for a causal model. More would mainly cost time."""
CLIPS = 32
"""The default of `--count` for sounds. A clip has hundreds of frames."""

_LONGEST_SIDE = 16_384  # A larger size is surely a slip, and one float picture of it would take gigabytes.
# Each of these options has an effect only beside one of the options that it is paired with.
_NEEDS = {
    "count": ("images", "text", "audio"),
    "report": ("images", "text", "audio"),
    "layers": ("images", "text", "audio"),
    "checkpoint": ("images", "text", "audio"),
    "finetune": ("images", "text"),
    "length": ("text",),
    "samples": ("text",),
    "column": ("text",),
    "white": ("images",),
}


class Command(NamedTuple):
    module: str
    """The module with the function of the command's name. It is imported once the options have been read."""
    summary: str
    add_options: Callable[[argparse.ArgumentParser], None]


class _Once(argparse.Action):
    """argparse would keep the last value of a repeated option, and drop the others."""

    def __call__(self, parser: argparse.ArgumentParser, options: argparse.Namespace, values: Any, *_: Any) -> None:
        given = vars(options).setdefault("given", set())
        if self.dest in given:
            parser.error(f"{self.option_strings[-1]} may be given only once")
        given.add(self.dest)
        setattr(options, self.dest, values)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.register("action", None, _Once)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _above_zero(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return float(text)


def _size(text: str) -> tuple[int, int]:
    sides = [_positive(side) for side in re.split("[xX,\u00d7]", text, maxsplit=1)]
    if max(sides) > _LONGEST_SIDE:
        raise argparse.ArgumentTypeError(f"{text!r} has a side of more than {_LONGEST_SIDE} pixels")
    return sides[0], sides[-1]


def _with_sizes_joined(words: Sequence[str]) -> list[str]:
    """Turn `--size 240 320` into `--size 240x320`. With `nargs`, argparse would also take a file name that follows."""
    joined: list[str] = []
    for word in words:
        follows_height = joined[-2:-1] == ["--size"] and joined[-1].isdecimal()
        if follows_height and word.isdecimal():
            joined[-1] += f"x{word}"
        else:
            joined.append(word)
    return joined


def _decibels(text: str) -> float | str | None:
    if text.lower() == "auto":
        return "auto"
    if text.lower() == "none":
        return None
    return float(text)


def _override(text: str) -> tuple[str, str]:
    if "=" not in text:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=PRECISION, such as fc=float")
    name, _, precision = text.rpartition("=")
    return name, precision


def _names(text: str) -> list[str]:
    return text.split(",")


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _file_of(*suffixes: str) -> Callable[[str], Path]:
    def read(text: str) -> Path:
        if Path(text).suffix.lower() not in suffixes:
            raise argparse.ArgumentTypeError(f"`{text}` must end in one of {', '.join(suffixes)}")
        return _path(text)

    return read


def is_folder(path: Path) -> bool:
    """For a path that `_file_or_folder` has read."""
    return path.suffix.lower() not in SUFFIXES


def names_folder(options: argparse.Namespace) -> bool:
    """Whether the command writes or runs a folder for the tools of Hugging Face."""
    if options.command == "quantize":
        return any(map(is_folder, options.output))
    return options.command == "compare" and is_folder(options.file)


def _file_or_folder(text: str) -> Path:
    """A new folder needs its slash, so that a slip in a suffix makes none."""
    path = _path(text)
    has_slash = text.endswith(("/", os.sep))
    if is_folder(path) and not (has_slash or path.is_dir()):
        raise argparse.ArgumentTypeError(f"`{text}` must end in one of {', '.join(SUFFIXES)}, or in / for a folder")
    if has_slash and not is_folder(path):
        raise argparse.ArgumentTypeError(f"`{text}` is a folder, and must not be named like a {path.suffix} file")
    return path


def _version() -> str:
    try:
        return metadata.version("fxquant")
    except metadata.PackageNotFoundError:
        return "unknown, since this copy of fxquant is not installed"


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        help="timm:NAME, hf:NAME, torchvision:NAME, ultralytics:FILE.pt, FILE.pt2, "
        "or MODULE:FUNCTION that returns (model, transform)",
    )
    add("--weights", help="a state_dict or training checkpoint in place of the pretrained weights, or 'random'")
    add("--size", type=_size, metavar="HEIGHT [WIDTH]", help="resize and crop to this")
    for name in ("--mean", "--std"):
        add(name, type=float, nargs="+", help="with --size; default: the model's own, or else ImageNet's")


def _add_data_options(parser: argparse.ArgumentParser, *, required: bool) -> None:
    source = parser.add_mutually_exclusive_group(required=required)
    source.add_argument("--images", type=_path, help="a folder of images")
    source.add_argument("--text", type=_path, help="a UTF-8 file: plain text, .jsonl, .csv or .tsv")
    source.add_argument("--audio", type=_path, help="a folder of sound files, for a speech model")
    add = parser.add_argument
    counts = f"{IMAGES}; {ROWS} for a causal model or a captioner; {CLIPS} sounds"
    add("--count", type=_positive, help=f"the most samples to use (default: {counts})")
    add("--column", action="append", metavar="NAME", help="of --text; twice for pairs, or for sources and targets")
    add("--length", type=_positive, help="the most tokens in a sample (default: as many as the file takes)")
    add("--samples", choices=["lines", "pairs"], help="for an encoder (default: pairs for a reranker)")
    add("--output-kind", choices=OUTPUT_KINDS, help="what the outputs mean (default: as the model shows)")
    add("--white", type=_above_zero, help="its value in pictures of more than 8 bits, such as 4095")


def _add_precision_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--precision", help="such as w4a8, w8a8-dynamic or w4g32 (default: w8a8, and w8g32 for a causal model)")
    add("--override", type=_override, action="append", default=[], metavar="NAME=PRECISION", help="repeatable")


def _add_target_option(parser: argparse.ArgumentParser) -> None:
    default = f"the one that an output needs, or else {TARGETS[0]}"
    parser.add_argument("--target", help=f"{', '.join(TARGETS)}; default: {default}")


def _add_fitting_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--effort", default="fast", help="fast (default) or thorough")
    add("--min-snr-db", type=_decibels, default="auto", help="widen layers until each output has it; or none")
    add("--checkpoint", help="a folder from which a run that was cut short goes on")
    add("--device", default="cpu", help="such as cuda, which under torchrun is each rank's own GPU")


def _add_file_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--preprocess", action="store_true", help="files take uint8 frames, channels last, and normalize them")
    add("--labels", type=_path, metavar="FILE", help="the name of a class on each line (default: the model's own)")


def _add_inspect_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(images=None, text=None, audio=None)
    parser.set_defaults(count=None, length=None, samples=None, column=None, white=None)
    _add_precision_options(parser)
    _add_target_option(parser)


def _add_quantize_options(parser: argparse.ArgumentParser) -> None:
    _add_data_options(parser, required=False)
    _add_precision_options(parser)
    _add_target_option(parser)
    _add_fitting_options(parser)
    _add_file_options(parser)
    add = parser.add_argument
    suffixes = ", ".join(SUFFIXES)
    add("-o", "--output", type=_file_or_folder, action="append", required=True, help=f"{suffixes}, FOLDER/; repeatable")
    add("--last-logits", action="store_true", help="a causal model's file computes only its last token's logits")
    add("--report", type=_file_of(".html", ".json"), action="append", default=[], help=".html, .json; repeatable")
    add("--float16", action="store_true", help="for --target tensorrt: float16 for what stays unquantized")
    add("--layers", action="store_true", help="also print the tables of outputs and layers")
    add("--finetune", type=_positive, metavar="STEPS", help="then train, with labels from the names of subfolders")


def _add_choose_options(parser: argparse.ArgumentParser) -> None:
    _add_data_options(parser, required=True)
    add = parser.add_argument
    add("-o", "--output", type=_path, required=True, metavar="FOLDER", help="it gets one file for each runtime")
    add("--targets", type=_names, action="extend", metavar="NAME,NAME", help="default: all that run on this machine")
    add("--threads", type=_positive, default=1, help="the CPU threads on which each file is timed (default: 1)")
    _add_precision_options(parser)
    _add_fitting_options(parser)
    _add_file_options(parser)


def _add_compare_options(parser: argparse.ArgumentParser) -> None:
    _add_data_options(parser, required=True)
    parser.add_argument("file", type=_file_or_folder, help="what quantize wrote")


COMMANDS = {
    "inspect": Command(
        "fxquant.cli.inspecting",
        "List the groups that would be quantized, and what would stay float and why.",
        _add_inspect_options,
    ),
    "quantize": Command(
        "fxquant.cli.quantizing",
        "Quantize on images or text, write the files, and print the report.",
        _add_quantize_options,
    ),
    "choose": Command(
        "fxquant.cli.choosing",
        "Quantize for each runtime that is installed, then time and score each file on this machine.",
        _add_choose_options,
    ),
    "compare": Command(
        "fxquant.cli.comparing",
        "Run a quantized file beside the float model. Use other images than it was quantized on.",
        _add_compare_options,
    ),
}


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fxquant", description="Quantize an image, text or speech model, and see what that did.")
    parser.add_argument("--version", action="version", version=_version())
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.summary, description=command.summary)
        subparser.set_defaults(command=name)
        _add_model_options(subparser)
        command.add_options(subparser)
    return parser


def parse(words: Sequence[str]) -> argparse.Namespace:
    """The result's `command` is a key of `COMMANDS`."""
    parser = _parser()
    options = parser.parse_args(_with_sizes_joined(words))
    for name, needs in _NEEDS.items():
        if getattr(options, name, None) and not any(getattr(options, other) for other in needs):
            parser.error(f"--{name} needs {' or '.join(f'--{other}' for other in needs)}")
    names = [name for name, _ in getattr(options, "override", ())]
    for name in names:
        if names.count(name) > 1:
            parser.error(f"--override names `{name}` twice")
    return options
