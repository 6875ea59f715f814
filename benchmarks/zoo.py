"""Take real architectures through capture, folding, quantization and export, and print a table of how each fared.

A zoo is a Python file with `ZOO`, a dict of functions that return `(model, example_inputs)`,
and `fresh_inputs(name, batch)`.
"""

import argparse
import copy
import pickle
import runpy
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from tabulate import tabulate
from torch import nn

import fxquant as fq
from fxquant.graph import regions
from fxquant.graph.calls import Call
from fxquant.graph.comparing import Noise, difference
from fxquant.graph.trees import tensors_in

LEAST_SNR = 10.0
LEAST_SHARE = 0.95


@dataclass
class Outcome:
    name: str
    captured: bool = False
    opaque: int = 0
    share: float = 0.0
    snr: float = float("nan")
    exported: bool = False
    file_snr: float | None = None
    problems: list[str] = field(default_factory=list)

    def require(self, holds: Any, problem: str) -> None:
        self.problems += [] if holds else [problem]

    def row(self) -> list[Any]:
        exported = "yes" if self.exported else "refused"
        nearness = "" if self.file_snr is None else "> 100" if self.file_snr > 100 else f"{self.file_snr:.0f}"
        captured = "yes" if self.captured else "no"
        return [self.name, captured, self.opaque, f"{self.share:.1%}", exported, f"{self.snr:.0f}", nearness]


def _outputs(model: nn.Module, call: Call, parts: list[str]) -> list[Any]:
    """The model's result, or with `parts` what those modules return: a detector's boxes cannot be paired up."""
    seen: list[Any] = []
    hooks = [model.get_submodule(part).register_forward_hook(lambda *hook: seen.append(hook[2])) for part in parts]
    with torch.no_grad():
        result = call.on(model)
    for hook in hooks:
        hook.remove()
    return seen if parts else [result]


def _can_pickle(model: nn.Module) -> bool:
    try:
        return bool(pickle.dumps(model))
    except (AttributeError, RuntimeError, pickle.PicklingError):
        return False


def _run_file(student: Any, example: Any, call: Call) -> list[torch.Tensor]:
    with tempfile.TemporaryDirectory() as folder:
        session = onnxruntime.InferenceSession(fq.export_onnx(student, example, Path(folder, "model.onnx")))
    feed = {port.name: x.numpy() for port, x in zip(session.get_inputs(), tensors_in(call), strict=True)}
    return [torch.as_tensor(y) for y in session.run(None, feed)]


def check(zoo: dict[str, Any], name: str) -> Outcome:
    model, example = zoo["ZOO"][name]()
    outcome, call = Outcome(name), Call.of(zoo["fresh_inputs"](name, 3))
    expected = call.dry_run(model)
    wrong = [difference(expected, call.dry_run(step(model, example))) for step in (fq.capture, fq.fold_batchnorm)]
    outcome.captured = not any(wrong)
    outcome.require(outcome.captured, f"capture and folding give {wrong}")

    student = fq.quantize(model, example, [zoo["fresh_inputs"](name, 4) for _ in range(4)])
    outcome.opaque = len(fq.opaque_modules(student))
    parts = [prefix for prefix, _ in regions(student)][-1:] if outcome.opaque else []
    result = _outputs(student, call, parts)
    outcome.snr = Noise().add(_outputs(model, call, parts), result).decibels
    outcome.require(outcome.snr >= LEAST_SNR, "the student is too noisy")
    outcome.share = fq.report(model, student, [example]).quantized_share
    outcome.require(outcome.share >= LEAST_SHARE, "too few weights are quantized")

    twin = copy.deepcopy(pickle.loads(pickle.dumps(student)) if _can_pickle(model) else student).to("cpu")
    twin.load_state_dict(student.state_dict())
    outcome.require(not difference(result, _outputs(twin, call, parts), 0), "a copy differs")
    torch.stack([y.sum() for y in tensors_in(call.on(twin.train(not parts))) if y.requires_grad]).sum().backward()
    gradients = [parameter.grad for parameter in twin.parameters() if parameter.grad is not None]
    outcome.require(gradients and all(gradient.isfinite().all() for gradient in gradients), "gradients are not finite")

    try:
        found, outcome.exported = _run_file(student, example, Call.of(example) if parts else call), True
        if not parts:  # the export itself compares a detector, step by step
            outcome.file_snr = Noise().add(result, found).decibels
            outcome.require(outcome.file_snr > outcome.snr - 3, "the file is far from the student")
    except fq.ExportError as error:
        outcome.problems.append(str(error))
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="models to run; all by default")
    parser.add_argument("--zoo", type=Path, default=Path(__file__).with_name("architectures.py"))
    options = parser.parse_args()
    zoo = runpy.run_path(str(options.zoo))
    outcomes = []
    for name in options.names or zoo["ZOO"]:
        try:
            outcomes.append(check(zoo, name))
        except fq.Error as error:
            outcomes.append(Outcome(name, problems=[str(error)]))
        print(outcomes[-1], file=sys.stderr, flush=True)
    headers = [
        "model",
        "captured",
        "opaque modules",
        "share quantized",
        "exported",
        "student against float (dB)",
        "file against student (dB)",
    ]
    print(tabulate([outcome.row() for outcome in outcomes], headers, "github", disable_numparse=True))
    sys.exit("\n".join(f"{outcome.name}: {problem}" for outcome in outcomes for problem in outcome.problems) or 0)


if __name__ == "__main__":
    main()
