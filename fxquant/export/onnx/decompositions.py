"""Forms that need ONNX's own operators: recurrent layers of any length, packed sequences, and `torch.cond`."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fxquant.export.decompositions import ONNX_FORMS, Forms
from fxquant.export.onnx.branches import CHOICE
from fxquant.export.onnx.nodes import OPSET
from fxquant.nn.recurrent import IntegerRecurrent


class _Cell(NamedTuple):
    operator: str
    gates: tuple[int, ...]
    """Where torch keeps each gate, in ONNX's order."""
    attributes: dict[str, Any] = {}  # noqa: RUF012
    activation: str | None = None


_CELLS = {
    "lstm": _Cell("LSTM", (0, 3, 1, 2)),
    "gru": _Cell("GRU", (1, 0, 2), {"linear_before_reset": 1}),
    "rnn_tanh": _Cell("RNN", (0,), activation="Tanh"),
    "rnn_relu": _Cell("RNN", (0,), activation="Relu"),
}


class _Packing(NamedTuple):
    lengths: Tensor
    is_real: Tensor
    """By time and sample."""


class OnnxForms(Forms):
    def __init__(self) -> None:
        super().__init__()
        self.table |= {getattr(torch, name): functools.partial(self._recurrent, name) for name in _CELLS}
        self.table |= {torch._pack_padded_sequence: self._pack, torch._pad_packed_sequence: self._pad}
        self.table |= ONNX_FORMS
        # By the identity of a packed sequence's tensors, which are kept alive with them.
        self._packings: dict[int, tuple[Tensor, _Packing]] = {}
        self._padded: dict[int, tuple[Tensor, Tensor]] = {}

    @classmethod
    @contextmanager
    def applied(cls, model: nn.Module) -> Iterator[Any]:
        with super().applied(model) as forms, ExitStack() as stack:
            for module in model.modules():
                if isinstance(module, nn.RNNBase) and type(module).forward in (
                    nn.LSTM.forward,
                    nn.GRU.forward,
                    nn.RNN.forward,
                ):
                    stack.enter_context(mock.patch.object(module, "forward", functools.partial(forms._call, module)))
                if isinstance(module, IntegerRecurrent):
                    stack.enter_context(mock.patch.object(module, "run", forms._call))
                if isinstance(module, IntegerRecurrent) and module.rounds_inputs:
                    stack.enter_context(
                        mock.patch.object(module, "dequantize", functools.partial(_noted, module.dequantize))
                    )
            yield forms

    def choose(self, holds: Tensor, if_true: list[Tensor], if_false: list[Tensor]) -> list[Tensor]:
        return _nodes(CHOICE, [holds, *if_true, *if_false], {}, [x.shape for x in if_true], [x.dtype for x in if_true])

    def _pack(self, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        x = x.transpose(0, 1) if batch_first else x
        is_real, longest = torch.arange(x.shape[0])[:, None] < lengths, lengths.max().item()
        torch._check(longest >= 1)
        torch._check(longest <= x.shape[0])
        batch_sizes, packing = is_real.sum(1).narrow(0, 0, longest), _Packing(lengths, is_real)  # type: ignore[arg-type]
        self._packings[id(batch_sizes)] = batch_sizes, packing
        return self._data(x, packing), batch_sizes

    def _data(self, padded: Tensor, packing: _Packing) -> Tensor:
        """Most packed sequences go straight to a recurrent layer, and then this is dead code."""
        data = padded.flatten(0, 1).index_select(0, packing.is_real.flatten().nonzero()[:, 0])
        self._padded[id(data)] = data, padded
        return data

    def _unpacked(self, data: Tensor, batch_sizes: Tensor) -> tuple[Tensor, _Packing]:
        _, packing = self._packings[id(batch_sizes)]
        if id(data) in self._padded:
            return self._padded[id(data)][1], packing
        rows = packing.is_real.flatten().long().cumsum(0) - 1
        return data.index_select(0, rows).unflatten(0, packing.is_real.shape), packing

    def _pad(self, data: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, length: Any) -> Any:
        x, (lengths, is_real) = self._unpacked(data, batch_sizes)
        x = x.masked_fill(~is_real[(..., *[None] * (x.dim() - 2))], value)
        x = torch.cat([x, torch.full_like(x[:1], value)]).index_select(0, torch.arange(length).clamp(max=x.shape[0]))
        return x.transpose(0, 1) if batch_first else x, lengths

    def _call(self, module: Any, input: Any, hx: Any = None) -> Any:
        """torch's own `forward` reads the batch size of a packed sequence from its values."""
        if not isinstance(input, PackedSequence):
            return type(module).forward(module, input, hx)
        x, packing = self._unpacked(input.data, input.batch_sizes)
        if hx is None:
            sizes = [module.proj_size or module.hidden_size, module.hidden_size][: 1 + (module.mode == "LSTM")]
            states = [x.new_zeros(module.num_layers * (1 + module.bidirectional), x.shape[1], size) for size in sizes]
        else:
            states = _permuted([hx] if isinstance(hx, Tensor) else hx, input.sorted_indices)
        weights = [getattr(module, name) for name in module._flat_weights_names]
        y, *states = _layers(module.mode.lower(), x, states, weights, module.bias, module.num_layers, packing.lengths)
        states = _permuted(states, input.unsorted_indices)
        return PackedSequence(self._data(y, packing), *input[1:]), tuple(states) if len(states) > 1 else states[0]

    def _recurrent(self, name: str, x: Tensor, hx: Any, weights: Any, has_biases: Any, count: int, *rest: Any) -> Any:
        if not isinstance(has_biases, bool):  # the other signature, for a packed sequence
            return NotImplemented
        *_, batch_first = rest
        states = [hx] if isinstance(hx, Tensor) else list(hx)
        y, *states = _layers(name, x.transpose(0, 1) if batch_first else x, states, weights, has_biases, count, None)
        return y.transpose(0, 1) if batch_first else y, *states


def _noted(dequantize: Any, codes: Tensor, scales: Tensor) -> Tensor:
    """A matrix that the integer kernel takes as `integers`."""
    result = dequantize(codes, scales)
    result.integers = codes, scales
    return result


def _permuted(states: Sequence[Tensor], order: Tensor | None) -> list[Tensor]:
    return [state if order is None else state.index_select(1, order) for state in states]


def _nodes(kind: str, inputs: list[Any], attributes: Any, shapes: list[Any], dtypes: list[torch.dtype]) -> list[Tensor]:
    version = 1 if "::" in kind else OPSET
    return list(
        torch.onnx.ops.symbolic_multi_out(kind, inputs, attributes, dtypes=dtypes, shapes=shapes, version=version)
    )


def _layers(
    name: str, x: Tensor, states: list[Tensor], weights: Sequence[Tensor], has_biases: bool, count: int, lengths: Any
) -> list[Tensor]:
    """The output, time first, and the last states."""
    directions = states[0].shape[0] // count
    each = len(weights) // (count * directions)
    last = []
    for first in range(0, count * directions, directions):
        own = [weights[(first + side) * each :][:each] for side in range(directions)]
        stacked = [torch.stack(same) for same in zip(*own, strict=True)]
        starts = [state[first : first + directions] for state in states]
        scales = None
        if all(found := [getattr(x, "integers", ()) for side in own for x in side[:2]]):
            stacked[:2], scales = ([torch.stack([x[part] for x in found[at::2]]) for at in (0, 1)] for part in (0, 1))
        if each % 2:
            y, *ends = _projected_layer(_CELLS[name], x, starts, stacked, lengths)
        else:
            y, *ends = _layer(_CELLS[name], x, starts, stacked, lengths, scales)
        x = y.transpose(1, 2).flatten(2)
        last.append(ends)
    return [x, *(torch.cat(same) for same in zip(*last, strict=True))]


def _layer(
    cell: _Cell, x: Tensor, states: list[Tensor], weights: list[Tensor], lengths: Any, scales: Any = None
) -> list[Tensor]:
    """Each of the `weights` has the directions as its first axis. With `scales`, the two matrices are codes."""
    directions, width = weights[1].shape[0], weights[1].shape[2]

    def in_order(each: Tensor) -> Tensor:
        return torch.cat([each[:, gate * width : (gate + 1) * width] for gate in cell.gates], 1)

    on_input, on_state, *biases = map(in_order, weights)
    attributes = cell.attributes | {"hidden_size": width, "direction": ("forward", "bidirectional")[directions - 1]}
    attributes |= {"activations": [cell.activation] * directions} if cell.activation else {}
    bias, lengths = torch.cat(biases, 1) if biases else None, None if lengths is None else lengths.int()
    shapes = [(x.shape[0], directions, x.shape[1], width), *(state.shape for state in states)]
    kind, inputs = cell.operator, [x, on_input, on_state, bias, lengths, *states]
    if scales:
        zeros = torch.zeros(scales[0].shape, dtype=torch.int8)
        kind, inputs[1:3] = "com.microsoft::DynamicQuantizeLSTM", (on_input.mT, on_state.mT)
        inputs += [None, in_order(scales[0]), zeros, in_order(scales[1]), zeros]
    return _nodes(kind, inputs, attributes, shapes, [x.dtype] * len(shapes))


def _projected_layer(cell: _Cell, x: Tensor, states: list[Tensor], weights: list[Tensor], lengths: Any) -> list[Tensor]:
    """ONNX has no `proj_size`, so the projection moves into the weights that read it, and is applied afterwards.

    The first state is projected already. Further units, with no weights of their own, hold it for the first step.
    """
    on_input, on_state, *biases, projection = weights
    _, extra, width = projection.shape

    def with_idle_units(each: Tensor) -> Tensor:
        return F.pad(each.unflatten(1, (4, width)), (0, 0) * (each.dim() - 2) + (0, extra)).flatten(1, 2)

    wider = [with_idle_units(each) for each in (on_input, torch.cat([on_state @ projection, on_state], 2), *biases)]
    y, hidden, memory = _layer(cell, x, [F.pad(states[0], (width, 0)), F.pad(states[1], (0, extra))], wider, lengths)
    return [y[..., :width] @ projection.mT, hidden[..., :width] @ projection.mT, memory[..., :width]]
