"""The main jobs, each a short pipeline of public passes."""

import os
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from torch import fx, nn

from fxquant.accuracy.evidence import OutputKinds, decide_output_kinds
from fxquant.accuracy.scoring import Evaluate, ScoredEvaluate, check_bound
from fxquant.accuracy.teacher import has_other_basis, mismatch, share_weights, tied_leaves, why_not_its_model
from fxquant.accuracy.tying import tie
from fxquant.algorithms import RangeEstimator, WeightSolver
from fxquant.algorithms.metrics import Loss
from fxquant.distillation.options import training_settings
from fxquant.errors import ConfigError, DataError, ModelError, summary
from fxquant.formats import Precision
from fxquant.graph.calls import Call
from fxquant.graph.copying import clone
from fxquant.graph.examples import give_example
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, regions
from fxquant.graph.ops import all_ops
from fxquant.graph.preprocessing import Preprocessing, is_frames
from fxquant.graph.state import isolated, require_module, unwrap
from fxquant.graph.trees import tensors_in
from fxquant.integrations.descriptions import own_labels, own_preprocessing
from fxquant.integrations.ultralytics import models as ultralytics
from fxquant.nn import Quantizer, QuantLayer
from fxquant.nn.quantizers import quantizers_in
from fxquant.passes import (
    Batches,
    Calibrate,
    Describe,
    Distill,
    Equalize,
    FitTarget,
    FoldBatchNorm,
    InsertQAT,
    MarkStates,
    Normalize,
    Pass,
    Pipeline,
    PlaceQuantizers,
    Recover,
    Repair,
    Rewrite,
    RoundToNearest,
    Tie,
    Transform,
)
from fxquant.passes.base import as_pass
from fxquant.passes.describe import Labels, class_count, picture_channels
from fxquant.passes.insert_qat import Overrides, by_exact_name, check_quantizable, default_for_language_models
from fxquant.passes.repair import MinSnr
from fxquant.patterns import GROUPS, Match, Rule, find_matches
from fxquant.patterns.rules import as_rules, module_types
from fxquant.running.paired import Teacher
from fxquant.running.progress import one_job
from fxquant.running.ranks import Ranks
from fxquant.running.streams import Streams
from fxquant.running.synthetic import synthetic_data
from fxquant.running.unserved_batches import unserved
from fxquant.runtimes.timing import seconds_of_files
from fxquant.targets import DEFAULT_TARGET, Target
from fxquant.targets.recurrent import unroll_recurrent
from fxquant.tracing.capture import capture, capture_below
from fxquant.tracing.programs import as_module

_MOST_CAPTURES = 4  # A new graph can miss other batches in turn, and each capture takes as long as the first.

Passes = Iterable[Pass | Callable[[Any], Any]] | Pass | Callable[[Any], Any]


def find_groups(graph: fx.GraphModule, rules: Any = GROUPS) -> list[Match]:
    """Find the ops that `quantize` would fuse into one layer, such as a conv with its BatchNorm and ReLU.

    Args:
        graph: a captured model. A normalized copy is searched, and `graph` is left as it was.
        rules: your own rules or patterns, to find in place of the built-in groups.
    """
    return find_matches(Normalize()(graph), rules)


def fold_batchnorm(model: nn.Module, example_inputs: Any, *, trainable: bool = False) -> Captured:
    """Return a float `GraphModule` with each BatchNorm folded into the layer before it.

    `fxquant.refusals` lists the BatchNorms that were kept, with the reasons.

    Args:
        model: the float model, which is left as it was.
        example_inputs: a tensor, a tuple of positional arguments, or a dict of keyword arguments.
        trainable: as for `capture`.
    """
    pipeline = Pipeline(Normalize(), FoldBatchNorm(), verify=True)
    with isolated(seed=0):
        return pipeline.apply(capture(model, example_inputs, trainable=trainable))


