import itertools
import time

import keras
import numpy as np
import pytest

from t2r.data import EpisodeInputGenerator, EpisodeLog, ReplayInputGenerator
from t2r.errors import T2RError
from t2r.models import AbstractT2RModel
from t2r.reference import ReachCritic
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.training import train_eval_model
from tests.fixtures.models import create_noop_preprocessor

PAIR_SPECS = {"x": Spec((2, 1), window=(0, 1))}
PREPROCESSOR = create_noop_preprocessor(PAIR_SPECS, {"importance_weight": Spec(())})


class IdentityLossModel(AbstractT2RModel):
    """The unweighted loss of a step equals its feature x."""

    def __init__(self, weighted=True):
        super().__init__(create_optimizer_fn=lambda: keras.optimizers.SGD(0.0))
        self._weighted = weighted
        self.scale = keras.layers.Dense(1, kernel_initializer="ones")

    def get_feature_specification(self, mode):
        return {"x": Spec(1)}

    def get_label_specification(self, mode):
        return {"importance_weight": Spec(())} if self._weighted else {}

    def inference_network_fn(self, features, labels, mode):
        return {"y": self.scale(features.x)[:, 0]}

    def model_train_fn(self, features, labels, inference_outputs, mode):
        return inference_outputs["y"] * labels.get("importance_weight", 1)


def write_episodes(directory, *first_values, length=5):
    """Writes one file per value, with an episode whose x counts up from that value."""
    log = EpisodeLog(directory, {"x": Spec(1, is_sequence=True)})
    for first_value in first_values:
        log.write([{"x": first_value + np.arange(length)[:, None]}])


def sample_pairs(batches, batch_count=10):
    windows = [features.x.numpy()[..., 0] for features, _ in itertools.islice(batches, batch_count)]
    return set(map(tuple, np.concatenate(windows)))


def list_pairs(*first_values):
    return {(value, value + 1) for start in first_values for value in range(start, start + 4)}


def start_replay(directory):
    generator = ReplayInputGenerator(directory, 512, capacity=12)
    return iter(generator.create_dataset(PREPROCESSOR, "train"))


def test_replay_starts_with_the_most_recent_complete_files(tmp_path):
    write_episodes(tmp_path, 0, 10, 20, 30)
    (tmp_path / "train/.incomplete.tfrecord").write_bytes(b"\x05")
    assert sample_pairs(start_replay(tmp_path)) == list_pairs(20, 30)


def test_new_file_evicts_the_oldest_episode(tmp_path):
    write_episodes(tmp_path, 0, 10, 20)
    batches = start_replay(tmp_path)
    assert sample_pairs(batches) == list_pairs(10, 20)
    (tmp_path / "train/.incomplete.tfrecord").write_bytes(b"\x05")
    write_episodes(tmp_path, 30)
    time.sleep(0.3)
    sample_pairs(batches, 100)  # Drains the prefetched batches.
    assert sample_pairs(batches) == list_pairs(20, 30)


@pytest.fixture(scope="module")
def prioritized_replay(tmp_path_factory):
    """The buffer of one episode with the priorities 1, 1, 2 and 4, and a batch from it."""
    write_episodes(directory := tmp_path_factory.mktemp("replay"), 0)
    generator = ReplayInputGenerator(directory, 4000, priority_exponent=1, importance_exponent=1)
    dataset = generator.create_dataset(PREPROCESSOR, "train")
    generator.buffer.set_priorities([0, 1, 2, 3, 4, 99], [1, 1, 2, 4, 7, 7])
    features, labels = next(iter(dataset))
    return generator.buffer, features.x.numpy()[:, 0, 0].astype(int), labels.importance_weight


def test_final_and_absent_steps_keep_priority_zero(prioritized_replay):
    buffer, _, _ = prioritized_replay
    assert buffer.get_priorities([3, 4, 99]).tolist() == [4, 0, 0]


def test_sampling_is_proportional_to_priority(prioritized_replay):
    _, steps, _ = prioritized_replay
    np.testing.assert_allclose(np.bincount(steps) / 4000, [1 / 8, 1 / 8, 1 / 4, 1 / 2], atol=0.03)


def test_importance_weights_are_inverse_to_priority(prioritized_replay):
    _, steps, weights = prioritized_replay
    np.testing.assert_allclose(weights, np.array([1, 1, 0.5, 0.25])[steps])


def test_nan_priority_is_rejected(prioritized_replay):
    buffer, _, _ = prioritized_replay
    with pytest.raises(T2RError, match="finite and above 0"):
        buffer.set_priorities([0], [np.nan])


def train_and_get_priorities(directory, options):
    generator = ReplayInputGenerator(directory, 16, priority_exponent=0.5)
    model_dir = directory / "run"
    train_eval_model(
        IdentityLossModel(), generator, None, 45, model_dir=model_dir, log_every_steps=10, **options
    )
    return generator.buffer.get_priorities(np.arange(15))


@pytest.mark.parametrize("options", [{}, {"jit_compile": False}, {"num_replicas": 2}], ids=str)
def test_losses_set_priorities_that_persist_across_restarts(options, tmp_path):
    write_episodes(tmp_path, 1, 6, 11)
    expected = np.sqrt(np.arange(1, 16))
    np.testing.assert_allclose(train_and_get_priorities(tmp_path, options), expected, rtol=1e-4)
    # The run is complete, so the second call only restores the priorities.
    np.testing.assert_allclose(train_and_get_priorities(tmp_path, options), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("weighted", "options", "message"),
    [(False, {}, "biased unless"), (True, {"gradient_accumulation_steps": 2}, "accumulation")],
)
def test_prioritized_replay_rejects_incompatible_training(weighted, options, message, tmp_path):
    write_episodes(tmp_path, 1)
    generator = ReplayInputGenerator(tmp_path, 16, priority_exponent=0.5)
    with pytest.raises(T2RError, match=message):
        train_eval_model(
            IdentityLossModel(weighted), generator, model_dir=tmp_path / "run", **options
        )


def test_appending_files_does_not_change_the_holdout(tmp_path):
    def read_holdout():
        generator = EpisodeInputGenerator(tmp_path, 512, eval_fraction=0.25)
        return sample_pairs(generator.create_dataset(create_noop_preprocessor(PAIR_SPECS), "eval"))

    write_episodes(tmp_path, *range(0, 200, 10), length=1)
    expected = read_holdout()
    write_episodes(tmp_path, 200, 210, length=1)
    assert len(expected) in (4, 5, 6)
    assert {pair for pair in read_holdout() if pair[0] < 200} == expected


def test_critic_rejects_a_reward_at_the_last_step(tmp_path):
    episode = {
        "state": np.zeros((3, 8)),
        "action": np.zeros((3, 2)),
        "reward": [0, 0, 1],
        "is_terminal": [0, 0, 1],
    }
    specs = {key: Spec(np.shape(values)[1:], is_sequence=True) for key, values in episode.items()}
    EpisodeLog(tmp_path, specs).write([episode])
    with pytest.raises(T2RError, match="reward 1.0 of the last step would be ignored"):
        ReplayInputGenerator(tmp_path).create_dataset(ReachCritic().preprocessor, "train")
