"""Reads CSV and TSV logs that have one row per step."""

import contextlib
import copy
import functools
import os
import posixpath
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, override

import numpy as np

from t2r.episodes.boundaries import BoundaryRule
from t2r.episodes.csv_metadata import infer_frame_rate, parse_dimensions
from t2r.episodes.limits import MAX_KEYS, validate_count
from t2r.episodes.table import Table
from t2r.episodes.table_reader import TableReader
from t2r.errors import T2RError
from t2r.io import filesystem
from t2r.schema.key_resolver import KeyResolver

if TYPE_CHECKING:  # These modules are imported on demand, because Arrow imports slowly.
    from t2r.io.csv.image_paths import ImageColumn
    from t2r.io.csv.table import CsvTable

MAX_CACHE_BYTES = 2**28


class CsvReader(TableReader):
    """Reads CSV and TSV files. A column is a key with a scalar, a list or an image per step.

    The keys are the columns of all files, which are matched by name. The parsed files stay in
    memory up to `MAX_CACHE_BYTES`, and the others are parsed again when they are read.
    """

    format = "CSV"

    def __init__(self, path: str, files: Sequence[str], boundaries: BoundaryRule = None) -> None:
        self._logs = _LogCollection(path, files)
        super().__init__(path, files, boundaries)
        self.keys = list(self._logs.step_shapes)
        self.dimensions = parse_dimensions(self._logs.step_shapes)
        self.frame_rate = infer_frame_rate(self.keys, self._all_episodes)

    @override
    def _open_tables(self, file: str) -> list[Table]:
        return [self._logs.open_log(file)]


def open_csv_logs(path: str, files: Sequence[str], boundaries: BoundaryRule = None) -> CsvReader:
    """Returns a CsvReader. It reuses the latest one if its local files are unchanged.

    A config opens its dataset for the model, for training and for evaluation.
    """
    if filesystem.get_scheme(path):
        return CsvReader(path, files, boundaries)
    versions = tuple(
        (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        for status in map(os.stat, files)
    )
    return copy.copy(_open_unchanged_logs(path, tuple(files), boundaries, versions))


@functools.lru_cache(1)
def _open_unchanged_logs(
    path: str, files: tuple[str, ...], boundaries: BoundaryRule, versions: tuple[object, ...]
) -> CsvReader:
    return CsvReader(path, files, boundaries)


class _LogCollection:
    """The state that the files of a dataset share.

    Attributes:
        directory: The directory that contains the dataset and its images.
        step_shapes: The shape of one step of each key, in the first file that has the key.
    """

    def __init__(self, path: str, files: Sequence[str]) -> None:
        from t2r.io.csv.layout_cache import LayoutCache
        from t2r.io.csv.reader import CsvFile
        from t2r.io.csv.table import CsvTable

        self.directory = path if filesystem.is_directory(path) else _find_common_directory(files)
        self.step_shapes: dict[str, tuple[int, ...]] = {}
        self._open_file = functools.partial(CsvFile, layouts=LayoutCache())
        self._create_table = CsvTable
        self._columns_by_header: dict[tuple[str, ...], Mapping[str, str]] = {}
        # Eviction would not help, because an epoch reads every file once.
        self._cached_logs: dict[str, _LoadedLog] = {}
        self._cached_bytes = 0
        self._load_recent = functools.lru_cache(2)(self._load_log)

    def open_log(self, file: str) -> Table:
        """Parses a file, and adds its keys to `step_shapes`."""
        log = self._load_recent(file)
        if self._cached_bytes + log.table.size <= MAX_CACHE_BYTES:
            self._cached_bytes += log.table.size
            self._cached_logs[file] = log
        shapes: dict[str, tuple[int, ...]]
        shapes = dict.fromkeys(log.columns, (len(log.table.line_numbers),))
        if list_columns := set(log.table.find_list_columns()):
            for key, column in log.columns.items():
                with contextlib.suppress(T2RError):  # It is raised again if the key is read.
                    if column in list_columns:
                        shapes[key] = log.table.get_column(column).shape
        if not shapes.keys() <= self.step_shapes.keys():
            validate_count(len(self.step_shapes.keys() | shapes.keys()), MAX_KEYS, "keys")
            for key, shape in shapes.items():
                self.step_shapes.setdefault(key, shape[1:])
        return _LogTable(file, shapes, self)

    def get_log(self, file: str) -> _LoadedLog:
        """Returns the content of an opened file."""
        return self._cached_logs.get(file) or self._load_recent(file)

    def _load_log(self, file: str) -> _LoadedLog:
        csv_file = self._open_file(file)
        table = self._create_table(csv_file)
        header = csv_file.layout.header
        if header not in self._columns_by_header:
            self._columns_by_header[header] = self._match_columns(csv_file.parser.columns)
        return _LoadedLog(table, self._columns_by_header[header], self.directory)

    def _match_columns(self, columns: list[str]) -> dict[str, str]:
        """Returns the column of each key. A key keeps its spelling in the first file."""
        keys = {column: column for column in columns}
        new_columns = [column for column in keys if column not in self.step_shapes]
        resolver = KeyResolver((key for key in self.step_shapes if key not in keys), self.directory)
        for column in new_columns if resolver.keys else ():
            with contextlib.suppress(T2RError):  # An ambiguous column is a key of its own.
                if (key := resolver.find_key(column)) and key not in keys:
                    keys[key] = keys.pop(column)
        return keys


class _LoadedLog:
    """The parsed content of a file. `columns` has the file's column of each key."""

    def __init__(self, table: CsvTable, columns: Mapping[str, str], directory: str) -> None:
        self.table = table
        self.columns = columns
        self._directory = directory
        self._images: dict[str, ImageColumn | None] = {}

    def find_images(self, key: str) -> ImageColumn | None:
        """Returns the images that the column of `key` names, or None if it has other values."""
        if key not in self._images:
            from t2r.io.csv.image_paths import ImageColumn, has_image_paths

            cells = self.table.get_column(self.columns[key])
            describe_row = functools.partial(self.table.describe_cell, self.columns[key])
            self._images[key] = (
                ImageColumn(cells, self.table.path, self._directory, describe_row)
                if has_image_paths(cells)
                else None
            )
        return self._images[key]


class _LogTable(Table):
    def __init__(
        self, file: str, shapes: Mapping[str, tuple[int, ...]], logs: _LogCollection
    ) -> None:
        self.location = file
        self.shapes = shapes
        self.step_count = next(iter(shapes.values()))[0]
        self._logs = logs

    @override
    def read_array(self, key: str, index: tuple[int | slice, ...]) -> np.ndarray:
        log = self._logs.get_log(self.location)
        values = log.table.get_column(log.columns[key])
        # Boundary detection reads entire columns, and compares a column 'frame' by its paths.
        if values.dtype.hasobject and index and (images := log.find_images(key)):
            rows = range(len(values))[index[0]]
            return images.read_images(rows) if isinstance(rows, range) else values[index]
        return values[index].copy()

    @override
    def verify_rows(self, key: str, rows: range) -> None:
        if images := self._logs.get_log(self.location).find_images(key):
            images.validate_files(rows)

    @override
    def describe_row(self, row: int) -> str:
        return f"line {self._logs.get_log(self.location).table.line_numbers[row]}"


def _find_common_directory(files: Sequence[str]) -> str:
    directories = {posixpath.dirname(file) for file in files}
    return posixpath.dirname(posixpath.commonprefix([f"{name or '.'}/" for name in directories]))
