"""Detects the format of a dataset from its path. To add a format, extend `FORMATS`."""

import functools
import inspect
import os
import posixpath
from collections.abc import Callable, Mapping
from typing import NamedTuple

import gin
from absl import logging

from t2r.episodes.csv_logs import open_csv_logs
from t2r.episodes.hdf5 import Hdf5Reader
from t2r.episodes.lerobot import LeRobotReader
from t2r.episodes.minari import MinariReader
from t2r.episodes.npz import NpzReader
from t2r.episodes.paths import normalize_path, sort_naturally
from t2r.episodes.reader import EpisodeReader
from t2r.episodes.records import RecordEpisodeReader
from t2r.episodes.rlds import RldsReader, find_latest_version
from t2r.episodes.ros.bag import find_bags
from t2r.episodes.ros.reader import RosBagReader
from t2r.episodes.subset import EpisodeList, SubsetReader
from t2r.episodes.zarr_store import ZarrReader
from t2r.errors import T2RError, format_suggestion, wrap_errors
from t2r.io import filesystem
from t2r.io.file_patterns import expand_glob
from t2r.records.writer import SPECS_FILE, list_splits, read_specs


class EpisodeFormat(NamedTuple):
    """How to recognize a format, and how to create its reader.

    Attributes:
        reader_class: The reader's class, or any function that returns a reader. Its further
            parameters are the format's options, which `open_episodes` passes by keyword.
        marker_files: A directory that contains one of these relative paths is a dataset. It is
            opened with `reader_class(path)`.
        archive_suffixes: A file with one of these lowercase suffixes is a complete dataset. It is
            opened with `reader_class(path)`.
        file_suffixes: The files with these lowercase suffixes that a path, a glob or a directory
            names are one dataset. It is opened with `reader_class(path, sorted_file_paths)`.
        find_files: Replaces `file_suffixes` if an episode may be a directory. It takes the path and
            its sorted entries, and returns the files and directories of the dataset.
    """

    reader_class: Callable[..., EpisodeReader]
    marker_files: tuple[str, ...] = ()
    archive_suffixes: tuple[str, ...] = ()
    file_suffixes: tuple[str, ...] = ()
    find_files: Callable[[str, list[str]], list[str]] | None = None


# Markers and archives take precedence over file suffixes, and earlier rows over later rows.
FORMATS = [
    EpisodeFormat(RldsReader, marker_files=("features.json",)),
    EpisodeFormat(LeRobotReader, marker_files=("meta/info.json", "meta_data/info.json")),
    EpisodeFormat(ZarrReader, (".zgroup", "zarr.json"), archive_suffixes=(".zarr.zip",)),
    EpisodeFormat(MinariReader, marker_files=("0/part-0.arrow", "0/part-0.parquet")),
    EpisodeFormat(Hdf5Reader, file_suffixes=(".hdf5", ".h5")),
    EpisodeFormat(NpzReader, file_suffixes=(".npz",)),
    EpisodeFormat(open_csv_logs, file_suffixes=(".csv", ".tsv")),
    EpisodeFormat(RosBagReader, find_files=find_bags),
]
_MAX_SEARCH_DEPTH = 2  # TFDS stores a dataset in <name>/<version>.


