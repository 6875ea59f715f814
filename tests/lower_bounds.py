"""Prints constraints that hold each dependency at the lower bound that pyproject.toml gives it."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = (entry for name in ("testing", "timm", "openvino") for entry in project["optional-dependencies"][name])
print("\n".join(entry.replace(">=", "==") for entry in (*project["dependencies"], *extras)))
