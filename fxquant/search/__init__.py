"""Chooses each layer's weight width for a size budget or an error budget.

Read `choosing.py` first. `widths.py` finds the widths that the target runs, `measuring.py` finds the noise that each
width would cause, and `budgets.py` spends the bits where they remove the most noise.
"""

from fxquant.search.choosing import choose_precisions

__all__ = ["choose_precisions"]
