"""`fxquant compare`."""

import argparse
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor, nn

import fxquant as fq
from fxquant.accuracy.decisions import Rankings
from fxquant.accuracy.evidence import decide_output_kinds
from fxquant.accuracy.file_judge import FileJudge, verdict_of
from fxquant.accuracy.judge import Judgement
from fxquant.accuracy.result import least_db
from fxquant.accuracy.verdict import lost_answers
from fxquant.cli.files import kind_of
from fxquant.cli.folders import model_files
from fxquant.cli.options import is_folder
from fxquant.cli.subjects import require_suitable_files, shortened_text, subject_of
from fxquant.export.deployed import as_files_take, in_pixels
from fxquant.files import total_bytes
from fxquant.graph.calls import Call
from fxquant.graph.info import info_of
from fxquant.graph.trees import map_tensors, named_tensors, tensors_in, without_caches
from fxquant.workflow import capture_for


@torch.no_grad()
def compare(options: argparse.Namespace) -> None:
    """Run a quantized file beside the float model. Use other images than it was quantized on."""
    if not options.file.exists():
        raise fq.ConfigError(f"`{options.file}` does not exist")
    has_record = options.images and not is_folder(options.file)
    options.recorded = _recorded_preprocessing(options.file) if has_record else None
    size_of_file = kind_of(options.file).picture_size(options.file) if options.images else None
    subject = subject_of(options, size_of_file=size_of_file)
    require_suitable_files(subject, [options.file])
    batches = iter(subject.batches)
    first = next(batches)
    comparison = _Comparison(subject.model, map_tensors(lambda x: x[:2], first), options)
    comparison.add(first)
    for batch in batches:
        comparison.add(batch)

    judgement = comparison.judge.judgement()
    float_bytes = sum(x.nbytes for x in set(subject.model.state_dict(keep_vars=True).values()))
    time_share = comparison.file.seconds / comparison.model.seconds
    rows = [
        *_accuracy_rows(judgement, are_images=bool(options.images)),
        ("size, as a share of the float weights", f"{total_bytes(model_files(options.file)) / float_bytes:.2f}"),
        ("time, as a share of the float model's in torch", f"{time_share:.2f}"),
    ]
    print(tabulate(rows, tablefmt="plain", disable_numparse=True))
    print(f"verdict: {verdict_of(judgement)}", *lost_answers(judgement.outputs, "samples"), sep="\n")


def _recorded_preprocessing(path: Path) -> fq.Preprocessing | None:
    record = fq.read_metadata(path).get("preprocessing")
    return record and fq.Preprocessing(record["mean"], record["std"], in_file=record["in_file"])


class _Timed:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.seconds = 0.0

    def __call__(self, call: Call) -> Any:
        started = time.perf_counter()
        result = without_caches(call.on(self.function))
        self.seconds += time.perf_counter() - started
        return result


class _Comparison:
    """Runs a file and the model on each batch, and takes the time of both."""

    def __init__(self, model: nn.Module, example: Any, options: argparse.Namespace) -> None:
        self.model = _Timed(model)
        self.file = _Timed(kind_of(options.file).open(options.file, model, example))
        self._path = options.file
        self._are_texts = bool(options.text) and "decoder_input_ids" not in example  # Those have no padding.
        self._runtime = getattr(kind_of(options.file), "runtime", None)  # A saved student is called as the model is.
        graph = capture_for(model, shortened_text(example) if self._are_texts else example, None, [], trainable=False)
        self._info = info_of(graph)
        self._info.preprocessing = options.recorded and options.recorded.as_dict(example.shape[1])
        decide_output_kinds(graph, options.output_kind)
        self.judge = FileJudge(graph, (0,) * len(tensors_in(example)))

    def add(self, batch: Any) -> None:
        call = Call.of(batch)
        expected = named_tensors(self.model(call), "output")
        actual = self._named_like(expected, self._outputs_of_file(call))
        rankings = Rankings()
        if not all(y.is_floating_point() for y in expected.values()):
            with rankings:  # Watching slows the model down, so this run is not the timed one.
                call.on(self.model.function)
        if self._are_texts:
            actual = _without_padding(actual, batch["attention_mask"])
            expected = _without_padding(expected, batch["attention_mask"])
        self.judge.add(call, actual, expected, rankings.lengths)

    def _outputs_of_file(self, call: Call) -> list[Tensor]:
        if self._runtime is None:
            return tensors_in(self.file(call))
        outputs = tensors_in(self.file(as_files_take(self._info, call)))
        return in_pixels(self._info, outputs, call) if self._runtime.normalizes_boxes else outputs

    def _named_like(self, expected: dict[str, Tensor], actual: list[Tensor]) -> dict[str, Tensor]:
        """A file's outputs have no names, and come in the order of the model's."""
        model_shapes = [list(y.shape) for y in expected.values()]
        file_shapes = [list(y.shape) for y in actual]
        if file_shapes != model_shapes:
            raise fq.ModelError(f"`{self._path}` gives shapes {file_shapes}, but the model gives {model_shapes}")
        return dict(zip(expected, actual, strict=True))


def _without_padding(outputs: dict[str, Tensor], mask: Tensor) -> dict[str, Tensor]:
    """In a float output that has a row for each token, each token that is no padding counts as a sample."""
    return {name: y[mask > 0] if y.is_floating_point() and y.dim() == 3 else y for name, y in outputs.items()}


def _accuracy_rows(judgement: Judgement, are_images: bool) -> list[tuple[str, str]]:
    rows = []
    if judgement.outputs:
        rows.append(("output SNR (dB)", f"{least_db(judgement.outputs):.1f}"))
    tenths = [row.worst_tenth_db for row in judgement.outputs if not math.isnan(row.worst_tenth_db)]
    if tenths:
        rows.append(("on the worst tenth of the samples (dB)", f"{min(tenths):.1f}"))
    for row in judgement.outputs:
        # An image model's plain values are often logits that nothing names.
        if row.kl is not None and (row.kind != "values" or are_images):
            rows.append(("KL divergence from float", f"{row.kl:.4f}"))
            rows.append(("top-1 agreement with float", f"{row.agreement:.1%}"))
            break
    for decision in judgement.decisions:
        rows.append((f"answers changed in `{decision.name}`", f"{decision.changed:.1%}"))
    return rows
