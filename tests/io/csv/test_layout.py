"""Tests of files without a header, of the column limit, and of the reuse of layouts."""

import subprocess
import sys

import numpy as np
import pytest

from t2r.errors import T2RError
from t2r.io.csv import MAX_COLUMNS
from t2r.io.csv.layout import detect_layout
from t2r.io.csv.layout_cache import LayoutCache
from tests.io.csv.helpers import read_columns, write_file

VALUES = np.array([[0.5, -1, 20], [1.5, 2, -300], [-2.25, 7, 4]])
NUMBERED_NAMES = ["column_0", "column_1", "column_2"]


@pytest.mark.parametrize("delimiter", [" ", ",", ", ", "\t", ";"])
@pytest.mark.parametrize(
    "options", [{}, {"fmt": "%10.3f"}, {"fmt": "%g"}, {"header": "Arm log", "footer": "End"}]
)
def test_savetxt_without_names_has_numbered_columns(tmp_path, delimiter, options):
    np.savetxt(tmp_path / "log.csv", VALUES, delimiter=delimiter, **options)
    np.testing.assert_equal(
        read_columns(tmp_path / "log.csv"), dict(zip(NUMBERED_NAMES, VALUES.T, strict=True))
    )


@pytest.mark.parametrize(
    "options",
    [
        {"header": "a b c"},
        {"header": "a, b, c"},
        {"header": "Rate: 10 Hz\na b c"},
        {"header": "a b c", "comments": ""},
        {"header": "Rate: 10 Hz\na,b,c", "delimiter": ","},
    ],
)
def test_savetxt_header_names_the_columns(tmp_path, options):
    np.savetxt(tmp_path / "log.csv", VALUES, **options)
    np.testing.assert_equal(
        read_columns(tmp_path / "log.csv"), dict(zip("abc", VALUES.T, strict=True))
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0.5\n1.5\n", {"column_0": [0.5, 1.5]}),
        ("a/0.jpg,0\na/1.jpg,1\n", {"column_0": [b"a/0.jpg", b"a/1.jpg"], "column_1": [0, 1]}),
        ('"[1, 2]"\n"[3, 4]"\n', {"column_0": [[1, 2], [3, 4]]}),
        (
            "a,b,0.5\nc,d,1\n",
            {"column_0": [b"a", b"c"], "column_1": [b"b", b"d"], "column_2": [0.5, 1]},
        ),
        ("1,5;2\n3,5;4\n", {"column_0": [1.5, 3.5], "column_1": [2, 4]}),
        ("0,1\n0.5,2.0\n", {"0": [0.5], "1": [2]}),
        (",0\n0,5\n", {"0": [5]}),
    ],
)
def test_first_row_is_data_unless_it_has_names(tmp_path, text, expected):
    columns = read_columns(write_file(tmp_path, text))
    assert {name: values.tolist() for name, values in columns.items()} == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,1\n2,3\n4,9\n", "line 1: .*either the header or data"),
        ("time,400,410\n0,5,6\n1,7,8\n", "line 1: .*either the header or data"),
        ("x\n0,5\n1,5\n", "line 1: the header has 1 cells, and line 2 has 2"),
        ("1.5,2\n3,4,5\n6,7,8\n", "line 1: most rows have 3 cells, and this row has 2"),
        ("1.5,2,\n3,4,5\n6,7,8\n", "line 1, column 'column_2': the cell is empty"),
        ('1.5,"2\n3,4\n6,7\n', "line 1: a quote is not closed"),
        ("1 2 3\n4 5\n", "line 2: most rows have 3 cells"),
        ("1 2\n4 5 6\n7 8 9\n", "line 2: most rows have 2 cells"),
    ],
)
def test_first_row_is_never_skipped_silently(tmp_path, text, message):
    with pytest.raises(T2RError, match=message):
        read_columns(write_file(tmp_path, text))


def test_cached_layout_equals_detected_layout():
    texts = [
        b"a;b\n1;2\n3;4\n",
        b"a;b\n1.5;2\n3;4\n",
        b"a;b\n1,5;2\n3;4\n",
        b"a,b\n1,2\n3,4\n",
        b'a,b\n"1,5",2\n3,4\n',
        b"a,b\n1,2,\n3,4,\n",
        b"Monday\na,b\n1,2\n",
        b"Tuesday\nb,a\n1,2\n",
        b"1.5,2\n3,4\n",
        b"1.5,2,3\n3,4,5\n",
        b"1.5 2\n3 4\n",
        b"# a b\n1.5 2\n3 4\n",
    ]
    cache = LayoutCache()
    for text in texts * 2:
        assert cache.get_layout("log.csv", text) == detect_layout("log.csv", text), text


def test_long_lists_do_not_count_as_columns(tmp_path):
    cell = str([1] * 2 * MAX_COLUMNS)
    for text in (f'a,b\n1,"{cell}"\n', f"a;b\n1;{cell}\n"):
        assert read_columns(write_file(tmp_path, text))["b"].shape == (1, 2 * MAX_COLUMNS)


_LIMITED_SCRIPT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
from t2r.errors import T2RError
from t2r.io.csv.reader import CsvFile
from t2r.io.csv.table import CsvTable
try:
    file = CsvFile(sys.argv[1])
    table = CsvTable(file)
    [block] = file.read_blocks()
    cells = file.parse_block(block, file.resolver.find_indexed_keys("x")).cells
    print(len(cells), sum(table.get_column(name).sum() for name in cells))
except T2RError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("width", "separator", "expected"),
    [
        (MAX_COLUMNS, ",", f"{MAX_COLUMNS} {3.0 * MAX_COLUMNS}"),
        (100_000, ",", "has 100,000 columns, but the limit is 20,000."),
        (100_000, " ", "has 100,000 columns, but the limit is 20,000."),
        (2_000_000, ";", "has 2,000,000 columns, but the limit is 20,000."),
    ],
)
def test_wide_file_stays_within_memory_and_cpu_limits(tmp_path, width, separator, expected):
    header = separator.join(f"x{index}" for index in range(width))
    path = write_file(tmp_path, f"{header}\n" + f"{separator.join('1' * width)}\n" * 3)
    command = [sys.executable, "-c", _LIMITED_SCRIPT, path]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert process.stdout.strip().endswith(expected)
