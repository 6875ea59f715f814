"""Under pytest this starts itself with torchrun. Each rank asserts, and one of the two has no data."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from test_open_trainer import Shifted, lbfgs, subject

import fxquant as fq
from fxquant.distillation.trainer import Trainer


class Noisy(Shifted):
    def start(self, codes):
        super().start(codes)
        self.shift.data.normal_(0, 0.01)


def as_one_rank(folder):
    torch.set_num_threads(1)
    model, student, x = subject()
    data = [x] if dist.get_rank() == 0 else []
    train, blocks = Trainer.train, []

    def checked(trainer, task):
        remark = train(trainer, task)
        weights = [layer.weights()[0] for layer in task.layers.values()]
        assert all(map(torch.equal, *trainer.ranks.gather(weights)))
        blocks.append(remark)
        return remark

    Trainer.train = checked
    for optimizer in (None, None, lbfgs):
        options = {"solver": "nearest", "rounding": Noisy(), "optimizer": optimizer, "steps": 4, "checkpoint": folder}
        fq.distill(model, student, data, **options)
    assert len(blocks) == 2 + 0 + 2 and None in blocks


@pytest.mark.slow
def test_ranks_train_alike_and_resume_with_a_method_of_ones_own(tmp_path):
    launch = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    root = Path(__file__).parents[2]
    path = os.pathsep.join(map(str, (root, root / "tests")))
    command = [sys.executable, "-m", *launch, __file__, tmp_path]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    as_one_rank(sys.argv[1])
