import pytest
import torch
from helpers import Net, snr

import fxquant as fq
from benchmarks import architectures, zoo
from fxquant.passes import Distill

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", architectures.ZOO)
def test_a_real_architecture_goes_all_the_way(name):
    outcome = zoo.check(vars(architectures), name)
    assert outcome.problems == []
    assert outcome.exported and (outcome.opaque > 0) == (outcome.file_snr is None) == (name == "tiny_fcos")


def students(model, example, data):
    graph = fq.capture(model, example)
    return fq.recipe(data, "w4a8").without(Distill)(graph), fq.recipe(data, "w4a8")(graph)


def test_distillation_helps_a_text_model_on_sequences_of_different_lengths():
    model, example = architectures.ZOO["tiny_distilbert"]()
    batches = [architectures.fresh_inputs("tiny_distilbert", 16) for _ in range(7)]
    *data, unseen = ({key: x[:, : 4 + index] for key, x in batch.items()} for index, batch in enumerate(batches))
    calibrated, distilled = students(model, example, data)
    assert snr(model, distilled, unseen) > snr(model, calibrated, unseen) + 0.5


def test_distillation_helps_the_heads_of_a_detector():
    model, example = architectures.ZOO["tiny_fcos"]()
    data = [([torch.rand(3, 32, 32 + 8 * (index % 2)) for _ in range(4)], "labels") for index in range(6)]
    x = model.transform(list(torch.rand(8, 3, 32, 32)))[0].tensors
    heads = [Net(lambda s, x: s.m.head([s.m.backbone(x)]), m=m) for m in (model, *students(model, example, data))]
    assert snr(heads[0], heads[2], x) > snr(heads[0], heads[1], x) + 2
