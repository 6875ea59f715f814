"""ExecuTorch with XNNPACK. `table.py` is the target, and `write.py` leads through the steps to a `.pte` file."""