def recipe(
    data: Any,
    precision: str | Precision | None = None,
    target: str | Target = DEFAULT_TARGET,
    effort: str = "fast",
    overrides: Overrides | None = None,
    rules: Iterable[Rule] = (),
    *,
    ranges: str | RangeEstimator = "mse",
    solver: str | WeightSolver | None = None,
    min_snr_db: MinSnr = "auto",
    evaluate: Evaluate | None = None,
    max_drop: float | None = None,
    output_kinds: OutputKinds = None,
    passes: Passes = (),
    checkpoint: str | os.PathLike[str] | None = None,
) -> Pipeline:
    """Return the `Pipeline` of passes that `quantize` runs, to print, edit, and call on a captured model.

    The arguments are as for `quantize`. The pipeline sees no model, so `evaluate` first scores the float graph.
    """
    check_bound(evaluate, max_drop)
    repair = partial(Repair, evaluate=evaluate, max_drop=max_drop, stopwatch=seconds_of_files)
    batches = None if data is None else Batches.of(data)
    rules = as_rules(rules)
    shaping: list[Pass] = [Normalize(batches)]
    if rules:
        shaping += [Rewrite(rules), Normalize()]
    if passes := as_passes(passes):
        shaping += [Transform(*passes), Normalize()]
    if precision is None:
        inserting = InsertQAT("w8a8", overrides, output_kinds, for_language_models=default_for_language_models(target))
    else:
        inserting = InsertQAT(precision, overrides, output_kinds)
    shaping += [inserting, FitTarget(target)]
    if isinstance(batches, Streams):
        shaping.append(MarkStates(batches))
    shaping.append(PlaceQuantizers(target))
    if rules or passes:
        shaping.append(Tie(batches))
    if batches is None:
        if effort != "fast" or solver not in (None, "nearest") or min_snr_db not in ("auto", None):
            raise ConfigError("effort, solver and min_snr_db need data; with data=None, weights are rounded to nearest")
        checks = [] if evaluate is None else [repair(None)]
        return Pipeline(*shaping, RoundToNearest(), *checks, verify=True)
    if passes or not all(rule.exact for rule in rules):
        shaping.append(Recover(batches))
    fitting = Distill(batches, effort, solver=solver, checkpoint=checkpoint)
    return Pipeline(
        *shaping,
        Equalize(batches, target),
        Calibrate(batches, ranges),
        fitting,
        repair(batches, min_snr_db, ranges=ranges, distill=fitting),
        verify=True,
    )


def as_passes(passes: Passes | None) -> list[Any]:
    """A lone pass counts as a list of one. A rule is applied as `Rewrite` does."""
    if passes is None:
        return []
    is_lone = callable(passes) or isinstance(passes, str) or not isinstance(passes, Iterable)
    steps: Any = [passes] if is_lone else passes
    return [Rewrite(step) if isinstance(step, Rule) else as_pass(step) for step in steps]


