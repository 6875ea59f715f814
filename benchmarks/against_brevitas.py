"""fxquant beside Brevitas's post-training flow, with GPTQ and with learned rounding.

Brevitas is scored on its own simulation, in which only the inputs of layers are rounded. fxquant is scored on its file.
"""

import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import torch
from brevitas.graph.quantize import preprocess_for_quantize
from brevitas_examples.common.learned_round.learned_round_trainer import LearnedRoundTrainer, get_blocks
from brevitas_examples.imagenet_classification.ptq import learned_round_utils as learned
from brevitas_examples.imagenet_classification.ptq import ptq_common as ptq
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import fxquant as fq
from benchmarks.measures import agreement, with_interval
from benchmarks.options import parser_with_images
from benchmarks.subjects import BATCH, MOBILENET_V2, RESNET18, Subject, open_file
from fxquant.algorithms.metrics import divergences

Function = Callable[[Tensor], Tensor]


def _with_plain_norms(model: nn.Module) -> nn.Module:
    """Brevitas folds only torch's own BatchNorm, and timm joins some with their activation."""
    for name, joined in list(model.named_modules()):
        if isinstance(joined, BatchNormAct2d):
            norm = nn.BatchNorm2d(joined.num_features, joined.eps)
            norm.load_state_dict(joined.state_dict())
            model.set_submodule(name, nn.Sequential(norm, joined.act))
    return model.eval()


def _learn_rounding(model: nn.Module, loader: DataLoader, steps: int) -> None:
    """As its own `apply_learned_round` does, but in float32: a CPU is slow in half precision.

    The offsets go straight through the rounding. Its other form, which hardens soft ones, needs thousands of steps.
    """
    settings = {"lr_scheduler": "LinearLR", "iters": steps, "lr": 2 / steps, "loss": "mse", "batch_size": 8}
    options = Namespace(learned_round="identity", **{f"learned_round_{key}": x for key, x in settings.items()})
    config = learned.parse_args_to_dataclass(options)
    config.training_args.use_amp = False
    LearnedRoundTrainer(config).train(
        model=model,
        model_forward=learned.vision_forward,
        block_forward=learned.vision_block_forward,
        data_loader=loader,
        cache=learned.CacheVision(),
        get_blocks_fn=lambda model: get_blocks(model, learned.is_layer),
    )


def with_brevitas(model: nn.Module, images: Tensor, precision: str, method: str, steps: int) -> Function:
    """Per channel and asymmetric as ours, with equalization and bias correction. A bias on a grid ruins some models."""
    loader, widths = (
        DataLoader(TensorDataset(images, torch.zeros(len(images))), BATCH),
        fq.formats.Precision.of(precision),
    )
    graph = preprocess_for_quantize(_with_plain_norms(model), relu6_to_relu=False, equalize_iters=20)
    ptq.apply_act_equalization(graph, loader, layerwise=True)
    student = ptq.quantize_model(
        graph,
        backend="layerwise",
        weight_bit_width=widths.weights.bits,
        act_bit_width=widths.activations.bits,
        bias_bit_width=None,
        weight_quant_granularity="per_channel",
        weight_quant_type="asym" if widths.weights.bits < 8 else "sym",
        act_quant_percentile=99.999,
        act_quant_type="asym",
        scale_factor_type="float_scale",
        quant_format="int",
    ).eval()
    with torch.no_grad():
        student(images[:BATCH])  # which sets the weights' scales
    ptq.calibrate(loader, student)
    if method == "gptq":
        ptq.apply_gptq(loader, student, act_order=True, create_weight_orig=True)
    else:
        _learn_rounding(student, loader, steps)
    ptq.apply_bias_correction(loader, student)
    return student.eval()


def as_file(student: nn.Module, example: Tensor) -> Function:
    with tempfile.TemporaryDirectory() as folder:
        run = open_file(fq.export_onnx(student, example, Path(folder, "model.onnx")), "onnxruntime")
    return lambda x: torch.from_numpy(run(x.numpy()))


def main() -> None:
    parser = parser_with_images(__doc__, [RESNET18, MOBILENET_V2])
    tools = ["fast", "thorough", "gptq", "learned-rounding"]
    parser.add_argument("--tools", nargs="+", default=tools, choices=tools, help="the first two are fxquant's efforts")
    parser.add_argument("--precision", default="w4a8")
    parser.add_argument("--count", type=int, default=256, help="of the images that calibrate")
    parser.add_argument("--steps", type=int, default=200, help="of learned rounding, for each layer")
    options = parser.parse_args()
    print("| model | tool | KL (95% interval) | agreement | minutes |\n|---|---|---|---|---|")
    for subject in (Subject(name, options.images) for name in options.models):
        images, scoring = torch.cat(list(subject.batches("calib"))), list(subject.batches("val"))
        images = images[:: max(1, len(images) // options.count)][: options.count]
        with torch.no_grad():
            exact = torch.cat(list(map(subject.model(), scoring)))
        for tool in options.tools:
            model, started, is_ours = subject.model(), time.perf_counter(), tool in tools[:2]
            if is_ours:
                student = fq.quantize(model, images[:2], images, options.precision, effort=tool)
            else:
                student = with_brevitas(model, images, options.precision, tool, options.steps)
            minutes = (time.perf_counter() - started) / 60
            with torch.no_grad():
                found = torch.cat(list(map(as_file(student, images[:2]) if is_ours else student, scoring)))
            scores = with_interval(divergences(exact, found)), agreement(exact, found), f"{minutes:.1f}"
            print(
                "", subject.name, f"{'fxquant' if is_ours else 'Brevitas'} {tool}", *scores, "", sep=" | ", flush=True
            )


if __name__ == "__main__":
    main()
