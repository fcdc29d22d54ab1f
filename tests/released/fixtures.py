"""Access to the files that a release stored. It needs no TensorFlow, and runs on Python 3.11."""

import json
import tarfile
from pathlib import Path

import numpy as np

from t2r import policies

ARCHIVE = Path(__file__).with_name("version_1.tar.xz")


def extract_fixtures(directory):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(directory, filter="data")


def read_expected(directory):
    """Returns the results that the release computed from the fixtures in `directory`."""
    return json.loads(Path(directory, "expected.json").read_text())


def assert_same_predictions(predictor, expected_run, tolerance=1e-4):
    dtypes = expected_run["dtypes"]
    features = {
        key: values if dtypes[key] == "string" else np.array(values, dtypes[key])
        for key, values in expected_run["features"].items()
    }
    outputs = predictor.predict(features)
    assert outputs.keys() >= expected_run["outputs"].keys()
    for key, expected in expected_run["outputs"].items():
        np.testing.assert_allclose(outputs[key], expected, tolerance, tolerance, err_msg=key)


def assert_same_actions(run_directory, episode):
    policy_class = getattr(policies, episode["class"])
    if "demonstrations" in episode:
        policy = policy_class(run_directory)
        policy.adapt(episode["demonstrations"])
    else:
        policy = policy_class(run_directory, seed=0)
    policy.reset()
    actions = [policy.select_action(observation) for observation in episode["observations"]]
    np.testing.assert_allclose(actions, episode["actions"], 1e-4, 1e-4)
