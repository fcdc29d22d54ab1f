"""Tests of how row jobs resolve features to input columns."""

import pytest

from t2r.errors import T2RError
from t2r.schema.spec import ArraySpec
from tests.batch.fakes import create_identity_model, run_model, write_file

ROBOT_SPECS = {"state": ArraySpec((2,)), "action": ArraySpec(())}
OPTIONAL_SPECS = {"speed": ArraySpec((), is_optional=True)}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", "observation.state_0,observation.state_1,actions\n1,2,3\n"),
        ("in.jsonl", [{"observation.state": [1, 2], "actions": 3}]),
        ("in.jsonl", [{"observation": {"state_0": 1, "state_1": 2}, "actions": 3}]),
    ],
)
def test_features_resolve_dataset_spellings_as_in_training(name, content):
    result = run_model(create_identity_model(ROBOT_SPECS), write_file(name, content))
    assert result == ([{"state": [1, 2], "action": 3}], {})


def test_ambiguous_columns_are_rejected():
    path = write_file("in.csv", "obs/state,observation.state,action\n1,2,3\n")
    with pytest.raises(T2RError, match="'obs/state', 'observation.state'"):
        run_model(create_identity_model(ROBOT_SPECS), path)


@pytest.mark.parametrize("text", ["state0,state1,state2\n0,1,2\n", "state0,state1\n1,2\n"])
def test_sliced_name_reads_full_or_already_sliced_columns(text):
    model = create_identity_model({"state": ArraySpec((2,), name="state[1:3]")})
    assert run_model(model, write_file("in.csv", text)) == ([{"state": [1, 2]}], {})


def test_misspelled_optional_column_is_rejected():
    with pytest.raises(T2RError, match="lacks the optional feature 'speed', but has 'sped'"):
        run_model(create_identity_model(OPTIONAL_SPECS), write_file("in.csv", "sped\n1\n2\n"))


def test_empty_column_list_ignores_misspelled_column():
    path = write_file("in.csv", "sped\n1\n2\n")
    rows, _ = run_model(create_identity_model(OPTIONAL_SPECS), path, columns={"speed": []})
    assert rows == [{"speed": None}] * 2


@pytest.mark.parametrize(
    ("columns", "expected"), [(None, [1, 2, 3]), ({"path_length": "Path Length"}, [1, 2])]
)
def test_length_column_truncates_only_if_specified(columns, expected):
    model = create_identity_model({"path": ArraySpec((), is_sequence=True)})
    path = write_file("in.csv", 'path,Path Length\n"[1,2,3]",2\n')
    assert run_model(model, path, columns=columns) == ([{"path": expected}], {})
