"""Tests of cells that contain lists."""

import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from t2r.errors import T2RError
from t2r.io.csv.lists import parse_lists
from tests.io.csv.helpers import read_columns, write_file


def write_cells(directory, cells):
    return write_file(directory, "id,x\n" + "".join(f'7,"{cell}"\n' for cell in cells))


@given(
    array=arrays(
        st.sampled_from([np.float32, np.float64]),
        array_shapes(max_dims=3, max_side=9),
        elements=st.integers(-4000, 4000).map(lambda number: number / 8),
    ),
    format_array=st.sampled_from(
        [str, repr, lambda array: json.dumps(array.tolist()), lambda array: str(list(array))]
    ),
)
def test_parse_lists_inverts_formatting(array, format_array):
    lists = parse_lists(pa.array([format_array(array), format_array(-array)]))
    assert not lists.errors
    np.testing.assert_array_equal([lists.get_array(0), lists.get_array(1)], [array, -array])


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("(1, 2.5)", [1, 2.5]),
        ("(1,)", [1]),
        ("((1, 2), (3, 4))", [[1, 2], [3, 4]]),
        ("[[ 1. -2.]\n [ 3.  4.]]", [[1, -2], [3, 4]]),
        ("[ True False]", [True, False]),
        ("tensor([1., 2.], device='cuda:0')", [1, 2]),
        ("(np.int64(1), np.float32(1e-02))", [1, 0.01]),
    ],
)
def test_column_of_lists_has_their_axes(tmp_path, cell, expected):
    assert read_columns(write_cells(tmp_path, [cell] * 3))["x"].tolist() == [expected] * 3


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("[1, 2, 3]", r"the list has the shape \(3,\), but most have \(2,\)"),
        ("[]", r"the list has the shape \(0,\)"),
        ("[[1], [2, 3]]", "sublists are ragged"),
        ("[1,, 2]", "is not a list"),
        ("[1, 2", "is not a list"),
        ("5", "is not a list"),
        ("", "the cell is empty"),
        ("[1, nan]", "'nan' is not a finite number"),
        ("[1 2, 3]", "'1 2' is not a valid number"),
        ("[1. ... 2.]", "abbreviated"),
    ],
)
def test_invalid_list_is_an_error_with_its_line(tmp_path, cell, message):
    with pytest.raises(T2RError, match=f"line 3, column 'x': .*{message}"):
        read_columns(write_cells(tmp_path, ["[1, 2]", cell, "[3, 4]"]))


@pytest.mark.parametrize("cell", ["[left] arm", "(pause)", "(1) lift the cup", "['a', 'b']"])
def test_text_in_brackets_stays_text(tmp_path, cell):
    assert read_columns(write_cells(tmp_path, [cell]))["x"].tolist() == [cell.encode()]
