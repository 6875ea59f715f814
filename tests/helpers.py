from collections import Counter

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import fxquant as fq
from fxquant.graph.calls import Call
from fxquant.graph.comparing import Noise
from fxquant.graph.trees import tensors_in

needs_blocks = pytest.mark.skipif(onnxruntime.__version__.startswith("1.18"), reason="it is too old for groups")
IS_OLDEST_TORCH = torch.__version__.startswith("2.11")


class Net(nn.Module):
    """A model from a function of `(self, x)` and its children."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)
        self.eval()

    def forward(self, x):
        return self.function(self, x)


class Pair(Net):
    def forward(self, x, y):
        return self.function(self, x, y)


def norm(channels, cls=nn.BatchNorm2d, **options):
    """Far from the identity, so that a wrong fold shows."""
    result = cls(channels, **options)
    with torch.no_grad():
        for name, low, high in [("running_mean", -1, 1), ("running_var", 0.3, 2), ("weight", 0.5, 1.5), ("bias", 0, 1)]:
            if getattr(result, name) is not None:
                getattr(result, name).uniform_(low, high)
    return result.eval()


def conv(inputs=3, outputs=4, kernel=3, **options):
    return nn.Conv2d(inputs, outputs, kernel, **({"padding": kernel // 2} | options))


def unit(inputs=3, outputs=4, act=nn.ReLU, **options):
    return nn.Sequential(conv(inputs, outputs, **options), norm(outputs), act()).eval()


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.a, self.b = unit(channels, channels), unit(channels, channels, nn.Identity)

    def forward(self, x):
        return torch.relu(x + self.b(self.a(x)))


def small_resnet(width=8):
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)]
    return nn.Sequential(unit(3, width), Residual(width), nn.MaxPool2d(2), Residual(width), *head).eval()


def images(batch=2, size=8, channels=3):
    return torch.randn(batch, channels, size, size) + torch.randn(batch, channels, 1, 1)


def batches(count=4, batch=8, **options):
    return [images(batch, **options) for _ in range(count)]


def quantized(model, **options):
    return fq.quantize(model, images(), batches(), **options)


def snr(model, other, inputs):
    call = Call.of(inputs)
    return Noise().add(call.dry_run(model), call.dry_run(other)).decibels


def count(model, cls):
    return sum(isinstance(module, cls) for module in model.modules())


def norms_in(model):
    return [name for name, module in model.named_modules() if hasattr(module, "running_var")]


class OnnxModel(nn.Module):
    def __init__(self, path, optimize=True, optimized=None):
        super().__init__()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.intra_op_num_threads = 1
        options.optimized_model_filepath = self.optimized = str(optimized or f"{path}.optimized.onnx")
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.session = onnxruntime.InferenceSession(path, options)

    def forward(self, *args, **kwargs):
        feed = {i.name: x.numpy() for i, x in zip(self.session.get_inputs(), tensors_in((args, kwargs)), strict=True)}
        return [torch.as_tensor(y) for y in self.session.run(None, feed)]

    def kernels(self):
        return Counter(node.op_type for node in onnx.load(self.optimized).graph.node)


def exported(student, inputs, folder, **options):
    return OnnxModel(fq.export_onnx(student, inputs, folder / "model.onnx", **options))
