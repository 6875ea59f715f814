"""A strategy for small transformers, which take tokens and a padding mask."""

from collections.abc import Callable, Collection

from hypothesis import strategies as st

from fxquant.testing.builder import Builder
from fxquant.testing.network import Network
from fxquant.testing.replay import shown
from fxquant.testing.writer import Value, check_features, check_positive

_VOCABULARY = 11
_MAX_LENGTH = 6
_LEFT_OUT = 12
"""One in so many of the usual parts is missing, so that a failing transformer can shrink to the parts that matter."""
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

    def norm(self, x: Value) -> Value:
        return self.unless_left_out(lambda x: self.maybe_read_twice(self._norm(x)), x, one_in=_LEFT_OUT)

    def _norm(self, x: Value) -> Value:
        eps = self.pick(1e-5, 0.01)
        if self.norm_style != "written":
            bias = self.pick(None, None, False) if self.norm_style == "LayerNorm" else None
            return self.assign(f"{self.last_axis_norm(self.norm_style, x, eps, bias)}({x.name})", x.channels)
        weight = self.module("gain", f"nn.Parameter(torch.rand({x.channels}) + 0.5)")
        y = self.assign(f"{x.name} * torch.rsqrt({x.name}.pow(2).mean(-1, keepdim=True) + {eps})", x.channels)
        return self.assign(f"{weight} * {y.name}", x.channels)

    def projection(self, x: Value, channels: int) -> Value:
        return self.unless_left_out(lambda x: self.bare_layer(x, channels), x, one_in=_LEFT_OUT)

    def query_key_value(self, x: Value) -> list[str]:
        if not self.one_in(3):
            return [self.projection(x, self.width).name for _ in range(3)]
        merged = self.projection(x, 3 * self.width)
        if merged is x:
            return [x.name] * 3
        parts = self.assign(f"{merged.name}.chunk(3, -1)", self.width)
        return [f"{parts.name}[{index}]" for index in range(3)]

    def attention(self, x: Value) -> Value:
        projections = self.query_key_value(x)
        split = f"reshape(batch, length, {self.heads}, {self.head_width}).transpose(1, 2)"
        query, key, values = (self.assign(f"{name}.{split}", self.head_width).name for name in projections)
        if self.one_in(2):
            scores = self.assign(f"{query} @ {key}.transpose(-2, -1) / {self.head_width}**0.5", 0)
            weights = self.assign(f"{scores.name}.masked_fill(~visible, {self.pick('-1e4', '-torch.inf')})", 0)
            mixed = f"({weights.name}.softmax(-1) @ {values})"
        else:
            mixed = f"F.scaled_dot_product_attention({query}, {key}, {values}, visible)"
        joined = self.assign(f"{mixed}.transpose(1, 2).reshape(batch, length, {self.width})", self.width)
        return self.projection(joined, self.width)

    def mlp(self, x: Value) -> Value:
        hidden = self.activation(self.bare_layer(x, self.pick(4, 8)))
        if self.one_in(2):
            hidden = self.assign(f"{hidden.name} * {self.bare_layer(x, hidden.channels).name}", hidden.channels)
        return self.bare_layer(hidden, self.width)

    def residual(self, branch: Callable[[Value], Value], x: Value) -> Value:
        y = branch(self.norm(x) if self.norms_come_first else x)
        total = self.assign(f"{x.name} + {y.name}", self.width)
        return total if self.norms_come_first else self.norm(total)

    def block(self, x: Value) -> Value:
        x = self.residual(self.attention, x)
        return self.unless_left_out(lambda x: self.residual(self.mlp, x), x, one_in=_LEFT_OUT)

    def with_positions(self, x: Value) -> Value:
        positions = self.module("positions", f"nn.Embedding({_MAX_LENGTH}, {self.width})")
        return self.assign(f"{x.name} + {positions}(torch.arange(length))", self.width)

    def logits(self, x: Value, embedding: str) -> Value:
        x = self.norm(x)
        head = self.module("head", f"nn.Linear({self.width}, {_VOCABULARY}, bias=False)")
        if self.one_in(2) and "shared_modules" in self.features:  # Half of all language models tie their heads.
            self.init.append(f"{head}.weight = {embedding}.weight")
        return self.assign(f"{head}({x.name})", _VOCABULARY)

    def network(self, max_blocks: int) -> Network:
        self.forward += ["batch, length = tokens.shape", "visible = mask[:, None, None, :]"]
        if self.one_in(2):
            self.forward.append("visible = visible & torch.ones(length, length, dtype=torch.bool).tril()")
        embedding = self.module("embedding", f"nn.Embedding({_VOCABULARY}, {self.width})")
        y = self.assign(f"{embedding}(tokens)", self.width)
        y = self.unless_left_out(self.with_positions, y, one_in=2)
        y = self.blocks(y, max_blocks)
        y = self.unless_left_out(lambda y: self.logits(y, embedding), y, one_in=3)
        sample = _SAMPLE.format(length=self.number(3, _MAX_LENGTH), vocabulary=_VOCABULARY)
        return Network.with_sample(self.init, self.forward_returning(y), "tokens, mask", sample, self.seed())


def transformers(*, max_blocks: int = 2, without: Collection[str] = ()) -> st.SearchStrategy[Network]:
    """A strategy for small transformer encoders and decoders, whose inputs are `(tokens, mask)`.

    They have fused or written-out attention, plain or gated MLPs, LayerNorm or RMSNorm, and sometimes a tied head.
    `mask` is boolean, and false on the padding at the end of each row. They shrink toward an embedding and one
    attention head with no projections. Arguments are as in `networks`.
    """
    check_positive(max_blocks=max_blocks)
    check_features(without)

    @st.composite
    def drawn(draw: st.DrawFn) -> Network:
        return shown(_TransformerBuilder(draw, without).network(max_blocks))

    return drawn()
