"""Small models, each with its batches, that between them take most routes through the library."""

import torch
import torch.nn.functional as F
from torch import nn


def _unit(inputs, outputs, activation, kernel=3, **options):
    norm = nn.BatchNorm2d(outputs)
    norm.running_var.uniform_(0.05, 2)
    norm.running_mean.uniform_(-0.5, 0.5)
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **options), norm, activation())


def _images(side=8):
    return [torch.randn(8, 3, side, side) + torch.randn(8, 3, 1, 1) for _ in range(4)]


def chain():
    convs = [_unit(3, 8, nn.ReLU), _unit(8, 8, nn.ReLU6, stride=2)]
    return nn.Sequential(*convs, nn.Flatten(), nn.Linear(128, 32), nn.ReLU(), nn.Linear(32, 6)).eval(), _images()


class _Mobile(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.depthwise = _unit(3, 8, nn.SiLU), _unit(8, 8, nn.Hardswish, groups=8)
        self.squeeze, self.excite = nn.Conv2d(8, 4, 1), nn.Conv2d(4, 8, 1)
        self.project, self.up = _unit(8, 8, nn.Identity, 1), nn.ConvTranspose2d(8, 8, 2, 2)
        self.mix, self.head = _unit(24, 8, nn.LeakyReLU, 1), nn.Linear(8, 10)

    def forward(self, x):
        x = self.stem(x)
        y = self.depthwise(x)
        y = y * self.excite(self.squeeze(y.mean((2, 3), keepdim=True)).relu()).sigmoid()
        x = x + self.project(y)
        parts = [x, self.up(F.max_pool2d(x, 2)), F.interpolate(F.avg_pool2d(x, 2), scale_factor=2.0)]
        x = self.mix(F.pad(torch.cat(parts, 1), (1, 0, 0, 1)))
        return self.head(F.adaptive_avg_pool2d(x, 1).flatten(1))


def mobile():
    return _Mobile().eval(), _images()


class _Norms(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.group_norm, self.prelu = nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.PReLU(8)
        self.batch_norm, self.second = nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3)
        self.layer_norm, self.linear = nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x):
        x = self.second(self.batch_norm(self.prelu(self.group_norm(self.first(x)))))
        x = F.gelu(self.linear(self.layer_norm(x.flatten(2).transpose(1, 2))))
        return F.normalize(x * 2, dim=-1), x.softmax(-1)


def norms():
    return _Norms().eval(), _images()


def outliers():
    """One feature dwarfs the others behind a norm, so that the student needs a repair."""
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 32), nn.Softsign(), nn.Linear(32, 8)).eval()
    scales = torch.logspace(-2, 2, 8)[:, None, None]
    return model, [torch.randn(8, 5, 16) * scales for _ in range(4)]


class _Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = _unit(3, 8, nn.ReLU), _unit(8, 8, nn.ReLU)

    def forward(self, x):
        x = self.first(x)
        return self.second(x) if x.max() > 0 else x


def opaque():
    return nn.Sequential(_Branching(), nn.Conv2d(8, 4, 1)).eval(), _images()


class _Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm, self.head = (
            nn.Embedding(200, 32),
            nn.LSTM(32, 32, batch_first=True),
            nn.Linear(32, 5),
        )

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0])


def recurrent():
    return _Recurrent().eval(), [torch.randint(200, (8, 6)) for _ in range(4)]


_SIZES = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_hidden_layers": 1,
}


def _tokens():
    return [{"input_ids": torch.randint(1, 300, (8, 12))} for _ in range(4)]


def llama():
    import transformers

    config = transformers.LlamaConfig(**_SIZES, max_position_embeddings=64, initializer_range=0.1)
    return transformers.LlamaForCausalLM(config).eval(), _tokens()


def bert():
    import transformers

    return transformers.BertModel(transformers.BertConfig(**_SIZES, initializer_range=0.1)).eval(), _tokens()
