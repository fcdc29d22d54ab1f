import json
import zlib

import numpy as np
import pytest
import tensorflow as tf

from t2r.episodes import open_episodes
from t2r.errors import T2RError
from t2r.specs import ExtendedTensorSpec as Spec
from tests.episodes.helpers import EPISODES, inspect_dataset, read_steps, update_json
from tests.fixtures.episode_files import concatenate_episodes, encode_png, write_rlds
from tests.fixtures.rlds_files import (
    describe_sequence,
    describe_tensor,
    write_flagged_episodes,
    write_tfds,
)


def create_packed_feature(encoding):
    return {"tensor": {"shape": {"dimensions": ["3"]}, "dtype": "float64", "encoding": encoding}}


def encode_states(episode):
    rows = [np.float64(state).tobytes() for state in episode["state"]]
    images = [np.float32(state).reshape(1, 3, 1).view(np.uint8) for state in episode["state"]]
    return {"raw": rows, "zlib": [*map(zlib.compress, rows)], "depth": [*map(encode_png, images)]}


@pytest.fixture(scope="module")
def dataset_path(tmp_path_factory):
    features = {
        "raw": create_packed_feature("bytes"),
        "zlib": create_packed_feature("zlib"),
        "depth": {"image": {"shape": {"dimensions": ["1", "3", "1"]}, "dtype": "float32"}},
        "points": {"tensor": {"shape": {"dimensions": ["-1"]}, "dtype": "float32"}},
    }
    return write_rlds(tmp_path_factory.mktemp("rlds") / "data", EPISODES, features, encode_states)


def test_tfds_encodings_are_decoded(dataset_path):
    actual = read_steps(dataset_path, dict.fromkeys(["raw", "zlib", "depth"], Spec((3,))))
    np.testing.assert_equal(list(actual.values()), [concatenate_episodes(EPISODES)["state"]] * 3)


def test_episode_feature_is_repeated_for_each_step(dataset_path):
    names = read_steps(dataset_path, {"meta/name": Spec((), tf.string)})["meta/name"]
    assert names.tolist() == [b"toy"] * 21


def test_variable_length_feature_is_unreadable(dataset_path):
    assert "no fixed shape" in inspect_dataset(dataset_path)["unreadable"]["points"]


def test_wrong_shape_of_one_feature_does_not_change_episode_lengths(tmp_path):
    path = write_rlds(tmp_path / "data", EPISODES)
    metadata = json.loads((path / "features.json").read_text())
    steps = metadata["featuresDict"]["features"]["steps"]["sequence"]["feature"]
    del steps["featuresDict"]["features"]["action"]["tensor"]["shape"]
    (path / "features.json").write_text(json.dumps(metadata))
    summary = inspect_dataset(path)
    assert (summary["steps"], list(summary["unreadable"])) == (21, ["action"])


@pytest.fixture
def flagged_path(tmp_path):
    return write_flagged_episodes(tmp_path / "data")


def read_first_episode(path):
    return next(iter(open_episodes(path).episodes()))


def test_is_last_invalidates_action_reward_and_discount(flagged_path):
    keys = [set(episode.invalid_last_keys) for episode in open_episodes(flagged_path).episodes()]
    assert keys == [{"action/arm", "reward", "discount"}, set()]


@pytest.mark.parametrize(("include_failed", "indices"), [(False, [0, 2]), (True, [0, 1, 2])])
def test_invalid_episode_is_skipped_without_changing_indices(flagged_path, include_failed, indices):
    reader = open_episodes(flagged_path, include_failed=include_failed)
    assert [episode.index for episode in reader.episodes()] == indices
    assert bool(reader.omissions) != include_failed
    assert reader.count_episodes(reader.list_files()[0]) == 3


def test_episode_field_does_not_shadow_step_field(flagged_path):
    episode = read_first_episode(flagged_path)
    assert episode.read("reward").tolist() == [1, 2, 0]
    assert episode.read("episode/reward").tolist() == [3, 3, 3]


def test_fixed_length_sequences_add_leading_axes(tmp_path):
    stack = np.arange(24.0).reshape(4, 3, 2)
    frames = np.random.default_rng(0).integers(256, size=(4, 2, 8, 8, 3), dtype=np.uint8)
    files = [encode_png(frame) for frame in frames.reshape(-1, 8, 8, 3)]
    step_features = {
        "stack": describe_sequence(describe_tensor(2), 3),
        "nested": describe_sequence(describe_sequence(describe_tensor(), 2), 3),
        "packed": describe_sequence(describe_tensor(2, dtype="float64", encoding="bytes"), 3),
        "frames": describe_sequence(describe_tensor(8, 8, 3, dtype="uint8", kind="image"), 2),
        "video": describe_tensor(2, 8, 8, 3, dtype="uint8", kind="video"),
    }
    values = [stack, stack, [row.tobytes() for row in stack.reshape(-1, 2)], files, files]
    names = [f"steps/{key}/ragged_flat_values" for key in step_features]
    example = dict(zip(names, values, strict=True)) | {"goal": [7.0, 8.0]}
    goal = {"goal": describe_sequence(describe_tensor(), 2)}
    episode = read_first_episode(write_tfds(tmp_path / "data", step_features, [example], goal))
    actual = [episode.read(key, 1, 3) for key in [*step_features, "goal"]]
    np.testing.assert_equal(actual, [stack[1:3]] * 3 + [frames[1:3]] * 2 + [[[7, 8]] * 2])


@pytest.mark.parametrize("declared_count", [2, 4])
def test_shard_with_wrong_record_count_is_rejected(flagged_path, declared_count):
    splits = [{"name": "train", "shardLengths": [declared_count]}]
    update_json(flagged_path / "dataset_info.json", splits=splits)
    with pytest.raises(T2RError, match=f"00001 has 3 records, .* declares {declared_count}"):
        list(open_episodes(flagged_path).episodes())


def test_latest_complete_version_is_selected(tmp_path):
    for name in ("1.9.0", "1.10.0", "2.0.0", "2.1.0", "incomplete.A1B2C3_3.0.0"):
        write_flagged_episodes(tmp_path / "demo" / name)
    (tmp_path / "demo/2.0.0/demo-train.tfrecord-00000-of-00001").unlink()
    (tmp_path / "demo/2.1.0/dataset_info.json").unlink()
    assert open_episodes(tmp_path).path == str(tmp_path / "demo/1.10.0")


@pytest.mark.parametrize(
    "feature",
    [
        describe_tensor(2**20, 2**20, encoding="zlib"),
        describe_sequence(describe_tensor(2**20), 2**20),
        describe_tensor(2**20, 2**20, 1, kind="image"),
    ],
)
def test_oversized_feature_is_rejected_from_metadata(tmp_path, feature):
    example = {"steps/x": [1.0], "steps/large": [b"x"]}
    path = write_tfds(tmp_path / "data", {"x": describe_tensor(), "large": feature}, [example])
    with pytest.raises(T2RError, match="'large' .* 1,099,511,627,776 values per step"):
        read_first_episode(path).read("large")


def test_too_many_features_are_rejected(tmp_path):
    features = {f"x{index}": describe_tensor() for index in range(20_001)}
    with pytest.raises(T2RError, match="features.json .* 20,001 features"):
        open_episodes(write_tfds(tmp_path / "data", features, [{"steps/x0": [1.0]}]))
