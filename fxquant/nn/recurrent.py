"""LSTMs and GRUs with 8-bit weights."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.utils.rnn import PackedSequence

from fxquant.formats import IntFormat, PairLimit, Precision, Scheme
from fxquant.graph.nodes import Leaf, Wrapper
from fxquant.internals.torch import parameter_dict, set_member_dicts
from fxquant.nn.layer import QuantLayer, is_pruned

_WEIGHTS_ONLY = Precision(Scheme(IntFormat(8, signed=True), "channel", symmetric=True), None)


class _Recurrent(Wrapper, Leaf):
    """Calls the module `recurrent`, with the tensors that `weights` gives in place of its parameters."""

    wraps = "recurrent"
    recurrent: Any
    rounds_inputs: Any
    """Whether a runtime's integer kernel may round its inputs and its state, with scales found at run time."""

    def weights(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def forward(self, input: Any, hx: Any = None) -> Any:
        # Each call has a module of its own, since threads share `recurrent` and functional_call cannot be traced.
        own = object.__new__(type(self.recurrent))
        vars(own).update(vars(self.recurrent))
        set_member_dicts(own, parameters=parameter_dict(self.recurrent) | self.weights())
        if _values(input).is_cuda and torch.is_grad_enabled() and not own.training:
            own.training, own.dropout = True, 0.0  # In eval mode, cuDNN keeps nothing for a backward pass.
        return self.run(own, input, hx)

    def run(self, recurrent: Any, input: Any, hx: Any) -> Any:
        """An exporter may override this with its own decomposition."""
        return type(recurrent).forward(recurrent, input, hx)


def _layer_for(weight: nn.Parameter, pair_limit: int | None) -> QuantLayer:
    linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    linear.weight = weight
    layer = QuantLayer(linear, None, _WEIGHTS_ONLY)
    if is_pruned(weight):
        layer.keep_zeros()
    if pair_limit:
        layer.weight_quantizer.pair_limit = PairLimit(pair_limit, weight.shape[1])
    return layer


def _correct_bias(weights: dict[str, Tensor], matrix_name: str, correction: Tensor) -> None:
    """Add what a solver found to the bias that belongs to a matrix, if the module has biases."""
    name = matrix_name.replace("weight", "bias")
    if name in weights:
        weights[name] = weights[name] + correction.to(weights[matrix_name].dtype)


def _values(x: Tensor | PackedSequence) -> Tensor:
    return x.data if isinstance(x, PackedSequence) else x


class QuantRecurrent(_Recurrent):
    """An LSTM or a GRU whose matrices are `QuantLayer`s, so that any solver can round them. The float weights train."""

    fx_kind = "quant_recurrent"

    def __init__(self, recurrent: nn.LSTM | nn.GRU, pair_limit: int | None = None) -> None:
        super().__init__()
        device = next(recurrent.parameters()).device
        # This flag is a float, since an average of weights subtracts buffers.
        self.register_buffer("rounds_inputs", torch.tensor(float(pair_limit is not None), device=device))
        parameter_dict(self).update(parameter_dict(recurrent))  # The parameters keep the names that they had.
        self.recurrent = recurrent
        self.matrices = nn.ModuleDict()
        for name, weight in recurrent.named_parameters():
            if weight.dim() == 2:
                self.matrices[name] = _layer_for(weight, pair_limit)

    @property
    def layers(self) -> dict[str, QuantLayer]:
        """The `QuantLayer` of each weight matrix, by the matrix's name."""
        return dict(self.matrices.items())  # type: ignore[arg-type]

    @property
    def is_rounded(self) -> bool:
        """Whether the quantizers of all the matrices are enabled."""
        return all(layer.weight_quantizer.enabled for layer in self.layers.values())

    def weights(self) -> dict[str, Tensor]:
        """The rounded matrices and the biases that the module computes with, by name."""
        result = dict(self.recurrent.named_parameters())
        for name, layer in self.layers.items():
            if layer.weight_quantizer.enabled:
                rounded, correction = layer.weights()
                result[name] = rounded.to(result[name].dtype)
                _correct_bias(result, name, correction)
        return result

    def inputs_of_layers(self, x: Any) -> Iterator[tuple[str, Tensor]]:
        """The name of each matrix, and the tensor that it multiplies. The outputs stand in for the hidden states."""
        whole = self.recurrent
        weights = self.weights()
        for index in range(whole.num_layers):
            inputs = _values(x)
            settings = (inputs.shape[-1], whole.hidden_size, 1, whole.bias, whole.batch_first)
            one_layer = type(whole)(*settings, bidirectional=whole.bidirectional, device="meta")
            own_weights = {name: weights[name.replace("_l0", f"_l{index}")] for name, _ in one_layer.named_parameters()}
            x, _ = functional_call(one_layer, own_weights, (x,))
            states = _values(x).split(whole.hidden_size, -1)
            for direction, state in zip(("", "_reverse"), states, strict=False):
                yield f"weight_ih_l{index}{direction}", inputs
                yield f"weight_hh_l{index}{direction}", state


class IntegerRecurrent(_Recurrent):
    """A `QuantRecurrent` as a file holds it, with int8 codes and scales in place of the float matrices."""

    def __init__(self, source: QuantRecurrent, may_round: bool) -> None:
        super().__init__()
        self.rounds_inputs = bool(source.rounds_inputs) and may_round
        self.recurrent = copy.deepcopy(source.recurrent)
        self.matrix_names = [name for name, layer in source.layers.items() if layer.weight_quantizer.enabled]
        floats: dict[str, Tensor] = dict(source.recurrent.named_parameters())
        for name in self.matrix_names:
            integers = source.layers[name].integers(None)
            self.register_buffer(f"{name}_codes", integers.codes.to(torch.int8))
            self.register_buffer(f"{name}_scales", integers.scales)
            _correct_bias(floats, name, integers.bias)
            floats[name] = torch.empty(0)
        for name, value in floats.items():
            setattr(self.recurrent, name, nn.Parameter(value.detach()))

    def dequantize(self, codes: Tensor, scales: Tensor) -> Tensor:
        return codes.float() * scales[:, None]

    def weights(self) -> dict[str, Tensor]:
        return {
            name: self.dequantize(getattr(self, f"{name}_codes"), getattr(self, f"{name}_scales"))
            for name in self.matrix_names
        }
