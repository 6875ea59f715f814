"""torch's recurrent layers as ONNX's LSTM, GRU and RNN nodes, which take a sequence of any length."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.export.onnx.nodes import symbolic_multi_out


class Cell(NamedTuple):
    operator: str
    gates: tuple[int, ...]
    """Where torch keeps each gate, in ONNX's order."""
    attributes: dict[str, Any] = {}  # noqa: RUF012
    activation: str | None = None


CELLS = {
    "lstm": Cell("LSTM", (0, 3, 1, 2)),
    "gru": Cell("GRU", (1, 0, 2), {"linear_before_reset": 1}),
    "rnn_tanh": Cell("RNN", (0,), activation="Tanh"),
    "rnn_relu": Cell("RNN", (0,), activation="Relu"),
}
"""Each cell under the name of torch's function for it."""
_INTEGERS = "integers"


def with_codes(matrix: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """Note on a dequantized matrix what it was made from, so that the integer kernel can take the codes."""
    setattr(matrix, _INTEGERS, (codes, scales))
    return matrix


def recurrent_layers(
    name: str, x: Tensor, states: list[Tensor], weights: Sequence[Tensor], count: int, lengths: Tensor | None
) -> list[Tensor]:
    """The output of `count` layers, time first, and their last states. `weights` are in torch's flat order."""
    directions = states[0].shape[0] // count
    per_direction = len(weights) // (count * directions)
    has_projection = per_direction % 2 == 1  # Matrices and biases come in pairs.
    groups = [weights[start : start + per_direction] for start in range(0, len(weights), per_direction)]
    last_states = []
    for first in range(0, count * directions, directions):
        own = groups[first : first + directions]
        stacked = [torch.stack(same) for same in zip(*own, strict=True)]
        starts = [state[first : first + directions] for state in states]
        scales = None
        if all(hasattr(matrix, _INTEGERS) for group in own for matrix in group[:2]):
            stacked[:2], scales = _stacked_integers(own)
        if has_projection:
            y, *ends = _projected_layer(CELLS[name], x, starts, stacked, lengths)
        else:
            y, *ends = _layer(CELLS[name], x, starts, stacked, lengths, scales)
        x = y.transpose(1, 2).flatten(2)
        last_states.append(ends)
    return [x, *(torch.cat(same) for same in zip(*last_states, strict=True))]


def _stacked_integers(groups: list[Sequence[Tensor]]) -> tuple[list[Tensor], list[Tensor]]:
    """The codes, and the scales, of the matrices on the input and on the state, each stacked over the directions."""
    on_input = [getattr(group[0], _INTEGERS) for group in groups]
    on_state = [getattr(group[1], _INTEGERS) for group in groups]
    all_codes = [torch.stack([codes for codes, _ in matrix]) for matrix in (on_input, on_state)]
    all_scales = [torch.stack([scales for _, scales in matrix]) for matrix in (on_input, on_state)]
    return all_codes, all_scales


def _layer(
    cell: Cell,
    x: Tensor,
    states: list[Tensor],
    weights: list[Tensor],
    lengths: Tensor | None,
    scales: list[Tensor] | None = None,
) -> list[Tensor]:
    """Each of the `weights` has the directions as its first axis. With `scales`, the two matrices are codes."""
    directions, _, width = weights[1].shape

    def in_onnx_order(by_gate: Tensor) -> Tensor:
        return torch.cat([by_gate[:, gate * width : (gate + 1) * width] for gate in cell.gates], 1)

    on_input, on_state, *biases = map(in_onnx_order, weights)
    direction = "bidirectional" if directions == 2 else "forward"
    attributes = cell.attributes | {"hidden_size": width, "direction": direction}
    if cell.activation:
        attributes["activations"] = [cell.activation] * directions
    bias = torch.cat(biases, 1) if biases else None
    if lengths is not None:
        lengths = lengths.int()
    shapes = [(x.shape[0], directions, x.shape[1], width), *(state.shape for state in states)]
    if scales is None:
        kind = cell.operator
        inputs = [x, on_input, on_state, bias, lengths, *states]
    else:
        kind = "com.microsoft::DynamicQuantizeLSTM"
        zero_points = torch.zeros(scales[0].shape, dtype=torch.int8)
        peepholes = None
        inputs = [x, on_input.mT, on_state.mT, bias, lengths, *states, peepholes]
        inputs += [in_onnx_order(scales[0]), zero_points, in_onnx_order(scales[1]), zero_points]
    return symbolic_multi_out(kind, inputs, attributes, shapes, [x.dtype] * len(shapes))


def _projected_layer(
    cell: Cell, x: Tensor, states: list[Tensor], weights: list[Tensor], lengths: Tensor | None
) -> list[Tensor]:
    """ONNX has no `proj_size`, so the projection moves into the weights that read it, and is applied afterwards.

    The first state is projected already. Further units, with no weights of their own, hold it for the first step.
    """
    on_input, on_state, *biases, projection = weights
    _, extra, width = projection.shape

    def with_idle_units(by_gate: Tensor) -> Tensor:
        padding = (0, 0) * (by_gate.dim() - 2) + (0, extra)
        return F.pad(by_gate.unflatten(1, (len(cell.gates), width)), padding).flatten(1, 2)

    on_wider_state = torch.cat([on_state @ projection, on_state], 2)
    wider = [with_idle_units(each) for each in (on_input, on_wider_state, *biases)]
    y, hidden, memory = _layer(cell, x, [F.pad(states[0], (width, 0)), F.pad(states[1], (0, extra))], wider, lengths)
    return [y[..., :width] @ projection.mT, hidden[..., :width] @ projection.mT, memory[..., :width]]
