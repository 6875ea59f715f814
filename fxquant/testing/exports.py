"""A property test of exports: a file gives what the float model does, at sizes that the export never saw."""

import random
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import hypothesis
import torch
from hypothesis import strategies as st
from torch import Tensor, nn

from fxquant.errors import AccuracyError, ConfigError, ExportError, GuardError, nearest, unless_out_of_memory
from fxquant.export.interface import input_names_of
from fxquant.export.isolation import Crash
from fxquant.export.job import Run
from fxquant.export.refusals import Unverified
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured
from fxquant.graph.state import isolated
from fxquant.graph.trees import map_tensors, tensors_in
from fxquant.nn import quantizers_off
from fxquant.testing.awkward import awkward_networks
from fxquant.testing.checks import search_settings
from fxquant.testing.file_formats import FORMATS, FileFormat
from fxquant.testing.network import Network
from fxquant.testing.replay import script
from fxquant.tracing import capture
from fxquant.workflow import quantize

_BATCHES = 8
_OTHER_SIZES = 6
_MOST_POSITIONS = 40_000  # of one sample, such as 200 by 200
_FLOAT_NOISE = 1e-7
# A runtime rounds some values otherwise than the student. It may add this many times the student's own noise.
_TIMES_ROUNDING = 5
_SLIGHT_NOISE = 1e-3


def check_export(
    examples: st.SearchStrategy[Any] | None = None,
    *,
    formats: Sequence[str] | None = None,
    precision: str = "w8a8",
    max_examples: int = 20,
    seed: int = 0,
    shrink: bool = True,
) -> Counter[str]:
    """Assert that each network's files give what the float model does, at the example's sizes and at others.

    A refusal that names its cause passes. A file that fails verification does not. Returns the number of files that
    were compared, by format.

    Args:
        examples: a strategy of `Network`s or of `(model, inputs)` pairs; `awkward_networks()` by default.
        formats: some of `"onnx"`, `"openvino"`, `"tensorrt"`, `"qnn"`, `"litert"`, `"executorch"`, `"torchscript"`,
            `"program"` and `"package"`. By default all that are installed, but for `"package"`, which is slow.
        precision: as in `quantize`, or `"float"` to export the captured graph, in which the least error shows.
        shrink: False reports the first failing network as it is, which is quicker.
    """
    __tracebackhide__ = True
    names, compared = _checked(formats), Counter[str]()
    failures: list[tuple[Any, str]] = []

    @hypothesis.seed(seed)
    @search_settings(max_examples, shrink)
    @hypothesis.given(awkward_networks() if examples is None else examples)
    def holds(network: Any) -> None:
        model, inputs = (network.model, network.inputs) if isinstance(network, Network) else network
        for name in [failures[0][1]] if failures else names:  # one format is enough to shrink a failure
            try:
                with isolated(seed), warnings.catch_warnings(action="ignore"):
                    compared[name] += _check_file(model, Call.of(inputs), FORMATS[name], precision, seed)
            except Exception:
                failures.append((network, name))
                raise

    try:
        holds()
    except Exception as error:
        if failures:
            network, name = failures[-1]
            error.add_note(f"The format is {name!r}.")
            if isinstance(network, Network):
                call = f"check_export(just(failing), formats=[{name!r}], precision={precision!r}, seed={seed})"
                imports = ["from hypothesis.strategies import just", "from fxquant.testing import check_export"]
                print(code := script(network, imports, call))
                error.add_note(code)
        raise
    assert compared.total(), "every network was refused, so nothing was tested"
    return compared


def _checked(formats: Sequence[str] | None) -> list[str]:
    if formats is None:
        return [name for name, each in FORMATS.items() if each.is_installed and name != "package"]
    names = [formats] if isinstance(formats, str) else list(formats)
    for name in names:
        if name not in FORMATS:
            raise ConfigError(f"there is no format {name!r}; {nearest(name, FORMATS)}")
        if not FORMATS[name].is_installed:
            raise ConfigError(f"the format {name!r} needs the package `{FORMATS[name].package}`")
    return names


