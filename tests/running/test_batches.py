import pytest
import torch
from torch import nn

import fxquant as fq
from fxquant.passes import Batches


def linear_graph(dtype=torch.float32):
    return fq.capture(nn.Linear(4, 4).to(dtype), torch.ones(2, 4, dtype=dtype))


def samples_in(batches):
    return torch.cat([call.args[0] for call in batches.calls])


def test_one_reading_of_a_generator_serves_two_graphs_and_the_second_leaves_the_first_alone():
    x = torch.randn(64, 4)
    data = Batches(iter(x.split(5)))
    graph = linear_graph()
    first = data.read_for(graph)
    assert data.read_for(graph) is first
    second = data.read_for(linear_graph(torch.float64))
    assert (samples_in(first).dtype, samples_in(second).dtype) == (torch.float32, torch.float64)
    assert torch.equal(samples_in(first), samples_in(second).float())
    assert torch.equal(samples_in(first).sort(0).values, x.sort(0).values)


def test_a_part_knows_which_of_its_own_batches_are_held_out():
    whole = Batches(torch.randn(64, 4)).read_for(linear_graph())
    part = whole.part([whole.held_out[0], *whole.fitted[:2]])
    assert (part.held_out, part.fitted) == ((0,), [1, 2])
    assert not whole.for_ranges().held_out


def test_data_that_broke_off_is_not_later_taken_for_all_of_it():
    def breaking():
        yield torch.randn(8, 4)
        raise OSError("the disk is gone")

    data, graph = Batches(breaking()), linear_graph()
    with pytest.raises(OSError):
        data.read_for(graph)
    with pytest.raises(fq.DataError, match="could not be read to its end"):
        data.read_for(graph)
