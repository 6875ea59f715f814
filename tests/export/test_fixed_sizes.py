from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from helpers import Net, Pair, conv, images

import fxquant as fq
from fxquant.export import ExportJob
from fxquant.graph.trees import tensors_in

Result = namedtuple("Result", "halves rows")


def test_only_the_ops_on_tensors_are_left_and_they_compute_the_same():
    def forward(self, x, more):
        y = F.dropout(self.conv(x), training=self.training) + more["shift"]
        if x.shape[2] > 4:
            y = y.relu()
        return Result(y.chunk(2, 1), y.view(x.size(0), y.shape[1] * 8, -1)), x

    model, example = Pair(forward, conv=conv()), (images(3), {"shift": images(3, channels=4)})
    found = ExportJob(fq.capture(model, example), example, free_batch=False).ops()
    kinds = ["placeholder", "placeholder", "conv", "dropout", "add", "relu", "chunk", "getitem", "getitem", "reshape"]
    assert [op.kind for op in found] == [*kinds, "output"]
    assert found[-2].node.args[1:] == (3, 32, -1) and found[-2].shape == (3, 32, 8)
    torch.testing.assert_close(list(found[0].graph(*tensors_in(example))), tensors_in(model(*example)))


def test_a_model_that_decides_in_python_is_refused_by_name():
    model = Net(lambda self, x: self.inner(x), inner=Net(lambda _, x: x if x.sum() > 0 else -x))
    with pytest.raises(fq.ExportError, match="`inner` runs its own Python"):
        ExportJob(fq.capture(model, images()), images()).ops()
