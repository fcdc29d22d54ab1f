"""No evaluation set contains training data, regardless of the generators' own settings."""

import json
import logging
import shutil

import h5py
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from t2r import ModeKeys, T2RError
from t2r.data import (
    AbstractInputGenerator,
    DefaultRecordInputGenerator,
    EpisodeInputGenerator,
    EpisodeLog,
    ReplayInputGenerator,
    open_episodes,
)
from t2r.data.batch_request import Batches
from t2r.data.splits import apply_stored_split, separate_train_and_eval_sets
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures.models import create_noop_preprocessor, serialize_example, write_records

PREPROCESSOR = create_noop_preprocessor({"id": Spec(())})


def write_npz(directory, ids):
    directory.mkdir(exist_ok=True)
    for episode_id in ids:
        np.savez(directory / f"episode{episode_id}.npz", id=np.full(3, episode_id, np.float32))
    return directory


def write_shards(directory, ids):
    log = EpisodeLog(directory, {"id": Spec((), is_sequence=True)})
    for episode_id in ids:
        log.write([{"id": np.full(3, episode_id, np.float32)}])
    return directory


def write_hdf5(path, splits):
    with h5py.File(path, "w") as file:
        for name, ids in splits.items():
            file[f"mask/{name}"] = [f"demo_{episode_id}" for episode_id in ids]
            for episode_id in ids:
                file[f"data/demo_{episode_id}/id"] = np.full(3, episode_id, np.float32)
    return path


def write_id_records(path, ids):
    return write_records(path, [serialize_example(id=float(record_id)) for record_id in ids])


def read_ids(generator, mode):
    if isinstance(generator, EpisodeInputGenerator):
        selections = generator.get_selections(mode)
        return {get_id(episode) for selection in selections for episode in selection.episodes()}
    batches = generator.read_one_pass(PREPROCESSOR, mode)
    return {int(value) for features, _ in batches for value in features.id}


def get_id(episode):
    return int(episode.read("id")[0])


def separate_generators(train_generator, eval_generator, stored_split=None):
    """Returns the split as a checkpoint stores it, the training ids and the evaluation ids."""
    split = separate_train_and_eval_sets(
        train_generator, {"eval": eval_generator}, PREPROCESSOR, stored_split, bool(stored_split)
    )
    ids = read_ids(train_generator, ModeKeys.TRAIN), read_ids(eval_generator, ModeKeys.EVAL)
    return json.loads(json.dumps(split)), *ids


def separate_episodes(path, stored_split=None, **options):
    return separate_generators(
        *(EpisodeInputGenerator(path, **options) for _ in range(2)), stored_split
    )


@pytest.fixture(scope="module")
def episodes(tmp_path_factory):
    return write_npz(tmp_path_factory.mktemp("episodes"), range(20))


def test_default_holdout_is_a_tenth_of_the_episodes(episodes):
    _, training_ids, eval_ids = separate_episodes(episodes)
    assert sorted([*training_ids, *eval_ids]) == list(range(20))
    assert len(eval_ids) in (2, 3)


def test_held_out_episodes_are_logged(episodes, caplog):
    with caplog.at_level(logging.INFO, "absl"):
        _, _, eval_ids = separate_episodes(episodes)
    assert all(f"episode{episode_id}.npz" in caplog.text for episode_id in eval_ids)


@given(st.sampled_from([0, 0.2, 0.5]), st.sampled_from([0, 0.2, 0.5]), st.booleans())
def test_any_fractions_partition_the_episodes(episodes, train_fraction, eval_fraction, is_same):
    train_generator = EpisodeInputGenerator(episodes, eval_fraction=train_fraction)
    eval_generator = EpisodeInputGenerator(f"{episodes}/", eval_fraction=eval_fraction)
    _, training_ids, eval_ids = separate_generators(
        train_generator, train_generator if is_same else eval_generator
    )
    assert sorted([*training_ids, *eval_ids]) == list(range(20))
    expected = max(train_fraction, 0 if is_same else eval_fraction) or 0.1
    assert len(eval_ids) == pytest.approx(20 * expected, abs=1)


@pytest.mark.parametrize("write_dataset", [write_npz, write_shards])
def test_holdout_is_stable_when_files_are_deleted_added_and_moved(write_dataset, tmp_path):
    path = write_dataset(tmp_path / "data", range(12))
    split, training_ids, eval_ids = separate_episodes(path, eval_fraction=0.3)
    deleted_id = min(training_ids)
    locations = {get_id(episode): episode.location for episode in open_episodes(path).episodes()}
    (path / locations[deleted_id].removesuffix(", episode 0")).unlink()
    write_dataset(path, [99])
    new_path = path.rename(tmp_path / "moved")
    _, *actual = separate_episodes(new_path, split, eval_fraction=0.3)
    assert actual == [training_ids - {deleted_id} | {99}, eval_ids]


