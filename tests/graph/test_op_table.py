import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

import fxquant as fq
from fxquant.graph.dataflow import is_random
from fxquant.graph.op_table import OP_TABLE, row_of
from fxquant.graph.ops import ops

# `getitem` is Python's, so torch has no signature for it.
ROWS_WITH_OPTIONS = [row for row in OP_TABLE if row.options and row.kinds != ("getitem",)]


def functions_of(row):
    by_name = (getattr(home, kind, None) for kind in row.kinds for home in (F, torch, torch.Tensor))
    spellings = row.spellings or filter(None, by_name)
    functions = (getattr(torch.Tensor, each) if isinstance(each, str) else each for each in spellings)
    return [function for function in functions if not isinstance(function, type)]


def plain(default):
    """A schema repeats a number for each axis, and writes an empty list where Python writes None."""
    if isinstance(default, list):
        return default[0] if default else None
    return None if default is inspect.Parameter.empty else default


def signatures_of(function):
    """For each overload, the names and defaults of the arguments that follow the input."""
    if inspect.isfunction(function):
        parameters = list(inspect.signature(function).parameters.values())
        if parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL:
            return [[(each.name, plain(each.default)) for each in parameters[1:]]]
    packet = getattr(torch.ops.aten, function.__name__)
    schemas = [getattr(packet, overload)._schema for overload in packet.overloads()]
    return [[(each.name, plain(each.default_value)) for each in schema.arguments[1:]] for schema in schemas]


@pytest.mark.parametrize("row", ROWS_WITH_OPTIONS, ids=lambda row: row.kinds[0])
def test_a_row_has_the_argument_names_and_defaults_of_torch(row):
    assert functions_of(row)
    for function in functions_of(row):
        options = list(row.options.items())
        if function is F.avg_pool1d:  # It lacks `divisor_override`.
            options.pop()
        assert options in [signature[: len(options)] for signature in signatures_of(function)], function


def test_the_rows_of_one_kind_agree_on_traits_and_no_spelling_has_two_rows():
    assert all(row.traits == row_of(kind).traits for row in OP_TABLE for kind in row.kinds)
    spellings = [spelling for row in OP_TABLE for spelling in row.spellings or row.kinds]
    assert len(spellings) == len(set(spellings))


def test_every_public_op_that_torch_tags_as_random_is_known():
    only_in_training = ("dropout", "rrelu", "attention", "lstm", "gru", "rnn")
    tagged = set()
    for name in {*dir(torch), *dir(torch.Tensor), *dir(F)}:
        packet = None if name.startswith("_") else getattr(torch.ops.aten, name, None)
        overloads = [getattr(packet, overload) for overload in packet.overloads()] if callable(packet) else []
        if any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads):
            tagged.add(name)
    always = {name for name in tagged if not any(word in name for word in only_in_training)}
    assert "randn_like" in always and all(map(is_random, always))
    assert is_random("gumbel_softmax") and is_random(torch.ops.aten.rand.default.__name__)
    assert not is_random("normalize") and not is_random("poisson_nll_loss")


def test_an_option_is_read_by_name_from_every_spelling():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.act = nn.LeakyReLU(0.2)

        def forward(self, x):
            return self.act(x), F.leaky_relu(x, 0.3), F.leaky_relu_(x, 0.4), F.leaky_relu_(x), x.roll(2)

    _, *activations, roll, _ = ops(fx.symbolic_trace(Model()))
    assert [op.option("negative_slope") for op in activations] == [0.2, 0.3, 0.4, 0.01]
    assert roll.option("shifts", 1) == 2 and roll.option("dims", 2, "all") == "all"
    with pytest.raises(fq.ConfigError, match="no known argument `shifts`"):
        roll.option("shifts")
