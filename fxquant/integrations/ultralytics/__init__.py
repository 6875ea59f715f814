"""Ultralytics' YOLO models, and files that its predictor and validator load. The library itself is never imported.

`wrapper.py` finds the model in a `YOLO`, `models.py` leaves out what only training needs, and `files.py` has what the
predictor expects of a file.
"""
