"""Property tests for passes, rules and exports. Needs the `testing` extra.

Read checks.py first, which tests a pass; exports.py tests files. Both use search.py, and replay.py prints a failure as
a script. strategies.py, attention.py and awkward.py draw the networks, each of which is its own source code
(network.py). writer.py writes that code, builder.py knows the blocks, and planting.py writes a pattern among them
from the ops of catalog.py.
"""

import importlib.util

if importlib.util.find_spec("hypothesis") is None:
    raise ImportError("fxquant.testing needs Hypothesis: install fxquant with its `testing` extra")

from fxquant.testing.attention import transformers
from fxquant.testing.awkward import awkward_networks
from fxquant.testing.checks import assert_equivalent, check_pass
from fxquant.testing.exports import check_export
from fxquant.testing.network import Network
from fxquant.testing.strategies import groups, layers, networks, randomized
from fxquant.testing.writer import FEATURES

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
