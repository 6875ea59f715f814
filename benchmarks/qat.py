"""`finetune` on Fashion-MNIST, against `quantize` alone, and against Brevitas's and torchao's QAT in the same CPU time.

The float models and each result are kept in `--folder`, so a run can be cut short, or shared among processes.
"""

import argparse
import copy
import itertools
import json
import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch import nn

import fxquant as fq
from benchmarks.qat_networks import NETWORKS
from benchmarks.qat_rivals import RIVALS, Loop, run_loops
from examples.train_with_labels import FOLDER, Labelled, accuracy, batches, fashion_mnist, logits_of_file

_FLOAT_RATES = {"MobileNet": 0.01, "ResNet": 0.01, "ViT": 0.003}
_CALIBRATION_IMAGES = 512
_TIMED_STEPS = 10
_BESIDE_THE_STEPS = 0.1  # `finetune`'s verdict and statistics take less than this share of the time of its steps.


class Results:
    """Rows of figures, as lines of JSON."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def add(self, **row: Any) -> None:
        print(row, flush=True)
        with self.path.open("a") as file:
            file.write(json.dumps(row) + "\n")

    def where(self, **wanted: Any) -> list[dict[str, Any]]:
        rows = map(json.loads, self.path.read_text().splitlines()) if self.path.exists() else ()
        return [row for row in rows if wanted.items() <= row.items()]


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.device = options, torch.device(options.device)
        self.results = Results(options.folder / "results.jsonl")
        self.training = fashion_mnist(options.data, "train")
        self.on_device = self.training[0].to(self.device), self.training[1].to(self.device)
        self.images, self.labels = fashion_mnist(options.data, "t10k")
        self.calibration = self.training[0][:_CALIBRATION_IMAGES]

    def float_model(self, network: str, seed: int) -> nn.Module:
        """It is on the CPU."""
        torch.manual_seed(seed)
        model, path = NETWORKS[network](), self.options.folder / f"{network}-{seed}.pt"
        if not path.exists():
            model.to(self.device, memory_format=torch.channels_last)
            groups = [{"params": list(model.parameters()), "share": 1.0}]
            steps, rate = self.options.float_steps, _FLOAT_RATES[network]
            run_loops([Loop(model, groups, self.on_device, steps, rate, weight_decay=0.05)])
            self.results.add(network=network, seed=seed, method="float", accuracy=self.simulated(model))
            torch.save(model.state_dict(), path)
            model = NETWORKS[network]()
        model.load_state_dict(torch.load(path, "cpu"))
        return model.eval()

    @torch.no_grad()
    def simulated(self, model: nn.Module) -> float:
        logits = [model.eval()(x.to(self.device)).cpu() for x in self.images.split(250)]
        return accuracy(torch.cat(logits), self.labels)

    def ours(self, network: str, precision: str, seed: int) -> None:
        case = {"network": network, "precision": precision, "seed": seed}
        if self.results.where(**case, method="finetune"):
            return
        model, start = self.float_model(network, seed), time.process_time()
        student = fq.quantize(model, self.calibration[:2], self.calibration, precision, min_snr_db=None)
        order = torch.randperm(len(self.training[1]))  # `finetune` has its own seed, so ours must set the order.
        data = batches(*(x[order] for x in self.training))
        trained = fq.finetune(model, student.to(self.device), data, self.options.steps)
        cost = {"steps": self.options.steps, "seconds": time.process_time() - start, "device": self.device.type}
        for method, each, more in (("quantize", student, {}), ("finetune", trained, cost)):
            logits = logits_of_file(each.cpu(), self.images)
            self.results.add(**case, method=method, accuracy=accuracy(logits, self.labels), **more)

    def time_steps(self, network: str) -> None:
        """On the CPU: how many steps each rival can take in the time of `quantize` and `finetune`."""
        model, ends = NETWORKS[network]().eval(), []

        def timed(batch: Labelled) -> Labelled:
            ends.append(time.process_time())
            return batch

        start = time.process_time()
        student = fq.quantize(model, self.calibration[:2], self.calibration, "w2a4", min_snr_db=None)
        quantizing = time.process_time() - start
        fq.finetune(model, student, map(timed, batches(*self.training)), 4 * _TIMED_STEPS, evaluate=lambda _: 0)
        step = _median_gap(ends[_TIMED_STEPS : 3 * _TIMED_STEPS])  # The first batches are read ahead.
        ours = quantizing + (1 + _BESIDE_THE_STEPS) * self.options.steps * step
        for rival, make in RIVALS.items():
            student, groups = make(model, self.calibration[:16], "w2a4")
            seconds = {}
            for is_channels_last in (False, True):
                student, teacher = (_in_format(each, is_channels_last) for each in (student, copy.deepcopy(model)))
                loop, ends = Loop(student, groups, self.training, _TIMED_STEPS, 1e-4, teacher), []
                for _ in range(loop.steps):
                    loop.step()
                    ends.append(time.process_time())
                seconds[is_channels_last] = _median_gap(ends)
            faster = min(seconds, key=seconds.get)
            steps = round(ours / seconds[faster])
            self.results.add(network=network, timed=rival, steps=steps, is_channels_last=faster, seconds=ours)

    def theirs(self, rival: str, network: str, cases: list[dict[str, Any]]) -> None:
        """Each case holds a precision, a seed and a rate."""
        cases = [case for case in cases if not self.results.where(**case, network=network, method=rival)]
        at_once = len(cases) if self.device.type == "cuda" else 1
        while cases:
            timing, loops = self.results.where(network=network, timed=rival)[0], []
            for case in cases[:at_once]:
                model = self.float_model(network, case["seed"])
                student, groups = RIVALS[rival](model, self.calibration, case["precision"])
                student, model = (_in_format(x.to(self.device), timing["is_channels_last"]) for x in (student, model))
                loops.append(Loop(student, groups, self.on_device, timing["steps"], case["rate"], model))
            run_loops(loops)
            for loop in loops:
                figures = {"steps": loop.steps, "accuracy": self.simulated(loop.model)}
                self.results.add(**cases.pop(0), network=network, method=rival, **figures)

    def tuned(self, rival: str, network: str) -> None:
        """Each rate is tried on the first seed, and the best is used for the others."""
        if not self.results.where(network=network, timed=rival):
            self.time_steps(network)
        first, *others = self.options.seeds
        pairs = itertools.product(self.options.precisions, self.options.rates)
        self.theirs(rival, network, [{"precision": name, "seed": first, "rate": rate} for name, rate in pairs])
        cases = []
        for name in self.options.precisions:
            tried = self.results.where(network=network, precision=name, seed=first, method=rival)
            best = max(tried, key=lambda row: row["accuracy"])
            cases += [{"precision": name, "seed": seed, "rate": best["rate"]} for seed in others]
        self.theirs(rival, network, cases)


def _median_gap(times: list[float]) -> float:
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(times))


def _in_format(model: nn.Module, is_channels_last: bool) -> nn.Module:
    return model.to(memory_format=torch.channels_last) if is_channels_last else model


def table(results: Results) -> str:
    """The points that each method loses from its own seed's float model. A rival's best rate counts."""
    floats = {(row["network"], row["seed"]): row["accuracy"] for row in results.where(method="float")}
    lost: dict[tuple[str, str], Any] = defaultdict(lambda: defaultdict(dict))
    for row in results.where():
        if "precision" in row:
            by_seed = lost[row["network"], row["precision"]][row["method"]]
            points = 100 * (floats[row["network"], row["seed"]] - row["accuracy"])
            by_seed[row["seed"]] = min(points, by_seed.get(row["seed"], points))

    def cell(by_seed: dict[int, float]) -> str:
        values = list(by_seed.values())
        spread = f" ({min(values):.2f} to {max(values):.2f})" if len(values) > 1 else ""
        return f"{statistics.fmean(values):.2f}{spread}" if values else ""

    methods, rows = ["quantize", "finetune", *RIVALS], []
    for (network, precision), found in sorted(lost.items()):
        seeds = {seed for by_seed in found.values() for seed in by_seed}
        in_float = statistics.fmean(floats[network, seed] for seed in seeds)
        rows.append([network, precision.upper(), len(seeds), f"{in_float:.1%}", *(cell(found[x]) for x in methods)])
    return tabulate(rows, ["network", "precision", "seeds", "float", *methods], "github", disable_numparse=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=FOLDER, help="a folder with Fashion-MNIST's four .gz files")
    parser.add_argument("--folder", type=Path, default=Path("build/qat"), help="for the float models and the results")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--networks", nargs="+", choices=list(NETWORKS), default=list(NETWORKS))
    parser.add_argument("--precisions", nargs="+", default=["w4a4", "w2a4", "w2a2"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="each trains another float model")
    parser.add_argument("--methods", nargs="*", choices=["finetune", *RIVALS], default=["finetune", *RIVALS])
    parser.add_argument("--rates", nargs="+", type=float, default=[0.001, 0.003, 0.01], help="to try for the rivals")
    parser.add_argument("--steps", type=int, default=2000, help="of finetune")
    parser.add_argument("--float-steps", type=int, default=3000)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    benchmark = Benchmark(options)
    for network in options.networks:
        for seed in options.seeds:
            benchmark.float_model(network, seed)
        if "finetune" in options.methods:
            for precision, seed in itertools.product(options.precisions, options.seeds):
                benchmark.ours(network, precision, seed)
        for rival in RIVALS:
            if rival in options.methods:
                benchmark.tuned(rival, network)
    print(table(benchmark.results))


if __name__ == "__main__":
    main()
