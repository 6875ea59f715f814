"""Which architectures reach a `.tflite` and a `.pte`, by fxquant and by each runtime's own flow.

A flow takes a model if it writes a file that its runtime loads and runs. The table gives that file's SNR against the
float model. The weights are random and the samples few, so the figure shows only that the file computes the model.
LiteRT's own flow needs `pip install litert-torch`.
"""

import argparse
import json
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from tabulate import tabulate
from torch import Tensor, nn

import fxquant as fq
from benchmarks import device_zoo
from benchmarks.device_zoo import Inputs
from fxquant.errors import summary
from fxquant.graph.comparing import Noise
from fxquant.runtimes.catalog import built_in

Run = Callable[[Inputs], Tensor]
Flow = Callable[[nn.Module, list[Inputs], Path], Run]
"""It quantizes a model on some samples, writes the file into a folder, and loads it."""


def _ours(target: str) -> Flow:
    def flow(model: nn.Module, samples: list[Inputs], folder: Path) -> Run:
        data = [tuple(torch.cat(each) for each in zip(*samples, strict=True))]
        student = fq.quantize(
            model, samples[0], data, target=target, ranges="minmax", solver="nearest", min_snr_db=None
        )
        runtime = built_in(target)
        run = runtime.load(getattr(fq, f"export_{target}")(student, samples[0], folder / f"model{runtime.suffix}"))
        return lambda sample: run(list(sample))[0]

    return flow


def _litert_torch(model: nn.Module, samples: list[Inputs], folder: Path) -> Run:
    import litert_torch
    from ai_edge_litert.interpreter import Interpreter
    from ai_edge_quantizer import quantizer, recipe

    def named(sample: Inputs) -> dict[str, object]:
        return {f"args_{index}": x.numpy() for index, x in enumerate(sample)}

    litert_torch.convert(model, samples[0]).export(str(folder / "float.tflite"))
    rival = quantizer.Quantizer(str(folder / "float.tflite"), recipe.static_wi8_ai8())
    for edge in ("INPUT", "OUTPUT"):
        rival.update_quantization_recipe(".*", edge, algorithm_key="no_quantize")
    ranges = rival.calibrate({"serving_default": list(map(named, samples))}, num_threads=1)
    rival.quantize(ranges).export_model(str(folder / "model.tflite"))
    runner = Interpreter(str(folder / "model.tflite"), num_threads=1).get_signature_runner()
    return lambda sample: torch.from_numpy(runner(**named(sample))["output_0"])


def _pt2e(model: nn.Module, samples: list[Inputs], folder: Path) -> Run:
    from benchmarks.pt2e import write_with_pt2e

    write_with_pt2e(model, samples, folder / "model.pte")
    run = built_in("executorch").load(folder / "model.pte")
    return lambda sample: run(list(sample))[0]


FLOWS: dict[str, Flow] = {
    "litert": _ours("litert"),
    "litert-torch": _litert_torch,
    "executorch": _ours("executorch"),
    "pt2e": _pt2e,
}
_HEADERS = ["Model", ".tflite, fxquant", ".tflite, litert-torch", ".pte, fxquant", ".pte, PT2E"]


@torch.no_grad()
def outcome_of(flow: Flow, model: nn.Module, batch: Inputs) -> str:
    samples = list(zip(*(x.split(1) for x in batch), strict=True))
    try:
        with tempfile.TemporaryDirectory() as folder:
            run = flow(model, samples, Path(folder))
            found = torch.cat([run(sample) for sample in samples])
    except ImportError:
        raise
    except Exception as error:
        return f"refused: {summary(error)}"
    return f"{Noise().add(model(*batch), found).decibels:.0f} dB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=device_zoo.NAMES)
    parser.add_argument("--flows", nargs="*", choices=FLOWS, default=list(FLOWS))
    parser.add_argument(
        "--results", type=Path, default=Path("build/bench/coverage.json"), help="outcomes found here stay"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore", fq.AccuracyWarning)
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    options.results.parent.mkdir(parents=True, exist_ok=True)
    for name in options.models:
        outcomes = results.setdefault(name, {})
        if missing := [flow for flow in options.flows if flow not in outcomes]:
            model, batch = device_zoo.build(name)
            outcomes |= {flow: outcome_of(FLOWS[flow], model, batch) for flow in missing}
            options.results.write_text(json.dumps(results, indent=1))
    rows = [[name, *(results[name].get(flow, "not run") for flow in FLOWS)] for name in options.models]
    print(tabulate(rows, _HEADERS, "github"))


if __name__ == "__main__":
    main()
