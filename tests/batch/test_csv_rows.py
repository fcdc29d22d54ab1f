"""Tests of CSV input to row jobs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from t2r.errors import T2RError
from t2r.schema.spec import ArraySpec
from tests.batch.fakes import (
    CSV_WITH_BAD_ROWS,
    VECTOR_SPECS,
    create_identity_model,
    create_sum_model,
    run_model,
    write_file,
)


@pytest.mark.parametrize("batch_size", [None, 1, 2])
def test_csv_job_skips_bad_rows_and_keeps_order(batch_size):
    path = write_file("in.csv", CSV_WITH_BAD_ROWS)
    rows, errors = run_model(create_sum_model(), path, passthrough=["id"], batch_size=batch_size)
    assert rows == [{"id": "007", "y": 6}, {"id": "c", "y": 15}, {"id": "f", "y": 0.5}]
    assert errors == {
        3: "column 'x1': the cell is empty.",
        6: "the header has 4 cells, and this row has 3.",
        7: "column 'x1': 'n/a' is not a valid number.",
    }


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("x[2],x[0],x[1]\n3,1,2\n", None),
        ("X 1;X 2;X 3\n1,0;2,0;3,0\n", None),
        ('x\n"[1, 2, 3]"\n', None),
        ("c,B (m),a\n3,2,1\n", {"x": ["a", "b (m)", "c"]}),
    ],
)
def test_csv_vector_reads_indexed_list_or_explicit_columns(text, columns):
    model = create_identity_model(VECTOR_SPECS)
    assert run_model(model, write_file("in.csv", text), columns=columns) == ([{"x": [1, 2, 3]}], {})


def test_csv_columns_convert_to_declared_shapes_and_dtypes():
    specs = {
        "m": ArraySpec((2, 2), "float16"),
        "gain": ArraySpec((1,), "float64", name="robot/gain"),
        "on": ArraySpec((), "bool"),
        "v": ArraySpec((None,), "uint8"),
        "w": ArraySpec((), is_optional=True),
    }
    lines = [
        "m0,m1,m2,m3,robot.gain,on,v0,v1,w",
        "1,2,3,4,0.1,TRUE,1,2,",
        "1,2,3,4,1e300,0,5,,2",
        "1,2,3,4,0,0,,5,",
    ]
    rows, errors = run_model(create_identity_model(specs), write_file("in.csv", "\n".join(lines)))
    assert rows == [
        {"m": [[1, 2], [3, 4]], "gain": [0.1], "on": True, "v": [1, 2], "w": None},
        {"m": [[1, 2], [3, 4]], "gain": [1e300], "on": False, "v": [5], "w": 2},
    ]
    assert errors == {4: "column 'v0': the cell is empty."}


@pytest.mark.parametrize("batch_size", [None, 1])
def test_csv_cell_is_independent_of_other_rows(batch_size):
    model = create_identity_model({"s": ArraySpec((), "string"), "n": ArraySpec((), "int32")})
    path = write_file("in.csv", 's,n\n"hi\n",1\na b,1.0\nc,0xFFFFFFFF\n')
    rows, errors = run_model(model, path, batch_size=batch_size)
    assert rows == [{"s": "hi\n", "n": 1}, {"s": "a b", "n": 1}]
    assert list(errors) == [5]


@settings(max_examples=25)
@given(
    cells=st.lists(
        st.floats(width=32, allow_nan=False, allow_infinity=False)
        | st.sampled_from(["", "x", "1,2", '"1', "inf"]),
        max_size=40,
    ),
    note=st.text(st.characters(codec="utf-8", exclude_characters="\r"), max_size=5).map(str.strip),
    batch_size=st.integers(1, 9),
)
def test_csv_row_round_trips_exactly_or_is_reported(cells, note, batch_size):
    quoted_note = '"-' + note.replace('"', "'") + '"'
    lines = ["note,v", *["plain,0"] * 50, *(f"{quoted_note},{cell}" for cell in cells)]
    model = create_identity_model({"v": ArraySpec(())})
    path = write_file("in.csv", "\n".join(lines))
    rows, errors = run_model(model, path, passthrough=["note"], batch_size=batch_size)
    valid_cells = [cell for cell in cells if isinstance(cell, float)]
    assert [np.float32(row["v"]) for row in rows[50:]] == valid_cells
    assert all(row["note"] == quoted_note[1:-1] for row in rows[50:])
    lines_per_row = 1 + note.count("\n")
    invalid_indices = [index for index, cell in enumerate(cells) if isinstance(cell, str)]
    assert {52 + lines_per_row * index for index in invalid_indices} <= errors.keys()


@pytest.mark.parametrize("batch_size", [None, 1])
def test_csv_empty_cell_of_only_column_keeps_its_position(batch_size):
    path = write_file("in.csv", "v\n1\n\n3\n\n")
    model = create_identity_model({"v": ArraySpec(())})
    expected = [{"v": 1}, {"v": 3}], {3: "column 'v': the cell is empty."}
    assert run_model(model, path, batch_size=batch_size) == expected
    model = create_identity_model({"v": ArraySpec((), is_optional=True)})
    assert run_model(model, path, batch_size=batch_size) == ([{"v": 1}, {"v": None}, {"v": 3}], {})


@pytest.mark.parametrize(("label", "error_lines"), [("Total", []), ("", []), ("d", [5])])
def test_csv_totals_row_has_no_output(label, error_lines):
    path = write_file("in.csv", f"id,x0,x1,x2\na,1,2,3\nb,4,5,6\nc,7,8,9\n{label},12,15,18\n")
    rows, errors = run_model(create_sum_model(), path)
    assert (rows, list(errors)) == ([{"y": 6}, {"y": 15}, {"y": 24}], error_lines)


def test_csv_rows_between_stray_quotes_have_outputs():
    path = write_file("in.csv", 'id,x0,x1,x2\n"a,1,2,3\nb,4,5,6\nc",7,8,9\n')
    rows, errors = run_model(create_sum_model(), path)
    assert (rows, list(errors)) == ([{"y": 15}, {"y": 24}], [2])


def test_csv_vector_reads_printed_lists():
    path = write_file("in.csv", 'x\n[1. 2. 3.]\n"(1, 2, 4)"\n[1 two 3]\n"array([1., 2., 5.])"\n')
    expected = [{"y": 6}, {"y": 7}, {"y": 8}], {4: "column 'x': 'two' is not a valid number."}
    assert run_model(create_sum_model(), path) == expected


def test_csv_without_header_has_numbered_columns():
    path = write_file("in.csv", "1.5 2 3 9\n4 5 6 9\n")
    columns = {"x": ["column_0", "column_1", "column_2"]}
    assert run_model(create_sum_model(), path, columns=columns) == ([{"y": 6.5}, {"y": 15}], {})


def test_csv_with_too_many_columns_fails_the_job():
    path = write_file("in.csv", ",".join(f"x{index}" for index in range(100_000)))
    with pytest.raises(T2RError, match="in.csv has 100,000 columns, but the limit is 20,000"):
        run_model(create_sum_model(), path)
