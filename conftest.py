import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

os.environ["CI"] = "true"  # Importing OpenVINO would otherwise report to its makers.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.register_profile("deep", settings.get_profile("seeded"), max_examples=500, derandomize=False)
settings.load_profile("seeded")
torch.set_num_threads(1)  # The workers run side by side.
os.environ["OMP_NUM_THREADS"] = "1"  # So do the processes that the workers start.
# Scripts that tests start import the same helpers, and the same fxquant, as the tests do.
os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(__file__).parent / name) for name in (".", "tests"))
gc.set_threshold(50_000)  # Each search for cycles visits all of torch's objects.


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
