import numpy as np
import pytest
import tensorflow as tf

from t2r.data import EpisodeLog, RecordWriter
from t2r.envs.collection import collect_episodes
from t2r.episodes import open_episodes
from t2r.episodes.reader import Dimensions
from t2r.errors import T2RError
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures.models import serialize_example, write_records
from tests.fixtures.shared_data import SHARED, needs_shared


def read_lengths(path, first_step_flags):
    write_records(path, [serialize_example(is_first=flag) for flag in first_step_flags])
    return [episode.length for episode in open_episodes(path).episodes()]


def test_is_first_separates_episodes(tmp_path):
    assert read_lengths(tmp_path / "data", [1, 0, 0, 1, 1, 0]) == [3, 1, 2]


def test_file_that_starts_inside_an_episode_is_rejected(tmp_path):
    with pytest.raises(T2RError, match="starts in the middle of an episode"):
        read_lengths(tmp_path / "data", [0, 1])


@needs_shared
def test_real_episodes_start_at_step_type_zero():
    episodes = list(open_episodes(SHARED / "data/d4rl_kitchen").episodes())
    assert sum(episode.length for episode in episodes) == 755
    for episode in episodes:
        assert np.count_nonzero(~episode.read("step_type").any(1)) == 1


def write_sequences(path, episodes, **options):
    specs = {key: Spec((), tf.int64, is_sequence=True) for key in episodes[0]}
    with RecordWriter(path, specs, **options) as writer:
        for episode in episodes:
            writer.write(episode)
    return path


def write_steps(path, episodes):
    steps = [
        dict(zip(episode, row, strict=True))
        for episode in episodes
        for row in zip(*episode.values(), strict=True)
    ]
    write_records(path, [serialize_example(**step) for step in steps])
    return path


def list_invalid_last_keys(path):
    return [set(episode.invalid_last_keys) for episode in open_episodes(path).episodes()]


@pytest.mark.parametrize("write_episodes", [write_sequences, write_steps])
@pytest.mark.parametrize(
    "markers",
    [
        [{"is_first": [1, 0], "is_last": [0, 1]}, {"is_first": [1, 0], "is_last": [0, 0]}],
        [{"step_type": [0, 2]}, {"step_type": [0, 1]}],
    ],
)
def test_marked_last_step_has_invalid_action(tmp_path, write_episodes, markers):
    episodes = [{"state": [1, 2], "action": [10, 0], **marker} for marker in markers]
    path = write_episodes(tmp_path / "data", episodes)
    assert list_invalid_last_keys(path) == [
        {"action"},
        set(),
    ]


def test_collected_episode_has_invalid_last_action_and_reward(tmp_path):
    collect_episodes("t2r/Reach-v0", tmp_path, episodes=1, max_steps=2)
    assert list_invalid_last_keys(tmp_path) == [{"action", "reward"}]


def test_terminal_flag_alone_keeps_last_action(tmp_path):
    path = write_sequences(tmp_path / "data", [{"action": [1, 2], "is_terminal": [0, 1]}])
    assert list_invalid_last_keys(path) == [set()]


def test_logged_demonstration_keeps_last_action(tmp_path):
    EpisodeLog(tmp_path, {"action": Spec((), is_sequence=True)}).write([{"action": [1, 2]}])
    assert list_invalid_last_keys(tmp_path) == [set()]


@pytest.mark.parametrize(("include_failed", "indices"), [(False, [1]), (True, [0, 1])])
def test_invalid_episode_is_skipped(tmp_path, include_failed, indices):
    episodes = [{"is_first": [1], "is_last": [1], "invalid": [flag]} for flag in (1, 0)]
    path = write_sequences(tmp_path / "data", episodes)
    reader = open_episodes(path, include_failed=include_failed)
    assert [episode.index for episode in reader.episodes()] == indices
    assert reader.count_episodes(reader.list_files()[0]) == 2


def test_extra_row_is_final_observation(tmp_path):
    path = write_sequences(tmp_path / "data", [{"state": [1, 2, 3], "action": [4, 5]}])
    (episode,) = open_episodes(path).episodes()
    assert (episode.length, list(episode.final_keys)) == (2, ["state"])
    assert episode.read_final("state").tolist() == [3]


def test_frame_rate_and_dimensions_come_from_specs(tmp_path):
    spec = Spec(2, is_sequence=True, dimension_names=["x", "y"], units=["m", "m"], frame_rate=15)
    with RecordWriter(tmp_path / "data", {"state": spec}) as writer:
        writer.write({"state": [[1, 2]]})
    reader = open_episodes(tmp_path / "data")
    assert reader.frame_rate == 15
    assert reader.dimensions == {"state": Dimensions(("x", "y"), ("m", "m"))}


def test_missing_shard_is_named(tmp_path):
    path = write_sequences(tmp_path / "data", [{"state": [1]}] * 4, num_shards=4)
    (path / "train/data-00002-of-00004.tfrecord").unlink()
    with pytest.raises(T2RError, match="data-00002-of-00004.tfrecord' is missing"):
        open_episodes(path)
