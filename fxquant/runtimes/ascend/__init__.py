"""Huawei's Ascend. `table.py` is the target, and `amct_graphs.py` writes AMCT's two ONNX graphs."""
