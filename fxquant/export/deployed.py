"""A student as its file has it: a file may take frames in place of floats, and a YOLO's gives only its predictions."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, fx

from fxquant.errors import AccuracyWarning, DataError, summary
from fxquant.export.frames import take_frames
from fxquant.export.interface import FreeDims, input_names_of
from fxquant.export.job import require_captured
from fxquant.graph import dataflow
from fxquant.graph.calls import Call
from fxquant.graph.devices import copy_on_cpu
from fxquant.graph.examples import give_example
from fxquant.graph.info import StudentInfo, info_of
from fxquant.graph.module import Captured, CapturedGraph, Scope, first_float
from fxquant.graph.preprocessing import WHITE, Preprocessing, is_frames
from fxquant.graph.spread import Spread
from fxquant.graph.trees import map_tensors, tensors_in
from fxquant.integrations.ultralytics.files import pixels_per_unit
from fxquant.tracing.source_lines import warn

if TYPE_CHECKING:
    from fxquant.export.runtime import Runtime

_AXES_IN_A_FRAME = {0: 0, 1: 3, 2: 1, 3: 2}
"""By the axis of the model's input."""
_SPREAD_OF_PIXELS = Spread(mean=120, deviation=60, low=0, high=WHITE)  # Photographs are about like this.
_SLACK = 0.15  # The data's extremes are known to two digits, and resizing in float may overshoot a little.
_LEAST_SHARE = 0.6  # Pictures span nearly all values. Floats from 0 to 1 span half of what a mean and std of 0.5 give.


class Deployed(NamedTuple):
    """What an `ExportJob` is made from."""

    student: Any
    example: Any
    free_dims: FreeDims | None
    free_batch: bool


def deployed(given: Deployed, runtime: "Runtime") -> Deployed:
    """The caller's student is not changed."""
    student = require_captured(given.student)
    info = info_of(student)
    preprocessing = _preprocessing_in_file(info)
    if preprocessing is None and info.yolo is None:
        return given

    example = map_tensors(Tensor.cpu, Call.of(given.example))
    if len(tensors_in(example)) != 1 or tensors_in(example)[0].dim() != 4:
        raise DataError("example_inputs must be one batch of pictures, as the student takes them")
    free_dims = given.free_dims
    if preprocessing and is_frames(tensors_in(example)[0]):
        example = map_tensors(preprocessing, example)
    elif preprocessing:
        free_dims = _along_frames(free_dims)
    student, example = _as_one_graph(copy_on_cpu(student), example)
    (x,) = tensors_in(example)
    free_axes = {axis % 4 for dims in (free_dims or {}).values() if isinstance(dims, Mapping) for axis in dims}

    if info.yolo is not None:
        _return_predictions(student, example, runtime.normalizes_boxes)
    if preprocessing is None:
        return Deployed(student, example, free_dims, given.free_batch and _may_free_batch(free_axes))

    _warn_of_other_data(student, preprocessing, x.shape[1])
    has_fixed_width = _AXES_IN_A_FRAME[3] not in free_axes
    take_frames(student.float(), preprocessing, x.shape, has_fixed_width, runtime.scales_frames_on_integers)
    frames = map_tensors(preprocessing.to_frames, example)
    give_example(student, frames)
    info_of(student).input_spreads = [_SPREAD_OF_PIXELS]
    return Deployed(student, frames, free_dims, given.free_batch)


def as_files_take(info: StudentInfo, call: Call) -> Call:
    """A call of the student, with its pictures as frames if its files take those."""
    preprocessing = _preprocessing_in_file(info)
    return call if preprocessing is None else map_tensors(preprocessing.to_frames, call)


def in_pixels(info: StudentInfo, outputs: list[Tensor], call: Call) -> list[Tensor]:
    """The student's outputs for `call`, from those of a file whose runtime `normalizes_boxes`."""
    if info.yolo is None:
        return outputs
    return [outputs[0] * pixels_per_unit(info, outputs[0], call), *outputs[1:]]


