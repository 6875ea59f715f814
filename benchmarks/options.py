"""The command line that the benchmarks on pretrained models share."""

import argparse
from pathlib import Path


def folder_of_images(text: str) -> Path:
    if not all(Path(text, part).is_dir() for part in ("calib", "val")):
        raise argparse.ArgumentTypeError(f"{text!r} must be a folder that holds calib/ and val/")
    return Path(text)


def parser_with_images(description: str | None, models: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--images", type=folder_of_images, required=True, help="a folder with calib/ and val/")
    parser.add_argument("--models", nargs="+", default=models, help="timm or Hugging Face names")
    return parser
