"""LiteRT, and the NPU compilers that read its files. Read `table.py`, then `write.py` and `translation.py`."""
