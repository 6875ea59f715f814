"""A detector with the layers and sizes of YOLOv8n, and random weights. It serves only to be timed."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIDE = 640
_BINS, _CLASSES = 16, 80
_STRIDES = (8, 16, 32)


def _unit(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs, momentum=1.0), nn.SiLU())


class _SplitStage(nn.Module):
    """Half of the channels pass a chain of bottlenecks, and a last conv reads every step of the chain."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, adds: bool = False) -> None:
        super().__init__()
        half = outputs // 2
        self.adds = adds
        self.first = _unit(inputs, outputs)
        self.chain = nn.ModuleList(nn.Sequential(_unit(half, half, 3), _unit(half, half, 3)) for _ in range(depth))
        self.last = _unit((2 + depth) * half, outputs)

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).chunk(2, 1))
        for bottleneck in self.chain:
            y = bottleneck(parts[-1])
            parts.append(parts[-1] + y if self.adds else y)
        return self.last(torch.cat(parts, 1))


class _PyramidPool(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.last = _unit(width, width // 2), _unit(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.first(x)]
        for _ in range(3):
            parts.append(F.max_pool2d(parts[-1], 5, 1, 2))
        return self.last(torch.cat(parts, 1))


def _branch(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(_unit(inputs, width, 3), _unit(width, width, 3), nn.Conv2d(width, width, 1))


class _Head(nn.Module):
    """For each cell, a box's centre and size in pixels, and the probability of each class."""

    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.boxes = nn.ModuleList(_branch(width, 4 * _BINS) for width in widths)
        self.classes = nn.ModuleList(_branch(width, _CLASSES) for width in widths)
        self.expectation = nn.Conv2d(_BINS, 1, 1, bias=False)
        self.expectation.weight.data = torch.arange(float(_BINS)).view(1, _BINS, 1, 1)
        steps = [torch.arange(SIDE // stride) + 0.5 for stride in _STRIDES]
        self.centres = nn.Buffer(torch.cat([torch.cartesian_prod(each, each).flip(1).T for each in steps], 1))
        self.strides = nn.Buffer(torch.cat([torch.full([(SIDE // each) ** 2], float(each)) for each in _STRIDES]))

    def forward(self, maps: list[Tensor]) -> Tensor:
        levels = zip(maps, self.boxes, self.classes, strict=True)
        cells = torch.cat([torch.cat([boxes(x), classes(x)], 1).flatten(2) for x, boxes, classes in levels], 2)
        bins, logits = cells.split([4 * _BINS, _CLASSES], 1)
        distances = self.expectation(bins.unflatten(1, (4, _BINS)).transpose(1, 2).softmax(1))[:, 0]
        before, after = distances.chunk(2, 1)
        first, last = self.centres - before, self.centres + after
        return torch.cat([torch.cat([(first + last) / 2, last - first], 1) * self.strides, logits.sigmoid()], 1)


class Yolo(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        stem = [_unit(3, 16, 3, 2), _unit(16, 32, 3, 2), _SplitStage(32, 32, adds=True)]
        self.fine = nn.Sequential(*stem, _unit(32, 64, 3, 2), _SplitStage(64, 64, 2, adds=True))
        self.middle = nn.Sequential(_unit(64, 128, 3, 2), _SplitStage(128, 128, 2, adds=True))
        self.coarse = nn.Sequential(_unit(128, 256, 3, 2), _SplitStage(256, 256, adds=True), _PyramidPool(256))
        self.upwards = nn.ModuleList([_SplitStage(384, 128), _SplitStage(192, 64)])
        self.halvings = nn.ModuleList([_unit(64, 64, 3, 2), _unit(128, 128, 3, 2)])
        self.downwards = nn.ModuleList([_SplitStage(192, 128), _SplitStage(384, 256)])
        self.head = _Head((64, 128, 256))

    def forward(self, x: Tensor) -> Tensor:
        fine = self.fine(x)
        middle = self.middle(fine)
        coarse = self.coarse(middle)
        middle = self.upwards[0](torch.cat([F.interpolate(coarse, scale_factor=2.0), middle], 1))
        fine = self.upwards[1](torch.cat([F.interpolate(middle, scale_factor=2.0), fine], 1))
        middle = self.downwards[0](torch.cat([self.halvings[0](fine), middle], 1))
        coarse = self.downwards[1](torch.cat([self.halvings[1](middle), coarse], 1))
        return self.head([fine, middle, coarse])


@torch.no_grad()
def yolo(images: Tensor) -> nn.Module:
    """Its BatchNorms hold the statistics of `images`. Their gains differ by channel, as those of a trained one do."""
    torch.manual_seed(0)
    model = Yolo()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.weight.log_normal_(0, 0.5)
    model(images)
    return model.eval()
