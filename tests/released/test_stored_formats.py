"""Everything that version 1 of the formats stored still loads, predicts and resumes.

The expected values were computed by the release that wrote the files: see write_fixtures.py.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

from t2r import ModeKeys, predictors
from t2r.data import (
    DefaultRecordInputGenerator,
    EpisodeLog,
    fit_statistics,
    fitting,
    open_episodes,
    read_specs,
)
from t2r.testing import assert_specs_equal
from tests.fixtures import models as fixture_models
from tests.released import fixtures, runs


@pytest.fixture(scope="module")
def fixture_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("version_1")
    fixtures.extract_fixtures(directory)
    return directory


@pytest.fixture
def expected(fixture_directory, tmp_path, monkeypatch):
    """Changes into a private copy of the fixtures, and returns the recorded results."""
    monkeypatch.chdir(shutil.copytree(fixture_directory, tmp_path / "fixtures"))
    return fixtures.read_expected(".")


def get_tolerance(name):
    """Processors and kernels round bfloat16 differently."""
    return 2e-2 if "bfloat16" in name else 1e-4


@pytest.mark.parametrize("name", runs.RUNS)
def test_export_predicts(name, expected):
    run, directory = expected["runs"][name], f"runs/{name}"
    fixtures.assert_same_predictions(predictors.ExportedSavedModelPredictor(directory), run)
    predictor = predictors.load(directory)
    assert isinstance(predictor, predictors.LiteRTPredictor) == run["has_litert"]
    assert predictor.global_step == runs.STORED_STEP
    fixtures.assert_same_predictions(predictor, run)
    if run["policy"]:
        fixtures.assert_same_actions(directory, run["policy"])


@pytest.mark.parametrize("name", runs.RUNS)
def test_checkpoint_predicts(name, expected):
    predictor = predictors.CheckpointPredictor(runs.RUNS[name]().model, f"runs/{name}")
    fixtures.assert_same_predictions(predictor, expected["runs"][name])


@pytest.mark.parametrize("name", runs.RUNS)
def test_run_resumes(name, expected):
    """The critic's losses also depend on the stored replay priorities, which select its batches."""
    actual = runs.train_run(name, runs.RESUMED_STEP, export=False)
    for key, value in expected["runs"][name]["resumed"].items():
        assert actual[key] == pytest.approx(value, get_tolerance(name)), key


def test_statistics_survive_a_second_resume(expected):
    """The second resume reads the statistics from a checkpoint of the current format."""
    runs.train_run("custom", runs.STORED_STEP + 1, export=False)
    actual = runs.train_run("custom", runs.RESUMED_STEP, export=False)
    for key, value in expected["runs"]["custom"]["resumed"].items():
        assert actual[key] == pytest.approx(value, 1e-4), key


@pytest.mark.parametrize("name", runs.LARGE_MODELS)
def test_checkpoint_keys_are_unchanged(name, expected):
    assert runs.get_variable_shapes(runs.LARGE_MODELS[name]()) == expected["variable_shapes"][name]


@pytest.mark.parametrize("row_count", ["1", "2", "50", "20000"])
def test_statistics_file_gives_the_same_quantiles(row_count, expected):
    expected = expected["statistics"][row_count]
    stored = fitting.read_statistics(f"statistics_{row_count}.json")
    preprocessors = runs.create_fitted_preprocessors(6)
    for name, preprocessor in preprocessors.items():
        fit_statistics(preprocessor, None, stored)
        inputs = preprocessor.inverse("features/x", np.array(expected[name]["outputs"]))
        np.testing.assert_allclose(inputs, expected[name]["inputs"], 0, 1e-6, err_msg=name)
    discretize = preprocessors["bins"]
    edges = discretize.statistics["features/x"].estimate_quantiles(np.linspace(0, 1, 101))
    np.testing.assert_array_equal(edges, expected["bin_edges"])
    features, _ = discretize.preprocess({"x": np.float32(expected["inputs"])}, None, ModeKeys.EVAL)
    np.testing.assert_array_equal(features.x, expected["bin_indices"])


def test_record_directory_holds_every_example(expected):
    assert_specs_equal(read_specs("records"), runs.RECORD_SPECS)
    generator = DefaultRecordInputGenerator("records/train,records/validation")
    batch = fixture_models.read_features(generator, read_specs("records"))
    row_by_name = {name.decode(): row for row, name in enumerate(batch.name)}
    assert len(batch.name) == len(row_by_name) == len(expected["records"])
    for example in expected["records"]:
        row = row_by_name[example.pop("name")]
        assert batch.touch_present[row] == ("touch" in example)
        contacts = batch.contacts[row, : batch.contacts_length[row]]
        assert contacts.tolist() == example.pop("contacts")
        for key, value in example.items():
            np.testing.assert_array_equal(batch[key][row], value, key)


def test_replay_directory_accepts_appended_episodes(expected):
    specs, episodes = read_specs("replay"), list(open_episodes("replay").episodes())
    assert len(episodes) == 3
    EpisodeLog("replay", specs).write([{key: episodes[0].read(key) for key in specs}])
    *_, appended_episode = open_episodes("replay").episodes()
    assert len(list(Path("replay/train").iterdir())) == 4
    np.testing.assert_array_equal(appended_episode.read("action"), episodes[0].read("action"))
