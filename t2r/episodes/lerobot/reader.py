"""Maps the features of a LeRobot dataset to the keys of its episodes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from t2r.episodes.cache import READ_CACHE
from t2r.episodes.lerobot import cameras, language
from t2r.episodes.lerobot.catalog import Catalog
from t2r.episodes.lerobot.info import (
    Feature,
    get_dimensions,
    get_frame_rate,
    get_media_settings,
    read_info,
)
from t2r.episodes.lerobot.parquet import Rows, convert_to_numpy
from t2r.episodes.reader import Dimensions, Episode, IndexedReader
from t2r.episodes.video import match_frames
from t2r.errors import wrap_errors
from t2r.io import filesystem

type _ReadFn = Callable[[int, str, slice], np.ndarray]


class LeRobotReader(IndexedReader):
    """Reads a LeRobot directory.

    In addition to the stored features, `task` is the text of `task_index`, and `subtask`, `plan`,
    `memory`, `motion` and `interjection` are the language annotations that apply at each step.
    The totals and shapes in info.json are often stale, so they are taken from the data files.
    """

    def __init__(self, directory: str) -> None:
        self.path = directory
        info = read_info(directory)
        self.format = f"LeRobot {info['codebase_version']}"
        self.frame_rate = get_frame_rate(info)
        self._catalog = Catalog(directory, info)
        features = info["features"]
        self._camera_settings = {
            key: get_media_settings(feature)
            for key, feature in features.items()
            if feature["dtype"] in ("image", "video")
        }
        self.dimensions = self._collect_dimensions(features)
        self._text_tables: dict[str, language.TextTable] = {}
        self._read_fns = self._create_read_fns(features)
        episodes = [
            Episode(
                index,
                f"{directory}, episode {index}",
                length,
                functools.partial(self._fetch_steps, index),
            )
            for index, length in self._catalog.lengths.items()
        ]
        next_index = max(self._catalog.lengths, default=-1) + 1
        for index, (path, error) in enumerate(self._catalog.errors.items(), next_index):
            episodes.append(Episode.from_error(index, path, error))
        splits = _find_splits(info.get("splits") or {}, episodes)
        super().__init__(directory, list(self._read_fns), episodes, splits)

    def _collect_dimensions(self, features: Mapping[str, Feature]) -> dict[str, Dimensions]:
        dimensions = {}
        for key, feature in features.items():
            if key not in self._camera_settings:
                if names := get_dimensions(feature):
                    dimensions[key] = names
            elif cameras.is_in_millimeters(self._camera_settings[key], feature["dtype"]):
                dimensions[key] = Dimensions(units=("mm",))
        return dimensions

    def _create_read_fns(self, features: Mapping[str, Feature]) -> dict[str, _ReadFn]:
        by_dtype = {
            "video": self._read_video,
            "image": self._read_images,
            "language": self._read_annotations,
        }
        read_fns: dict[str, _ReadFn] = {
            key: by_dtype.get(feature["dtype"], self._read_column)
            for key, feature in features.items()
        }
        if "task_index" in features:
            read_fns.setdefault("task", self._read_indexed_text)
        for style, column in language.STYLE_COLUMNS.items():
            if column in features:
                read_fns.setdefault(style, self._read_style)
        if "subtask_index" in features and filesystem.is_file(f"{self.path}/meta/subtasks.parquet"):
            read_fns.setdefault("subtask", self._read_indexed_text)
        return read_fns

    def _fetch_steps(self, episode_index: int, key: str, steps: slice) -> np.ndarray:
        return self._read_fns[key](episode_index, key, steps)

    def _read_rows(self, episode_index: int, key: str, steps: slice) -> list[Rows]:
        """Returns views of the cached blocks that contain `steps`."""
        views = []
        start, stop = steps.start, steps.stop  # Relative to the current span.
        for file, block, first_row, stop_row in self._catalog.find_spans(episode_index):
            row_count = stop_row - first_row
            if start <= row_count if start == stop else start < row_count:
                rows = slice(first_row + max(start, 0), first_row + min(stop, row_count))
                views.append(file.read_block(key, block)[rows])
                if stop <= row_count:
                    break
            start -= row_count
            stop -= row_count
        return views

    def _read_column(self, episode_index: int, key: str, steps: slice) -> np.ndarray:
        views = self._read_rows(episode_index, key, steps)
        if len(views) == 1 and isinstance(views[0], np.ndarray):
            return views[0].copy()
        with wrap_errors(self._describe_column(episode_index, key)):
            return np.concatenate([convert_to_numpy(view) for view in views] or [np.empty(0)])

    def _read_cells(self, episode_index: int, key: str, steps: slice) -> list[Any]:
        views = self._read_rows(episode_index, key, steps)
        return [
            cell
            for view in views
            for cell in (view.tolist() if isinstance(view, np.ndarray) else view.to_pylist())
        ]

    def _describe_column(self, episode_index: int, key: str) -> str:
        spans = self._catalog.find_spans(episode_index)
        return f"{spans[0].file.path if spans else self.path}, episode {episode_index}: '{key}'"

    def _read_images(self, episode_index: int, key: str, steps: slice) -> np.ndarray:
        views = self._read_rows(episode_index, key, steps)
        if views and isinstance(views[0], np.ndarray):  # The pixels are stored as nested lists.
            return np.concatenate(views)
        cells = self._read_cells(episode_index, key, steps)
        with wrap_errors(self._describe_column(episode_index, key)):
            return cameras.convert_images(cells, self.path, self._camera_settings[key])

    def _read_video(self, episode_index: int, key: str, steps: slice) -> np.ndarray:
        positions = READ_CACHE.get(self._find_frames, episode_index, key)[steps]
        file = self._catalog.get_video_file(episode_index, key)
        return cameras.read_video_frames(file, positions, self._camera_settings[key])

    def _find_frames(self, episode_index: int, key: str) -> np.ndarray:
        """Returns the position of each step's frame, among the frames of that episode only.

        LeRobot writes one frame per step at a nominal rate, even if the timestamps are measured.
        So the timestamps are used only if the number of frames differs from the number of steps.
        """
        file = self._catalog.get_video_file(episode_index, key)
        time_range = self._catalog.find_time_range(episode_index, key)
        index = file.index
        frames = index.find_range(*time_range) if time_range else range(len(index.times))
        length = self._catalog.lengths[episode_index]
        if len(frames) == length or length == 0:
            return np.arange(frames.start, frames.start + length)
        step_times = self._read_timestamps(episode_index, slice(0, length))
        step_times += time_range[0] if time_range else 0
        with wrap_errors(f"{file.path}, episode {episode_index}"):
            return frames.start + match_frames(index.times[frames.start : frames.stop], step_times)

    def _read_timestamps(self, episode_index: int, steps: slice) -> np.ndarray:
        return self._read_column(episode_index, "timestamp", steps).ravel().astype(float)

    def _read_annotations(self, episode_index: int, key: str, steps: slice) -> np.ndarray:
        return language.format_annotations(self._read_cells(episode_index, key, steps))

    def _read_style(self, episode_index: int, style: str, steps: slice) -> np.ndarray:
        cells = self._read_cells(episode_index, language.STYLE_COLUMNS[style], steps)
        return language.select_texts(cells, style, self._read_timestamps(episode_index, steps))

    def _read_indexed_text(self, episode_index: int, key: str, steps: slice) -> np.ndarray:
        if key not in self._text_tables:
            suffix = "parquet" if self._catalog.has_shared_files or key == "subtask" else "jsonl"
            self._text_tables[key] = language.TextTable(f"{self.path}/meta/{key}s.{suffix}", key)
        indices = self._read_column(episode_index, f"{key}_index", steps)
        return self._text_tables[key].look_up(indices)


def _find_splits(
    index_ranges: Mapping[str, str], episodes: Sequence[Episode]
) -> dict[str, list[int]] | None:
    """Returns the positions in each split. An unreadable metadata file is in every split."""
    if len(index_ranges) < 2:
        return None  # A single split covers the entire dataset, even if its range is stale.
    splits = {}
    for name, index_range in index_ranges.items():
        start, stop = map(int, index_range.split(":"))
        splits[name] = [
            position
            for position, episode in enumerate(episodes)
            if start <= episode.index < stop or episode.error
        ]
    return splits
