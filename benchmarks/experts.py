"""The time of one mixture of experts in ONNX Runtime, beside that runtime's own QMoE operator.

    python -m benchmarks.experts [--experts 32] [--chosen 8] [--width 1024] [--inner 512] [--precisions w4g32 ...]

The default sizes are those of a layer of Granite 3.1 1B-A400M. The weights are random, since only time is measured.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from onnx import TensorProto, helper, numpy_helper
from tabulate import tabulate
from torch import Tensor, nn
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import fxquant as fq

TOKENS = (1, 128)
RUNS = 9
GROUP = 32


class Mixture(nn.Module):
    """The routing is an input, so that one file can also be made to run every expert."""

    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__()
        sizes = {"hidden_size": options.width, "intermediate_size": options.inner}
        config = transformers.MixtralConfig(**sizes, num_local_experts=options.experts, experts_implementation="eager")
        self.experts = MixtralExperts(config)
        for weight in self.experts.parameters():
            nn.init.normal_(weight, std=0.02)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        return self.experts(x, chosen, weights)


def routed(options: argparse.Namespace, tokens: int, chosen: int) -> dict[str, Tensor]:
    weights, indices = torch.randn(tokens, options.experts).softmax(1).topk(chosen)
    return {"x": torch.randn(tokens, options.width), "chosen": indices, "weights": weights}


def milliseconds(run: Callable[[Any], Any], draw: Callable[[], Any]) -> float:
    """The median. Each run has a routing of its own, so that the weights do not stay in the CPU's cache."""
    times = []
    for _ in range(RUNS):
        inputs = draw()
        started = time.process_time()
        run(inputs)
        times.append(time.process_time() - started)
    return 1000 * float(np.median(times))


def runner(model: str | bytes) -> Callable[[dict[str, Tensor]], Any]:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, settings)
    return lambda inputs: session.run(None, {name: x.numpy() for name, x in inputs.items()})


def qmoe(options: argparse.Namespace) -> bytes:
    """A model of one QMoE node, with 4 bits in groups."""
    stored = {}
    for name, rows, columns in [("up", 2 * options.inner, options.width), ("down", options.width, options.inner)]:
        stored[name] = np.random.randint(256, size=(options.experts, rows, columns // 2), dtype=np.uint8)
        stored[f"{name}_scales"] = np.full((options.experts, rows, columns // GROUP), 0.01, np.float32)
    settings = {"activation_type": "swiglu", "swiglu_fusion": 1, "expert_weight_bits": 4, "block_size": GROUP}
    inputs = ["x", "logits", "up", "up_scales", "", "down", "down_scales"]
    node = helper.make_node("QMoE", inputs, ["y"], domain="com.microsoft", k=options.chosen, **settings)
    x, logits, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("x", "logits", "y"))
    tensors = [numpy_helper.from_array(array, name) for name, array in stored.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "qmoe", [x, logits], [y], tensors)
    model: onnx.ModelProto = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return model.SerializeToString()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"experts": 32, "chosen": 8, "width": 1024, "inner": 512}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--precisions", nargs="+", default=["w4g32", "w8a8-dynamic"])
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = Mixture(options).eval()

    def row(name: str, run: Callable[[Any], Any], chosen: int) -> list[Any]:
        return [name, *(milliseconds(run, lambda count=count: routed(options, count, chosen)) for count in TOKENS)]

    rows = [row("float, PyTorch", lambda inputs: model(**inputs), options.chosen)]
    for precision in options.precisions:
        example = routed(options, 4, options.chosen)
        data = [routed(options, 64, options.chosen)] if precision == "w8a8" else None
        settings: Any = {"overrides": {"experts": precision}, "solver": "nearest", "min_snr_db": None}
        student = fq.quantize(model, example, data, precision, **settings)
        with tempfile.TemporaryDirectory() as folder:
            free = {"chosen": {1: "chosen"}, "weights": {1: "chosen"}}
            path = fq.export_onnx(student, example, Path(folder, "model.onnx"), free_dims=free)
            run = runner(str(path))
            if not any(node.op_type == "If" for node in onnx.load(path).graph.node):
                raise SystemExit(f"at {precision} the file runs every expert")
        rows += [row(precision, run, options.chosen), row(f"{precision}, every expert", run, options.experts)]

    run_qmoe = runner(qmoe(options))
    logits = {count: torch.randn(RUNS, count, options.experts) for count in TOKENS}

    def on_qmoe(inputs: dict[str, Tensor]) -> Any:
        return run_qmoe({"x": inputs["x"], "logits": logits[len(inputs["x"])][np.random.randint(RUNS)]})

    rows.append(row("QMoE, 4 bits in groups of 32", on_qmoe, options.chosen))
    print(tabulate(rows, ["ms", *(f"{count} tokens" for count in TOKENS)], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
