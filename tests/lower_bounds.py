"""Prints constraints that hold each dependency at the lower bound that pyproject.toml gives it."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
BOUNDED_EXTRAS = ("testing", "timm", "openvino", "draw")
extras = (entry for name in BOUNDED_EXTRAS for entry in project["optional-dependencies"][name])
print("\n".join(entry.replace(">=", "==") for entry in (*project["dependencies"], *extras)))
