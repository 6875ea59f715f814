import ctypes
import os
import signal
import stat
import struct
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import batches, quantized, small_resnet

import fxquant as fq
from fxquant import files
from fxquant.distillation.solving import LayerProblem
from fxquant.running import batches as data_module
from fxquant.running.cache import Cache, SpillList

ACCESS_LIST = "system.posix_acl_access"


def write(path, *side_files):
    with files.staged(path) as draft:
        for name in (draft.name, *side_files):
            draft.with_name(name).write_text("new")
    return path


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def readable_by(user):
    """An access list as Linux stores it."""
    entries = [(1, 6, -1), (2, 4, user), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


@pytest.mark.parametrize("kept", [0o600, 0o664])
def test_overwriting_keeps_the_mode_and_gives_it_to_new_data_files(kept, tmp_path):
    plain = tmp_path / "plain"
    plain.touch()
    path = write(tmp_path / "model")
    assert mode(path) == mode(plain)
    path.chmod(kept)
    assert mode(write(path, "model.data")) == mode(tmp_path / "model.data") == kept


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_a_new_file_has_its_folders_group_and_an_old_one_keeps_its_owner(tmp_path):
    os.chown(tmp_path, -1, 4321)
    tmp_path.chmod(0o2770)
    path = write(tmp_path / "model")
    assert path.stat().st_gid == 4321
    os.chown(path, 1234, 5678)
    assert (write(path).stat().st_uid, path.stat().st_gid) == (1234, 5678)


def test_access_lists_are_inherited_by_a_new_file_and_kept_by_an_old_one(tmp_path):
    old = write(tmp_path / "old")
    try:
        os.setxattr(tmp_path, "system.posix_acl_default", readable_by(1234))
    except OSError:
        pytest.skip("this file system has no access lists")
    assert ACCESS_LIST not in os.listxattr(write(old))
    new = write(tmp_path / "new")
    assert os.getxattr(new, ACCESS_LIST) == readable_by(1234)
    os.setxattr(new, ACCESS_LIST, readable_by(5678))
    assert os.getxattr(write(new), ACCESS_LIST) == readable_by(5678)


def test_on_windows_the_draft_inherits_from_its_folder_and_an_old_file_is_replaced_in_place(tmp_path, monkeypatch):
    modes, replaced, mkdir = [], [], Path.mkdir

    def replace_file(old, new, *_):
        replaced.append(old)
        return os.replace(new, old) or 1

    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(Path, "mkdir", lambda self, mode: modes.append(mode) or mkdir(self, mode))
    monkeypatch.setattr(ctypes, "windll", SimpleNamespace(kernel32=SimpleNamespace(ReplaceFileW=replace_file)), False)
    path = write(write(tmp_path / "model"))
    assert 0o700 not in modes and replaced == [str(path)] and list(tmp_path.iterdir()) == [path]


def open_below(folder):
    return [link for link in Path("/proc/self/fd").iterdir() if str(folder) in os.path.realpath(link)]


def test_cached_tensors_keep_their_views_and_are_copies():
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    stored = SpillList(Cache(), [(x, x[:, 1:], "text", x.bfloat16(), x.to_sparse())])
    whole, view, *rest = stored[0]
    view.zero_()
    assert whole.stride() == x.stride() and not whole[:, 1:].any() and torch.equal(whole[:, 0], x[:, 0])
    assert torch.equal(stored[0][0], x) and rest[0] == "text" and torch.equal(rest[1], rest[2].to_dense().bfloat16())


def test_spilled_items_come_back_and_their_space_is_used_again(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    items = [{"x": torch.randn(count)} for count in (0, 5, 100_000, 30_000)]
    with closing(Cache(0)) as cache:
        stored = SpillList(cache, items)
        for _ in range(6):
            stored = SpillList(cache, stored.drain())
        torch.testing.assert_close(list(stored), items, rtol=0, atol=0)
        (file,) = open_below(tmp_path)
        assert 520_000 < file.stat().st_size < 1_000_000


@pytest.mark.parametrize("failure", [KeyboardInterrupt, fq.DataError])
def test_spilled_data_goes_away_on_failure(failure, tmp_path, monkeypatch):
    def fail(*_):
        assert len(open_below(tmp_path)) == 2
        raise failure

    model = small_resnet()
    student = quantized(model)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(data_module, "Cache", lambda: Cache(0))
    monkeypatch.setattr(LayerProblem, "solve", fail)
    with pytest.raises(failure) as kept:
        fq.distill(model, student, batches(), memory=0)
    assert kept.traceback and not open_below(tmp_path)


def test_spilled_data_goes_away_with_a_killed_process(tmp_path):
    script = """
import os, signal, torch
from fxquant.running.cache import Cache, SpillList
stored = SpillList(Cache(0), [torch.ones(9)])
print(stored[0].sum().item(), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | {"TMPDIR": tmp_path}, capture_output=True)
    assert (done.returncode, done.stdout) == (-signal.SIGKILL, b"9.0\n")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
