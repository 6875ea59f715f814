"""A recipe of your own: fold first, balance the weights, and calibrate without distilling."""

from hypothesis import given, settings

import fxquant as fq
from fxquant.passes import Batches, Calibrate, FitTarget, FoldBatchNorm, InsertQAT, Normalize, Pipeline, PlaceQuantizers
from fxquant.testing import assert_equivalent, networks
from passes.cross_layer_equalization import CrossLayerEqualization


def quick_recipe(data, precision="w8a8", target="onnxruntime"):
    in_float = Pipeline(Normalize(), FoldBatchNorm(), CrossLayerEqualization())
    to_student = Pipeline(InsertQAT(precision), FitTarget(target), PlaceQuantizers(target))
    return Pipeline(in_float, to_student, Calibrate(Batches(data)), verify=True)


@settings(max_examples=8, deadline=None)
@given(networks(max_blocks=2, ranks=[2]))
def test_the_student_is_the_model_with_its_quantizers_off(net):
    student = quick_recipe(net.batches(2, 4))(fq.capture(net.model, net.inputs))
    assert all(module.enabled for module in student.modules() if isinstance(module, fq.nn.Quantizer))
    with fq.quantizers_off(student):
        assert_equivalent(net.model, student, net.inputs, tolerance=1e-3)
