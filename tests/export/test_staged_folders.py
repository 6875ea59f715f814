"""A folder appears whole or not at all, and no file of the user's is lost."""

import json
import sys
from pathlib import Path

import pytest

from fxquant.errors import ExportError
from fxquant.export.folders import MANIFEST, require_writable_folder, staged_folder


def write(folder, files):
    with staged_folder(folder) as draft:
        put(draft, files)


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def content(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != MANIFEST)
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def test_a_failure_leaves_nothing_and_changes_nothing(tmp_path):
    write(tmp_path / "old", {"a": "1"})
    for name in ("old", "new/deeper"):
        require_writable_folder(tmp_path / name)
        with pytest.raises(KeyboardInterrupt), staged_folder(tmp_path / name) as draft:
            put(draft, {"a": "2"})
            raise KeyboardInterrupt
    assert [path.name for path in tmp_path.iterdir()] == ["old"] and content(tmp_path) == {"old/a": "1"}


def test_the_old_folder_returns_if_the_new_one_cannot_move(tmp_path, monkeypatch):
    write(tmp_path / "out", {"a": "1"})
    rename = Path.rename

    def failing(self, target):
        if self.name == "new":
            raise OSError(5, "Input/output error")
        return rename(self, target)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(ExportError, match="Input/output error"):
        write(tmp_path / "out", {"a": "2"})
    assert content(tmp_path) == {"out/a": "1"}


@pytest.mark.skipif(sys.platform == "win32", reason="links and modes")
def test_a_new_export_replaces_its_own_files_and_keeps_the_users(tmp_path):
    out = tmp_path / "models/out"
    write(out, {"a": "1", "onnx/old": "1"})
    users = {"README.md": "mine", ".git/HEAD": "mine", "onnx/other": "mine"}
    put(out, users)
    (out / "link").symlink_to(tmp_path / "nowhere")
    out.chmod(0o750)
    (out / "a").chmod(0o600)
    write(out, {"a": "2", "onnx/new": "2"})
    assert content(out) == users | {"a": "2", "onnx/new": "2"} and (out / "link").is_symlink()
    assert [path.stat().st_mode & 0o777 for path in (out, out / "a")] == [0o750, 0o600]
    write(out, {"a": "3"})
    assert content(tmp_path / "models") == {f"out/{name}": text for name, text in (users | {"a": "3"}).items()}


@pytest.mark.parametrize(
    ("is_ours", "users", "message"),
    [
        (False, {"b": "mine"}, "did not write it"),
        (False, {MANIFEST: "[]", "b": "mine"}, "is damaged"),
        (True, {"a": "edited"}, "`a` in it has been edited"),
        (True, {"b": "mine"}, "did not write .*b`"),
        (True, {"b/c": "mine"}, "did not write .*b`"),
    ],
)
def test_no_file_of_the_users_is_replaced(is_ours, users, message, tmp_path):
    if is_ours:
        write(tmp_path / "out", {"a": "1"})
    put(tmp_path / "out", users)
    before = content(tmp_path)
    with pytest.raises(ExportError, match=message):
        write(tmp_path / "out", {"a": "2", "b": "2"})
    assert content(tmp_path) == before


def test_a_manifest_cannot_name_files_outside_its_folder(tmp_path):
    write(tmp_path / "out", {"a": "1"})
    put(tmp_path, {"a": "1"})
    digest = json.loads((tmp_path / "out" / MANIFEST).read_text())["sha256"]["a"]
    put(tmp_path / "out", {MANIFEST: json.dumps({"sha256": {"../a": digest, "a": digest}})})
    write(tmp_path / "out", {"b": "2"})
    assert content(tmp_path) == {"a": "1", "out/b": "2"}


def test_an_empty_folder_serves_but_not_a_file_or_the_current_folder(tmp_path, monkeypatch):
    for name in ("empty", "here"):
        (tmp_path / name).mkdir()
    write(tmp_path / "empty", {"a": "1"})
    with pytest.raises(ExportError, match="it is a file"):
        write(tmp_path / "empty/a", {})
    monkeypatch.chdir(tmp_path / "here")
    with pytest.raises(ExportError, match="current folder"):
        write(".", {})
    assert content(tmp_path) == {"empty/a": "1"}
