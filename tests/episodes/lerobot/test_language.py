import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from t2r.episodes import open_episodes
from t2r.errors import T2RError
from tests.episodes.lerobot.helpers import add_feature, read_key

EVENT_FIELDS = dict.fromkeys(["role", "content", "style", "camera"], pa.string())
EVENT_TYPE = pa.list_(pa.struct(EVENT_FIELDS | {"tool_calls": pa.list_(pa.string())}))
PERSISTENT_TYPE = pa.list_(pa.struct(EVENT_FIELDS | {"timestamp": pa.float32()}))


def add_persistent(path, *annotations):
    cell = [
        {"role": "assistant", "style": style, "content": content, "timestamp": timestamp}
        for style, content, timestamp in annotations
    ]
    values = pa.array([cell] * 5 + [[]] * 15 + [None], PERSISTENT_TYPE)
    add_feature(path, "language_persistent", values, dtype="language")


def test_persistent_annotation_applies_until_the_next_of_its_style(v3_path):
    add_persistent(v3_path, ("subtask", "lift", 0.3), ("plan", "tidy", 0), ("subtask", "go", 0.1))
    assert (
        read_key(v3_path, "subtask").tolist() == [b"", b"go", b"go", b"lift", b"lift"] + [b""] * 16
    )
    assert read_key(v3_path, "plan").tolist() == [b"tidy"] * 5 + [b""] * 16


def test_simultaneous_annotations_of_one_style_are_rejected(v3_path):
    add_persistent(v3_path, ("subtask", "lift", 0.1), ("subtask", "go", 0.1))
    with pytest.raises(T2RError, match="several 'subtask' annotations start at 0.100 s"):
        read_key(v3_path, "subtask")


def test_event_applies_to_its_step_and_its_column_is_json(v3_path):
    event = {"role": "user", "content": "stop", "style": "interjection", "camera": None}
    event["tool_calls"] = ['{"type": "function"}']
    values = pa.array([[], [event]] + [[]] * 19, EVENT_TYPE)
    add_feature(v3_path, "language_events", values, dtype="language")
    episode = open_episodes(v3_path).episodes()[0]
    assert episode.read("interjection", 0, 3).tolist() == [b"", b"stop", b""]
    assert list(map(json.loads, episode.read("language_events", 0, 2))) == [[], [event]]


def test_subtask_is_the_text_of_subtask_index(v3_path):
    add_feature(v3_path, "subtask_index", np.resize([1, 0, -1], 21), dtype="int64")
    table = pa.table({"subtask_index": [0, 1], "subtask": ["go", "lift"]})
    pq.write_table(table, v3_path / "meta/subtasks.parquet")
    assert read_key(v3_path, "subtask").tolist() == [b"lift", b"go", b""] * 7


def test_unlisted_task_index_is_named(v3_path):
    add_feature(v3_path, "task_index", [9] * 21, dtype="int64")
    with pytest.raises(T2RError, match="tasks.parquet has no task_index 9"):
        read_key(v3_path, "task")
