"""`fxquant compare`."""

import argparse
import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor, nn

import fxquant as fq
from fxquant.accuracy.decisions import DecisionTally, Rankings, decision_row
from fxquant.accuracy.evidence import decide_output_kinds
from fxquant.accuracy.judge import Judgement
from fxquant.accuracy.result import least_db
from fxquant.accuracy.tallies import Tallies
from fxquant.accuracy.verdict import all_good, finding, lost_answers, readings, worst
from fxquant.cli.files import kind_of
from fxquant.cli.subjects import require_suitable_files, shortened_text, subject_of
from fxquant.graph.calls import Call
from fxquant.graph.trees import map_tensors, named_tensors, tensors_in, without_caches
from fxquant.running.graph_pairs import OutputPair
from fxquant.running.outputs import stored_kind
from fxquant.running.ranks import Ranks


@torch.no_grad()
def compare(options: argparse.Namespace) -> None:
    """Run a quantized file beside the float model. Use other images than it was quantized on."""
    if not options.file.is_file():
        raise fq.ConfigError(f"`{options.file}` does not exist")
    size_of_file = kind_of(options.file).picture_size(options.file) if options.images else None
    subject = subject_of(options, size_of_file=size_of_file)
    require_suitable_files(subject, [options.file])
    batches = iter(subject.batches)
    first = next(batches)
    comparison = _Comparison(subject.model, map_tensors(lambda x: x[:2], first), options)
    comparison.add(first)
    for batch in batches:
        comparison.add(batch)

    judgement = comparison.judgement()
    float_bytes = sum(x.nbytes for x in set(subject.model.state_dict(keep_vars=True).values()))
    time_share = comparison.file.seconds / comparison.model.seconds
    rows = [
        *_accuracy_rows(judgement, are_images=bool(options.images)),
        ("size, as a share of the float weights", f"{options.file.stat().st_size / float_bytes:.2f}"),
        ("time, as a share of the float model's in torch", f"{time_share:.2f}"),
    ]
    print(tabulate(rows, tablefmt="plain", disable_numparse=True))
    print(_verdict(judgement), *lost_answers(judgement.outputs, "samples"), sep="\n")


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
    """Tallies a file's outputs as the judge tallies a student's. A file shows nothing that lies before its outputs."""

    def __init__(self, model: nn.Module, example: Any, options: argparse.Namespace) -> None:
        self.model = _Timed(model)
        self.file = _Timed(kind_of(options.file).open(options.file, model, example))
        self._path = options.file
        self._are_texts = bool(options.text)
        self._graph = fq.capture(model, shortened_text(example) if self._are_texts else example)
        decide_output_kinds(self._graph, options.output_kind)
        self._axes = (0,) * len(tensors_in(example))
        self._floats = Tallies(self._axes, Ranks(), metrics=None)
        self._decisions: dict[str, DecisionTally] = defaultdict(DecisionTally)

    def add(self, batch: Any) -> None:
        call = Call.of(batch)
        pairs = self._pairs(call)
        floats = [pair for pair in pairs if pair.expected.is_floating_point()]
        if self._are_texts:
            floats = [_without_padding(pair, batch["attention_mask"]) for pair in floats]
        self._floats.add(floats, call)
        decisions = [pair for pair in pairs if not pair.expected.is_floating_point()]
        if decisions:
            with Rankings() as rankings:  # Watching slows the model down, so this run is not the timed one.
                call.on(self.model.function)
            for pair in decisions:
                self._decisions[pair.name].add(
                    pair.actual, pair.expected, call.batch_size(self._axes), rankings.lengths
                )

    def _pairs(self, call: Call) -> list[OutputPair]:
        """A file's outputs have no names, and come in the order of the model's."""
        expected = named_tensors(self.model(call), "output")
        actual = tensors_in(self.file(call))
        model_shapes = [list(y.shape) for y in expected.values()]
        file_shapes = [list(y.shape) for y in actual]
        if file_shapes != model_shapes:
            raise fq.ModelError(f"`{self._path}` gives shapes {file_shapes}, but the model gives {model_shapes}")
        return [
            OutputPair(name, stored_kind(self._graph, name), y, expected[name])
            for name, y in zip(expected, actual, strict=True)
        ]

    def judgement(self) -> Judgement:
        decisions = [decision_row(name, [tally]) for name, tally in self._decisions.items()]
        return Judgement(self._floats.rows(), [row for row in decisions if row])


def _without_padding(pair: OutputPair, mask: Tensor) -> OutputPair:
    """In an output that has a row for each token, each token that is no padding counts as a sample."""
    if pair.expected.dim() != 3:
        return pair
    return pair._replace(actual=pair.actual[mask > 0], expected=pair.expected[mask > 0])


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


def _verdict(judgement: Judgement) -> str:
    reading = worst(readings(judgement))
    if reading is None:  # A good decision has no reading.
        return "verdict: good" if judgement.decisions else f"verdict: none, since {finding(None, 'samples')}"
    if all_good(judgement):
        return "verdict: good"
    return f"verdict: {'ruined' if reading.is_ruined else 'poor'}, since {finding(reading, 'samples')}"
