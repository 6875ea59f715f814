"""Brevitas's post-training flow with GPTQ.

Brevitas is scored on its own simulation, which is an easier task than a file: only the inputs of layers are rounded,
after a float factor on each channel, and weights have their full range.
"""

import torch
from brevitas.graph.quantize import preprocess_for_quantize
from brevitas_examples.imagenet_classification.ptq import ptq_common as ptq
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import fxquant as fq
from benchmarks.subjects import BATCH


def _with_plain_norms(model: nn.Module) -> nn.Module:
    """Brevitas folds only torch's own BatchNorm, and timm joins some with their activation."""
    for name, joined in list(model.named_modules()):
        if isinstance(joined, BatchNormAct2d):
            norm = nn.BatchNorm2d(joined.num_features, joined.eps)
            norm.load_state_dict(joined.state_dict())
            model.set_submodule(name, nn.Sequential(norm, joined.act))
    return model.eval()


def with_brevitas(model: nn.Module, images: Tensor, precision: str) -> nn.Module:
    """Per channel and asymmetric as ours, with equalization and bias correction. A bias on a grid ruins some models."""
    loader = DataLoader(TensorDataset(images, torch.zeros(len(images))), BATCH)
    widths = fq.formats.Precision.of(precision)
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
    ptq.apply_gptq(loader, student, act_order=True, create_weight_orig=True)
    ptq.apply_bias_correction(loader, student)
    return student.eval()
