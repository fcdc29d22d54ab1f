"""Tests of the CSV reader."""

import csv
import gzip
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from t2r.errors import T2RError
from t2r.io import text_files
from t2r.io.csv import syntax as csv_syntax
from t2r.io.csv.reader import CsvFile
from tests.fixtures.shared_data import SHARED, needs_shared
from tests.io.csv.helpers import read_columns, read_stream, write_file

STANDARD_CSV = "Time (s),count,note,ok\n0.5,1200,grün,true\n-1.25,7,a b,false\n2,-3,x,true\n"
NAMES = ["Time (s)", "count", "note", "ok"]
EXPECTED = {
    "Time (s)": ("float64", [0.5, -1.25, 2.0]),
    "count": ("float64", [1200, 7, -3]),
    "note": ("object", ["grün".encode(), b"a b", b"x"]),
    "ok": ("bool", [True, False, True]),
}
SEMICOLON_CSV = STANDARD_CSV.replace(",", ";")
DIALECTS = {
    "standard": STANDARD_CSV,
    "semicolons": SEMICOLON_CSV,
    "decimal commas": SEMICOLON_CSV.replace(".", ","),
    "tabs and decimal commas": STANDARD_CSV.replace(",", "\t").replace(".", ","),
    "quoted decimal commas": STANDARD_CSV.replace("0.5", '"0,5"').replace("-1.25", '"-1,25"'),
    "byte-order mark": "\ufeff" + STANDARD_CSV,
    "Windows line endings": STANDARD_CSV.replace("\n", "\r\n"),
    "doubled carriage returns": STANDARD_CSV.replace("\n", "\r\r\n"),
    "NumPy's footer": STANDARD_CSV + "# End of the log\n",
    "Mac line endings": STANDARD_CSV.replace("\n", "\r"),
    "no final line ending": STANDARD_CSV.strip(),
    "title": "Log of the arm, day 1\n\n" + STANDARD_CSV,
    "padded title and notes": "Log,,,\nRate,100,,\n,,,\n" + STANDARD_CSV,
    "Excel's separator line": "sep=;\n" + SEMICOLON_CSV,
    "blank rows": STANDARD_CSV.replace("\n", "\n\n  \n,,,\n,\n"),
    "spaces": STANDARD_CSV.replace(",", " , "),
    "spaces before quotes": STANDARD_CSV.replace(",a b", ', "a b" '),
    "letter case": STANDARD_CSV.replace("Time (s),count", "TIME (S),Count").replace("true", "TRUE"),
    "a separator after each row": STANDARD_CSV.replace("\n", ",\n"),
    "a separator after each row but the header": STANDARD_CSV.replace("e\n", "e,\n"),
    "NumPy's header": "# " + STANDARD_CSV,
    "a comment as wide as the table": "# logger v2, 100 Hz, arm, meters\n" + STANDARD_CSV,
    "a last column without a name": STANDARD_CSV.replace("ok\n", "ok,\n").replace("e\n", "e,1\n"),
    "signs": STANDARD_CSV.replace("-", "\N{MINUS SIGN}").replace("7", "+7"),
}


def convert_to_lists(columns):
    return {name: (array.dtype.name, array.tolist()) for name, array in columns.items()}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_read_columns_is_independent_of_dialect(tmp_path, dialect):
    path = write_file(tmp_path, DIALECTS[dialect])
    assert convert_to_lists(read_columns(path, NAMES)) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_read_columns_decodes_specified_encoding(tmp_path, encoding):
    path = write_file(tmp_path, STANDARD_CSV.encode(encoding))
    assert convert_to_lists(read_columns(path, NAMES, encoding)) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_read_columns_rejects_unspecified_encoding(tmp_path, encoding):
    path = write_file(tmp_path, STANDARD_CSV.encode(encoding))
    with pytest.raises(T2RError, match="not UTF-8 text.*UTF-16 and Windows-1252"):
        read_columns(path, NAMES)


def test_read_columns_decompresses_by_suffix(tmp_path):
    path = write_file(tmp_path, gzip.compress(STANDARD_CSV.encode()), "log.csv.gz")
    assert convert_to_lists(read_columns(path, NAMES)) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (STANDARD_CSV.replace("-1.25", ""), r"line 3, column 'Time \(s\)': the cell is empty"),
        (
            "Title\n\n" + STANDARD_CSV.replace(",7", ",n/a"),
            "line 5, column 'count': 'n/a' is not a valid",
        ),
        (STANDARD_CSV.replace("-1.25", "NaN"), "line 3.*'NaN' is not a finite number"),
        (STANDARD_CSV.replace("-1.25", "1e999"), "line 3.*outside the range of float64"),
        (STANDARD_CSV.replace("1200", '"1,200"'), "line 2, column 'count'.*may group thousands"),
        (SEMICOLON_CSV.replace(".", ",").replace("1200", "1.200"), "line 2.*may group thousands"),
        (STANDARD_CSV.replace("1200", "0xFF"), "line 2, column 'count': '0xFF' is not a valid"),
        (STANDARD_CSV.replace("false", "maybe"), "line 3, column 'ok': 'maybe' is neither"),
        (STANDARD_CSV.replace(",a b", ""), "line 3: the header has 4 cells, and this row has 3"),
        (STANDARD_CSV.replace(",a b", ',"a b'), "line 3: a quote is not closed"),
        (STANDARD_CSV.replace("grün", '"two\nlines"').replace(",7", ","), "line 4, column 'count'"),
        (
            STANDARD_CSV.replace("count", "counts"),
            "header on line 1. has no column 'count'. Did you mean 'counts'",
        ),
        (STANDARD_CSV.replace("note", "count"), "'count' is ambiguous"),
        (STANDARD_CSV.split("\n", 1)[1], r"no header\) has no column 'Time"),
        (STANDARD_CSV.split("\n")[0], "no rows below its header"),
        ("\n", "is empty"),
    ],
)
def test_read_columns_reports_location_and_cause(tmp_path, content, message):
    with pytest.raises(T2RError, match=f"log.csv.*{message}"):
        read_columns(write_file(tmp_path, content), NAMES)


