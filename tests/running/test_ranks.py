"""Under pytest this starts itself with torchrun, and then compares what the two ranks saved."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import batches, images, small_resnet, snr
from torch.nn.parallel import DistributedDataParallel

import fxquant as fq
from fxquant import amct


def jobs(rank, folder):
    """`rank` is None for one process that has all the data."""
    torch.manual_seed(0)
    model, data, x = small_resnet(), batches(9), images(64)
    uneven = lopsided = data
    if rank == 0:
        uneven, lopsided = data[:2], []
    elif rank == 1:
        uneven = data[2:]
    config = folder / f"{rank}.json"
    amct.create_distill_config(config, model, x[:2])
    students = {
        "same data": fq.quantize(model, x[:2], data, "w4a8"),
        "uneven": fq.quantize(model, x[:2], uneven, "w4a8"),
        "one has none": fq.quantize(model, x[:2], lopsided, "w4a8"),
        "coarse": fq.quantize(model, x[:2], lopsided, "w4a4"),
        "amct": amct.distill(model, amct.create_distill_model(config, model, x[:2]), config, uneven),
    }
    students["thorough"] = fq.distill(model, students["uneven"], uneven, "thorough", steps=4)
    return model, data, {name: (student.state_dict(), snr(model, student, x)) for name, student in students.items()}


def as_one_rank(folder):
    torch.set_num_threads(1)
    rank = int(os.environ["RANK"])
    model, data, results = jobs(rank, folder)
    graph = fq.capture(model, data[0])
    share = sum(len(call.args[0]) for call in fq.passes.Batches(data).calls(graph))
    if rank == 0:  # neither of these may wait for the other rank
        fq.report(model, fq.quantize(model, data[0], fq.passes.Batches(data, split=False)), data)
    student = amct.create_distill_model(folder / "0.json", DistributedDataParallel(model), data[0])
    amct.distill(model, student, folder / "0.json", data)
    with torch.autocast("cpu", torch.bfloat16):
        student.train()(data[rank]).float().square().mean().backward()
    gradients = [parameter.grad for parameter in student.parameters() if parameter.requires_grad]
    delayed = fq.nn.DelayedScaling()
    delayed(torch.tensor([2.0 + 5 * rank]))
    torch.save((results, share, gradients, delayed.scale.item()), folder / f"{rank}.pt")


@pytest.mark.slow
def test_two_ranks_end_with_one_student_as_good_as_one_process_makes(tmp_path):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    done = subprocess.run([*command, __file__, tmp_path], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    for name, (_, alone) in jobs(None, tmp_path)[2].items():
        torch.testing.assert_close(first[0][name], second[0][name], rtol=0, atol=0)
        assert first[0][name][1] > alone - 2, name
    assert (first[1], second[1], first[3], second[3]) == (36, 36, 64, 64)
    torch.testing.assert_close(first[2], second[2])
    assert all(gradient.isfinite().all() for gradient in first[2])


if __name__ == "__main__":
    as_one_rank(Path(sys.argv[1]))
