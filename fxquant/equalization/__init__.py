"""Channel equalization: divides each channel of a tensor by a factor, so that one range serves all the channels.

Read `equalize.py` first. It finds the sites (`finding.py`, `reach.py`), measures their tensors (`sensitivity.py`,
`channels.py`, `clipping.py`), chooses the factors (`factors.py`, `noise.py`), and edits the graph (`sites.py`).
`output_ranges.py` runs before all that, and keeps an output's 8 bits for what varies. `rotation.py` serves block
formats, whose channels share a scale only with their neighbours.

This file imports nothing, because the targets' rules use `reach.py` from a lower layer.
"""
