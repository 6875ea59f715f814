"""torchvision's detectors, which are exported whole.

Read `detectors.py` first. `internals.py` holds all that needs torchvision itself or its private names.
"""
