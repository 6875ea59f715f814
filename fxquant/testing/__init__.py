"""Property tests for passes, rules and exports. Needs the `testing` extra.

Read checks.py first, which tests a pass; exports.py tests files. strategies.py, attention.py and awkward.py draw the
networks, each of which is its own source code (network.py). builder.py writes that code, and planting.py writes a
pattern into it. replay.py prints a failure as a script.
"""

import importlib.util

if importlib.util.find_spec("hypothesis") is None:
    raise ImportError("fxquant.testing needs Hypothesis: install fxquant with its `testing` extra")

from fxquant.testing.attention import transformers
from fxquant.testing.awkward import awkward_networks
from fxquant.testing.builder import FEATURES
from fxquant.testing.checks import assert_equivalent, check_pass
from fxquant.testing.exports import check_export
from fxquant.testing.network import Network
from fxquant.testing.strategies import groups, layers, networks, randomized

__all__ = [
    "FEATURES",
    "Network",
    "assert_equivalent",
    "awkward_networks",
    "check_export",
    "check_pass",
    "groups",
    "layers",
    "networks",
    "randomized",
    "transformers",
]
