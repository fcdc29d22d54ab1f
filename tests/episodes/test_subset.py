import numpy as np
import pytest

from t2r.batch.conversion import convert_dataset
from t2r.data import EpisodeInputGenerator
from t2r.data.splits import separate_train_and_eval_sets
from t2r.episodes import open_episodes
from t2r.errors import T2RError
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures import episode_files
from tests.fixtures.models import create_noop_preprocessor

EPISODES = episode_files.create_episodes([3] * 6)
PREPROCESSOR = create_noop_preprocessor({"state": Spec(3)})


@pytest.fixture(params=["write_npz_files", "write_hdf5", "write_rlds", "write_records"])
def dataset_path(request, tmp_path):
    return getattr(episode_files, request.param)(tmp_path / "data", EPISODES)


@pytest.fixture
def npz_path(tmp_path):
    return episode_files.write_npz_files(tmp_path / "data", EPISODES)


def read_states(generator, mode):
    batches = generator.read_one_pass(PREPROCESSOR, mode)
    return np.concatenate([features.state for features, _ in batches])


def read_numbers(generator, mode):
    return sorted(set(read_states(generator, mode)[:, 0].tolist()))


def separate(path, stored_split=None, eval_options=None, **options):
    training = EpisodeInputGenerator(path, **options)
    evaluation = EpisodeInputGenerator(path, **eval_options or options)
    split = separate_train_and_eval_sets(training, {"eval": evaluation}, PREPROCESSOR, stored_split)
    return split, training, evaluation


def test_options_select_training_and_evaluation_episodes(dataset_path):
    options = {"episodes": ["0:4"], "exclude_episodes": [1], "eval_episodes": [2, 5]}
    _, training, evaluation = separate(dataset_path, **options)
    assert (read_numbers(training, "train"), read_numbers(evaluation, "eval")) == ([0, 3], [2, 5])


def test_each_generator_can_have_its_own_range(npz_path):
    _, training, evaluation = separate(npz_path, None, {"episodes": "4:"}, episodes=range(4))
    assert (read_numbers(training, "train"), read_numbers(evaluation, "eval")) == (
        [0, 1, 2, 3],
        [4, 5],
    )


def test_resumed_run_cannot_evaluate_on_former_training_episodes(npz_path):
    split, _, _ = separate(npz_path, eval_episodes=[5])
    with pytest.raises(T2RError, match="data that this run trains on"):
        separate(npz_path, split, eval_episodes=[4])


def test_holdout_is_not_empty_without_episode_zero(npz_path):
    _, training, evaluation = separate(npz_path, episodes="1:4")
    assert (read_numbers(training, "train"), read_numbers(evaluation, "eval")) == ([2, 3], [1])


def test_corrupt_file_is_named_and_can_be_excluded(tmp_path):
    np.savez(tmp_path / "a", state=np.ones(3))
    (tmp_path / "b.npz").write_bytes(b"truncated")
    with pytest.raises(T2RError, match=r"(?s)b.npz cannot be read.*\['b.npz'\] to exclude_ep"):
        open_episodes(tmp_path).episodes()
    assert len(open_episodes(tmp_path, exclude_episodes=["b.npz"]).episodes()) == 1


@pytest.mark.parametrize(
    ("entry", "message"), [(1, "'log_2.npz' or 'log_1.npz'"), ("log_3.npz", "no such episode")]
)
def test_ambiguous_or_unknown_entry_is_rejected(tmp_path, entry, message):
    for number in (1, 2):
        np.savez(tmp_path / f"log_{number}", state=np.ones(3))
    with pytest.raises(T2RError, match=message):
        open_episodes(tmp_path, exclude_episodes=[entry])


def write_log(path, step_count):
    np.savez(path, state=np.arange(step_count)[:, None].repeat(3, 1))


def test_single_log_holds_out_its_final_steps(tmp_path):
    write_log(tmp_path / "log", 20)
    _, training, evaluation = separate(tmp_path)
    assert read_numbers(training, "train") == list(range(18))
    assert read_numbers(evaluation, "eval") == [18, 19]


def test_held_out_steps_stay_the_same_when_the_log_grows(tmp_path):
    write_log(tmp_path / "log", 20)
    split, _, _ = separate(tmp_path)
    write_log(tmp_path / "log", 30)
    _, training, evaluation = separate(tmp_path, split)
    assert read_numbers(training, "train") == [*range(18), *range(20, 30)]
    assert read_numbers(evaluation, "eval") == [18, 19]


@pytest.mark.parametrize(
    ("options", "expected_counts"),
    [
        ({"exclude_episodes": [0]}, {"train": 3, "validation": 2}),
        ({"episodes": [0]}, {"train": 1, "validation": 2}),
        ({"eval_episodes": [0]}, {"train": 3, "validation": 1, "unassigned": 2}),
    ],
)
def test_conversion_writes_each_selected_episode_once(npz_path, tmp_path, options, expected_counts):
    convert_dataset(npz_path, tmp_path / "first", read_options={"eval_episodes": "4:"})
    result = convert_dataset(tmp_path / "first", tmp_path / "second", read_options=options)
    assert result["splits"] == expected_counts