def _check_file(model: nn.Module, example: Call, kind: FileFormat, precision: str, seed: int) -> bool:
    """Whether there was a file to check."""
    try:
        data = [call.kwargs or call.args for call in map(_drawn, [example] * _BATCHES)]
        student: Any = (
            capture(model, example) if precision == "float" else quantize(model, example, data, precision, kind.target)
        )
    except (ConfigError, AccuracyError):
        return False
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pt2")  # only torch minds the suffix
        for is_dynamic in (True, False) if kind.takes_free_dims else (not kind.has_fixed_sizes,):
            options = {"free_dims": _inner_axes(student, example)} if is_dynamic and kind.takes_free_dims else {}
            try:
                kind.write(student, example, path, **options)
            except ExportError as error:
                is_declined = kind.declines_with and kind.declines_with in str(error)
                if isinstance(error, Unverified) and not is_declined:
                    raise
                continue
            run = kind.load(path)
            for call in [_drawn(example), *(_at_other_sizes(example, seed) if is_dynamic else ())]:
                _compare(model, student, run, call, kind.may_raise)
            return True
    return False


def _inner_axes(student: Captured, example: Call) -> dict[str, dict[int, str]]:
    pairs = zip(input_names_of(student, example), tensors_in(example), strict=True)
    return {name: {axis: f"side{axis}_{x.shape[axis]}" for axis in _sides(x)} for name, x in pairs if _sides(x)}


def _sides(x: Tensor) -> range:
    """The axes after the batch and the channels."""
    return range(2, x.dim() if x.is_floating_point() else 0)


def _drawn(example: Call) -> Call:
    return map_tensors(lambda x: torch.randn_like(x) if x.is_floating_point() else x, example)


def _at_other_sizes(example: Call, seed: int) -> Iterator[Call]:
    """Small sizes, where windows overhang, and large ones, where float32 arithmetic on sizes goes wrong."""
    for number in range(_OTHER_SIZES):

        def resized(x: Tensor, number: int = number) -> Tensor:
            if not _sides(x):
                return x
            generator = random.Random(f"{seed} {number} {x.shape[2:]}")
            most = round(_MOST_POSITIONS ** (1 / len(_sides(x))))
            sides = [generator.randint(2, most if number % 2 else 2 * x.shape[axis]) for axis in _sides(x)]
            return torch.randn(*x.shape[:2], *sides, dtype=x.dtype)

        yield map_tensors(resized, example)


def _float_result(model: nn.Module, call: Call) -> list[Tensor] | None:
    with unless_out_of_memory():
        result = tensors_in(call.dry_run(model))
        return result if all(y.numel() and y.isfinite().all() for y in result) else None
    return None


def _compare(model: nn.Module, student: nn.Module, run: Run, call: Call, may_raise: bool) -> None:
    __tracebackhide__ = True
    if (expected := _float_result(model, call)) is None:
        return
    where = f"at {[list(x.shape) for x in tensors_in(call)]}"
    try:
        rounded = tensors_in(call.dry_run(student))
        with quantizers_off(student):
            unrounded = tensors_in(call.dry_run(student))
    except GuardError:  # then the file may raise an error too, and otherwise be only roughly right
        rounded, unrounded, may_raise = [], [], True
    try:
        with torch.no_grad():
            actual = tensors_in(run(tensors_in(call.copy())))
    except Exception as error:
        if may_raise and not isinstance(error, Crash):
            return
        raise AssertionError(f"{where} the file raises an error, and the model does not: {error}") from error
    for index, (want, got) in enumerate(zip(expected, actual, strict=True)):
        assert got.shape == want.shape, f"{where} output {index} is {list(got.shape)}, not {list(want.shape)}"
        signal, noise = _energy(want), _energy(want.double() - got)
        rounding = _energy(rounded[index].double() - unrounded[index]) if rounded else _SLIGHT_NOISE * signal
        allowed = _TIMES_ROUNDING * rounding + (_SLIGHT_NOISE if rounding else _FLOAT_NOISE) * signal
        assert noise <= allowed, (
            f"{where} output {index} is off the float model's by {noise**0.5:.3g} in {signal**0.5:.3g}, "
            f"and rounding accounts for {rounding**0.5:.3g}"
        )


def _energy(x: Tensor) -> float:
    return float(x.double().square().sum())
