"""The kinds of file that the command writes and runs, by suffix. Each runtime brings its own."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

import fxquant as fq
from fxquant.cli.options import is_folder
from fxquant.export import isolation
from fxquant.export.job import Run
from fxquant.export.runtime import InputShapes
from fxquant.graph.trees import tensors_in
from fxquant.runtimes import catalog
from fxquant.saving.student import example_shape
from fxquant.targets import DEFAULT_TARGET, TARGETS


class Kind:
    """A saved student. Every other kind of file is a runtime's."""

    target: str | None = None
    """The target that such a file needs, if it needs one."""
    best_target: str | None = None
    """The target with which such a file is fastest. It is None for a saved student."""
    holds_text = True
    holds_kv_cache = True
    needs_bounds = False

    def require_package(self) -> None:
        pass

    def write(self, student: fx.GraphModule, example: Any, path: Path, **options: Any) -> None:
        fq.save(student, path)

    def open(self, path: Path, model: nn.Module, example: Any) -> Callable[..., Any]:
        """A function that is called as the model is."""
        return fq.load(model, example, path)

    def first_shape(self, path: Path) -> Sequence[int | None]:
        return example_shape(path)

    def picture_size(self, path: Path) -> tuple[int, int] | None:
        """The height and width that the file was made for, if it says."""
        if "height" in (recorded := fq.read_metadata(path).get("preprocessing", {})):
            return (recorded["height"], recorded["width"]) if recorded["height"] and recorded["width"] else None
        match self.first_shape(path):
            case [_, _, int(height), int(width)]:
                return height, width
        return None


@dataclass
class _RuntimeFile(Kind):
    runtime: fq.Runtime
    best_target: str = DEFAULT_TARGET.name
    target: str | None = None

    def __post_init__(self) -> None:
        self.holds_text = self.runtime.holds_text_models
        self.holds_kv_cache = self.runtime.holds_kv_cache
        self.needs_bounds = self.runtime.needs_bounds

    def require_package(self) -> None:
        if not self.runtime.is_installed:
            raise fq.ConfigError(f"a {self.runtime.suffix} file needs: {self.runtime.install_command}")

    def write(self, student: fx.GraphModule, example: Any, path: Path, **options: Any) -> None:
        if self.runtime.suffix == ".onnx":  # The student's target says which dialect.
            fq.export_onnx(student, example, path, **options)
        else:
            self.runtime.export(student, example, path, **options)

    def open(self, path: Path, model: nn.Module, example: Any) -> Callable[..., Any]:
        with isolation.in_this_process():  # The command reports the file's time.
            run = self.runtime.load(path)
        if isinstance(example, dict):
            return functools.partial(on_tokens, run, self.runtime.input_shapes(path))
        match self.first_shape(path):
            case [1, *_]:
                return functools.partial(_one_by_one, run)
        return lambda batch: run([batch])

    def first_shape(self, path: Path) -> Sequence[int | None]:
        return next(iter(self.runtime.input_shapes(path).values()), [])


class _Folder(_RuntimeFile):
    """A folder for the tools of Hugging Face."""

    def write(self, student: fx.GraphModule, example: Any, path: Path, **options: Any) -> None:
        fq.export_pretrained(student, example, path, **options)

    def picture_size(self, path: Path) -> None:
        """The folder takes what the model's own processor gives."""


def on_tokens(run: Run, shapes: InputShapes, **tokens: Tensor) -> list[Tensor]:
    """A file with a KV cache is given an empty cache, and only its logits are returned."""
    mask = tokens.get("attention_mask", torch.ones(1, 1))  # A sound may have none.
    tokens["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    cached = [name for name in shapes if "past_key" in name]
    for name in cached:
        _, heads, _, width = shapes[name]
        tokens[name] = torch.zeros(len(mask), heads or 1, 0, width or 1)
    if unknown := [name for name in shapes if name not in tokens]:
        raise fq.ModelError(f"the file takes {unknown}, so it was not exported from this model")
    inputs = [tokens[name] for name in shapes]
    takes_one_sample = next(iter(shapes.values()))[0] == 1
    outputs = _one_by_one(run, *inputs) if takes_one_sample and len(inputs[0]) > 1 else run(inputs)
    return outputs[:1] if cached else outputs


def _one_by_one(run: Run, *batches: Tensor) -> list[Tensor]:
    results = [tensors_in(run(list(sample))) for sample in zip(*(x.split(1) for x in batches), strict=True)]
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


@functools.cache  # This imports every writer, which `inspect` does not need.
def kinds() -> dict[str, Kind]:
    """Where runtimes share a suffix, the first runs the file."""
    found: dict[str, Kind] = {}
    for name in TARGETS:
        runtime = catalog.built_in(name)
        takes_any_target = runtime.suffix == ".onnx" or catalog.is_torch_file(runtime)
        found.setdefault(runtime.suffix, _RuntimeFile(runtime, name, None if takes_any_target else name))
    for runtime in catalog.torch_files().values():
        found.setdefault(runtime.suffix, _RuntimeFile(runtime))
    return found | {".safetensors": Kind()}


def kind_of(path: Path) -> Kind:
    if is_folder(path):
        from fxquant.cli.folders import FolderRuntime

        return _Folder(FolderRuntime(catalog.built_in(DEFAULT_TARGET.name)))
    kind = kinds()[path.suffix.lower()]
    kind.require_package()
    return kind


def target_for(paths: Sequence[Path], chosen: str | None) -> str:
    """The target that the user chose, or else the one that these files need, or else the one that suits them all."""
    targets = {path: target for path in paths if (target := kind_of(path).target)}
    needed = sorted(set(targets.values()))
    if len(needed) > 1:
        raise fq.ConfigError(f"these files need the targets {' and '.join(needed)}; quantize once for each")
    for path, own in targets.items():
        if chosen not in (None, own) and not chosen.startswith(f"{own}-"):  # A variant writes the same kind of file.
            warnings.warn(f"`{path}` is meant for --target {own}, and may be refused after quantizing", stacklevel=1)
    candidates = needed or sorted({best for path in paths if (best := kind_of(path).best_target)})
    return chosen or (candidates[0] if len(candidates) == 1 else DEFAULT_TARGET.name)
