"""What fxquant does for CUDA, as far as a CPU can show it. tests/gpu has the real thing."""

from contextlib import closing, suppress

import pytest
import torch
from helpers import Net
from torch import nn

import fxquant as fq
from fxquant.graph.cuda_settings import without_tf32
from fxquant.graph.devices import own_device
from fxquant.running import cache as cache_module
from fxquant.running.cache import Cache, SpillList

BACKENDS = torch.backends
SWITCHES = [BACKENDS.cuda.matmul, BACKENDS.cudnn.conv, BACKENDS.cudnn.rnn, BACKENDS.mkldnn.matmul]


def test_a_cache_fills_its_memory_then_spills_and_uses_freed_room_again():
    def in_memory(stored):
        return [isinstance(*entry.storages.values(), cache_module._InMemory) for entry in stored._entries]

    items = [torch.randn(100) for _ in range(4)]
    with closing(Cache(1000)) as cache:
        stored = SpillList(cache, [(x.clone(),) for x in items])
        assert in_memory(stored) == [True, True, False, False]
        stored[0][0].zero_()
        stored = SpillList(cache, ((x, x[1:]) for (x,) in stored.drain()))
        assert in_memory(stored) == [True, True, False, False]
        for (whole, view), item in zip(stored, items, strict=True):
            assert torch.equal(whole, item) and view.data_ptr() == whole[1:].data_ptr()
    assert not cache._in_memory


def test_a_cache_spills_when_the_device_fills_up_behind_its_back(monkeypatch):
    def refuse(x, *_, copy=False):
        if copy:
            raise torch.OutOfMemoryError
        return x

    x = torch.randn(9)
    monkeypatch.setattr(torch.Tensor, "to", refuse)
    assert torch.equal(SpillList(Cache(), [x])[0], x)


@pytest.mark.parametrize(("name", "rank", "index"), [("cuda", 0, 0), ("cuda", 1, 1), ("cuda", 2, 0), ("cuda:1", 0, 1)])
def test_each_rank_gets_a_gpu_of_its_own(name, rank, index, monkeypatch):
    current = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    monkeypatch.setenv("LOCAL_RANK", str(rank))
    assert [own_device(name)] == current == [torch.device("cuda", index)]
    assert own_device("cpu") == torch.device("cpu")


@pytest.mark.parametrize(("name", "cause"), [("cuda", "finds 0 CUDA devices"), ("gpu", "is not a device")])
def test_a_missing_device_is_named(name, cause, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(fq.ConfigError, match=cause):
        own_device(name)


def tf32_settings():
    found = [switch.fp32_precision for switch in SWITCHES]
    for read in (torch.get_float32_matmul_precision, lambda: BACKENDS.cudnn.allow_tf32):
        with suppress(RuntimeError):
            found.append(read())
    return found


@pytest.mark.parametrize(
    "choose",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(BACKENDS.cuda.matmul, "allow_tf32", True),
        lambda: setattr(BACKENDS.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(BACKENDS.cudnn.conv, "fp32_precision", "ieee"),
    ],
)
def test_tf32_is_off_inside_and_as_the_user_chose_afterwards(choose):
    defaults = [switch.fp32_precision for switch in SWITCHES]
    try:
        choose()
        before = tf32_settings()
        with without_tf32():
            inside = tf32_settings()
        assert inside[:3] == ["ieee"] * 3 and len(inside) >= len(before)
        assert tf32_settings() == before
    finally:
        torch.set_float32_matmul_precision("highest")
        for switch, default in zip(SWITCHES, defaults, strict=True):
            switch.fp32_precision = default


@pytest.mark.parametrize(("kind", "function"), [(nn.GRU, "gru"), (nn.RNN, "rnn_tanh")])
def test_cudnn_runs_no_rnn_in_eval_mode_that_needs_a_backward_pass(kind, function, monkeypatch):
    usual, with_cudnn = getattr(torch, function), []

    def noting_cudnn(*args):
        results = usual(*args)
        if results[0].requires_grad:
            is_enabled = BACKENDS.cudnn.enabled
            results[0].register_hook(lambda _: with_cudnn.append(is_enabled))
        return results

    monkeypatch.setattr(torch._VF, function, noting_cudnn, raising=False)
    layers = {"first": nn.Linear(4, 8), "second": nn.Linear(8, 8), "rnn": kind(8, 8), "head": nn.Linear(8, 3)}
    model = Net(lambda self, x: self.head(self.rnn(self.second(self.first(x).relu()))[0]), **layers).eval()
    x = torch.randn(16, 3, 4)
    fq.distill(model, fq.quantize(model, x, x, min_snr_db=None), x, steps=2)
    assert with_cudnn and not any(with_cudnn) and BACKENDS.cudnn.enabled


def test_a_triton_that_cannot_compile_is_not_used(monkeypatch):
    pytest.importorskip("triton")
    from fxquant.formats import float8, gpu_kernels

    def refuse(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(torch, "ones", lambda *_, **__: None)
    monkeypatch.setattr(gpu_kernels, "fake_quantize", refuse)
    with pytest.warns(UserWarning, match="Triton cannot compile.*C compiler"):
        assert float8.kernels_for.__wrapped__("cuda") is None
