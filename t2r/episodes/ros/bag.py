"""Finds and opens bags, and reads the messages of a topic by their position."""

import contextlib
import functools
import os
import posixpath
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from t2r.episodes.paths import sort_naturally
from t2r.errors import format_suggestion, import_extra
from t2r.io import filesystem

_METADATA_FILE = "metadata.yaml"
_FILE_SUFFIXES = (".mcap", ".db3", ".bag", ".mcap.zstd", ".db3.zstd")

type Message = Any  # The message classes are created at run time.


def find_bags(path: str, entries: Sequence[str]) -> list[str]:
    """Returns the bags of a dataset, given the `entries` that `path` contains or matches."""
    files = [entry for entry in entries if entry.endswith(_FILE_SUFFIXES)]
    if files and filesystem.is_file(posixpath.join(path, _METADATA_FILE)):
        return [path]
    bags = []
    for entry in entries:
        if not filesystem.is_directory(entry):
            bags += [entry] if entry.endswith(_FILE_SUFFIXES) else []
        elif filesystem.is_file(metadata_path := posixpath.join(entry, _METADATA_FILE)):
            is_bag = b"rosbag2_bagfile_information" in filesystem.read_bytes(metadata_path)
            bags += [entry] if is_bag or _list_storage_files(entry) else []
        else:  # An interrupted recording has no metadata.
            bags += _list_storage_files(entry)
    return bags


def _list_storage_files(directory: str) -> list[str]:
    return sort_naturally(
        posixpath.join(directory, name)
        for name in filesystem.list_directory(directory)
        if name.endswith(_FILE_SUFFIXES) and not name.startswith(".")
    )


class Bag:
    """An open bag, which is not thread-safe. All times are receive times in nanoseconds.

    Args:
        path: A bag's directory or file. A URL is copied to a temporary directory.

    Attributes:
        topics: The `msgtype`, `msgcount` and `connections` of each topic, by name.
    """

    def __init__(self, path: str) -> None:
        with contextlib.ExitStack() as stack:
            if not filesystem.is_local(path):
                directory = stack.enter_context(tempfile.TemporaryDirectory())
                local_path = os.path.join(directory, posixpath.basename(path))
                remote_filesystem, inner_path = filesystem.resolve_filesystem(path)
                remote_filesystem.get(inner_path, local_path, recursive=True)
            else:
                local_path = filesystem.resolve_filesystem(path)[1]
            self._reader = stack.enter_context(_create_reader(local_path))
            self.topics = self._reader.topics
            self._stack = stack.pop_all()

    def close(self) -> None:
        """Closes the files, and deletes any temporary copy."""
        self._stack.close()

    def describe_topics(self) -> str:
        """Returns one line per topic, with its type, its message count and its mean rate."""
        seconds = max(self._reader.duration, 1) / 1e9
        return "\n".join(
            f"  {name}: {topic.msgtype}, {topic.msgcount:,} messages, "
            f"{max(topic.msgcount - 1, 0) / seconds:.3g} Hz"
            for name, topic in self.topics.items()
        )

    def scan_topics(
        self, topics: Sequence[str]
    ) -> Iterator[tuple[str, int, Callable[[], Message]]]:
        """Yields the topic and the time of each message, and a function that deserializes it."""
        for topic in topics:
            if topic not in self.topics:
                suggestion = format_suggestion(topic, self.topics)
                raise ValueError(f"it has no topic '{topic}'. {suggestion}")
        connections = [item for topic in topics for item in self.topics[topic].connections]
        for connection, time, data in self._reader.messages(connections):
            deserialize = functools.partial(self._reader.deserialize, data, connection.msgtype)
            yield connection.topic, time, deserialize

    def read_messages(
        self, topic: str, times: np.ndarray, positions: np.ndarray
    ) -> Iterator[tuple[int, Message]]:
        """Yields (position, message) for `positions` in `times`, which lists all its messages."""
        remaining_positions = set(positions.ravel().tolist())
        start, stop = int(times[positions.min()]), int(times[positions.max()]) + 1
        messages = self._reader.messages(self.topics[topic].connections, start, stop)
        for position, (connection, _, data) in enumerate(messages, int(times.searchsorted(start))):
            if position in remaining_positions:
                remaining_positions.remove(position)
                yield position, self._reader.deserialize(data, connection.msgtype)
        if remaining_positions:
            raise ValueError(f"messages of '{topic}' are missing since the bag was opened")


def find_corrupt_file(path: str) -> str:
    """Returns the first storage file of a bag's directory that cannot be opened, or `path`."""
    for file in _list_storage_files(path):
        try:
            if not file.endswith(".zstd"):
                Bag(file).close()
        except Exception:
            return file
    return path


def _create_reader(path: str) -> Any:
    highlevel = import_extra("rosbags.highlevel", "ros", "Reading a ROS bag")
    return highlevel.AnyReader([Path(path)], default_typestore=_get_standard_types())


@functools.cache
def _get_standard_types() -> object:
    """Returns the types for a bag without message definitions, such as Humble's SQLite bags."""
    typesys = import_extra("rosbags.typesys", "ros", "Reading a ROS bag")
    return typesys.get_typestore(typesys.Stores.LATEST)
