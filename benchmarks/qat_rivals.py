"""Brevitas's and torchao's QAT, with the layers and widths that fxquant quantizes, and a plain loop to train them."""

import copy
import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

import fxquant as fq
from examples.train_with_labels import BATCH, Labelled, batches


def _widths(model: nn.Module, precision: str) -> dict[nn.Module, tuple[int, int]]:
    """The bits of each layer's weights and input. As in fxquant, the first and the last layer keep 8."""
    asked = fq.formats.Precision.of(precision)
    first, *inner, last = (each for each in model.modules() if isinstance(each, (nn.Conv2d, nn.Linear)))
    return dict.fromkeys(inner, (asked.weights.bits, asked.activations.bits)) | {first: (8, 8), last: (8, 8)}


def with_brevitas(model: nn.Module, images: Tensor, precision: str) -> tuple[nn.Module, list[dict]]:
    """Learned scales that start at the least squared error. The BatchNorms stay float, and go on training."""
    from brevitas import quant
    from brevitas.graph.calibrate import calibration_mode
    from brevitas.graph.quantize import layerwise_quantize
    from brevitas.nn import QuantConv2d, QuantLinear

    student = copy.deepcopy(model)
    widths = _widths(student, precision)
    has_only_relus = not any(isinstance(module, nn.GELU) for module in model.modules())
    options = {
        "weight_quant": quant.ShiftedUint8WeightPerChannelFloatMSE,
        "weight_bit_width": lambda module: widths[module][0],
        "input_quant": quant.Uint8ActPerTensorFloatMSE if has_only_relus else quant.ShiftedUint8ActPerTensorFloatMSE,
        "input_bit_width": lambda module: widths[module][1],
    }
    student = layerwise_quantize(student, {nn.Conv2d: (QuantConv2d, options), nn.Linear: (QuantLinear, options)})
    student.to(images.device).eval()
    with torch.no_grad():
        with calibration_mode(student):
            student(images)
        student.train()(images[:BATCH])  # The first call in train mode moves the ranges into their parameters.
    return student, [{"params": list(student.parameters()), "share": 1.0}]


class _TorchaoQuantizer(nn.Module):
    """torchao's `IntxFakeQuantizer` with range learning. It takes only matrices, so it is given the tensor as rows."""

    def __init__(self, x: Tensor, bits: int, rows: int) -> None:
        from torchao.quantization.granularity import PerAxis
        from torchao.quantization.qat import IntxFakeQuantizeConfig, IntxFakeQuantizer

        super().__init__()
        dtype = getattr(torch, f"int{bits}")
        config = IntxFakeQuantizeConfig(
            dtype, PerAxis(0), is_symmetric=False, is_dynamic=False, range_learning=True, zero_point_precision=x.dtype
        )
        self.rows, self.steps = rows, 2**bits - 1
        self.inner = IntxFakeQuantizer(config)
        # torchao would start from the extremes, which ruins a 2-bit tensor. So it gets the best of some clamp ranges.
        x = x.detach().reshape(rows, -1)
        low, high = x.amin(1, keepdim=True).clamp(max=0), x.amax(1, keepdim=True).clamp(min=0)
        scales, zero_points, errors = [], [], []
        for share in torch.linspace(0.1, 1, 19).tolist():
            scale = (share * (high - low) / self.steps).clamp(min=1e-8)
            zero_point = (-share * low / scale).round()
            codes = (x / scale).round().clamp(-zero_point, self.steps - zero_point)
            scales.append(scale)
            zero_points.append(zero_point - 2 ** (bits - 1))
            errors.append((codes * scale - x).square().sum(1, keepdim=True))
        best = torch.cat(errors, 1).argmin(1, keepdim=True)
        self.inner.scale = nn.Parameter(torch.cat(scales, 1).gather(1, best))
        self.inner.zero_point = nn.Parameter(torch.cat(zero_points, 1).gather(1, best))

    def forward(self, x: Tensor) -> Tensor:
        return self.inner(x.reshape(self.rows, -1)).view(x.shape)


def with_torchao(model: nn.Module, images: Tensor, precision: str) -> tuple[nn.Module, list[dict]]:
    """Learned scales and zero points. The BatchNorms stay float, and go on training."""
    student = copy.deepcopy(model).eval()
    widths, inputs = _widths(student, precision), {}
    hooks = [layer.register_forward_pre_hook(lambda layer, args: inputs.update({layer: args[0]})) for layer in widths]
    with torch.no_grad():
        student(images)
    for hook in hooks:
        hook.remove()
    groups = [{"params": list(student.parameters()), "share": 1.0}]
    for layer, (weight_bits, input_bits) in widths.items():
        of_weights = _TorchaoQuantizer(layer.weight, weight_bits, len(layer.weight))
        parametrize.register_parametrization(layer, "weight", of_weights)
        layer.input_quantizer = _TorchaoQuantizer(inputs[layer], input_bits, 1)
        layer.register_forward_pre_hook(lambda layer, args: layer.input_quantizer(args[0]))
        for quantizer in (of_weights, layer.input_quantizer):
            # At the full rate, an 8-bit scale would cross zero. At this share, a range moves as it does in Brevitas.
            groups.append({"params": [quantizer.inner.scale], "share": 1 / quantizer.steps})
            groups[0]["params"].append(quantizer.inner.zero_point)
    return student.train(), groups


RIVALS = {"torchao": with_torchao, "Brevitas": with_brevitas}


def train(
    model: nn.Module,
    groups: list[dict],
    data: Labelled,
    steps: int,
    rate: float,
    teacher: nn.Module | None = None,
    weight_decay: float = 0.0,
) -> None:
    """Adam, with a rate that rises for a twentieth of the steps and then falls to zero along a cosine.

    Each group of parameters takes its "share" of the rate. With a `teacher`, the loss is that of `finetune`.
    """
    optimizer = torch.optim.AdamW(groups, weight_decay=weight_decay, fused=True)
    model.train()
    for number, (images, labels) in enumerate(itertools.islice(batches(*data), steps), 1):
        logits = model(images)
        loss = F.cross_entropy(logits, labels)
        if teacher is not None:
            with torch.no_grad():
                answers = (teacher(images) / 2).softmax(1)
            loss = 0.4 * loss + 0.6 * 4 * F.cross_entropy(logits / 2, answers)
        optimizer.zero_grad()
        loss.backward()
        done = number / steps
        for group in optimizer.param_groups:
            group["lr"] = rate * group["share"] * min(20 * done, 1) * (1 + math.cos(math.pi * done)) / 2
        optimizer.step()
