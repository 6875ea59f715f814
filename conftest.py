import os

import pytest
import torch
from hypothesis import HealthCheck, settings

os.environ["CI"] = "true"  # or importing OpenVINO would report to its makers
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.register_profile("deep", settings.get_profile("seeded"), max_examples=500, derandomize=False)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the workers run side by side
os.environ["OMP_NUM_THREADS"] = "1"  # and so do the processes that they start


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
