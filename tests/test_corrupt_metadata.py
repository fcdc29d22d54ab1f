"""Corrupt metadata gives either the right result or a T2RError, and valid metadata is accepted.

For a long search: pytest tests/test_corrupt_metadata.py --hypothesis-profile=long
"""

import contextlib
import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorflow.core.protobuf import saved_model_pb2

from t2r import predictors
from t2r.data import open_episodes
from t2r.errors import T2RError
from t2r.io.file_patterns import find_files
from t2r.policies import RegressionPolicy
from t2r.reports.episode_inspection import inspect_episodes
from t2r.schema.manifest import MANIFEST, TF1_ASSETS
from t2r.training import train_eval_model
from tests.fixtures import episode_files
from tests.fixtures.models import (
    LinearModel,
    create_linear_generator,
    create_sgd_fn,
    read_checkpoint_arrays,
    write_tf1_export,
)

STRING_VALUES = [
    "",
    "-1",
    "0",
    "2",
    "99999999999",
    "float32",
    "string",
    "bool",
    "zlib",
    "x",
    "..",
    "{x}",
]
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-3, 9)
    | st.integers()
    | st.floats()
    | st.sampled_from(STRING_VALUES)
    | st.text(max_size=5),
    lambda children: (
        st.lists(children, max_size=3)
        | st.dictionaries(st.sampled_from(STRING_VALUES), children, max_size=2)
    ),
    max_leaves=4,
)


def iterate_entries(node):
    children = node.items() if isinstance(node, dict) else enumerate(node)
    for key, child in children:
        yield node, key
        if isinstance(child, dict | list):
            yield from iterate_entries(child)


@contextlib.contextmanager
def corrupt_json(path, data):
    """Deletes or replaces one or two entries of a JSON file, for the duration of the context."""
    original = path.read_bytes()
    document = json.loads(original)
    for _ in range(data.draw(st.integers(1, 2))):
        entries = list(iterate_entries(document)) or [([0], 0)]
        container, key = data.draw(st.sampled_from(entries))
        if data.draw(st.integers(0, 4)) == 0:
            del container[key]
        else:
            existing_values = st.sampled_from([copy.deepcopy(node[name]) for node, name in entries])
            container[key] = data.draw(VALUES | existing_values)
    path.write_text(json.dumps(document))
    try:
        yield
    finally:
        path.write_bytes(original)


def call_or_reject(function, *arguments):
    """Returns the function's result, or None if it raises a T2RError. Other errors propagate."""
    try:
        return function(*arguments)
    except T2RError:
        return None


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("metadata")
    data = episode_files.create_episodes((3, 2))
    for name in ("rlds", "lerobot_v2.1", "records"):
        episode_files.WRITERS[name](directory / name, data)
    write_tf1_export(directory / "tf1", "x", "")
    return directory


@pytest.fixture(scope="module")
def export(directory):
    run = directory / "run"
    model = LinearModel(create_optimizer_fn=create_sgd_fn())
    train_eval_model(model, create_linear_generator(), None, 1, model_dir=run, export=True)
    return run / "export/latest/1"


def inspect_dataset(path):
    return inspect_episodes(open_episodes(path)).to_json()


def select_action(export):
    return RegressionPolicy(export).select_action({"x": np.ones(3, np.float32)})


def predict_with_assets(directory, key, fields):
    text = f'feature_spec {{ key_value {{ key: "{key}" value {{ {" ".join(fields)} }} }} }}'
    (directory / "tf1" / TF1_ASSETS).write_text(text)
    return predictors.load(directory / "tf1").predict({"x": [1, 1, 1]})["logit"].tolist()