def test_replaced_held_out_episode_is_rejected(tmp_path):
    path = write_npz(tmp_path / "data", range(5))
    split, *_ = separate_episodes(path)
    shutil.copy(path / "episode1.npz", path / "episode0.npz")
    with pytest.raises(T2RError, match="'episode0.npz' has changed"):
        separate_episodes(path, split)


def test_holdout_cannot_change_after_training(episodes):
    split, *_ = separate_episodes(episodes, eval_fraction=0.2)
    with pytest.raises(T2RError, match="eval_fraction is 0.5, but this run holds out 0.2"):
        separate_episodes(episodes, split, eval_fraction=0.5)


def test_run_without_holdout_rejects_its_training_data(episodes):
    split = separate_train_and_eval_sets(EpisodeInputGenerator(episodes), {}, PREPROCESSOR)
    with pytest.raises(T2RError, match="contains data that this run trains on"):
        separate_episodes(episodes, split)


def test_stored_split_restricts_only_training_data(episodes, tmp_path):
    split, _, eval_ids = separate_episodes(episodes, eval_fraction=0.2)
    eval_sets = {
        "same": EpisodeInputGenerator(episodes),
        "copy": EpisodeInputGenerator(shutil.copytree(episodes, tmp_path / "copy")),
        "other": EpisodeInputGenerator(write_npz(tmp_path / "other", [50, 51])),
    }
    apply_stored_split(split, eval_sets, PREPROCESSOR)
    actual = [read_ids(generator, ModeKeys.EVAL) for generator in eval_sets.values()]
    assert actual == [eval_ids, eval_ids, {50, 51}]


def test_allow_training_data_disables_the_holdout(episodes):
    eval_generator = EpisodeInputGenerator(episodes, allow_training_data=True)
    _, training_ids, eval_ids = separate_generators(EpisodeInputGenerator(episodes), eval_generator)
    assert training_ids == eval_ids == set(range(20))


@pytest.mark.parametrize(
    "names", [("train", "valid"), ("training", "validation"), ("Train", "Val")]
)
def test_named_splits_need_no_holdout(names, tmp_path):
    path = write_hdf5(tmp_path / "data.hdf5", dict(zip(names, ([0, 1], [2]), strict=True)))
    assert separate_episodes(path)[1:] == ({0, 1}, {2})


def test_splits_without_a_training_name_are_rejected(tmp_path):
    path = write_hdf5(tmp_path / "data.hdf5", {"fit": [0, 1], "test": [2]})
    with pytest.raises(T2RError, match="none is named 'train'"):
        separate_episodes(path)


def test_copies_of_training_episodes_are_omitted(episodes, tmp_path):
    train_generator = EpisodeInputGenerator(episodes)
    eval_generator = EpisodeInputGenerator(write_npz(tmp_path / "mixed", [7, 50]))
    assert separate_generators(train_generator, eval_generator)[2] == {50}


def test_subset_of_training_episodes_is_rejected(episodes):
    train_generator = EpisodeInputGenerator(episodes)
    with pytest.raises(T2RError, match="contains data that this run trains on"):
        separate_generators(train_generator, EpisodeInputGenerator(f"{episodes}/episode1?.npz"))


def test_evaluation_on_replay_directory_is_rejected(tmp_path):
    path = write_shards(tmp_path / "replay", range(2))
    with pytest.raises(T2RError, match="allow_training_data=True"):
        separate_train_and_eval_sets(
            ReplayInputGenerator(path), {"eval": EpisodeInputGenerator(path)}, PREPROCESSOR
        )


@pytest.mark.parametrize("fractions", [(0, 0), (0.3, 0), (0, 0.3)])
def test_records_are_partitioned(fractions, tmp_path):
    path = write_id_records(tmp_path / "data", range(400))
    generators = (
        DefaultRecordInputGenerator(path, 400, eval_fraction=fraction) for fraction in fractions
    )
    _, training_ids, eval_ids = separate_generators(*generators)
    assert sorted([*training_ids, *eval_ids]) == list(range(400))
    assert len(eval_ids) == pytest.approx(400 * (max(fractions) or 0.1), 0.3)


@pytest.fixture
def record_generator(tmp_path):
    write_id_records(tmp_path / "data0", range(20))
    write_id_records(tmp_path / "data1", range(20, 40))
    return DefaultRecordInputGenerator(tmp_path / "data?")


