"""Lists the episodes of a LeRobot dataset, and finds the rows and the video files of each."""

import bisect
import json
import math
import posixpath
import re
from collections.abc import Callable, Mapping
from typing import Any

from t2r.episodes.lerobot.info import read_metadata_file
from t2r.episodes.lerobot.parquet import DataFile, RowSpan, open_parquet
from t2r.episodes.limits import MAX_EPISODES, validate_count
from t2r.episodes.video import VideoFile
from t2r.errors import T2RError, wrap_errors
from t2r.io import filesystem
from t2r.io.file_patterns import expand_glob

_TEMPLATE_FIELD = re.compile(r"{(\w+)(?::(0?\dd))?}")
_LOCATION_COLUMN = re.compile(r"episode_index|length|(data|videos/.+)/\w+_(index|timestamp)")


class Catalog:
    """The episode metadata of a dataset. Data and video files are opened on demand.

    Args:
        directory: The dataset.
        info: The content of its info.json.

    Attributes:
        has_shared_files: Whether a file contains several episodes, as in v3.0.
        lengths: The step count of each episode index, sorted by index.
        errors: The error of each metadata file that cannot be read.
    """

    def __init__(self, directory: str, info: Mapping[str, Any]) -> None:
        self._directory = directory
        self._info = info
        self.has_shared_files = info["codebase_version"] == "v3.0"
        self.errors: dict[str, T2RError] = {}
        rows = self._read_parquet_rows() if self.has_shared_files else self._read_json_rows()
        # A resumed recording can list an episode twice. As in LeRobot, the last entry applies.
        self._rows = {row["episode_index"]: row for row in rows}
        self.lengths = {index: self._rows[index]["length"] for index in sorted(self._rows)}
        self._files: dict[tuple[str, object], Any] = {}
        self._spans: dict[int, list[RowSpan]] = {}
        self._all_spans: dict[int, list[RowSpan]] | None = None
        self._video_starts: dict[str, list[tuple[tuple[int, int], float]]] = {}

    def find_spans(self, episode_index: int) -> list[RowSpan]:
        """Returns the rows of an episode. Raises ValueError unless they match its length."""
        if (spans := self._spans.get(episode_index)) is not None:
            return spans
        try:
            file = self._get_file(DataFile, episode_index, "data_path", "data")
            if self.has_shared_files:
                spans = file.group_spans().get(episode_index, [])
            else:
                spans = file.list_spans()
            if _count_rows(spans) != self.lengths[episode_index]:
                raise ValueError(
                    f"{file.path} has {_count_rows(spans)} steps of the episode, but its length "
                    f"is {self.lengths[episode_index]}"
                )
        except ValueError, FileNotFoundError:
            if not (self.has_shared_files and (spans := self._search_spans(episode_index))):
                raise
        self._spans[episode_index] = spans
        return spans

    def get_video_file(self, episode_index: int, key: str) -> VideoFile:
        """Returns the video of an episode. Raises ValueError if the file is missing."""
        prefix = f"videos/{key}"
        return self._get_file(VideoFile, episode_index, "video_path", prefix, video_key=key)

    def find_time_range(self, episode_index: int, key: str) -> tuple[float, float] | None:
        """Returns the episode's start and stop time in a shared video, or None if not shared."""
        if not self.has_shared_files:
            return None
        prefix = f"videos/{key}"
        row = self._rows[episode_index]
        start_time = row[f"{prefix}/from_timestamp"]
        if (stop_time := row.get(f"{prefix}/to_timestamp")) is not None:
            return start_time, stop_time
        if key not in self._video_starts:
            self._video_starts[key] = sorted(
                (self._get_file_id(index, prefix), other_row[f"{prefix}/from_timestamp"])
                for index, other_row in self._rows.items()
            )
        starts, file_id = self._video_starts[key], self._get_file_id(episode_index, prefix)
        position = bisect.bisect_right(starts, (file_id, start_time))
        has_successor = position < len(starts) and starts[position][0] == file_id
        return start_time, starts[position][1] if has_successor else math.inf

    def _search_spans(self, episode_index: int) -> list[RowSpan] | None:
        """Searches all data files. LeRobot concatenates them, so it tolerates a stale index."""
        if self._all_spans is None:
            all_spans: dict[int, list[RowSpan]] = {}
            pattern = _TEMPLATE_FIELD.sub("*", self._info["data_path"])
            for path in expand_glob(filesystem.join_contained_path(self._directory, pattern)):
                try:
                    spans_by_episode = DataFile(path).group_spans()
                except T2RError:
                    continue  # The episodes that name this file report its error.
                for index, spans in spans_by_episode.items():
                    all_spans.setdefault(index, []).extend(spans)
            self._all_spans = all_spans
        spans = self._all_spans.get(episode_index, [])
        return spans if _count_rows(spans) == self.lengths[episode_index] else None

    def _get_file_id(self, episode_index: int, prefix: str) -> tuple[int, int]:
        """Returns the chunk index and the file index."""
        if not self.has_shared_files:
            return episode_index // self._info.get("chunks_size", 1000), episode_index
        row = self._rows[episode_index]
        return row[f"{prefix}/chunk_index"], row[f"{prefix}/file_index"]

    def _get_file[File](
        self,
        create_file: Callable[[str], File],
        episode_index: int,
        template_key: str,
        prefix: str,
        **fields: object,
    ) -> File:
        """Returns the one handle of the file that a template of info.json gives for an episode."""
        chunk_index, file_index = file_id = self._get_file_id(episode_index, prefix)
        if file := self._files.get((prefix, file_id)):
            return file
        fields |= {"chunk_index": chunk_index, "episode_chunk": chunk_index}
        fields |= {"file_index": file_index, "episode_index": episode_index}
        template = self._info[template_key]
        # Some templates have the episode index where the directory name has the chunk index.
        directory, name = posixpath.split(template)
        directory = _fill_template(directory, fields | {"episode_index": chunk_index})
        paths = [
            filesystem.join_contained_path(self._directory, _fill_template(candidate, fields))
            for candidate in (template, posixpath.join(directory, name))
        ]
        if (path := next(filter(filesystem.is_file, paths), None)) is None:
            raise FileNotFoundError(f"{paths[0]} is missing")
        return self._files.setdefault((prefix, file_id), create_file(path))

    def _read_json_rows(self) -> list[dict[str, Any]]:
        return read_json_lines(f"{self._directory}/meta/episodes.jsonl", "episode_index", "length")

    def _read_parquet_rows(self) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = []
        pattern = f"{self._directory}/meta/episodes/*/*.parquet"
        for path in expand_glob(pattern):
            try:
                with open_parquet(path) as file:
                    validate_count(len(rows) + file.metadata.num_rows, MAX_EPISODES, "episodes")
                    names = filter(_LOCATION_COLUMN.fullmatch, file.schema_arrow.names)
                    rows += file.read(list(names)).to_pylist()
            except T2RError as error:
                self.errors[path] = error
        if not rows:
            raise next(iter(self.errors.values()), T2RError(f"No episode is listed in {pattern}."))
        return rows


def read_json_lines(path: str, *fields: str) -> list[dict[str, Any]]:
    """Returns `fields` of each line. Raises a T2RError that names the file and an invalid line."""
    with wrap_errors(path):
        lines = read_metadata_file(path).splitlines()
    rows = []
    for line_number, line in enumerate(lines, 1):
        if line.strip():
            with wrap_errors(f"{path}, line {line_number}"):
                row = json.loads(line)
                rows.append({field: row[field] for field in fields})
    return rows


def _count_rows(spans: list[RowSpan]) -> int:
    return sum(span.stop - span.start for span in spans)


def _fill_template(template: str, fields: Mapping[str, object]) -> str:
    """Formats `template` without `str.format`, which would let it access object attributes."""
    for name, _ in _TEMPLATE_FIELD.findall(template):
        if name not in fields:
            raise ValueError(f"the path '{template}' in info.json has the unknown field '{name}'")
    return _TEMPLATE_FIELD.sub(lambda match: format(fields[match[1]], match[2] or ""), template)
