"""Tests of JSON Lines input to row jobs."""

import pytest

from t2r.schema.spec import ArraySpec
from tests.batch.fakes import create_identity_model, create_sum_model, run_model, write_file


def test_json_job_skips_bad_rows():
    messages_by_line = {
        b'{"id": {"a": null}, "x": [1, 2, 3]}': None,
        b'{"id": 1, "x": [1, 2': "invalid JSON",
        b"[1, 2, 3]": "expected an object",
        b'{"id": 1, "x": [1, 2]}': "expected float32 (3,)",
        b'{"id": 1, "x": [[1, 2, 3]]}': "expected the shape (3,), found (1, 3)",
        b'{"id": 1, "x": 1}': "expected float32 (3,)",
        b'{"id": 1, "x": [1, "2", 3]}': "expected float32",
        b'{"id": 1, "x": [1, NaN, 3]}': "expected finite numbers",
        b'{"id": 1, "x": null}': "x: expected float32 (3,)",
        b'{"id": 1}': "no column for the feature 'x'",
        b'{"x": [1, 2, 3]}': "no column 'id'",
        b'{"id": "\xff", "x": [1, 2, 3]}': "not UTF-8",
        b'{"ID": 1700000000.123456, "x_1": 4, "x_2": 5, "x_3": 6}': None,
    }
    path = write_file("in.jsonl", b"\xef\xbb\xbf" + b"\r\n".join(messages_by_line) + b"\n \n")
    rows, errors = run_model(create_sum_model(), path, passthrough=["id"])
    assert rows == [{"id": {"a": None}, "y": 6}, {"id": 1700000000.123456, "y": 15}]
    expected = {line: text for line, text in enumerate(messages_by_line.values(), 1) if text}
    assert errors.keys() == expected.keys()
    for line, text in expected.items():
        assert text in errors[line]


@pytest.mark.parametrize(("key", "columns"), [("force", None), ("f", {"force": "f"})])
def test_optional_feature_may_be_null_or_absent(key, columns):
    rows = [{key: 1, "m": {"n": 1}}, {key: None, "m": {"n": None}}, {"source": "a", "m": {"n": 3}}]
    model = create_identity_model({"force": ArraySpec((), is_optional=True)})
    result = run_model(model, write_file("in.jsonl", rows), passthrough=["n=m.n"], columns=columns)
    assert result == (
        [{"n": 1, "force": 1}, {"n": None, "force": None}, {"n": 3, "force": None}],
        {},
    )


def test_only_trailing_nulls_shorten_indexed_keys():
    rows = [{"a0": None, "a1": 1, "a2": 2}, {"a0": 1, "a1": 2, "a2": None}, {"a0": 1, "a1": None}]
    model = create_identity_model({"a": ArraySpec((None,))})
    output_rows, errors = run_model(model, write_file("in.jsonl", rows))
    assert output_rows == [{"a": [1, 2]}, {"a": [1]}]
    assert list(errors) == [1]