def test_partially_shared_record_files_are_rejected(record_generator, tmp_path):
    with pytest.raises(T2RError, match="Both training and"):
        separate_generators(record_generator, DefaultRecordInputGenerator(tmp_path / "data1"))


def test_copied_records_are_rejected(record_generator, tmp_path):
    path = write_id_records(tmp_path / "copy", reversed(range(15)))
    with pytest.raises(T2RError, match="this run trains on"):
        separate_generators(record_generator, DefaultRecordInputGenerator(path))


def test_minority_of_duplicate_records_is_accepted(record_generator, tmp_path):
    path = write_id_records(tmp_path / "other", [0, 50, 51])
    _, training_ids, _ = separate_generators(record_generator, DefaultRecordInputGenerator(path))
    assert training_ids == set(range(40))


class CustomGenerator(AbstractInputGenerator):
    def __init__(self, ids):
        super().__init__()
        self.ids = np.float32(ids)

    def _create_batches(self, request):
        return Batches(tf.data.Dataset.from_tensors(({"id": self.ids}, {})))


@pytest.mark.parametrize(("eval_ids", "expects_warning"), [([0, 1, 7], True), ([0, 6, 7], False)])
def test_overlap_of_custom_generators_logs_a_warning(eval_ids, expects_warning, caplog):
    separate_train_and_eval_sets(
        CustomGenerator(range(5)), {"eval": CustomGenerator(eval_ids)}, PREPROCESSOR
    )
    assert ("contains data that this run trains on" in caplog.text) == expects_warning


def test_stored_split_applies_to_a_glob(episodes):
    split, _, eval_ids = separate_episodes(episodes, eval_fraction=0.2)
    generator = EpisodeInputGenerator(f"{episodes}/episode1?.npz")
    apply_stored_split(split, {"eval": generator}, PREPROCESSOR)
    assert read_ids(generator, ModeKeys.EVAL) == eval_ids & set(range(10, 20))


def test_stored_split_applies_to_a_moved_and_edited_dataset(tmp_path):
    path = write_npz(tmp_path / "data", range(20))
    split, _, eval_ids = separate_episodes(path, eval_fraction=0.2)
    (path / "episode1.npz").unlink()
    generator = EpisodeInputGenerator(path.rename(tmp_path / "moved"), eval_fraction=0.2)
    apply_stored_split(split, {"eval": generator}, PREPROCESSOR)
    assert read_ids(generator, ModeKeys.EVAL) == eval_ids


@pytest.mark.parametrize(
    ("write_dataset", "generator_class"),
    [(write_npz, EpisodeInputGenerator), (write_id_records, DefaultRecordInputGenerator)],
)
def test_training_data_from_before_a_resume_is_rejected(write_dataset, generator_class, tmp_path):
    first_path = write_dataset(tmp_path / "first", range(3))
    second_path = write_dataset(tmp_path / "second", range(5, 8))
    split, *_ = separate_generators(generator_class(first_path), generator_class(second_path))
    split = separate_train_and_eval_sets(
        generator_class(second_path), {}, PREPROCESSOR, split, True
    )
    with pytest.raises(T2RError, match="contains data that this run trains on"):
        separate_generators(generator_class(second_path), generator_class(first_path), split)


def test_mixture_keeps_its_holdouts_when_it_is_reordered_or_reduced(episodes, tmp_path):
    other_path = write_npz(tmp_path / "other", range(50, 60))
    split, training_ids, eval_ids = separate_episodes([episodes, other_path])
    assert separate_episodes([other_path, episodes], split)[1:] == (training_ids, eval_ids)
    eval_generator = EpisodeInputGenerator([episodes])
    *_, actual_ids = separate_generators(EpisodeInputGenerator(other_path), eval_generator, split)
    assert actual_ids == eval_ids & set(range(20))


def test_changed_rename_is_rejected_in_training_and_in_evaluation(episodes):
    split, *_ = separate_episodes(episodes)
    generator = EpisodeInputGenerator(episodes, rename={"id": "id[:1]"})
    with pytest.raises(T2RError, match="with rename={}, not"):
        separate_train_and_eval_sets(generator, {}, PREPROCESSOR, split, True)
    with pytest.raises(T2RError, match="with rename={}, not"):
        apply_stored_split(split, {"eval": generator}, PREPROCESSOR)


def test_format_1_run_with_only_an_eval_fraction_resumes_repeatedly(episodes):
    split = None
    for _ in range(2):
        eval_sets = {"eval": EpisodeInputGenerator(episodes, eval_fraction=0.2)}
        split = separate_train_and_eval_sets(
            EpisodeInputGenerator(episodes), eval_sets, PREPROCESSOR, split, True
        )
    assert (split["eval_fraction"], split["scores_training_data"]) == (0, True)
