"""Runs the caller's data through a student and its teacher. Nothing here fits or judges anything.

`batches.py` is where data comes in: `source.py` reads it once, and `reading.py` cuts it into one graph's batches.
`paired.py` is how student and teacher run on those batches: with the same random numbers, the teacher in float, and
with their state put back. `sweep.py`, `replay.py` and `graph_pairs.py` are orders in which such a run goes through
a model. `float_runs.py` runs a model in float alone, to watch its tensors, and `gradients.py` finds how much each
of those tensors counts. `observing.py` is the public way to watch tensors.

`portions.py` says how much of the data a step runs, and `extremes.py` is what one float pass leaves for the next.
`evaluation.py` runs one node. `overwriting.py` and `integer_kernels.py` do the same more quickly.

Read `batches.py` first, and then `paired.py`.
"""
