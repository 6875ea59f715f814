"""A strategy for small transformers, which take tokens and a padding mask."""

from collections.abc import Collection

from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from fxquant.testing.builder import Builder, Value, check_features
from fxquant.testing.network import Network
from fxquant.testing.strategies import shown

_VOCABULARY = 11
_MAX_LENGTH = 6
_SAMPLE = """
def sample(size):
    lengths = torch.randint(1, {length} + 1, (size, 1))
    lengths[0] = {length} - 1  # Every batch has some padding.
    return torch.randint({vocabulary}, (size, {length})), torch.arange({length}) < lengths

"""


class _TransformerBuilder(Builder):
    """Values have the shape (batch, tokens, channels)."""

    def __init__(self, draw: st.DrawFn, without: Collection[str]) -> None:
        super().__init__(draw, ranks=[0], max_channels=1, without=without)
        self.heads = self.pick(1, 2, 2)
        self.head_width = self.pick(4, 6)  # A norm of fewer channels magnifies rounding errors.
        self.width = self.heads * self.head_width
        self.norm_style = self.pick("LayerNorm", "LayerNorm", "RMSNorm", "written")
        self.norms_come_first = self.pick(True, True, False)

    def linear(self, x: Value, channels: int) -> Value:
        call = self.layer(x, channels, may_resize=False)
        if self.maybe("shared_modules", 12):
            self.extra_outputs.append(self.assign(call.format(f"-{x.name}"), channels).name)
        return self.assign(call.format(x.name), channels)

    def norm(self, x: Value) -> Value:
        eps = self.pick(1e-5, 0.01)
        if self.norm_style == "written":
            weight = self.module("gain", f"nn.Parameter(torch.rand({x.channels}) + 0.5)")
            y = self.assign(f"{x.name} * torch.rsqrt({x.name}.pow(2).mean(-1, keepdim=True) + {eps})", x.channels)
            return self.maybe_read_twice(self.assign(f"{weight} * {y.name}", x.channels))
        return self.maybe_read_twice(self.assign(f"{self.channel_norm(self.norm_style, x, eps)}({x.name})", x.channels))

    def attention(self, x: Value) -> Value:
        if self.pick(False, False, True):
            merged = self.linear(x, 3 * self.width)
            parts = self.assign(f"{merged.name}.chunk(3, -1)", self.width)
            projections = [f"{parts.name}[{index}]" for index in range(3)]
        else:
            projections = [self.linear(x, self.width).name for _ in range(3)]
        split = f"reshape(batch, length, {self.heads}, {self.head_width}).transpose(1, 2)"
        query, key, values = (self.assign(f"{name}.{split}", self.head_width).name for name in projections)
        if self.pick(False, True):
            scores = self.assign(f"{query} @ {key}.transpose(-2, -1) / {self.head_width}**0.5", 0)
            weights = self.assign(f"{scores.name}.masked_fill(~visible, {self.pick('-1e4', '-torch.inf')})", 0)
            mixed = f"({weights.name}.softmax(-1) @ {values})"
        else:
            mixed = f"F.scaled_dot_product_attention({query}, {key}, {values}, visible)"
        joined = self.assign(f"{mixed}.transpose(1, 2).reshape(batch, length, {self.width})", self.width)
        return self.linear(joined, self.width)

    def mlp(self, x: Value) -> Value:
        hidden = self.activation(self.linear(x, self.pick(4, 8)))
        if self.pick(False, True):
            hidden = self.assign(f"{hidden.name} * {self.linear(x, hidden.channels).name}", hidden.channels)
        return self.linear(hidden, self.width)

    def block(self, x: Value) -> Value:
        for branch in (self.attention, self.mlp):
            y = branch(self.norm(x) if self.norms_come_first else x)
            x = self.assign(f"{x.name} + {y.name}", self.width)
            if not self.norms_come_first:
                x = self.norm(x)
        return x

    def network(self, blocks: int) -> Network:
        self.forward += ["batch, length = tokens.shape", "visible = mask[:, None, None, :]"]
        if self.pick(False, True):
            self.forward.append("visible = visible & torch.ones(length, length, dtype=torch.bool).tril()")
        embedding = self.module("embedding", f"nn.Embedding({_VOCABULARY}, {self.width})")
        y = self.assign(f"{embedding}(tokens)", self.width)
        if self.pick(False, True):
            positions = self.module("positions", f"nn.Embedding({_MAX_LENGTH}, {self.width})")
            y = self.assign(f"{y.name} + {positions}(torch.arange(length))", self.width)
        for _ in range(blocks):
            y = self.block(y)
        if self.pick(False, True, True):
            head = self.module("head", f"nn.Linear({self.width}, {_VOCABULARY}, bias=False)")
            if self.maybe("shared_modules", 2):
                self.init.append(f"{head}.weight = {embedding}.weight")
            y = self.assign(f"{head}({self.norm(y).name})", _VOCABULARY)
        self.return_outputs(y)
        sample = _SAMPLE.format(length=self.number(3, _MAX_LENGTH), vocabulary=_VOCABULARY)
        return Network.with_sample(self.init, self.forward, "tokens, mask", sample, self.number(0, 99))


def transformers(*, max_blocks: int = 2, without: Collection[str] = ()) -> st.SearchStrategy[Network]:
    """Encoders and decoders of `(tokens, mask)`. They shrink toward one block with one head."""
    if max_blocks < 1:
        raise InvalidArgument(f"max_blocks={max_blocks!r} must be at least 1")
    check_features(without)

    @st.composite
    def drawn(draw: st.DrawFn) -> Network:
        builder = _TransformerBuilder(draw, without)
        return shown(builder.network(builder.number(1, max_blocks)))

    return drawn()
