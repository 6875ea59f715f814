import functools
import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from torch.onnx._internal._lazy_import import onnxscript_apis

os.environ["CI"] = "true"  # or importing OpenVINO would report to its makers
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.register_profile("deep", settings.get_profile("seeded"), max_examples=500, derandomize=False)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the workers run side by side
os.environ["OMP_NUM_THREADS"] = "1"  # and so do the processes that they start
# Scripts that tests start import the same helpers, and the same fxquant, as the tests do.
os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(__file__).parent / name) for name in (".", "tests"))
# torch builds this table anew for each ONNX export, in half a second.
onnxscript_apis.get_torchlib_ops = functools.cache(onnxscript_apis.get_torchlib_ops)
gc.set_threshold(50_000)  # each sweep for cycles visits all of torch's objects


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
