"""Small models that between them have every float op of LiteRT's table."""

import torch
import torch.nn.functional as F
from helpers import Net, conv, norm, unit
from torch import nn


def after_conv(function, channels=4, **children):
    return Net(lambda self, x: function(self, self.stem(x)), stem=conv(3, channels), **children)


def affine(module):
    with torch.no_grad():
        module.weight.uniform_(0.5, 1.5)
        module.bias.uniform_(-1, 1)
    return module


def excited(self, y):
    return y * self.gate(self.b(F.relu(self.a(y.mean((2, 3), keepdim=True)))))


def attention(self, y):
    q, k, v = self.a(y.flatten(2).transpose(1, 2)).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4).unbind()
    return (F.normalize(q, dim=-1) @ k.transpose(-2, -1) / 2).softmax(-1) @ v


def positions(self, y):
    rows = torch.arange(y.shape[2], dtype=torch.float32).sin().view(1, 1, -1, 1).expand(1, 4, -1, y.shape[3])
    return y + self.a(rows) + rows


def layer_scale(self, y):
    return y + self.gamma * self.b(F.gelu(self.a(self.norm(y.permute(0, 2, 3, 1))))).permute(0, 3, 1, 2)


def volume(self, y):
    return self.c(self.b(self.a(y.unflatten(1, (2, 4))))).mean((2, 3, 4))


def sequence(self, y):
    y = F.max_pool1d(self.a(y.flatten(2)), 3, 2, 1)
    return self.c(F.interpolate(F.avg_pool1d(self.b(y), 2), scale_factor=2.0, mode="linear"))


