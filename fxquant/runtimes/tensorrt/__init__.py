"""TensorRT. `table.py` is the target, `write.py` its dialect of ONNX, and `check.py` its parser's rules."""
