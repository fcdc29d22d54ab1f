"""Tests of converting episodes to records."""

import numpy as np
import pytest

from t2r.batch.conversion import convert_dataset
from t2r.data import DefaultRecordInputGenerator, open_episodes, read_specs
from t2r.episodes import Dimensions, Episode, IndexedReader, is_episodic
from t2r.errors import T2RError
from t2r.specs import ExtendedTensorSpec as Spec
from tests.episodes.helpers import read_steps
from tests.fixtures.models import read_features
from tests.fixtures.rlds_files import write_flagged_episodes

EPISODES = np.random.default_rng(0).normal(size=(6, 100, 2)).astype(np.float32)


@pytest.fixture
def episodes_path(small_partitions):
    np.savez("log.npz", x=np.concatenate(EPISODES), episode_ends=np.arange(100, 601, 100))
    return "log.npz"


def test_conversion_partitions_episodes_by_step_count(episodes_path, counting_runner):
    result = convert_dataset(episodes_path, "records", num_shards=2, runner=counting_runner)
    assert (result["episodes"], result["steps"]) == (6, 600)
    assert counting_runner.source_counts == [3]


def test_conversion_reads_record_shards_in_order(episodes_path, counting_runner):
    convert_dataset(episodes_path, "shards", num_shards=2)
    convert_dataset("shards", "merged", runner=counting_runner)
    assert counting_runner.source_counts == [2]
    actual = [episode.read("x") for episode in open_episodes("merged").episodes("train")]
    np.testing.assert_array_equal(actual, EPISODES[[0, 2, 4, 1, 3, 5]])


def create_reader(all_values, length=2, splits=None, **episode_fields):
    """Returns a reader of one episode per dict. A value that is an exception is raised."""

    def create_episode(index, values):
        def fetch_steps(key, steps):
            if isinstance(values[key], Exception):
                raise values[key]
            return np.asarray(values[key])[steps]

        return Episode(index, f"memory, episode {index}", length, fetch_steps, **episode_fields)

    episodes = [create_episode(*item) for item in enumerate(all_values)]
    return IndexedReader("memory", list(all_values[0]), episodes, splits)


def create_split_reader(splits):
    return create_reader([{"id": [float(index)] * 2} for index in range(5)], splits=splits)


def convert_episode(reader, **options):
    convert_dataset(reader, "records", **options)
    return next(iter(open_episodes("records").episodes()))


def read_ids(path, split=None):
    return [int(episode.read("id")[0]) for episode in open_episodes(path).episodes(split)]


@pytest.mark.parametrize("size", [1, 1024, 1025])
def test_every_dtype_is_lossless(size):
    generator = np.random.default_rng(0)
    values = {
        name: generator.integers(256, size=(2, size * np.dtype(name).itemsize), dtype="u1").view(
            name
        )
        for name in ["int8", "uint16", "int32", "int64", "uint64", "float16", "float32", "float64"]
    }
    values |= {"flag": values["int8"] > 0, "complex": values["int8"] * 1j, "text": [b"", b"push"]}
    episode = convert_episode(create_reader([values]))
    np.testing.assert_equal({key: episode.read(key) for key in values}, values)


@pytest.mark.parametrize("keys", [None, ["state"], ["state[:1]"], ["large"]])
def test_final_observation_is_kept(keys):
    values = {
        "obs/state": [[1], [2], [3]],
        "large": np.outer([1, 2, 3], np.ones(2000)),
        "y": [0, 0],
    }
    reader = create_reader([values], final_keys=["obs/state", "large"])
    episode = convert_episode(reader, keys=keys)
    assert (episode.length, set(episode.final_keys)) == (2, set(keys or ["obs/state", "large"]))
    assert {episode.read_final(key)[0, 0] for key in episode.final_keys} == {3}


@pytest.mark.parametrize("shape", [(16, 16), (16, 16, 1), (16, 16, 3)])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
def test_depth_is_lossless_with_jpeg(shape, dtype):
    depth = np.random.default_rng(0).uniform(0, 250 if dtype == "uint8" else 6e4, (2, *shape))
    depth = depth.astype(dtype)
    convert_dataset(create_reader([{"depth": depth}]), "records", image_format="jpeg")
    actual = read_steps("records", {"depth": Spec(read_specs("records")["depth"].shape, dtype)})
    np.testing.assert_array_equal(actual["depth"].reshape(depth.shape), depth)


def test_invalid_last_action_is_kept_without_its_marker(tmp_path):
    path = write_flagged_episodes(tmp_path / "rlds")
    result = convert_dataset(path, "records", keys=["action/arm", "observation/action"])
    keys = [list(episode.invalid_last_keys) for episode in open_episodes("records").episodes()]
    assert (keys, list(result["left_out"])) == ([["action/arm"], []], ["invalid episodes"])


def test_valid_last_action_stays_valid():
    reader = create_reader([{"action": [1, 2], "is_first": [1, 0], "is_last": [0, 1]}])
    assert not convert_episode(reader).invalid_last_keys


def test_read_options_reach_the_reader(tmp_path):
    path = write_flagged_episodes(tmp_path / "rlds")
    assert convert_dataset(path, "records", read_options={"include_failed": True})["episodes"] == 3


def test_overlapping_and_incomplete_splits_keep_each_episode_once():
    splits = {"half": [0, 3, 4], "valid": [2], "train": [0, 1], "../test": [3]}
    convert_dataset(create_split_reader(splits | {"empty": []}), "first")
    convert_dataset("first", "second")
    for path in ("first", "second"):
        actual = {split: read_ids(path, split) for split in open_episodes(path).splits}
        assert actual == splits | {"unassigned": [4]}
        assert sorted(read_ids(path)) == [0, 1, 2, 3, 4]


def test_selected_split_keeps_its_name():
    result = convert_dataset(
        create_split_reader({"train": [0], "val": [1]}), "records", split="val"
    )
    assert (open_episodes("records").splits, list(result["left_out"])) == (["val"], ["split train"])
    assert is_episodic("records")
    features = read_features(
        DefaultRecordInputGenerator("records"),
        {"id": Spec((), "float64", is_sequence=True, data_format="raw")},
    )
    assert features["id"].tolist() == [[1, 1]]


@pytest.mark.parametrize(
    "cameras", [[ValueError("corrupt")] * 2, [FileNotFoundError("0.mp4"), [1, 2]]]
)
def test_unreadable_key_is_an_error_unless_keys_are_chosen(cameras):
    reader = create_reader([{"state": [1, 2], "camera": camera} for camera in cameras])
    with pytest.raises(T2RError, match="--keys='state':\n.*'camera' cannot be read"):
        convert_dataset(reader, "records")
    assert convert_dataset(reader, "records", keys=["state"])["episodes"] == 2


def test_key_without_any_file_is_listed():
    reader = create_reader([{"state": [1, 2], "camera": FileNotFoundError("0.mp4")}] * 2)
    assert "0.mp4" in convert_dataset(reader, "records")["left_out"]["camera"]


def test_frame_rate_and_dimensions_are_kept():
    reader = create_reader([{"state": [[1, 2], [3, 4]]}])
    reader.frame_rate, reader.dimensions = 30.0, {"state": Dimensions(("x", "y"), ("m", "rad"))}
    convert_dataset(reader, "records")
    converted = open_episodes("records")
    assert (converted.frame_rate, converted.dimensions) == (30, reader.dimensions)
