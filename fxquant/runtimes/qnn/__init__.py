"""Qualcomm's HTP. `table.py` is the target, and `write.py` the dialect of ONNX that it reads."""