def quantize(
    model: nn.Module,
    example_inputs: Any,
    data: Any,
    precision: str | Precision | None = None,
    target: str | Target = DEFAULT_TARGET,
    effort: str = "fast",
    overrides: Overrides | None = None,
    rules: Iterable[Rule] = (),
    *,
    ranges: str | RangeEstimator = "mse",
    solver: str | WeightSolver | None = None,
    min_snr_db: MinSnr = "auto",
    evaluate: Evaluate | None = None,
    max_drop: float | None = None,
    output_kinds: OutputKinds = None,
    passes: Passes = (),
    trainable: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    preprocess: Preprocessing | bool | None = None,
    labels: Labels | None = None,
) -> Captured:
    """Quantize `model` on unlabelled `data`, and return the student: a quantized copy, in eval mode.

    The student is checked against `model` on held-out samples. If its outputs are too noisy, layers are widened: they
    get dynamic scales, more bits or a float input. An `AccuracyWarning` tells of that, or of a student that stays
    poor. `AccuracyError` is raised for an 8-bit student that stays under 6 dB, or for a bound that cannot be met.

    Args:
        model: the float model, which is left as it was.
        example_inputs: a tensor, a tuple of positional arguments, or a dict of keyword arguments.
        data: any iterable of batches like the example; labels after the inputs are ignored. None will do for
            dynamic and weight-only precisions, and at 8 bits for a model with BatchNorms. A model that
            is given back its own state takes `Streams`.
        precision: a name such as `"w8a8"`, `"w4a8"`, `"w4g32"` or `"fp8_e4m3"`, or a `Precision` of schemes.
            By default it is `"w8a8"`, but `"w8g32"` for a causal language model on the default target.
        target: the runtime whose arithmetic the student simulates, as a name or a `Target`.
        effort: `"fast"` solves each layer in closed form; `"thorough"` adds a search, and trains block by block.
        overrides: a dict from name globs or module types to a precision or `"float"`.
        rules: your own rules, applied before the built-in ones.
        ranges: what chooses activation ranges: `"mse"`, `"minmax"`, `"percentile"`, `"ifmr"`, or your own estimator.
        solver: what rounds weights: `"nearest"`, `"arq"`, `"gptq"`, `"robust"`, `"ridge"`, `"annealing"`, or your
            own. By default it follows `effort`.
        min_snr_db: a signal-to-noise ratio that each output must reach on held-out samples, for which layers are
            widened. By default a few layers are, if an 8-bit student is under 20 dB. None switches the check off.
        evaluate: `evaluate(model)`, a number such as the accuracy, which is higher for a better model. It is called
            ten times at most, on copies of `model` and of students.
        max_drop: the most that a student may score below `model`, in the units of `evaluate`. Layers are widened until
            the bound holds, at the least cost in the exported file's latency, or `AccuracyError` is raised.
        output_kinds: what the outputs mean, as one word for all or a dict by name: `"values"`, `"classes"`,
            `"tokens"` or `"embedding"`. By default the kind is inferred from the model, or else is `"values"`.
        passes: your own passes, or functions of a `GraphModule`, for the normalized float graph. They may change what
            it computes, as pruning does. The student is then fitted to `model`, to win back what they lost.
        trainable: as for `capture`.
        checkpoint: a folder that keeps each finished stage, and from which a run that was cut short goes on.
        preprocess: a `Preprocessing`, or True for the preprocessing that a timm or Ultralytics model states. The files
            then take uint8 frames. The student itself, the example and the data still hold what the model takes.
        labels: the name of each class, for the files to record. By default they are the model's own, if it has any.
    """
    rules = as_rules(rules)
    describe = describing(model, preprocess, labels)
    if preprocess and any(map(is_frames, tensors_in(example_inputs))):
        raise DataError(
            "only the files take uint8 frames. The example and the data must be the model's own float inputs; "
            "make them with fxquant.Preprocessing(mean, std)(frames)"
        )
    check_bound(evaluate, max_drop)
    if data is None and effort == "fast" and min_snr_db in ("auto", None):
        data = synthetic_data(model, example_inputs, "w8a8" if precision is None else precision)
    opened = nullcontext() if data is None else Batches.opened(data)
    with one_job(), opened as batches, isolated(seed=0):
        evaluate = scored_on(model, evaluate, Ranks() if batches is None else batches.ranks)
        pipeline = recipe_for(
            model,
            batches,
            precision,
            target,
            effort,
            overrides,
            rules,
            ranges=ranges,
            solver=solver,
            min_snr_db=min_snr_db,
            evaluate=evaluate,
            max_drop=max_drop,
            output_kinds=output_kinds,
            passes=passes,
            checkpoint=checkpoint,
        )
        graph = capture_for(model, example_inputs, batches, module_types(rules), trainable)
        return pipeline.apply(describe.apply(graph))


def scored_on(model: nn.Module, evaluate: Evaluate | None, ranks: Ranks) -> Evaluate | None:
    """The model is scored first, so that a fault in `evaluate` shows before the long work."""
    if evaluate is None:
        return None
    require_module(model)
    return ScoredEvaluate.on(unwrap(as_module(model)), evaluate, ranks)


def recipe_for(model: nn.Module, *arguments: Any, **options: Any) -> Pipeline:
    """As `recipe`. The user's own passes also learn which model it is for."""
    pipeline = recipe(*arguments, **options)
    for step in pipeline:
        if isinstance(step, Transform) and isinstance(model, nn.Module):
            step.users_model = model
    return pipeline


def describing(model: nn.Module, preprocess: Preprocessing | bool | None, labels: Labels | None) -> Describe:
    """The pass for these options of `quantize`."""
    if preprocess is not True:
        return Describe(None if preprocess is False else preprocess, labels)
    own = own_preprocessing(unwrap(model))
    if own is None:
        raise ConfigError(
            f"a {type(unwrap(model)).__name__} does not say how its pictures are prepared; "
            "pass preprocess=fxquant.Preprocessing(mean, std)"
        )
    return Describe(own, labels)


