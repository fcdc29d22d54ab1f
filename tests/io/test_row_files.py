"""Tests of finding CSV, JSON Lines and record inputs."""

import pytest

from t2r.errors import T2RError
from t2r.io.atomic import write_atomically
from t2r.io.row_files import find_row_files


@pytest.mark.parametrize("pattern", ["day", "day/*"])
def test_find_row_files_returns_tables_without_sidecars(root, pattern):
    for name in ("b.csv.gz", "a.csv", "README.md", ".hidden.csv"):
        write_atomically(f"{root}/day/{name}", "")
    assert find_row_files(f"{root}/{pattern}") == [f"{root}/day/a.csv", f"{root}/day/b.csv.gz"]


@pytest.mark.parametrize(
    ("pattern", "expected"), [("day", "a.tfrecord"), ("day/*.json", "specs.json")]
)
def test_find_row_files_reads_json_only_if_pattern_selects_it(root, pattern, expected):
    for name in ("a.tfrecord", "specs.json"):
        write_atomically(f"{root}/day/{name}", "")
    assert find_row_files(f"{root}/{pattern}") == [f"{root}/day/{expected}"]


def test_find_row_files_accepts_directory_with_wildcard_in_name(root):
    write_atomically(f"{root}/day[1]/a.csv", "")
    assert find_row_files(f"{root}/day[1]") == [f"{root}/day[1]/a.csv"]


@pytest.mark.parametrize("other_name", ["b.json", "b.tfrecord", "older/b.csv"])
@pytest.mark.parametrize("pattern", ["day", "day/*"])
def test_find_row_files_rejects_tables_mixed_with_other_data(root, other_name, pattern):
    for name in ("a.csv", other_name):
        write_atomically(f"{root}/day/{name}", "")
    with pytest.raises(T2RError, match=f"both .*a.csv and .*{other_name.split('/')[0]}"):
        find_row_files(f"{root}/{pattern}")
