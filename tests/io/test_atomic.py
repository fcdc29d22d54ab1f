"""Tests of atomic writes."""

import os

import pytest

from t2r.io import atomic, filesystem


def test_write_atomically_replaces_file(root):
    atomic.write_atomically(f"{root}/a", "old")
    atomic.write_atomically(f"{root}/a", b"new")
    assert filesystem.read_bytes(f"{root}/a") == b"new"
    assert filesystem.list_directory(root) == ["a"]


def test_stage_path_keeps_old_file_after_error(root):
    def write_then_interrupt():
        with atomic.stage_path(f"{root}/a") as temporary_path:
            atomic.write_atomically(temporary_path, "new")
            raise KeyboardInterrupt

    atomic.write_atomically(f"{root}/a", "old")
    with pytest.raises(KeyboardInterrupt):
        write_then_interrupt()
    assert filesystem.read_bytes(f"{root}/a") == b"old"
    assert filesystem.list_directory(root) == ["a"]


@pytest.mark.parametrize("destination_exists", [False, True])
def test_stage_path_publishes_directory_at_exit(root, destination_exists):
    if destination_exists:
        filesystem.make_directories(f"{root}/data")
    with atomic.stage_path(f"{root}/data/") as temporary_path:
        atomic.write_atomically(f"{temporary_path}/train/a", "content")
        assert not filesystem.exists(f"{root}/data/train")
    assert filesystem.read_bytes(f"{root}/data/train/a") == b"content"
    assert filesystem.list_directory(root) == ["data"]


def test_commit_path_does_not_replace_nonempty_directory(root):
    atomic.write_atomically(f"{root}/old/a", "old")
    atomic.write_atomically(f"{root}/new/a", "new")
    with pytest.raises(OSError, match="not empty"):
        atomic.commit_path(f"{root}/new", f"{root}/old")
    assert filesystem.read_bytes(f"{root}/old/a") == b"old"


@pytest.mark.parametrize("source_name", ["source", "source/a"])
def test_commit_path_flushes_files_before_rename(tmp_path, monkeypatch, source_name):
    atomic.write_atomically(tmp_path / "source/a", "")
    flushed_paths = []
    monkeypatch.setattr(os, "fsync", lambda file: flushed_paths.append(file.name))
    atomic.commit_path(tmp_path / source_name, tmp_path / "destination")
    assert flushed_paths == [str(tmp_path / "source/a")]


def test_temporary_path_is_hidden_and_keeps_suffix(root):
    temporary_path = atomic.create_temporary_path(f"{root}/a.jsonl.gz")
    assert temporary_path.startswith(f"{root}/.")
    assert temporary_path.endswith(".jsonl.gz")


def test_remove_temporary_paths_keeps_other_files(root):
    for path in (f"{root}/.lock", f"{root}/a", atomic.create_temporary_path(f"{root}/b") + "/c"):
        atomic.write_atomically(path, "")
    atomic.remove_temporary_paths(root)
    assert filesystem.list_directory(root) == [".lock", "a"]