def capture_for(
    model: nn.Module, example_inputs: Any, data: Batches | None, leaves: list[type[nn.Module]], trainable: bool
) -> Captured:
    """The graph that a student is made from. It knows what the model says of its classes and its pictures."""
    model = as_module(model)
    inner = unwrap(model)
    is_yolo = ultralytics.task_of(inner) is not None
    if is_yolo and not trainable:
        model = ultralytics.only_predicting(inner)
    graph = _capture_serving(model, example_inputs, data, leaves, trainable)

    info = info_of(graph)
    if is_yolo:
        info.yolo = ultralytics.facts_of(inner)
    labels = own_labels(inner)
    if labels and class_count(graph) in (None, len(labels)):  # The head may have been replaced since.
        info.labels = labels
    own = own_preprocessing(inner)
    channels = picture_channels(graph.example)
    if own and channels:
        # A user of timm may have trained with other numbers, so only data that they explain shows them to be right.
        first = Call.of(example_inputs) if data is None else data.first_call(model, Call.of(example_inputs))
        if is_yolo or own.explains(tensors_in(first)[0]):
            info.preprocessing = replace(own, in_file=False).as_dict(channels)
    return graph


def model_like(student: fx.GraphModule, model: nn.Module) -> nn.Module:
    """The model without its wrappers, and with the outputs that the student has."""
    info = info_of(student)
    inner = unwrap(as_module(model))
    return ultralytics.only_predicting(inner) if info.yolo and not info.trainable else inner


def _capture_serving(
    model: nn.Module, example_inputs: Any, data: Batches | None, leaves: list[type[nn.Module]], trainable: bool
) -> Captured:
    """A graph that serves every size in the data, and holds every layer that the data reaches."""
    check_quantizable(model)
    example = Call.of(example_inputs)
    if data is None:
        return capture(model, example, trainable=trainable, leaves=leaves)
    samples = data.samples(model, example)
    for _ in range(_MOST_CAPTURES):
        graph = capture(model, example, trainable=trainable, leaves=leaves, more_inputs=samples)
        missed = unserved(graph, model, example, data, samples)
        if not missed:
            break
        samples += missed
    return graph


def distill(
    model: nn.Module,
    student: fx.GraphModule,
    data: Any,
    effort: str | None = None,
    *,
    blocks: Iterable[Any] = (),
    loss: Loss | None = None,
    ranges: str | RangeEstimator | None = None,
    rules: Iterable[Rule] = (),
    output_kinds: OutputKinds = None,
    **options: Any,
) -> Captured:
    """Return a copy of `student` that is fitted to `model` again on `data`.

    The copy is no worse than `student` on `data`, unless you choose `ranges`, a `solver`, a `rounding` or an
    `optimizer`: the result of your method is always returned.

    Args:
        model: the float model that the student was made from.
        student: a result of `quantize`, which is left as it was.
        data: as for `quantize`.
        effort: `"fast"` or `"thorough"`. By default it is `"fast"`, unless `blocks`, `loss`, `optimizer`, `rounding`,
            `steps` or `augment` ask for training.
        blocks: layers to train together, as for `fxquant.passes.Distill`.
        loss: `loss(student_output, teacher_output)`, as for `fxquant.passes.Distill`.
        ranges: as for `quantize`.
        rules: needed only for a student that a release before 0.10 made with rules, and that has since been trained.
        output_kinds: as for `quantize`.
        **options: `solver`, `optimizer`, `rounding`, `steps`, `augment`, `memory` and `checkpoint`, as for
            `fxquant.passes.Distill`.
    """
    with one_job(), Batches.opened(data) as batches, isolated(seed=0):
        if not effort:
            effort = "thorough" if training_settings({"blocks": blocks, "loss": loss, **options}) else "fast"
        fitting = Distill(batches, effort, blocks=blocks, loss=loss, **options)
        given = working_student(student, batches, output_kinds)
        teacher = teacher_of(model, given, rules, data=batches)
        fitting = fitting.against(teacher.model)
        in_float = teacher.graph
        if teacher.model is not None and info_of(in_float).ties is not None:
            # A student that was distilled before has had its chance to train, and little more is to be won.
            may_train = effort != "fast" or not info_of(given).is_distilled
            in_float = Recover(batches, may_train=may_train).against(teacher.model).apply(clone(in_float))
        fresh = fitting.apply(Calibrate(batches, ranges or "mse").apply(clone(in_float)), in_float)
        reference = teacher.graph if teacher.model is None else teacher.model
        # Starting afresh suits new data, but throws away what earlier training found.
        is_method_chosen = ranges or fitting.options.has_chosen_method
        if is_method_chosen or fitting.error(fresh, reference) < fitting.error(given, reference):
            return fresh
        if teacher.model is None:
            return fitting.in_subfolder("as-given").apply(given, teacher.graph)
        # `Distill` guards only against getting further from `teacher.graph`, which here need not be the model.
        continued = fitting.in_subfolder("as-given").apply(clone(given), teacher.graph)
        return min(continued, given, key=lambda each: fitting.error(each, reference))


