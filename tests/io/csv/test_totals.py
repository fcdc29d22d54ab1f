"""Tests of the recognition of totals rows, both in a loaded table and in a stream of blocks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from t2r.errors import T2RError
from t2r.io import text_files
from t2r.io.csv import reader
from tests.io.csv.helpers import read_columns, read_stream, write_file

NUMERIC_ROWS = "time,x,y\n0.0,1.5,10\n0.1,2.25,20\n0.2,3.5,35\n0.3,0.75,15\n"
NAMED_ROWS = "id,x,y\na,1.5,10\nb,2.25,20\nc,3.5,35\nd,0.75,15\n"
X_VALUES = [1.5, 2.25, 3.5, 0.75]


def read_x_values(path):
    """Returns the column x, after checking that both ways to read a file agree."""
    values = read_columns(path, ["x"])["x"].tolist()
    for max_lines in (1, 1000):
        cells, errors = read_stream(path, "x", max_lines)
        assert (list(map(float, cells.values())), errors) == (values, {})
    return values


@pytest.mark.parametrize("rows", [NUMERIC_ROWS, NAMED_ROWS])
@pytest.mark.parametrize(
    "footer",
    [
        "Total,8,80",
        "\n,,\nTOTAL:,8.00,80\n,,\n",
        '"Sum",8,',
        ",8,80",
        "Average,2,20",
        "Total,8,80\nMean,2,20\nMax,3.5,35",
        "Grand Total,=SUM(B2:B5),=SUM(C2:C5)",
    ],
)
def test_identifiable_totals_are_skipped(tmp_path, rows, footer):
    assert read_x_values(write_file(tmp_path, rows + footer)) == X_VALUES


@pytest.mark.parametrize(("rows", "label"), [(NUMERIC_ROWS, "0 Total"), (NAMED_ROWS, "Subtotal")])
def test_subtotal_between_rows_is_skipped(tmp_path, rows, label):
    path = write_file(tmp_path, rows.replace("20\n", f"20\n{label},3.75,30\n"))
    assert read_x_values(path) == X_VALUES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (NUMERIC_ROWS + "0.6,8,80", "equals the sums"),
        (NAMED_ROWS + "e,8,80", "equals the sums"),
        ("x\n1\n2\n3\n4\n10", "equals the sums"),
        (NAMED_ROWS + "Total,9,70", "labeled 'Total', but does not equal the sums"),
    ],
)
def test_ambiguous_last_row_is_an_error_with_its_line(tmp_path, text, message):
    path = write_file(tmp_path, text)
    with pytest.raises(T2RError, match=f"line 6: the row .*{message}"):
        read_columns(path)
    cells, errors = read_stream(path, "x")
    assert (list(cells), list(errors)) == ([2, 3, 4, 5], [6])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x,y\n1,2\n2,4\n3,6\n", [1, 2, 3]),
        ("x\n0\n1\n2\n3\n", [0, 1, 2, 3]),
        ("x\n1\n-1\n1\n-1\n0\n", [1, -1, 1, -1, 0]),
        ("x,y\n5,5\n5,5\n", [5, 5]),
        ("x,note\n1,a\n2,b\n3,\n", [1, 2, 3]),
        ("x,note\n1,\n191421,a\n191422,\n", [1, 191421, 191422]),
        (NAMED_ROWS + "Max,7,1", [*X_VALUES, 7]),
        ("op,x\ntotal,1\nsum,5\ntotal,9\n", [1, 5, 9]),
    ],
)
def test_data_that_resembles_totals_is_kept(tmp_path, text, expected):
    assert read_x_values(write_file(tmp_path, text)) == expected


@pytest.mark.parametrize("label", ["Total", "last"])
def test_sums_include_all_blocks_of_a_long_file(tmp_path, monkeypatch, label):
    monkeypatch.setattr(text_files, "BLOCK_BYTES", 500)
    monkeypatch.setattr(reader, "_MIN_TAIL_BYTES", 300)
    values = np.random.default_rng(0).normal(size=(400, 3))
    rows = [*(("row", *row) for row in values), (label, *values.sum(0))]
    path = write_file(
        tmp_path,
        "id,x,y,z\n" + "".join(f"{name},{x:.4f},{y:.4f},{z:.4f}\n" for name, x, y, z in rows),
    )
    cells, errors = read_stream(path, "x", 7)
    assert (list(cells), list(errors)) == (list(range(2, 402)), [402] if label == "last" else [])
    if label == "Total":
        np.testing.assert_allclose(read_columns(path)["x"], values[:, 0], atol=1e-4)
    else:
        with pytest.raises(T2RError, match="line 402"):
            read_columns(path)


@given(seed=st.integers(0, 10**6), row_count=st.integers(5, 60), column_count=st.integers(3, 6))
def test_random_rows_are_kept_and_their_sums_are_not(
    tmp_path_factory, seed, row_count, column_count
):
    path = tmp_path_factory.mktemp("csv") / "log.csv"
    values = np.random.default_rng(seed).normal(size=(row_count, column_count))
    np.savetxt(path, values, "%.5f", ",")
    assert len(read_columns(path)["column_0"]) == row_count
    np.savetxt(path, np.vstack([values, values.sum(0)]), "%.5f", ",")
    with pytest.raises(T2RError, match=f"line {row_count + 1}: the row equals the sums"):
        read_columns(path)