# fmt: off
CASES = {
    "strides": lambda: nn.Sequential(
        unit(3, 8, stride=2), conv(8, 8, 5, groups=8), conv(8, 8, padding=2, dilation=2), conv(8, 4, stride=4)
    ),
    "groups": lambda: nn.Sequential(conv(3, 6, groups=3), conv(6, 8, groups=2), conv(8, 4, 2, padding="same")),
    "padding modes": lambda: nn.Sequential(
        conv(padding_mode="reflect"), conv(4, padding_mode="replicate"), conv(4, padding_mode="circular"),
        nn.ZeroPad2d((2, -1, 0, 1)), nn.ReflectionPad2d(1),
    ),
    "transposed": lambda: nn.Sequential(
        nn.ConvTranspose2d(3, 4, 4, 2, 1), nn.ReLU(), nn.ConvTranspose2d(4, 4, 3, 2, 0, 1, groups=2, dilation=2)
    ),
    "one dimension": lambda: after_conv(
        sequence, a=nn.Conv1d(4, 6, 5, 2, 2), b=nn.Conv1d(6, 6, 3, groups=6), c=nn.ConvTranspose1d(6, 2, 2, 2)
    ),
    "three dimensions": lambda: after_conv(
        volume, 8, a=nn.Conv3d(2, 4, 3, 1, 1), b=nn.Conv3d(4, 4, (3, 1, 1), (2, 1, 1), (1, 0, 0), groups=2),
        c=nn.Conv3d(4, 6, 1, 2)
    ),
    "max pools": lambda: after_conv(lambda _, y: [
        F.max_pool2d(y, 3, 2, 1), F.max_pool2d(y, 3, 2, ceil_mode=True), F.max_pool2d(y, 5, 1, 2),
        F.adaptive_max_pool2d(y, 2), y.amax(1),
    ]),
    "average pools": lambda: after_conv(lambda _, y: [
        F.avg_pool2d(y, 3, 2, 1), F.avg_pool2d(y, 3, 1, 1, count_include_pad=False), F.avg_pool2d(y, y.shape[2:]),
        F.adaptive_avg_pool2d(y, (2, 4)), y.mean(1), y.sum((1, 3)), y.mean(2),
    ]),
    "resizing": lambda: after_conv(lambda _, y: [
        F.interpolate(y, scale_factor=2), F.interpolate(y, (11, 5)), F.interpolate(y, (12, 20), mode="nearest-exact"),
        F.interpolate(y, scale_factor=2, mode="bilinear"), F.interpolate(y, (61, 53), mode="bilinear"),
        F.interpolate(y, (15, 15), mode="bilinear", align_corners=True),
    ]),
    "parts": lambda: after_conv(lambda _, y: [
        *y.chunk(2, 1), y.split([1, 3], 1)[1], y[:, 1, ::2, 1:-1], y[..., None, 3], y.narrow(2, 1, 3),
        torch.stack(y.unbind(1), -1), y[:, :1].expand_as(y), y.repeat(1, 2, 1, 1),
    ]),
    "shuffles": lambda: after_conv(lambda _, y: [
        y.view(-1, 2, 4, 8, 8).transpose(1, 2).reshape(y.shape), F.channel_shuffle(y, 4), F.pixel_shuffle(y, 2),
        F.pixel_unshuffle(y, 2), y.flatten(1), y.movedim(1, 3),
    ], 8),
    "activations": lambda: after_conv(lambda self, y: [
        F.leaky_relu(y, 0.2), F.elu(y), F.gelu(y), F.gelu(y, approximate="tanh"), y.tanh(), y.sigmoid(), F.silu(y),
        F.hardswish(y), F.hardsigmoid(y), self.a(y), y.abs(), y.exp(), y.relu(), F.hardtanh(y), y.clamp(0.1, 0.7),
        y.softmax(1), y.log_softmax(-1),
    ], a=nn.PReLU(4)),
    "gates": lambda: nn.Sequential(
        unit(3, 8, nn.SiLU), unit(8, 8, nn.Hardswish, groups=8),
        Net(excited, a=conv(8, 4, 1), b=conv(4, 8, 1), gate=nn.Hardsigmoid()), unit(8, 8, nn.ReLU6),
        Net(excited, a=conv(8, 4, 1), b=conv(4, 8, 1), gate=nn.Sigmoid()), conv(8),
    ),
    "arithmetic": lambda: after_conv(lambda self, y: [
        y * 0.3 + 1e-7, 1 - y, y / -4, y - y.mean((2, 3), keepdim=True), y * self.table, torch.maximum(y, -y),
        y**2, y * y.shape[1] ** -0.5, y / self.table.exp().sum(), y.max(1, keepdim=True)[0], y.float().detach(),
    ], table=nn.Parameter(torch.randn(8, 8))),
    "shared range": lambda: Net(
        lambda self, x: self.d(torch.cat([self.a(x), self.b(x) * 4, self.c(x), x], 1)),
        a=unit(), b=conv(), c=nn.Sequential(conv(), nn.Hardtanh(-0.2, 0.3)), d=conv(15),
    ),
    "lone norms": lambda: Net(
        lambda self, x: self.flat(self.b(self.norm(self.a((x - self.mean) / self.std).relu()).relu()).mean((2, 3))),
        a=conv(), norm=norm(4), b=conv(4), flat=norm(4, nn.BatchNorm1d),
        mean=nn.Parameter(torch.randn(3, 1, 1)), std=nn.Parameter(torch.rand(1, 3, 1, 1) + 0.5),
    ),
    "layer norm": lambda: after_conv(
        layer_scale, 16, norm=affine(nn.LayerNorm(16)), a=nn.Linear(16, 8), b=nn.Linear(8, 16),
        gamma=nn.Parameter(torch.randn(16, 1, 1)),
    ),
    "group norm": lambda: nn.Sequential(conv(3, 8), affine(nn.GroupNorm(2, 8)), nn.ReLU(), conv(8)),
    "instance norm": lambda: nn.Sequential(conv(), affine(nn.InstanceNorm2d(4, affine=True)), conv(4)),
    "attention": lambda: after_conv(attention, a=nn.Linear(4, 24)),
    "constants": lambda: after_conv(positions, a=conv(4)),
}
# fmt: on
