"""Tests of JSON Lines parsing and formatting."""

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from t2r.io.json_lines import format_json_lines, parse_json_lines
from t2r.io.text_files import TextBlock


def test_format_json_lines_writes_nulls_and_base64():
    columns = {"x": pa.array([[1.5, float("nan")], None]), "data": [b"\xff", b"text"]}
    assert format_json_lines(columns).splitlines() == [
        b'{"x":[1.5,null],"data":{"b64":"/w=="}}',
        b'{"x":null,"data":"text"}',
    ]


def test_parse_json_lines_numbers_values_and_errors_by_line():
    values, errors = parse_json_lines(TextBlock(5, b'1\n\n{\n{"b64": "/w=="}\n'))
    assert values == {5: 1, 8: b"\xff"}
    assert list(errors) == [7]


@given(st.lists(st.tuples(st.text(), st.lists(st.integers(-9, 9))), min_size=1))
def test_parse_json_lines_inverts_format_json_lines(rows):
    texts, vectors = zip(*rows, strict=True)
    columns = {"text": pa.array(texts), "vector": pa.array(vectors, pa.list_(pa.int64()))}
    values, _ = parse_json_lines(TextBlock(1, format_json_lines(columns)))
    assert [(value["text"], value["vector"]) for value in values.values()] == rows
