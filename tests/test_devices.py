"""Under pytest this starts itself in a process of its own, which has a GPU or else a simulated device."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from helpers import Net, OnnxModel, batches, conv, images, snr, unit
from torch import nn

import fxquant as fq
from fxquant.graph import devices


def naming(device):
    def forward(self, x):
        ramps = torch.arange(x.shape[3], device=self.device) + torch.ones(8, device=self.text).cpu().to(self.text)
        return self.conv(x + ramps / 8)

    def opaque(self, x):
        with torch.no_grad():
            return self.conv(x) * self.table + torch.ones(8, device=self.device)

    traced = Net(forward, conv=conv(3, 3), device=torch.device(device), text=device)
    kept = Net(opaque, conv=conv(3, 3), device=device, table=torch.ones(8, device=device))
    head = [unit(3, 4, nn.SiLU), conv(4, 4, 1), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 10)]
    return nn.Sequential(traced, kept, *head).eval().to(device)


def on_a_device(folder):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if not torch.cuda.is_available():
        import simulated_device  # noqa: F401
    device = "cuda" if torch.cuda.is_available() else "sim"
    model, x, data = naming(device), images(2).to(device), batches(1, 2)
    student = fq.quantize(model, x, data, "w4a8", checkpoint=folder / "run")
    student = fq.distill(model, student, data, "thorough", steps=2)
    assert fq.report(model, student, data).output_snr_db > 20
    assert fq.choose_precisions(model[2:], x, data, bits=5)
    path = fq.save(student, folder / "student.safetensors")
    assert torch.equal(fq.load(naming(device), x, path)(x), student(x))
    on_cpu = fq.load(naming("cpu"), x.cpu(), path)
    assert (on_cpu(x.cpu()) - student(x).cpu()).norm() < 0.02 * on_cpu(x.cpu()).norm()
    assert snr(on_cpu, OnnxModel(fq.export_onnx(student, x, folder / "model.onnx")), x.cpu()) > 35


@pytest.mark.slow
def test_a_model_that_names_a_device_without_float64_goes_all_the_way(tmp_path):
    done = subprocess.run([sys.executable, __file__, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_graph_follows_a_named_device_but_not_a_plain_cpu():
    def forward(self, x):
        return self.conv(x) + torch.ones(8, device="cpu") + torch.ones(8).to(self.device), torch.ones(2).to("cpu:0")

    graph = fq.capture(Net(forward, conv=conv(), device="cpu"), images()).to("meta")
    assert [y.device.type for y in graph(images().to("meta"))] == ["meta", "cpu"]


@pytest.mark.parametrize(("config", "carrier"), [("meta:nccl", "meta"), ("cpu:gloo,meta:nccl", "cpu")])
def test_a_reduction_goes_to_a_device_that_has_a_backend(config, carrier, monkeypatch):
    def all_reduce(tensor, _):
        raise LookupError(tensor.device.type)

    monkeypatch.setattr(dist, "get_backend_config", lambda: config)
    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    with pytest.raises(LookupError, match=carrier):
        devices.reduce_over_ranks(torch.ones(2))


def test_the_triton_kernel_counts_in_64_bits():
    pytest.importorskip("triton")
    from fxquant.formats import gpu_kernels

    assert {parameter.name: parameter.annotation_type for parameter in gpu_kernels._cast.params}["count"] == "i64"


if __name__ == "__main__":
    on_a_device(Path(sys.argv[1]))
