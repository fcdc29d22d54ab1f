"""Tests of what the input generator derives from a reader's episodes and metadata."""

import numpy as np
import pytest
import tensorflow as tf

from t2r.data import EpisodeInputGenerator
from t2r.episodes import Dimensions, Episode, IndexedReader, Selection, ShardedReader
from t2r.errors import T2RError
from t2r.models import BehaviorCloningModel
from t2r.reports.episode_inspection import inspect_episodes
from t2r.specs import ExtendedTensorSpec as Spec
from tests.episodes.helpers import read_steps
from tests.fixtures.models import create_noop_preprocessor


def create_episode(index, arrays, **fields):
    length = len(next(iter(arrays.values())))
    return Episode(
        index, f"data, episode {index}", length, lambda key, steps: arrays[key][steps], **fields
    )


def create_reader(episodes, **fields):
    handles = [create_episode(index, arrays, **fields) for index, arrays in enumerate(episodes)]
    reader = IndexedReader("data", list(episodes[0]), handles)
    reader.format = "test"
    return reader


@pytest.fixture
def rlds_reader():
    arrays = {"state": np.arange(4.0), "action": np.array([10.0, 11, 12, -99])}
    return create_reader([arrays], invalid_last_keys={"action"})


def test_invalid_last_action_has_no_window(rlds_reader):
    steps = read_steps(rlds_reader, {"action": Spec(()), "state": Spec(2, window=(0, 1))})
    assert steps["action"].tolist() == [10, 11, 12]
    assert steps["state"][:, 1].tolist() == [1, 2, 3]


def test_invalid_last_action_is_masked_in_a_chunk(rlds_reader):
    preprocessor = create_noop_preprocessor({"action": Spec(2, window=(0, 1))})
    [(features, _)] = EpisodeInputGenerator(rlds_reader).read_one_pass(preprocessor, "eval")
    assert features.action.numpy().tolist() == [[10, 11], [11, 12], [12, 12]]
    assert features.action_in_episode[:, 1].numpy().tolist() == [True, True, False]


def test_inspection_omits_the_invalid_last_action(rlds_reader):
    assert list(inspect_episodes(rlds_reader).to_json()["features"]["action"]["range"]) == [10, 12]


@pytest.mark.parametrize("values", [(0.5, 200.0), (200.0, 0.5)])
def test_mixed_pixel_ranges_are_rejected(values):
    reader = create_reader([{"image": np.full((2, 8, 8, 3), value)} for value in values])
    with pytest.raises(T2RError, match="episode 1: the pixels of 'image' are in"):
        read_steps(reader, {"image": Spec((8, 8, 3))})


@pytest.mark.parametrize(
    ("key", "shape", "expected_shape"),
    [("x", (48, 64), (48, 64, 1)), ("depth", (8, 8), (8, 8, 1)), ("chunk", (16, 14), (16, 14))],
)
def test_frame_without_channels_is_an_image(key, shape, expected_shape):
    reader = create_reader([{key: np.ones((2, *shape), np.float32)}])
    assert Selection(reader).create_column(key).spec.shape == expected_shape


@pytest.fixture
def described_generator():
    reader = create_reader([{"joints": np.ones((4, 3), "f4"), "action": np.ones((4, 2), "f4")}])
    reader.frame_rate = 30
    reader.dimensions = {"joints": Dimensions(("a", "b", "c"), ("m", "rad", "rad"))}
    return EpisodeInputGenerator(reader, rename={"state": "joints[1:]"})


def test_model_specs_have_sliced_names_and_units(described_generator):
    model = BehaviorCloningModel(described_generator, ["state"], "action", history=2)
    spec = model.preprocessor.get_in_feature_specification("train").state
    assert (spec.dimension_names, spec.units, spec.frame_rate) == (("b", "c"), ("rad", "rad"), 30)


def test_dataset_description_has_the_metadata(described_generator):
    description = described_generator.describe_dataset()
    assert description["frame_rate"] == 30
    assert description["dimensions"]["joints"]["names"] == ["a", "b", "c"]


@pytest.fixture
def truncated_reader():
    episodes = [{"state": np.ones(4), "image": np.ones((4, 8, 8, 3), "u1")} for _ in range(3)]
    episodes[2]["image"] = episodes[2]["image"][:3]
    return create_reader(episodes)


def test_inspection_names_a_truncated_episode(truncated_reader):
    [error] = inspect_episodes(truncated_reader).episode_errors
    assert error.startswith("data, episode 2: 'image'")


@pytest.mark.parametrize(
    ("specs", "bad_count"), [({"state": Spec(())}, 0), ({"image": Spec((8, 8, 3), tf.uint8)}, 1)]
)
def test_validation_reads_only_needed_keys(truncated_reader, specs, bad_count):
    generator = EpisodeInputGenerator(truncated_reader)
    report = generator.validate_data(create_noop_preprocessor(specs), "train")
    assert (report.record_count, report.bad_record_count) == (3, bad_count)


def create_large_steps(index):
    """Returns 40 steps of 4 KiB, each of which starts with its episode and its step."""
    steps = np.zeros((40, 1024), np.float32)
    steps[:, 0], steps[:, 1] = index, np.arange(40)
    return {"frame": steps}


class SequentialReader(ShardedReader):
    def _read_file(self, path):
        return (create_episode(i, create_large_steps(i), bytes_read=40 * 4096) for i in range(200))


@pytest.fixture(params=["indexed", "sequential"])
def streamed_epoch(request, tmp_path):
    """One epoch of 200 episodes, with memory for 194 steps in a group, as with three cameras."""
    (tmp_path / "shard").touch()
    reader = create_reader(list(map(create_large_steps, range(200))))
    if request.param == "sequential":
        reader = SequentialReader("data", ["frame"], {"": [str(tmp_path / "shard")]})
    step_count = 194 if request.param == "indexed" else 512
    generator = EpisodeInputGenerator(reader, 64, memory_budget_bytes=2 * step_count * 4120)
    dataset = generator.create_dataset(create_noop_preprocessor({"frame": Spec(1024)}), "train")
    return np.array([features.frame[:, :2] for features, _ in dataset.take(125)])


def test_streamed_batches_mix_many_episodes(streamed_epoch):
    assert np.mean([len(set(batch[:, 0])) for batch in streamed_epoch]) > 45


def test_streamed_epoch_has_each_step_once(streamed_epoch):
    assert len(np.unique(streamed_epoch.reshape(-1, 2), axis=0)) == 8000


def test_critic_gets_the_last_step_without_its_invalid_action():
    arrays = {"is_terminal": np.array([0.0, 0, 1]), "action": np.array([10.0, 11, -99])}
    reader = create_reader([arrays], invalid_last_keys={"action"})
    steps = read_steps(reader, {"action": Spec(()), "is_terminal": Spec(2, window=(0, 1))})
    assert steps["action"].tolist() == [10, 11, 11]
