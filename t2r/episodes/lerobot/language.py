"""Derives one text per step from LeRobot's task tables and language annotations."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from t2r.episodes.lerobot.catalog import read_json_lines
from t2r.episodes.lerobot.parquet import open_parquet

PERSISTENT_COLUMN = "language_persistent"
EVENTS_COLUMN = "language_events"
# The styles with at most one text per step. The others have one per camera or per rephrasing.
STYLE_COLUMNS = {
    "subtask": PERSISTENT_COLUMN,
    "plan": PERSISTENT_COLUMN,
    "memory": PERSISTENT_COLUMN,
    "motion": PERSISTENT_COLUMN,
    "interjection": EVENTS_COLUMN,
}

type Annotations = Sequence[Mapping[str, Any]] | None


class TextTable:
    """The texts to which the column `<name>_index` refers.

    Args:
        path: A Parquet or JSON Lines file.
        name: 'task' or 'subtask'.
    """

    def __init__(self, path: str, name: str) -> None:
        self._path = path
        self._index_key = f"{name}_index"
        if path.endswith(".jsonl"):
            rows = read_json_lines(path, self._index_key, name)
            self._texts = {row[self._index_key]: row[name].encode() for row in rows}
            return
        with open_parquet(path) as file:
            columns = file.read().to_pydict()
            texts = columns.get(name) or columns["__index_level_0__"]  # A DataFrame's index.
            indices = columns.get(self._index_key, range(len(texts)))
            self._texts = dict(zip(indices, map(str.encode, texts), strict=True))
        if name == "subtask":
            self._texts.setdefault(-1, b"")  # The step is not annotated.

    def look_up(self, indices: np.ndarray) -> np.ndarray:
        """Returns the text of each index as bytes. Raises ValueError if one is not listed."""
        try:
            return np.array([self._texts[index] for index in indices.ravel().tolist()], object)
        except KeyError as error:
            raise ValueError(f"{self._path} has no {self._index_key} {error}") from None


def format_annotations(cells: Sequence[Annotations]) -> np.ndarray:
    """Returns the annotations of each step as a JSON list, in UTF-8."""
    texts = [json.dumps(cell or [], ensure_ascii=False).encode() for cell in cells]
    return np.array(texts, object)


def select_texts(cells: Sequence[Annotations], style: str, timestamps: np.ndarray) -> np.ndarray:
    """Returns the text of `style` that applies at each step, or b'' if there is none.

    A persistent annotation applies from its timestamp until the next one of its style. An event
    has no timestamp, and applies to the step that stores it.

    Raises:
        ValueError: Different texts apply at one step.
    """
    texts = []
    for cell, timestamp in zip(cells, timestamps.tolist(), strict=True):
        candidates = [
            (start_time, annotation["content"] or "")
            for annotation in cell or ()
            if annotation["style"] == style
            if (start_time := annotation.get("timestamp", timestamp)) <= timestamp
        ]
        latest_time, text = max(candidates, default=(timestamp, ""))
        if any(time == latest_time and other != text for time, other in candidates):
            raise ValueError(f"several '{style}' annotations start at {latest_time:.3f} s")
        texts.append(text.encode())
    return np.array(texts, object)
