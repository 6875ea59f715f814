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
from fxquant.nn.layer import QuantLayer

_WEIGHTS_ONLY = Precision(Scheme(IntFormat(8, signed=True), "channel", symmetric=True), None)


class _Recurrent(Wrapper, Leaf):
    """Called as the module `recurrent` is, which computes with the tensors that `weights` gives."""

    wraps = "recurrent"
    recurrent: Any
    rounds_inputs: Any
    """Whether a runtime's integer kernel may round its inputs and its state, with scales found at run time."""

    def weights(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def forward(self, input: Any, hx: Any = None) -> Any:
        # Each call has a module of its own, since threads share `recurrent` and functional_call cannot be traced.
        own = object.__new__(type(self.recurrent))
        vars(own).update(vars(self.recurrent), _parameters=self.recurrent._parameters | self.weights())
        return self.run(own, input, hx)

    def run(self, recurrent: Any, input: Any, hx: Any) -> Any:
        """An exporter may put its own way here."""
        return type(recurrent).forward(recurrent, input, hx)


class QuantRecurrent(_Recurrent):
    """Each of its matrices is a `QuantLayer`, and so any solver can round it. The float weights train."""

    fx_kind = "quant_recurrent"

    def __init__(self, recurrent: nn.LSTM | nn.GRU, pair_limit: int | None = None) -> None:
        super().__init__()
        self.register_buffer(
            "rounds_inputs", torch.tensor(pair_limit is not None, device=next(recurrent.parameters()).device)
        )
        self._parameters.update(recurrent._parameters)  # under the names that they had
        self.recurrent, self.matrices = recurrent, nn.ModuleDict()
        for name, weight in ((name, x) for name, x in recurrent.named_parameters() if x.dim() == 2):
            linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
            linear.weight = weight
            self.matrices[name] = layer = QuantLayer(linear, None, _WEIGHTS_ONLY)
            layer.weight_quantizer.pair_limit = PairLimit(pair_limit, weight.shape[1]) if pair_limit else None

    @property
    def layers(self) -> dict[str, QuantLayer]:
        return dict(self.matrices.items())  # type: ignore[arg-type]

    @property
    def is_rounded(self) -> bool:
        return all(layer.weight_quantizer.enabled for layer in self.layers.values())

    def weights(self) -> dict[str, Tensor]:
        result = dict(self.recurrent.named_parameters())
        for name, layer in ((name, each) for name, each in self.layers.items() if each.weight_quantizer.enabled):
            rounded, correction = (x.to(result[name].dtype) for x in layer.weights())
            result[name] = rounded
            if (bias := name.replace("weight", "bias")) in result:
                result[bias] = result[bias] + correction
        return result

    def inputs_of_layers(self, x: Any) -> Iterator[tuple[str, Tensor]]:
        """What each matrix multiplies. A state is what the step before gave, so the outputs stand for the states."""
        own, weights = self.recurrent, self.weights()
        for index in range(own.num_layers):
            given = x.data if isinstance(x, PackedSequence) else x
            sizes = (given.shape[-1], own.hidden_size, 1, own.bias, own.batch_first)
            alone = type(own)(*sizes, bidirectional=own.bidirectional, device="meta")
            names = {name: name.replace("_l0", f"_l{index}") for name, _ in alone.named_parameters()}
            x = functional_call(alone, {name: weights[real] for name, real in names.items()}, (x,))[0]
            states = (x.data if isinstance(x, PackedSequence) else x).split(own.hidden_size, -1)
            for side, state in zip(("", "_reverse"), states, strict=False):
                yield from ((f"weight_ih_l{index}{side}", given), (f"weight_hh_l{index}{side}", state))


class IntegerRecurrent(_Recurrent):
    """As a file holds it."""

    def __init__(self, source: QuantRecurrent, may_round: bool) -> None:
        super().__init__()
        self.rounds_inputs, self.recurrent = bool(source.rounds_inputs) and may_round, copy.deepcopy(source.recurrent)
        self.matrix_names = [name for name, layer in source.layers.items() if layer.weight_quantizer.enabled]
        for name, value in source.weights().items():
            setattr(self.recurrent, name, nn.Parameter(torch.empty(0) if name in self.matrix_names else value.detach()))
        for name in self.matrix_names:
            codes, scales, *_ = source.layers[name].integers(None)
            self.register_buffer(f"{name}_codes", codes.to(torch.int8))
            self.register_buffer(f"{name}_scales", scales)

    def dequantize(self, codes: Tensor, scales: Tensor) -> Tensor:
        return codes.float() * scales[:, None]

    def weights(self) -> dict[str, Tensor]:
        return {
            name: self.dequantize(getattr(self, f"{name}_codes"), getattr(self, f"{name}_scales"))
            for name in self.matrix_names
        }
