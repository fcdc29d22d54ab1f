"""Tests of file pattern expansion."""

import os
import random

import pytest
import tensorflow as tf

from t2r.errors import T2RError
from t2r.io import filesystem
from t2r.io.file_patterns import expand_glob, find_files, split_patterns
from t2r.io.row_files import find_row_files


def create_files(root, names):
    paths = [f"{root}/{name}" for name in names.split()]
    for path in paths:
        filesystem.make_directories(os.path.dirname(path))
        filesystem.open_file(path, "wb").close()
    return paths


@pytest.mark.parametrize(
    ("pattern", "expected_names"),
    [
        ("*", "a a-b x[1]"),
        ("*/", "a/ a-b/ x[1]/"),
        ("a*/?", "a-b/1 a/1 a/2"),
        ("a/1*", "a/1 a/10"),
        ("a/[^1]", "a/2"),
        ("a/.*", "a/.3"),
        ("x[1]/*", "x[1]/5"),
        (r"x\[1\]*/5", "x[1]/5"),
        ("*/missing", ""),
    ],
)
def test_expand_glob_matches_like_shell(root, pattern, expected_names):
    create_files(root, "a/1 a/10 a/2 a/.3 a-b/1 .hidden/4 x[1]/5")
    expected = [f"{root}/{name}" for name in expected_names.split()]
    assert expand_glob(f"{root}/{pattern}") == expected


def test_expand_glob_keeps_relative_paths(tmp_path, monkeypatch):
    create_files(tmp_path, "a1 a2")
    monkeypatch.chdir(tmp_path)
    assert expand_glob("a*") == ["a1", "a2"]


def test_expand_glob_matches_tensorflow_order(tmp_path):
    rng = random.Random(0)

    def draw_name(alphabet):
        return "".join(rng.choices(alphabet, k=rng.randint(1, 3)))

    create_files(tmp_path, " ".join(f"{draw_name('aB1-')}/{draw_name('aB1-')}" for _ in range(80)))
    tokens = ["a", "B", "*", "*", "?", "[a1]", "[!a]", "[^B]"]
    for _ in range(100):
        pattern = f"{tmp_path}/{draw_name(tokens)}*/{draw_name(tokens)}"
        assert expand_glob(pattern) == sorted(tf.io.gfile.glob(pattern)), pattern


@pytest.mark.parametrize("pattern", ["", "data", "data/*", "data/part@2"])
def test_find_files_omits_sidecar_files(root, pattern):
    expected = create_files(root, "data/part-00000-of-00002 data/part-00001-of-00002")
    create_files(root, "data/README data/specs.json data/.lock data/part-00000-of-00002.idx")
    assert find_files(f"{root}/{pattern}") == expected


def test_find_files_skips_hidden_directories_in_glob(root):
    expected, _ = create_files(root, "data/train/a .unfinished-data/train/a")
    assert find_files(f"{root}/*/train/*") == [expected]


def test_find_files_keeps_pattern_order_without_duplicates(root):
    first, second = create_files(root, "a b")
    assert find_files(f"{second}, {root}/*") == [second, first]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("", "no record files. Name one of its subdirectories: .*train, .*validation"),
        ("trian", "No file matches .*trian.*Did you mean 'train'"),
        ("train/a@2", "1 of its 2 shards: .*a-00001-of-00002' is missing"),
        ("\0", "UTF-8"),
    ],
)
def test_find_files_rejects_invalid_pattern(root, pattern, message):
    create_files(root, "train/a-00000-of-00002 validation/a")
    with pytest.raises(T2RError, match=message):
        find_files(f"{root}/{pattern}")


def test_split_patterns_keeps_existing_path_with_comma(root):
    paths = create_files(root, "a,b")
    assert split_patterns(paths[0]) == paths


def test_split_patterns_rejects_empty_input():
    with pytest.raises(T2RError, match="at least one file pattern"):
        split_patterns(" , ")


@pytest.mark.parametrize("find_paths", [find_files, find_row_files])
@pytest.mark.parametrize("pattern", ["d", "*", "d/*", "*/x-*.gz", "d/x-0000[01]-*"])
def test_missing_shard_that_the_pattern_matches_is_named(root, find_paths, pattern):
    create_files(root, "d/x-00000-of-00003.gz d/x-00002-of-00003.gz d/y-00001-of-00001.gz")
    with pytest.raises(T2RError, match="d/x-00001-of-00003.gz' is missing"):
        find_paths(f"{root}/{pattern}")


@pytest.mark.parametrize("pattern", ["x-00000-of-00003", "x-00000-*", "x-0000[^12]-of-*"])
def test_narrow_pattern_selects_some_shards(root, pattern):
    paths = create_files(root, "x-00000-of-00003 x-00002-of-00003")
    assert find_files(f"{root}/{pattern}") == paths[:1]


def test_shards_may_count_from_one(root):
    paths = create_files(root, "x-00001-of-00002 x-00002-of-00002")
    assert find_files(root) == paths


def test_missing_shard_of_a_table_is_named(root):
    create_files(root, "x-00000-of-00002.csv")
    with pytest.raises(T2RError, match="x-00001-of-00002.csv' is missing"):
        find_row_files(root)