def require_student(student: Any) -> Captured:
    if not isinstance(student, Captured) or not any(isinstance(module, Quantizer) for module in student.modules()):
        raise ModelError(f"this {type(student).__name__} is not a student; make one with fxquant.quantize")
    return student


def working_student(student: Any, data: Batches, output_kinds: OutputKinds = None) -> Captured:
    """A copy in eval mode. A student that was pickled gets a real example again, since its made-up one may not do."""
    result = clone(require_student(student)).eval()
    if info_of(result).is_made_up:
        give_example(result, data.first_call(result, result.example or Call()))
    decide_output_kinds(result, output_kinds)
    return result


def teacher_of(
    model: nn.Module,
    student: fx.GraphModule,
    rules: Iterable[Rule] = (),
    graph: Captured | None = None,
    data: Batches | None = None,
) -> Teacher:
    """What `student` is fitted to and judged against. `graph` is the captured model, if that is at hand already.

    `data` is what the teacher will run on. It must not have been read yet.
    """
    own = _in_float(require_student(student))
    rules = as_rules(rules)
    info = info_of(own)
    leaves = [*module_types(rules), *tied_leaves(own, model)]
    if graph is None:
        # Only a model that the student is tied to runs on all the data, so no other capture needs to look at the data.
        served = None if info.ties is None else data
        graph = _capture_serving(model_like(own, model), own.example or Call(), served, leaves, info.trainable)
    try:
        capture_below(graph, _inner_examples(own), leaves)
        problem = None if info.ties is None else why_not_its_model(own, graph)
        if info.ties is not None and problem is None:
            return Teacher(own, graph)
        if mismatch(graph, own) is None:
            return Teacher(own)
        if info.ties is None:
            return _teacher_without_ties(own, graph, rules, data)
    except (AttributeError, RuntimeError, ValueError) as error:
        if isinstance(error, ModelError):
            raise
        problem = summary(error)
    raise ModelError(f"the student was not made from this model: {problem}")


def _teacher_without_ties(own: Captured, graph: Captured, rules: list[Rule], data: Batches | None) -> Teacher:
    """For a student that differs from the model: it has been trained, or a pass changed it and recorded no ties."""
    try:
        restored = _with_weights_of(graph, own, rules)
        problem = mismatch(graph, restored)
    except (AttributeError, RuntimeError, ValueError) as error:
        problem = summary(error)
    if problem is None and not has_other_basis(own, restored):
        return Teacher(restored, graph)
    if problem is None or (share_weights(own, graph) and why_not_its_model(own, graph) is None):
        tie(own, graph, data)
        return Teacher(own, graph)
    raise ModelError(
        f"the student was not made from this model: with the model's weights it gives {problem}. "
        "If a release before 0.10 made it with rules of your own, pass them as rules="
    )


def _inner_examples(student: Captured) -> dict[str, Call]:
    """The example of each graph below an opaque module, by its path."""
    examples = {prefix: region.example for prefix, region in regions(student) if prefix}
    return {prefix: example for prefix, example in examples.items() if example}


def _in_float(student: Captured) -> Captured:
    result = clone(student).eval()
    for quantizer in quantizers_in(result):
        quantizer.enabled = False
    return result


def _with_weights_of(graph: Captured, student: Captured, rules: list[Rule]) -> Captured:
    """A copy of `student` that has the weights of the captured model, and keeps its own scales and equalization."""
    quantized = {op.name for op in all_ops(student) if isinstance(op.module, QuantLayer)}
    source = Pipeline(Normalize(), Rewrite(rules, warn=False), Normalize()).apply(clone(graph))
    chosen = {op.name: "w8a8" if op.name in quantized else "float" for op in all_ops(source) if op.is_layer}
    source = InsertQAT(overrides=by_exact_name(chosen)).apply(source)
    # The student's target may have unrolled its recurrent modules into layers.
    state = source.state_dict() | Rewrite([unroll_recurrent], warn=False).apply(source).state_dict()
    weights = {
        key: x
        for key, x in state.items()
        if "weight_quantizer." not in key and not key.endswith(("input_factors", "output_factors"))
    }
    result = clone(student)
    result.load_state_dict(weights, strict=False)
    return result
