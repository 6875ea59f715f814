"""Unrolls LSTMs, GRUs and plain RNNs into Linears and elementwise ops, which every runtime runs on integers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fxquant.formats import Precision
from fxquant.graph.fixed import is_fixed, value_on_example
from fxquant.graph.module import fetch
from fxquant.graph.ops import Op
from fxquant.nn import QuantLayer
from fxquant.nn.layer import is_pruned
from fxquant.patterns.building import Builder, decomposition
from fxquant.targets.matching import rank_of, shape_of, varying

CELLS = (nn.LSTMCell, nn.GRUCell, nn.RNNCell)
RECURRENT = (nn.LSTM, nn.GRU, nn.RNN, *CELLS)
ASKED = "asked_precision"
"""Under this key of `meta`, `InsertQAT` leaves a `Request` on each call of a recurrent module."""
_WHY_ONE_LENGTH = (
    "the recurrent layer is unrolled. Give all samples that length, or keep the layer 'float' in overrides="
)

State = tuple[Any, ...] | None
"""`(h, c)` for an LSTM and `(h,)` for the others. None stands for zeros, which need no product."""


class Request(NamedTuple):
    precision: Precision | None
    """None keeps the module in float."""
    is_chosen: bool


class _Cell:
    """One layer and direction of a recurrent module. All its steps call the same Linears."""

    def __init__(self, build: Builder, suffix: str) -> None:
        self.build, self.suffix = build, suffix
        self.module: Any = fetch(build.op.graph, str(build.op.node.target))  # All calls of it share its Linears.
        self.is_gru = isinstance(self.module, (nn.GRU, nn.GRUCell))

    def _parameter(self, name: str) -> Any:
        return getattr(self.module, f"{name}{self.suffix}", None)

    def _bias(self, matrix: str) -> nn.Parameter | None:
        """Only a GRU tells its two biases apart. The others need their sum."""
        bias = self._parameter(f"bias_{matrix}")
        if bias is None or self.is_gru:
            return bias
        return nn.Parameter(bias.detach() + self._parameter("bias_hh"), bias.requires_grad) if matrix == "ih" else None

    def product(self, matrix: str, x: Any) -> Any:
        """`matrix` is `"ih"`, `"hh"` or `"hr"`, as in the names of torch's weights."""

        def make() -> QuantLayer:
            return _layer(self._parameter(f"weight_{matrix}"), self._bias(matrix), self.build.op.node.meta[ASKED])

        name = f"{matrix}{self.suffix}"
        return self.build.call(self.build.once((self.module, name), make), name, x)

    def step(self, from_input: Any, state: State) -> tuple[Any, ...]:
        """The next state. `from_input` is the product of this step's input."""
        from_state = None if state is None else self.product("hh", state[0])
        if self.is_gru:
            return (self._gru_step(from_input, from_state, state),)
        gates = from_input if from_state is None else from_input + from_state
        if _is_lstm(self.module):
            return self._lstm_step(gates, state)
        return (gates.relu() if self.module.nonlinearity == "relu" else gates.tanh(),)

    def _lstm_step(self, gates: Any, state: State) -> tuple[Any, Any]:
        input_gate, forget_gate, candidate, output_gate = _parts(gates, 4)
        c = input_gate.sigmoid() * candidate.tanh()
        if state is not None:
            c = forget_gate.sigmoid() * state[1] + c
        h = output_gate.sigmoid() * c.tanh()
        return self.product("hr", h) if getattr(self.module, "proj_size", 0) else h, c

    def _gru_step(self, from_input: Any, from_state: Any, state: State) -> Any:
        if from_state is None and (bias := self._bias("hh")) is not None:
            from_state = self.build.stored(bias, f"first_hh{self.suffix}")
        reset, update, candidate = _parts(from_input, 3)
        if from_state is not None:
            state_reset, state_update, state_candidate = _parts(from_state, 3)
            update = update + state_update
            candidate = candidate + (reset + state_reset).sigmoid() * state_candidate
        candidate = candidate.tanh()
        if state is None:
            return candidate - update.sigmoid() * candidate
        return candidate + update.sigmoid() * (state[0] - candidate)


