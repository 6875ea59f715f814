"""A property test of exports: a file gives what the float model does, at sizes that the export never saw."""

import random
import tempfile
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor, nn

from fxquant.errors import AccuracyError, ConfigError, ExportError, GuardError, unless_out_of_memory
from fxquant.export import Runtime
from fxquant.export.checking import outputs_of
from fxquant.export.interface import input_names_of
from fxquant.export.isolation import Crash
from fxquant.export.job import Run
from fxquant.export.refusals import Unverified
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured
from fxquant.graph.state import isolated
from fxquant.graph.trees import map_tensors, tensors_in
from fxquant.nn import quantizers_off
from fxquant.targets import Target
from fxquant.testing.awkward import awkward_networks
from fxquant.testing.file_formats import FORMATS, FileFormat, format_of
from fxquant.testing.network import Network
from fxquant.testing.replay import script, show
from fxquant.testing.search import find_failure, model_and_inputs
from fxquant.tracing import capture
from fxquant.workflow import quantize

_CALIBRATION_BATCHES = 8
_OTHER_SIZES = 6
# A sample has at most this many positions, such as 200 by 200, which keeps the test quick.
_MOST_POSITIONS = 40_000

# A runtime rounds some values otherwise than the student, so a file may have this many times the student's noise.
_TIMES_ROUNDING = 5
# Beyond that, it may add this share of the signal's energy: -30 dB if it is quantized, and -70 dB if it is float.
_SLIGHT_NOISE = 1e-3
_FLOAT_NOISE = 1e-7


def check_export(
    examples: st.SearchStrategy[Any] | None = None,
    *,
    formats: Sequence[str | Target] | None = None,
    precision: str = "w8a8",
    max_examples: int = 20,
    seed: int = 0,
    shrink: bool = True,
) -> Counter[str]:
    """Property-test exports: quantize and export generated networks, and compare each file with the float model.

    Networks are calibrated and run on normal noise. The axes after the channels are dynamic wherever the format allows
    it, and the file then also runs at other sizes. A file may have a few times the student's own rounding error.

    A network passes if `quantize`, the export or the runtime's compiler refuses it with a named cause. The check fails
    if a file fails verification, crashes its runtime, or gives other shapes or values, and if every network is refused.
    It also fails if a file raises an error at a size that the student takes, except for a `.pt2` file, whose own guards
    may reject a size. The raised error holds the shrunk network in its attribute `example`.

    Args:
        examples: a strategy of `Network`s or of `(model, inputs)` pairs; `awkward_networks()` by default.
        formats: `"onnx"`, the name of another built-in target, `"torchscript"`, `"program"`, `"package"`, or a `Target`
            of your own. By default all built-in ones that are installed, but for `"package"`, which is slow.
            A `"tensorrt"` or `"ascend"` file runs in ONNX Runtime.
        precision: as in `quantize`, or `"float"` to export the captured graph, in which the least error shows.
        max_examples: how many networks to try.
        seed: another seed gives other networks and sizes.
        shrink: False reports the first failing network as it is, which is quicker.

    Returns:
        The number of files that were compared, by format.
    """
    __tracebackhide__ = True
    chosen = _chosen_formats(formats)
    compared = Counter[str]()
    failed_format: str | None = None

    def check(example: Any) -> None:
        nonlocal failed_format
        model, inputs = model_and_inputs(example)
        # After a failure, only the format that failed is tried, which is enough to shrink the network.
        for name in [failed_format] if failed_format else chosen:
            try:
                with isolated(seed), warnings.catch_warnings(action="ignore"):
                    was_compared = _check_file(model, Call.of(inputs), chosen[name], precision, seed)
            except Exception as error:
                failed_format = name
                error.add_note(f"The format is {name!r}.")
                raise
            compared[name] += int(was_compared)

    failure = find_failure(check, awkward_networks() if examples is None else examples, max_examples, seed, shrink)
    if failure:
        if failed_format and isinstance(failure.example, Network):
            # A target of the user's own has no source here, so the script asks for it by a variable.
            written = repr(failed_format) if chosen[failed_format] == FORMATS.get(failed_format) else "target"
            call = f"check_export(just(failing), formats=[{written}], precision={precision!r}, seed={seed})"
            imports = ["from hypothesis.strategies import just", "from fxquant.testing import check_export"]
            show(script(failure.example, imports, call), failure.error)
        raise failure.error
    assert compared.total(), "every network was refused, so nothing was tested"
    return compared


def _chosen_formats(formats: Sequence[str | Target] | None) -> dict[str, FileFormat]:
    if formats is None:
        return {name: each for name, each in FORMATS.items() if each.runtime.is_installed and name != "package"}
    return dict(map(format_of, [formats] if isinstance(formats, (str, Target)) else formats))


