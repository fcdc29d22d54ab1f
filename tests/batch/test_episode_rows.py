import json
from pathlib import Path

import numpy as np
import pytest

from t2r.batch import predict, transform
from t2r.batch.conversion import convert_dataset
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures import episode_files
from tests.fixtures.models import create_noop_preprocessor

EPISODES = episode_files.create_episodes([2, 3])


def create_history_preprocessor():
    return create_noop_preprocessor({"state": Spec((2, 3), window=(-1, 0))})


def read_output():
    return list(map(json.loads, Path("out.jsonl").read_text().splitlines()))


@pytest.mark.parametrize(
    "writer", ["write_npz", "write_hdf5", "write_rlds", "write_lerobot_v3", "write_csv"]
)
def test_each_step_is_a_row_with_its_history(writer, tmp_path):
    path = getattr(episode_files, writer)(tmp_path / "data", EPISODES)
    transform(create_history_preprocessor, str(path), "out.jsonl")
    rows = read_output()
    assert [row["step"] for row in rows] == [0, 1, 0, 1, 2]
    windows = [np.array(row["state"])[:, :2].tolist() for row in rows]
    assert windows[2:4] == [[[1, 0], [1, 0]], [[1, 0], [1, 1]]]


def test_converted_episodes_can_be_selected(tmp_path):
    convert_dataset(episode_files.write_npz(tmp_path / "data", EPISODES), "records")
    transform(create_history_preprocessor, "records", "out.jsonl", read_options={"episodes": [1]})
    assert [row["state"][1][:2] for row in read_output()] == [[1, 0], [1, 1], [1, 2]]


def test_predictions_equal_those_of_the_same_rows(linear_run):
    from t2r.predictors import load

    predictor = load(linear_run)
    [(key, spec)] = predictor.manifest.features.items()
    values = np.random.default_rng(0).random((4, *spec.shape), np.float32)
    np.savez("log", **{key: values}, note=["a", "b", "c", "d"])
    predict(linear_run, "log.npz", "out.jsonl", passthrough=["note"])
    [(name, expected)] = predictor.predict({key: values}).items()
    np.testing.assert_allclose([row[name] for row in read_output()], expected, atol=1e-5)
    assert [row["note"] for row in read_output()] == ["a", "b", "c", "d"]