@gin.register
def open_episodes(
    path: filesystem.PathLike | EpisodeReader,
    episodes: EpisodeList | None = None,
    exclude_episodes: EpisodeList | None = None,
    eval_episodes: EpisodeList | None = None,
    **format_options: object,
) -> EpisodeReader:
    """Returns the reader of a dataset. A path that matches no other format is read as TFRecords.

    Args:
        path: A file, a glob or a directory, as a local path or an fsspec URL. A directory that
            contains exactly one dataset selects that dataset. It can also be a reader.
        episodes: The only episodes to read, apart from the validation split. A list of numbers,
            half-open ranges such as '0:50', and the names of episodes or files.
        exclude_episodes: Episodes to omit from every split. They may be unreadable.
        eval_episodes: The episodes of the validation split. Training omits them.
        **format_options: Arguments of the format's reader: `boundaries` for tables, `topics` and
            `rate` for ROS bags, `include_failed` and `fill_missing_chunks`.

    Raises:
        T2RError: The dataset is missing or corrupt, the directory contains several datasets, or
            an argument does not apply to the dataset.
    """
    if not isinstance(path, EpisodeReader):
        reader = _create_reader(os.fspath(path), format_options)
    elif format_options:
        raise T2RError(
            f"{min(format_options)} cannot be applied to the open reader of {path.path}."
        )
    else:
        reader = path
    if all(entries is None for entries in (episodes, exclude_episodes, eval_episodes)):
        return reader
    return SubsetReader(reader, episodes, exclude_episodes, eval_episodes)


def _create_reader(path: str, options: Mapping[str, object]) -> EpisodeReader:
    with wrap_errors(path):
        create_reader = _detect_format(normalize_path(path))
        create_reader = create_reader or functools.partial(RecordEpisodeReader, path)
        accepted_names = list(inspect.signature(create_reader).parameters)
        if unknown_names := options.keys() - accepted_names:
            name = min(unknown_names)
            names = [*accepted_names, "episodes", "exclude_episodes", "eval_episodes"]
            raise T2RError(
                f"The format of {path} has no option '{name}'. {format_suggestion(name, names)}"
            )
        reader = create_reader(**options)
    for item, reason in reader.omissions.items():
        logging.info(f"{path}: omitting {item}. {reason}")
    return reader


def is_episodic(path: filesystem.PathLike) -> bool:
    """Returns whether `path` contains episodes in a format other than plain records."""
    return _detect_format(normalize_path(path)) is not None


def _detect_format(path: str, depth: int = 0) -> Callable[..., EpisodeReader] | None:
    """Returns a function that creates the reader of `path`, or None if no format matches."""
    for episode_format in FORMATS:
        markers = (posixpath.join(path, name) for name in episode_format.marker_files)
        is_archive = path.lower().endswith(episode_format.archive_suffixes)
        if is_archive or any(map(filesystem.is_file, markers)):
            return functools.partial(episode_format.reader_class, path)
    is_directory = filesystem.is_directory(path)
    pattern = posixpath.join(path, "*") if is_directory else path
    entries = sort_naturally(map(normalize_path, expand_glob(pattern)))
    if is_directory and any(".tfrecord" in posixpath.basename(entry) for entry in entries):
        return None  # A table in a directory of records is a sidecar file.
    for episode_format in FORMATS:
        files = [file for file in entries if file.lower().endswith(episode_format.file_suffixes)]
        if episode_format.find_files:
            files = episode_format.find_files(path, entries)
        if files:
            return functools.partial(episode_format.reader_class, path, files)
    if depth == _MAX_SEARCH_DEPTH or not is_directory:
        return None
    if filesystem.exists(posixpath.join(path, SPECS_FILE)):
        # A directory with several splits cannot be read as plain records.
        has_sequences = any(spec.is_sequence for spec in read_specs(path).values())
        if has_sequences and list_splits(path).keys() - {"train"}:
            return functools.partial(RecordEpisodeReader, path)
        return None
    if version_directory := find_latest_version(entries):
        return functools.partial(RldsReader, version_directory)
    archive_suffixes = tuple(suffix for row in FORMATS for suffix in row.archive_suffixes)
    factories = {
        entry: create_reader
        for entry in entries
        if entry.endswith(archive_suffixes) or filesystem.is_directory(entry)
        if (create_reader := _detect_format(entry, depth + 1))
    }
    if len(factories) > 1:
        names = ", ".join(list(factories)[:5])
        raise T2RError(f"{path} contains several datasets. Specify one of them: {names}")
    return next(iter(factories.values()), None)
