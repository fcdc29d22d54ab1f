"""Tests of the file system API."""

import importlib
import subprocess
import sys

import pytest

from t2r.errors import T2RError
from t2r.io import filesystem
from t2r.io.atomic import write_atomically


@pytest.mark.parametrize(
    ("path", "scheme", "is_local"),
    [
        ("a/b", "", True),
        ("/a/b://c", "", True),
        ("file:///a", "file", True),
        ("memory://a", "memory", False),
    ],
)
def test_get_scheme_distinguishes_urls_from_paths(path, scheme, is_local):
    assert (filesystem.get_scheme(path), filesystem.is_local(path)) == (scheme, is_local)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("a", (True, False, True)), ("a/b", (True, True, False)), ("c", (False, False, False))],
)
def test_predicates_report_path_type(root, name, expected):
    write_atomically(f"{root}/a/b", "")
    predicates = (filesystem.exists, filesystem.is_file, filesystem.is_directory)
    assert tuple(predicate(f"{root}/{name}") for predicate in predicates) == expected


def test_get_file_size_counts_bytes(root):
    write_atomically(f"{root}/a", "né")
    assert filesystem.get_file_size(f"{root}/a") == 3


def test_list_directory_returns_sorted_names(root):
    for name in ("b", ".hidden", "a/nested", "B"):
        write_atomically(f"{root}/{name}", "")
    assert filesystem.list_directory(f"{root}/") == [".hidden", "B", "a", "b"]


def test_list_directory_is_empty_for_missing_directory(root):
    assert filesystem.list_directory(f"{root}/missing") == []


def test_open_file_is_seekable(root):
    write_atomically(f"{root}/a.gz", b"0123")
    with filesystem.open_file(f"{root}/a.gz") as file:
        file.seek(2)
        assert file.read() == b"23"


def test_remove_path_does_not_expand_wildcards(root):
    for name in ("a[1]/b", "a1/b"):
        write_atomically(f"{root}/{name}", "")
    filesystem.remove_path(f"{root}/a[1]")
    assert filesystem.list_directory(root) == ["a1"]


def test_local_path_expands_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a::b").write_bytes(b"content")
    assert filesystem.read_bytes("~/a::b") == b"content"


def test_unknown_scheme_is_rejected():
    with pytest.raises(T2RError, match="nonesuch://a.*nonesuch"):
        filesystem.exists("nonesuch://a")


def test_scheme_with_missing_package_names_package(monkeypatch):
    implementations = importlib.import_module("fsspec.registry").known_implementations
    entry = {"class": "fakefs.FileSystem", "err": "Install fakefs"}
    monkeypatch.setitem(implementations, "fake", entry)
    with pytest.raises(T2RError, match="Install fakefs"):
        filesystem.exists("fake://a")


@pytest.mark.parametrize("relative_path", ["/etc/a", "../a", "a/../../b", "a\\..\\b"])
def test_join_contained_path_rejects_path_outside_directory(relative_path):
    with pytest.raises(T2RError, match="outside"):
        filesystem.join_contained_path("data", relative_path)


def test_io_does_not_import_tensorflow():
    code = (
        "import sys, t2r.io.atomic, t2r.io.file_patterns, t2r.io.csv.reader\n"
        "assert 'tensorflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
