"""The command's options. Each is used or refused."""

import argparse
import math
import re
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

import fxquant as fq
from fxquant.algorithms.kinds import KINDS as OUTPUT_WORDS
from fxquant.cli.files import KINDS

_LONGEST_SIDE = 16_384
_DATA = ("images", "text")
_NEEDS = {
    **dict.fromkeys(("count", "report", "checkpoint"), _DATA),
    **dict.fromkeys(("length", "samples"), ("text",)),
    "white": ("images",),
}

Command = Callable[[argparse.Namespace], None]


class _Once(argparse.Action):
    """argparse would keep the last value of a repeated option, and drop the others."""

    def __call__(self, parser: argparse.ArgumentParser, options: argparse.Namespace, values: Any, *_: Any) -> None:
        if self.dest in (given := vars(options).setdefault("given", set())):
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


def _version() -> str:
    try:
        return metadata.version("fxquant")
    except metadata.PackageNotFoundError:
        return "unknown, since this copy of fxquant is not installed"


def _parser(commands: Sequence[Command]) -> argparse.ArgumentParser:
    parser = _Parser(prog="fxquant", description="Quantize an image or a text model, and see what that did.")
    parser.add_argument("--version", action="version", version=_version())
    parsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in commands:
        own = parsers.add_parser(word := command.__name__, help=command.__doc__, description=command.__doc__)
        own.set_defaults(command=command)
        add = own.add_argument
        add("model", help="timm:NAME, hf:NAME, torchvision:NAME, or MODULE:FUNCTION that returns (model, transform)")
        add("--weights", help="a state_dict or training checkpoint in place of the pretrained weights, or 'random'")
        add("--size", type=_size, metavar="HEIGHT [WIDTH]", help="resize and crop to this")
        for name in ("--mean", "--std"):
            add(name, type=float, nargs="+", help="with --size; default: the model's own, or else ImageNet's")
        own.set_defaults(images=None, text=None, count=None, length=None, samples=None, white=None)
        if word != "inspect":
            add_data = own.add_mutually_exclusive_group(required=word == "compare").add_argument
            add_data("--images", type=lambda text: Path(text).expanduser(), help="a folder of images")
            add_data("--text", type=lambda text: Path(text).expanduser(), help="a file of UTF-8 text")
            add("--count", type=_positive, help="the most samples to use (default: 256, and 64 for a causal model)")
            add(
                "--length",
                type=_positive,
                help="the most tokens in a sample (default: as many as the file takes)",
            )
            add("--samples", choices=["lines", "pairs"], help="for an encoder (default: pairs for a reranker)")
            add("--output-kind", choices=list(OUTPUT_WORDS), help="what the outputs mean (default: as the model shows)")
            add("--white", type=_above_zero, help="its value in pictures of more than 8 bits, such as 4095")
        if word == "compare":
            add("file", type=_file_of(*KINDS), help="what quantize wrote")
            continue
        add("--precision", default="w8a8", help="such as w8a8 (default), w4a8, w8a8-dynamic or w4g32")
        add("--target", help=f"{', '.join(fq.targets.TARGETS)}; default: that of a .pte or .tflite, or the first")
        add("--override", type=_override, action="append", default=[], metavar="NAME=PRECISION", help="repeatable")
        if word == "quantize":
            for flags, suffixes in (("-o", "--output"), list(KINDS)), (("--report",), [".html", ".json"]):
                text, is_required = f"{', '.join(suffixes)}; repeatable", "-o" in flags
                add(*flags, type=_file_of(*suffixes), action="append", default=[], required=is_required, help=text)
            add("--effort", default="fast", help="fast (default) or thorough")
            add("--min-snr-db", type=_decibels, default="auto", help="widen layers until each output has it; or none")
            add("--checkpoint", help="a folder from which a run that was cut short goes on")
            add("--device", default="cpu", help="such as cuda")
    return parser


def parse(words: Sequence[str], commands: Sequence[Command]) -> argparse.Namespace:
    parser = _parser(commands)
    options = parser.parse_args(_with_sizes_joined(words))
    for name, needs in _NEEDS.items():
        if getattr(options, name, None) and not any(getattr(options, other) for other in needs):
            parser.error(f"--{name} needs {' or '.join(f'--{other}' for other in needs)}")
    names = [name for name, _ in getattr(options, "override", ())]
    if repeated := [name for name in names if names.count(name) > 1]:
        parser.error(f"--override names `{repeated[0]}` twice")
    return options