def _preprocessing_in_file(info: StudentInfo) -> Preprocessing | None:
    return Preprocessing(**info.preprocessing) if info.preprocessing and info.preprocessing["in_file"] else None


def _along_frames(free_dims: FreeDims | None) -> FreeDims | None:
    """The user has counted the axes of the example. `Interface` reports an entry that is wrong."""

    def moved(dims: Any) -> Any:
        if not isinstance(dims, Mapping) or not all(axis in range(-4, 4) for axis in dims):
            return dims
        return {_AXES_IN_A_FRAME[axis % 4]: label for axis, label in dims.items()}

    return free_dims and {name: moved(dims) for name, dims in free_dims.items()}


def _may_free_batch(free_axes: set[int]) -> bool:
    """Ultralytics' predictor feeds pictures of any size to a file whose batch is dynamic."""
    if {2, 3} <= free_axes:
        return True
    if free_axes:
        warn("Ultralytics' predictor needs the height and the width both dynamic, or no dynamic size at all")
    return False


def _as_one_graph(student: Captured, example: Call) -> tuple[Captured, Call]:
    """A student with nodes to edit, whose shapes are those of `example`, and that example in the student's type."""
    example = map_tensors(lambda x: x.to(first_float(student).dtype) if x.is_floating_point() else x, example)
    try:
        example.dry_run(student)
    except Exception as error:
        raise DataError(f"the student does not run on example_inputs: {summary(error)}") from error
    if student.is_opaque:
        student = _calling(student, example)
    give_example(student, example)
    return student, example


def _calling(student: Captured, example: Call) -> Captured:
    """A graph whose one node calls a student that runs its own Python."""
    tree = Scope()
    tree.add_module("model", student)
    graph = CapturedGraph()
    (name,) = input_names_of(student, example)
    x = graph.placeholder(name)
    graph.output(graph.call_module("model", (x,) if example.args else (), None if example.args else {name: x}))
    result = Captured.around(tree, graph).eval()
    info_of(result).inherit(info_of(student))
    return result


def _return_predictions(student: Captured, example: Call, normalizes_boxes: bool) -> None:
    info = info_of(student)
    assert info.yolo is not None
    output = student.graph.output_node()
    with student.graph.inserting_before(output):
        result: Any = output.args[0]
        if isinstance(result, fx.Node):  # It comes from Python.
            result = fx.Proxy(result, fx.proxy.GraphAppendingTracer(student.graph))
        is_pair = info.yolo["task"] == "segment"
        parts = [result[0][0], result[0][1]] if is_pair else [result[0]]
        nodes = [part.node if isinstance(part, fx.Proxy) else part for part in parts]
        if normalizes_boxes and info.yolo["task"] != "classify":
            y = tensors_in(example.dry_run(student))[0]
            student.register_buffer("units_per_pixel", 1 / pixels_per_unit(info, y, example))
            nodes[0] = student.graph.call_function(torch.mul, (nodes[0], student.graph.get_attr("units_per_pixel")))
    output.args = (tuple(nodes) if is_pair else nodes[0],)
    dataflow.remove_dead_code(student)
    student.recompile()
    give_example(student, example)


def _warn_of_other_data(student: Captured, preprocessing: Preprocessing, channels: int) -> None:
    """With a wrong mean or std, the file would equal its student and still be of no use."""
    gain, shift = preprocessing.gain_and_shift(channels)
    low, high = float(shift.min()) + 0.0, float((WHITE * gain + shift).max())
    for spread in info_of(student).input_spreads:
        slack = _SLACK * (high - low)
        lies_beyond = spread.low < low - slack or spread.high > high + slack
        if lies_beyond or spread.high - spread.low < _LEAST_SHARE * (high - low):
            warn(
                f"the file will give the model values from {low:.2g} to {high:.2g}, but the student was calibrated on "
                f"values from {spread.low:.2g} to {spread.high:.2g}. Are the mean and std those of your data?",
                AccuracyWarning,
            )
