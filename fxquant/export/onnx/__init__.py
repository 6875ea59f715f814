"""What all runtimes that read ONNX share.

Read `reader.py` first: it is the `Runtime` that they extend, and tries the exporters in turn.
`writing.py` takes a graph to a file. That graph comes from `direct.py`, `exporter.py` or `older_exporter.py`, and most
other files each edit it in one way.
"""
