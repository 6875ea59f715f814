"""ONNX Runtime on the CPU. Read `table.py`, then `write.py`. The other readers of ONNX use `check.py` too."""