def _parts(x: Any, count: int) -> list[Any]:
    parts = x.chunk(count, -1)
    return [parts[index] for index in range(count)]


def _layer(weight: nn.Parameter, bias: nn.Parameter | None, request: Request) -> QuantLayer:
    assert request.precision is not None
    linear: Any = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    linear.weight, linear.bias = weight, bias
    layer = QuantLayer(linear, None, request.precision)
    layer.is_chosen = request.is_chosen
    if is_pruned(weight):
        layer.keep_zeros()
    return layer


def _is_lstm(module: nn.Module) -> bool:
    return isinstance(module, (nn.LSTM, nn.LSTMCell))


def _arguments(found: Op) -> tuple[Any, Any]:
    given = dict(zip(("input", "hx"), found.node.args, strict=False)) | dict(found.node.kwargs)
    return given["input"], given.get("hx")


def _first_state(build: Builder) -> State:
    _, given = _arguments(build.op)
    if given is None:
        return None
    if not _is_lstm(build.op.module):
        given = (given,)
    if isinstance(given, (tuple, list)) and all(_is_made_of_zeros(build.op.at(each)) for each in given):
        return None
    state = build.read(given)
    return (state[0], state[1]) if _is_lstm(build.op.module) else (state[0],)


def _is_made_of_zeros(found: Op) -> bool:
    """A learned state may begin as zeros too, but it has to stay in the graph."""
    value = value_on_example(found) if is_fixed(found) else None
    while found.kind == "to" and found.source is not None:
        found = found.source
    return found.kind in ("zeros", "full") and isinstance(value, Tensor) and not value.any()


def _is_asked_for(found: Op) -> bool:
    """A packed sequence is left as it is, since its steps depend on the data."""
    request = found.node.meta.get(ASKED)
    is_tensor = found.spelling in RECURRENT and shape_of(_arguments(found)[0]) is not None
    return is_tensor and request is not None and request.precision is not None


@decomposition(varying(*(cls.__name__ for cls in RECURRENT), where=_is_asked_for))
def unroll_recurrent(build: Builder) -> Any:
    """The inputs of all steps take one product together. The number of steps is the example's."""
    module, (source, _) = build.op.module, _arguments(build.op)
    if build.op.spelling in CELLS:
        cell = _Cell(build, "")
        state = cell.step(cell.product("ih", build.read(source)), _first_state(build))
        return state if _is_lstm(module) else state[0]
    outputs, last_states = _unrolled(build, source)
    stacked = [
        torch.stack(parts) if len(parts) > 1 else parts[0].unsqueeze(0) for parts in zip(*last_states, strict=True)
    ]
    return outputs, tuple(stacked) if _is_lstm(module) else stacked[0]


def _unrolled(build: Builder, source: fx.Node) -> tuple[Any, list[tuple[Any, ...]]]:
    """The last layer's outputs, and the last state of each layer and direction."""
    module = build.op.module
    time_axis = 1 if module.batch_first and rank_of(source) == 3 else 0
    length = build.pinned_size(source, time_axis, _WHY_ONE_LENGTH)
    x, first = build.read(source), _first_state(build)
    last_states: list[tuple[Any, ...]] = []
    for index in range(module.num_layers):
        if index and module.dropout:
            x = build.call(nn.Dropout(module.dropout), f"dropout_l{index}", x)
        directions = []
        for is_reversed in (False, True) if module.bidirectional else (False,):
            cell = _Cell(build, f"_l{index}_reverse" if is_reversed else f"_l{index}")
            from_inputs = cell.product("ih", x)
            state: Any = first and tuple(part[len(last_states)] for part in first)
            outputs = [None] * length
            for step in reversed(range(length)) if is_reversed else range(length):
                state = cell.step(from_inputs.select(time_axis, step), state)
                outputs[step] = state[0]
            directions.append(torch.stack(outputs, time_axis) if length > 1 else state[0].unsqueeze(time_axis))  # type: ignore[arg-type]
            last_states.append(state)
        x = torch.cat(directions, -1) if module.bidirectional else directions[0]
    return x, last_states
