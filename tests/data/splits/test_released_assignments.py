"""Pins the holdout of each kind of data. A change would make existing runs score training data."""

import numpy as np
import tensorflow as tf

from t2r.data import (
    DefaultRecordInputGenerator,
    EpisodeInputGenerator,
    EpisodeLog,
    RecordWriter,
    TaskRecordInputGenerator,
)
from t2r.preprocessors.meta_preprocessor import MetaPreprocessor
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures.models import create_noop_preprocessor, serialize_example, write_records

SPECS = {"id": Spec((), tf.int64)}


def read_eval_ids(generator):
    dataset = generator.create_dataset(create_noop_preprocessor(SPECS), "eval")
    return [int(value) for features, _ in dataset for value in features.id]


def test_record_assignment_is_unchanged(tmp_path):
    path = write_records(tmp_path / "data", [serialize_example(id=index) for index in range(30)])
    held_out_ids = read_eval_ids(DefaultRecordInputGenerator(path, eval_fraction=0.3))
    assert held_out_ids == [3, 7, 11, 15, 19, 23, 27]


def test_task_file_assignment_is_unchanged(tmp_path):
    for index in range(12):
        write_records(tmp_path / f"task{index:02}", [serialize_example(id=index)] * 2)
    preprocessor = MetaPreprocessor(
        create_noop_preprocessor(SPECS, {"y": Spec((), tf.int64, name="id")}), 1, 1
    )
    generator = TaskRecordInputGenerator(tmp_path, eval_fraction=0.3)
    [(features, _)] = generator.create_dataset(preprocessor, "eval")
    held_out_ids = features.condition.features.id.numpy().ravel().tolist()
    assert held_out_ids == [3, 7, 11]


def test_record_writer_assignment_is_unchanged(tmp_path):
    with RecordWriter(tmp_path / "data", SPECS, validation_fraction=0.3, seed=7) as writer:
        for index in range(30):
            writer.write({"id": index}, group=f"group{index}" if index >= 15 else None)
    held_out_ids = read_eval_ids(DefaultRecordInputGenerator(tmp_path / "data/validation"))
    assert held_out_ids == [6, 16, 19, 21, 22, 24, 28]


def test_indexed_episode_assignment_is_unchanged(tmp_path):
    np.savez(tmp_path / "data.npz", id=np.arange(30), episode_ends=np.arange(1, 31))
    held_out_ids = read_eval_ids(EpisodeInputGenerator(tmp_path / "data.npz", eval_fraction=0.3))
    assert held_out_ids == [0, 2, 5, 10, 13, 15, 18, 23, 26]


def test_sharded_episode_assignment_is_unchanged(tmp_path):
    log = EpisodeLog(tmp_path, {"id": Spec((), tf.int64, is_sequence=True)})
    for first_id in range(0, 30, 3):
        log.write([{"id": [first_id + offset]} for offset in range(3)])
    held_out_ids = read_eval_ids(EpisodeInputGenerator(tmp_path, eval_fraction=0.3))
    assert held_out_ids == [0, 2, 4, 8, 9, 13, 15, 19, 23]
