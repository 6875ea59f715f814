"""Decompositions that need ONNX's own operators: recurrent layers of any length, packed sequences and `torch.cond`."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fxquant.export.decompositions import ONNX_DECOMPOSITIONS, Decompositions
from fxquant.export.onnx.branches import CHOICE
from fxquant.export.onnx.layouts import reusing_layouts
from fxquant.export.onnx.nodes import symbolic_multi_out
from fxquant.export.onnx.recurrent import CELLS, recurrent_layers, with_codes
from fxquant.graph.editing import swap_modules
from fxquant.graph.module import shallow_copy
from fxquant.internals.patching import patched
from fxquant.internals.torch import assume, pack_padded_sequence, pad_packed_sequence, recurrent_weight_names
from fxquant.nn.recurrent import IntegerRecurrent

_STOCK_FORWARDS = (nn.LSTM.forward, nn.GRU.forward, nn.RNN.forward)
_APPLIED: ContextVar["OnnxDecompositions | None"] = ContextVar("applied_decompositions", default=None)


class _Packing(NamedTuple):
    lengths: Tensor
    is_real: Tensor
    """By time and sample, whether a position is not padding."""


class _OnnxRecurrent(IntegerRecurrent):
    """An `IntegerRecurrent` that takes packed sequences in an export, and shows its codes to ONNX's integer LSTM."""

    def run(self, recurrent: Any, input: Any, hx: Any) -> Any:
        decompositions = _APPLIED.get()
        if decompositions is None:  # The older exporter may run the same copy.
            return super().run(recurrent, input, hx)
        return decompositions.run_recurrent(recurrent, input, hx)

    def dequantize(self, codes: Tensor, scales: Tensor) -> Tensor:
        matrix = super().dequantize(codes, scales)
        return with_codes(matrix, codes, scales) if self.rounds_inputs else matrix


class OnnxDecompositions(Decompositions):
    def __init__(self) -> None:
        super().__init__()
        self.table |= {getattr(torch, name): functools.partial(self._recurrent, name) for name in CELLS}
        self.table |= {pack_padded_sequence: self._pack, pad_packed_sequence: self._pad}
        self.table |= ONNX_DECOMPOSITIONS
        # The keys are the ids of a packed sequence's `batch_sizes` and `data`. Each entry keeps its tensor alive.
        self._packings: dict[int, tuple[Tensor, _Packing]] = {}
        self._padded: dict[int, tuple[Tensor, Tensor]] = {}

    @classmethod
    def prepare(cls, lowered: nn.Module) -> None:
        layers = [module for module in lowered.modules() if isinstance(module, IntegerRecurrent)]
        swap_modules(lowered, {layer: shallow_copy(layer, _OnnxRecurrent, hooks=True) for layer in layers})

    @classmethod
    @contextmanager
    def applied(cls, model: nn.Module) -> Iterator[Any]:
        with super().applied(model) as mode, reusing_layouts(), ExitStack() as stack:
            token = _APPLIED.set(mode)
            stack.callback(_APPLIED.reset, token)
            for module in model.modules():
                if isinstance(module, nn.RNNBase) and type(module).forward in _STOCK_FORWARDS:
                    stack.enter_context(patched(module, "forward", functools.partial(mode.run_recurrent, module)))
            yield mode

    def choose(self, holds: Tensor, if_true: list[Tensor], if_false: list[Tensor]) -> list[Tensor]:
        shapes = [x.shape for x in if_true]
        return symbolic_multi_out(CHOICE, [holds, *if_true, *if_false], {}, shapes, [x.dtype for x in if_true])

    def _pack(self, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        if batch_first:
            x = x.transpose(0, 1)
        is_real = torch.arange(x.shape[0])[:, None] < lengths
        longest: Any = lengths.max().item()
        assume(longest >= 1)
        assume(longest <= x.shape[0])
        batch_sizes = is_real.sum(1).narrow(0, 0, longest)
        packing = _Packing(lengths, is_real)
        self._packings[id(batch_sizes)] = batch_sizes, packing
        return self._packed_data(x, packing), batch_sizes

    def _packed_data(self, padded: Tensor, packing: _Packing) -> Tensor:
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
        # The result may be longer than `x`. Its further steps all repeat one step of padding.
        extended = torch.cat([x, torch.full_like(x[:1], value)])
        x = extended.index_select(0, torch.arange(length).clamp(max=x.shape[0]))
        if batch_first:
            x = x.transpose(0, 1)
        return x, lengths

    def run_recurrent(self, module: Any, input: Any, hx: Any = None) -> Any:
        """torch's own `forward` reads the batch size of a packed sequence from its values, which would freeze it."""
        if not isinstance(input, PackedSequence):
            return type(module).forward(module, input, hx)
        x, packing = self._unpacked(input.data, input.batch_sizes)
        states = _zero_states(module, x) if hx is None else _permuted(_as_list(hx), input.sorted_indices)
        weights = [getattr(module, name) for name in recurrent_weight_names(module)]
        y, *states = recurrent_layers(module.mode.lower(), x, states, weights, module.num_layers, packing.lengths)
        states = _permuted(states, input.unsorted_indices)
        output = PackedSequence(self._packed_data(y, packing), *input[1:])
        last_state = tuple(states) if len(states) > 1 else states[0]
        return output, last_state

    def _recurrent(self, name: str, x: Tensor, hx: Any, weights: Any, has_biases: Any, count: int, *rest: Any) -> Any:
        if not isinstance(has_biases, bool):  # This is the function's other signature, for a packed sequence.
            return NotImplemented
        *_, batch_first = rest
        if batch_first:
            x = x.transpose(0, 1)
        y, *states = recurrent_layers(name, x, _as_list(hx), weights, count, None)
        if batch_first:
            y = y.transpose(0, 1)
        return y, *states


def _as_list(hx: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [hx] if isinstance(hx, Tensor) else list(hx)


def _zero_states(module: nn.RNNBase, x: Tensor) -> list[Tensor]:
    widths = [module.proj_size or module.hidden_size]
    if module.mode == "LSTM":
        widths.append(module.hidden_size)
    directions = 2 if module.bidirectional else 1
    return [x.new_zeros(module.num_layers * directions, x.shape[1], width) for width in widths]


def _permuted(states: Sequence[Tensor], order: Tensor | None) -> list[Tensor]:
    return [state if order is None else state.index_select(1, order) for state in states]