def test_resolver_prefers_exact_column_name(tmp_path):
    file = CsvFile(write_file(tmp_path, ",x,X, Joint angle \n0,1,2,3\n"))
    assert file.parser.columns == ["x", "X", "Joint angle"]
    actual = [file.resolver.find_key(name) for name in ("X", "joint_angle", "y")]
    assert actual == ["X", "Joint angle", None]


def test_read_columns_keeps_all_digits_of_integers(tmp_path):
    path = write_file(tmp_path, "Time stamp\n1700000000123456789\n")
    assert read_columns(path)["Time stamp"].tolist() == [1700000000123456789]


def test_unclosed_quote_invalidates_only_its_row(tmp_path):
    file = CsvFile(write_file(tmp_path, 'a,b\n1,"x\n2,5" long pipe\n3,"y"\n'))
    blocks = [file.parse_block(block, ["a", "b"]) for block in file.read_blocks()]
    assert [line for block in blocks for line in block.errors] == [2]
    cells = [cell for block in blocks for cell in block.cells["b"].to_pylist()]
    assert cells == ['5" long pipe', "y"]


@given(
    rows=st.lists(
        st.tuples(st.floats(-1e30, 1e30), st.text('ab ,;"\n\té', max_size=6).map(str.strip)),
        min_size=1,
        max_size=30,
    ),
    separator=st.sampled_from(",;\t"),
    line_ending=st.sampled_from(["\n", "\r\n"]),
    block_bytes=st.integers(200, 300),
)
def test_read_columns_inverts_csv_writer(
    tmp_path_factory, rows, separator, line_ending, block_bytes
):
    rows = [*rows, (0.0, "end")]  # The last row must not equal the sum of the others.
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=line_ending).writerows([("x", "s"), *rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "BLOCK_BYTES", block_bytes)
        patch.setattr(csv_syntax, "BLOCK_BYTES", block_bytes)
        columns = read_columns(write_file(tmp_path_factory.mktemp("csv"), text.getvalue()))
    assert list(zip(columns["x"], map(bytes.decode, columns["s"]), strict=True)) == rows


@needs_shared
def test_read_columns_matches_numpy_on_real_log():
    path = SHARED / "data/imu/sensor_data.csv"
    actual = np.stack(list(read_columns(path).values()), axis=1)
    np.testing.assert_array_equal(actual, np.loadtxt(path, delimiter=",", skiprows=1))


@pytest.mark.parametrize("max_lines", [1, 2, 1000])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x\n1\n\n\n3\n\n \n", {2: "1", 3: "", 4: "", 5: "3"}),
        ('x\n\n2\n""\n', {2: "", 3: "2", 4: ""}),
        ("x,\n1,\n,\n3,\n", {2: "1", 3: "", 4: "3"}),
        ("x\r\r\n1\r\r\n2\r\r\n", {2: "1", 3: "2"}),
    ],
)
def test_blank_line_between_rows_of_one_column_is_an_empty_cell(
    tmp_path, text, expected, max_lines
):
    assert read_stream(write_file(tmp_path, text), "x", max_lines) == (expected, {})


@pytest.mark.parametrize("max_lines", [1, 1000])
@pytest.mark.parametrize(
    "rows",
    [
        ['1,"open,0.5', "2,hold,0.6", '3,close",0.7'],
        ['1,"open,0.5', '2,close",0.6'],
        ['1,"open,0.5', "2,hold,", "", '3,close,0.7"'],
        ['a,"open,x', "b,hold,y", 'c,close",z'],
        ['r1,"open,x', 'r2,close",z'],
        ['"1,open,0.5', "2,hold,0.6", '3",close,0.7'],
    ],
)
def test_two_stray_quotes_do_not_merge_rows(tmp_path, rows, max_lines):
    path = write_file(tmp_path, "\n".join(["id,note,x", "0,start,0.4", *rows, "9,end,0.8"]))
    cells, errors = read_stream(path, "id", max_lines)
    assert errors == {3: "a quote is not closed at the end of its cell."}
    expected_ids = ["0", *(row.split(",")[0] for row in rows[1:] if row), "9"]
    assert list(cells.values()) == expected_ids
    with pytest.raises(T2RError, match="line 3: a quote is not closed"):
        read_columns(path)


@pytest.mark.parametrize(
    "note",
    ["open, slowly\nthen, close", "1, open\n2, lift\n3, close", "a\n\nb", "[[1,2\n3,4,5\n6,7]]x"],
)
def test_quoted_text_can_have_several_lines(tmp_path, note):
    columns = read_columns(write_file(tmp_path, f'id,note,x\n0,a,1\n1,"{note}",0.5\n2,b,7\n'))
    assert columns["note"].tolist() == [b"a", note.encode(), b"b"]


@given(
    lines=st.lists(st.text("ab", min_size=1, max_size=3), min_size=1, max_size=9),
    line_ending=st.sampled_from(["\n", "\r", "\r\n", "\r\r\n"]),
    block_bytes=st.integers(1, 7),
)
def test_line_ending_can_span_two_reads(tmp_path_factory, lines, line_ending, block_bytes):
    path = write_file(tmp_path_factory.mktemp("csv"), line_ending.join(lines))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "BLOCK_BYTES", block_bytes)
        text = b"".join(block.text for block in text_files.read_blocks(str(path)))
    assert text.decode() == "\n".join(lines) + "\n"
