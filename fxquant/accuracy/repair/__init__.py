"""Decides when a student is repaired, which layers are widened, and what the user is told.

Read `policy.py` first. It holds the interface that `automatic.py` and `required_snr.py` implement, for
`min_snr_db="auto"` and for a number. A policy asks for stages of widening, `repairer.py` runs their rounds, and
`widening.py` plans each round. `passes/repair.py` edits the student and fits it again.

`metric.py` is the policy of `evaluate=` and `max_drop=`. `ladder.py` orders the widenings by noise and by the time that
`costs.py` estimates, and `climbing.py` finds the lowest rung that the metric accepts.
"""
