"""What `fxquant.integrations.torchvision.internals` assumes of torchvision, and when torchvision is imported."""

import inspect
import pickle
import sys

import pytest
import torch
import torchvision
from helpers import Net, conv, images
from torchvision.models.detection import _utils, transform

import fxquant as fq
from fxquant.graph import operator_libraries
from fxquant.integrations.torchvision import detectors, internals
from fxquant.saving.allowed import find_allowed


def test_the_transform_resizes_through_the_function_that_is_replaced():
    assert len(inspect.signature(transform._resize_image_and_masks).parameters) == 5
    resize = transform.GeneralizedRCNNTransform(12, 20, [0.0] * 3, [1.0] * 3).eval().resize
    assert "_resize_image_and_masks" in resize.__code__.co_names
    picture = torch.rand(3, 9, 14)
    with internals.mending_export_code():
        mended, _ = resize(picture)
    torch.testing.assert_close(mended, resize(picture)[0])


def test_boxes_are_decoded_as_torchvision_decodes_them():
    coder, codes = _utils.BoxCoder((1.0, 1.0, 1.0, 1.0)), torch.rand(3, 8)
    boxes = [torch.tensor([[0.0, 0, 4, 4]]), torch.tensor([[1.0, 1, 3, 5], [2, 0, 6, 2]])]
    assert torch.equal(internals._decoded(coder, codes, boxes), coder.decode(codes, boxes))


def test_the_detection_code_lies_in_two_folders():
    assert internals.is_detection_code(transform.__file__) and internals.is_detection_code(
        torchvision.ops.boxes.__file__
    )
    assert not internals.is_detection_code(torchvision.models.resnet.__file__)


def test_an_export_is_not_the_first_to_import_torchvision(monkeypatch):
    opaque = fq.capture(Net(lambda self, x: self.conv(x) if x.sum() > 0 else x, conv=conv(3, 3)), images())
    monkeypatch.setitem(sys.modules, "torchvision", None)
    monkeypatch.setitem(sys.modules, internals.__name__, None)
    monkeypatch.delattr(sys.modules[detectors.__package__], "internals")
    with detectors.with_exact_export_code():
        assert not detectors.has_detector(opaque) and not detectors.is_written_for_tracing(__file__)


@pytest.fixture
def imported(monkeypatch):
    names = []
    monkeypatch.setattr(operator_libraries, "import_module", names.append)
    return names


def test_a_file_that_names_an_operator_of_torchvision_imports_it(imported):
    find_allowed("torch.ops.aten.add")
    assert imported == []
    assert find_allowed("torch.ops.torchvision.nms") is torch.ops.torchvision.nms
    assert imported == ["torchvision"]


def test_a_pickle_that_names_an_operator_of_torchvision_imports_it(imported):
    def forward(self, x):
        return torch.ops.torchvision.roi_align(x, torch.tensor([[0.0, 0, 0, 4, 4]]), 1.0, 2, 2, 1, False)

    content = pickle.dumps(fq.capture(Net(forward), images()))
    imported.clear()
    pickle.loads(content)
    assert imported == ["torchvision"]
