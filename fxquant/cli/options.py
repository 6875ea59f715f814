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
    add = parser.add_argument_group("Model").add_argument
    names = "timm:NAME, hf:NAME, torchvision:NAME, ultralytics:FILE.pt, FILE.pt2"
    add("model", help=f"{names}, or MODULE:FUNCTION that returns (model, transform)")
    add(
        "--weights", metavar="FILE", help="a state_dict or a checkpoint in place of the pretrained weights, or 'random'"
    )
    add("--size", type=_size, metavar="HEIGHT [WIDTH]", help="resize and crop images to this size")
    for name in ("mean", "std"):
        meaning = f"with --size, the {name} that normalizes images (default: the model's own, or else ImageNet's)"
        add(f"--{name}", type=float, nargs="+", metavar="X", help=meaning)


def _add_data_options(parser: argparse.ArgumentParser, *, required: bool) -> None:
    group = parser.add_argument_group("Data")
    add = group.add_mutually_exclusive_group(required=required).add_argument
    add("--images", type=_path, metavar="FOLDER", help="a folder of images")
    add("--text", type=_path, metavar="FILE", help="a UTF-8 file: plain text, .jsonl, .csv or .tsv")
    add("--audio", type=_path, metavar="FOLDER", help="a folder of sound files, for a speech model")
    add = group.add_argument
    counts = f"{IMAGES}; {ROWS} for a causal language model or a captioner; {CLIPS} sounds"
    add("--count", type=_positive, metavar="N", help=f"the most samples to use (default: {counts})")
    columns = "the column of --text to read; give it twice for pairs, or for sources and targets"
    add("--column", action="append", metavar="NAME", help=columns)
    length = "the most tokens in a sample (default: as many as the model's file takes)"
    add("--length", type=_positive, metavar="N", help=length)
    samples = "whether an encoder gets single lines of text or pairs (default: pairs for a reranker)"
    add("--samples", choices=["lines", "pairs"], help=samples)
    add("--output-kind", choices=OUTPUT_KINDS, help="what the outputs mean (default: what the model shows)")
    white = "the value of white in images of more than 8 bits, such as 4095"
    add("--white", type=_above_zero, metavar="VALUE", help=white)


def _add_precision_options(parser: argparse.ArgumentParser, *, has_target: bool = True) -> None:
    add = parser.add_argument_group("Precision").add_argument
    add("--precision", help="such as w4a8, w8a8-dynamic or w4g32 (default: w8a8, or w8g32 for a causal language model)")
    override = "another precision for the layers that NAME matches, such as fc=float; may be repeated"
    add("--override", type=_override, action="append", default=[], metavar="NAME=PRECISION", help=override)
    if has_target:
        default = f"the target that an output's suffix needs, or else {TARGETS[0]}"
        add("--target", help=f"the runtime to quantize for: {', '.join(TARGETS)} (default: {default})")


def _add_fitting_options(parser: argparse.ArgumentParser, *, can_train: bool = False) -> None:
    add = parser.add_argument_group("Fitting").add_argument
    add("--effort", default="fast", help="fast (default), or thorough, which also trains each block of layers")
    snr = "widen layers until each output has this signal-to-noise ratio; none turns judging off (default: auto)"
    add("--min-snr-db", type=_decibels, default="auto", metavar="DB", help=snr)
    add("--checkpoint", metavar="FOLDER", help="keep progress here, so that an interrupted run can resume")
    add("--device", default="cpu", help="cpu (default) or cuda; under torchrun, cuda is each process's own GPU")
    if can_train:
        training = "train the student afterwards; the names of the subfolders of --images are the labels"
        add("--finetune", type=_positive, metavar="STEPS", help=training)


def _add_image_file_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Files of image models").add_argument
    add("--preprocess", action="store_true", help="make the file take uint8 frames, channels last, and normalize them")
    labels = "a file with the name of a class on each line (default: the model's own names)"
    add("--labels", type=_path, metavar="FILE", help=labels)


def _add_inspect_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(images=None, text=None, audio=None)
    parser.set_defaults(count=None, length=None, samples=None, column=None, white=None)
    _add_precision_options(parser)


def _add_quantize_options(parser: argparse.ArgumentParser) -> None:
    _add_data_options(parser, required=False)
    _add_precision_options(parser)
    _add_fitting_options(parser, can_train=True)
    add = parser.add_argument_group("Results of quantize").add_argument
    output = f"a file to write ({', '.join(SUFFIXES)}), or FOLDER/ for Hugging Face's tools; may be repeated"
    add("-o", "--output", type=_file_or_folder, action="append", required=True, metavar="PATH", help=output)
    report = "also save the report, as .html or .json; may be repeated"
    add("--report", type=_file_of(".html", ".json"), action="append", default=[], metavar="FILE", help=report)
    add("--layers", action="store_true", help="also print the report's tables of outputs and layers")
    add("--last-logits", action="store_true", help="make a language model's file compute only the last token's logits")
    add("--float16", action="store_true", help="with --target tensorrt, use float16 for what stays unquantized")
    _add_image_file_options(parser)


def _add_choose_options(parser: argparse.ArgumentParser) -> None:
    _add_data_options(parser, required=True)
    _add_precision_options(parser, has_target=False)
    _add_fitting_options(parser)
    add = parser.add_argument_group("Results of choose").add_argument
    add("-o", "--output", type=_path, required=True, metavar="FOLDER", help="the folder for each runtime's file")
    targets = "the runtimes to compare (default: all that run on this machine)"
    add("--targets", type=_names, action="extend", metavar="NAME,NAME", help=targets)
    add("--threads", type=_positive, default=1, metavar="N", help="the CPU threads to time each file on (default: 1)")
    _add_image_file_options(parser)


def _add_compare_options(parser: argparse.ArgumentParser) -> None:
    _add_data_options(parser, required=True)
    add = parser.add_argument_group("The file to compare").add_argument
    add("file", type=_file_or_folder, help="a file or a folder that quantize wrote")


COMMANDS = {
    "inspect": Command(
        "fxquant.cli.inspecting",
        "List the layers that would be quantized, and what would stay float and why.",
        _add_inspect_options,
    ),
    "quantize": Command(
        "fxquant.cli.quantizing",
        "Quantize a model, write its files, and print a report.",
        _add_quantize_options,
    ),
    "choose": Command(
        "fxquant.cli.choosing",
        "Quantize for each runtime that is installed, then time and score each file on this machine.",
        _add_choose_options,
    ),
    "compare": Command(
        "fxquant.cli.comparing",
        "Run a quantized file beside the float model. Use other data than it was quantized on.",
        _add_compare_options,
    ),
}


def add_options(name: str, parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=name)
    _add_model_options(parser)
    COMMANDS[name].add_options(parser)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fxquant", description="Quantize an image, text or speech model, and see what that did.")
    parser.add_argument("--version", action="version", version=_version())
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        add_options(name, subparsers.add_parser(name, help=command.summary, description=command.summary))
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
