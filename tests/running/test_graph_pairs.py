import pytest
from helpers import Net, batches, conv, unit
from torch import nn

import fxquant as fq
from fxquant.accuracy.judge import judge


def test_a_graph_below_an_opaque_module_is_judged_with_its_quantizers_on_whatever_calls_it():
    layers = nn.Sequential(unit(3, 8), conv(8, 8))
    inner = Net(lambda self, x: self.layers(x) if x.isfinite().all() else x, layers=layers)
    opaque_root = Net(lambda self, x: self.inner(x).argmax(1) if x.isfinite().all() else x, inner=inner)
    graph_root = Net(lambda self, x: self.inner(x).argmax(1), inner=inner)
    data, figures = batches(), []
    for model in (opaque_root, graph_root):
        student = fq.quantize(model, data[0], data, overrides={"*": "w8a4"}, min_snr_db=None)
        rows = judge(student, fq.passes.Batches(data)).outputs
        figures.append(next(row.snr_db for row in rows if row.name.startswith("inner.layers")))
    assert figures[1] == pytest.approx(figures[0], abs=2)
