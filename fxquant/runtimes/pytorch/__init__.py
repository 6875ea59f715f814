"""PyTorch's `.pt2` files. `table.py` is the target, and `fxquant.export.torch` writes the files."""
