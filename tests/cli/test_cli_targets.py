from pathlib import Path

import pytest

from fxquant.cli.files import target_for


@pytest.mark.parametrize(
    ("files", "target"),
    [
        ("m.pt2 m.safetensors", "pytorch"),
        ("m.pt2 m.onnx", "onnxruntime"),
        ("m.pt2 m.pt", "onnxruntime"),
        ("m.safetensors", "onnxruntime"),
    ],
)
def test_a_program_chooses_its_target_only_if_no_other_file_would_be_slower_for_it(files, target):
    assert target_for([Path(name) for name in files.split()], None) == target