@pytest.mark.parametrize(
    "file",
    [
        "rlds/features.json",
        "rlds/dataset_info.json",
        "lerobot_v2.1/meta/info.json",
        "records/specs.json",
    ],
)
def test_corrupt_dataset_metadata_is_rejected_or_ignored(directory, file):
    dataset = directory / file.split("/")[0]
    expected = inspect_dataset(dataset)
    assert (expected["episodes"], expected["steps"]) == (2, 5)
    assert expected["features"]["action"]["range"] == [-2, 10]
    acceptances = []

    @given(st.data())
    def check_corruption(data):
        with corrupt_json(directory / file, data):
            actual = call_or_reject(inspect_dataset, dataset)
        acceptances.append(actual is not None)
        if actual is not None:
            assert actual["episodes"] == 2
            if "action" in actual["features"]:  # Metadata that omits a feature is still valid.
                assert (actual["steps"], actual["features"]["action"]["range"]) == (5, [-2, 10])

    check_corruption()
    assert set(acceptances) == {True, False}


def test_corrupt_manifest_is_rejected_or_ignored(export):
    weights = read_checkpoint_arrays(export.parents[2])
    expected = weights["model/net/kernel"].sum(0) + weights["model/net/bias"]
    assert abs(expected) > 0.1
    assert select_action(export) == pytest.approx(expected, 1e-5)
    acceptances = []

    @given(st.data())
    def check_corruption(data):
        with corrupt_json(export / MANIFEST, data):
            action = call_or_reject(select_action, export)
        acceptances.append(action is not None)
        assert action is None or action.ravel() == pytest.approx(expected, 1e-5)

    check_corruption()
    assert set(acceptances) == {True, False}


ASSET_TOKENS = [
    "shape: 3",
    "shape: -1",
    "shape: 2000000000",
    "dtype: 1",
    "dtype: 7",
    "dtype: 20",
    "dtype: 99",
    'name: ""',
    "is_optional: true",
    'data_format: "png"',
    "varlen_default_value: 0",
    "{",
    "}",
    "\x00",
    "é",
]


def test_valid_tensor2robot_assets_load(directory):
    assert predict_with_assets(directory, "x", ["shape: 3", "dtype: 1"]) == [6]


@given(st.lists(st.sampled_from(ASSET_TOKENS), max_size=4), st.sampled_from(["x", "y", "", "x/"]))
def test_corrupt_tensor2robot_assets_are_rejected_or_ignored(directory, fields, key):
    assert call_or_reject(predict_with_assets, directory, key, fields) in (None, [6])


PATTERN_TOKENS = [
    "*",
    "?",
    "[",
    "]",
    "[a-",
    "@",
    "2",
    "@999999999",
    ",",
    "/",
    "\\",
    "records",
    "train",
    ".",
    " ",
    "\x00",
    "é",
    "\udc80",
]


def test_valid_file_pattern_matches_shards(directory):
    expected = sorted(map(str, (directory / "records/train").iterdir()))
    assert find_files(f"{directory}/rec?rds/train/*") == expected != []


@given(st.lists(st.sampled_from(PATTERN_TOKENS), max_size=6).map("".join))
def test_arbitrary_file_pattern_is_rejected_or_matches_files(directory, pattern):
    # An absolute pattern or a parent reference would search the entire file system.
    pattern = pattern.replace(",", f",{directory}/").replace("..", ".")
    paths = call_or_reject(find_files, f"{directory}/{pattern}")
    assert paths != []
    for path in map(Path, paths or ()):
        assert path.is_file()
        assert path.is_relative_to(directory)


@pytest.mark.parametrize("name", ["../../secret.txt", "/tmp/secret.txt"])
def test_export_asset_outside_directory_is_rejected(export, name, tmp_path):
    shutil.copytree(export, tmp_path / "1")
    graph = saved_model_pb2.SavedModel.FromString((export / "saved_model.pb").read_bytes())
    graph.meta_graphs[0].asset_file_def.add(filename=name)
    (tmp_path / "1/saved_model.pb").write_bytes(graph.SerializeToString())
    with pytest.raises(T2RError, match="outside"):
        predictors.ExportedSavedModelPredictor(tmp_path)