def _check_file(model: nn.Module, example: Call, kind: FileFormat, precision: str, seed: int) -> bool:
    """Returns False if the model was refused, so that there was no file to check."""
    try:
        student = _student_of(model, example, precision, kind.target)
    except (ConfigError, AccuracyError):
        return False
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"model{kind.runtime.suffix}")
        runtime = kind.runtime
        has_dynamic_shapes = runtime.has_dynamic_batch and _written(
            runtime, student, example, path, free_dims=_free_dims(student, example)
        )
        if not has_dynamic_shapes and not _written(runtime, student, example, path):
            return False
        run = runtime.load(path)
        calls = [_with_random_floats(example)]
        if has_dynamic_shapes:
            calls += [_at_random_size(example, seed, number) for number in range(_OTHER_SIZES)]
        for call in calls:
            _compare(model, student, run, call, runtime.raises_at_unpromised_sizes)
    return True


def _student_of(model: nn.Module, example: Call, precision: str, target: Target) -> Captured:
    calls = [_with_random_floats(example) for _ in range(_CALIBRATION_BATCHES)]
    if precision == "float":
        return capture(model, example)
    return quantize(model, example, [call.kwargs or call.args for call in calls], precision, target)


def _written(runtime: Runtime, student: Captured, example: Call, path: Path, **options: Any) -> bool:
    """Write the file, and return False if the export was refused. A failed verification is no refusal."""
    try:
        runtime.export(student, example, path, **options)
    except ExportError as error:
        is_declined = runtime.declines_with and runtime.declines_with in str(error)
        if isinstance(error, Unverified) and not is_declined:
            raise
        return False
    return True


def _free_dims(student: Captured, example: Call) -> dict[str, dict[int, str]]:
    free_dims = {}
    for name, x in zip(input_names_of(student, example), tensors_in(example), strict=True):
        if _spatial_axes(x):
            free_dims[name] = {axis: f"side{axis}_{x.shape[axis]}" for axis in _spatial_axes(x)}
    return free_dims


def _spatial_axes(x: Tensor) -> range:
    """The axes of a float tensor after the batch and the channels."""
    return range(2, x.dim()) if x.is_floating_point() else range(0)


def _with_random_floats(example: Call) -> Call:
    return map_tensors(lambda x: torch.randn_like(x) if x.is_floating_point() else x, example)


def _at_random_size(example: Call, seed: int, number: int) -> Call:
    """An even `number` gives a small size, where windows overhang.

    An odd `number` gives a large size, where float32 arithmetic on sizes goes wrong.
    """

    def resized(x: Tensor) -> Tensor:
        axes = _spatial_axes(x)
        if not axes:
            return x
        # Inputs of equal size get equal seeds, and so stay equal in size.
        generator = random.Random(f"{seed} {number} {x.shape[2:]}")
        longest_side = round(_MOST_POSITIONS ** (1 / len(axes)))
        sides = [generator.randint(2, longest_side if number % 2 else 2 * x.shape[axis]) for axis in axes]
        return torch.randn(*x.shape[:2], *sides, dtype=x.dtype)

    return map_tensors(resized, example)


def _float_result(model: nn.Module, call: Call) -> list[Tensor] | None:
    """None if the model does not take this input, or gives nothing that could be compared."""
    with unless_out_of_memory():
        result = tensors_in(call.dry_run(model))
        return result if all(y.numel() and y.isfinite().all() for y in result) else None
    return None


def _compare(model: nn.Module, student: nn.Module, run: Run, call: Call, may_raise: bool) -> None:
    __tracebackhide__ = True
    expected = _float_result(model, call)
    if expected is None:
        return
    where = f"at {[list(x.shape) for x in tensors_in(call)]}"
    try:
        rounded = tensors_in(call.dry_run(student))
        with quantizers_off(student):
            unrounded = tensors_in(call.dry_run(student))
    except GuardError:
        # The file may then raise an error too. If it does not, it need be only roughly right.
        rounded = unrounded = []
        may_raise = True
    try:
        actual = outputs_of(run, tensors_in(call.copy()))
    except Exception as error:
        if may_raise and not isinstance(error, Crash):
            return
        raise AssertionError(f"{where} the file raises an error, and the model does not: {error}") from error
    for index, (want, got) in enumerate(zip(expected, actual, strict=True)):
        assert got.shape == want.shape, f"{where} output {index} is {list(got.shape)}, not {list(want.shape)}"
        signal = _energy(want)
        noise = _energy(want.double() - got)
        rounding = _energy(rounded[index].double() - unrounded[index]) if rounded else _SLIGHT_NOISE * signal
        allowed = _TIMES_ROUNDING * rounding + (_SLIGHT_NOISE if rounding else _FLOAT_NOISE) * signal
        assert noise <= allowed, (
            f"{where} output {index} is off the float model's by {noise**0.5:.3g} in a norm of {signal**0.5:.3g}, "
            f"and rounding accounts for only {rounding**0.5:.3g}"
        )


def _energy(x: Tensor) -> float:
    return float(x.double().square().sum())
