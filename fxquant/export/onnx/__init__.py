"""What all runtimes that read ONNX share.

Read `reader.py` first: it is the `Runtime` that they extend, and tries the exporters in turn.
`writing.py` takes one exporter's graph to a file. The other files each edit that graph in one way.
"""
