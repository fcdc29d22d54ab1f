"""Writes a dataset directory of TFRecord files, and reads its stored specs."""

import json
import os
import posixpath
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

from absl import logging

from t2r.errors import T2RError, require_positive, wrap_errors
from t2r.io import filesystem
from t2r.io.atomic import commit_path, create_temporary_path, write_atomically
from t2r.io.filesystem import PathLike
from t2r.records.encoder import RecordEncoder
from t2r.records.files import RecordFileWriter
from t2r.records.holdout import is_group_held_out, validate_holdout_fraction
from t2r.schema.format_version import require_supported_version
from t2r.specs import ExtendedTensorSpec, TensorSpecStruct, flatten_specs

FORMAT_VERSION = 1
SPECS_FILE = "specs.json"

_FILE_SUFFIXES = {None: "", "GZIP": ".gz", "ZLIB": ".zz"}
_DEFAULT_SPLITS = ("train", "validation")
_MAX_FILE_NAME_BYTES = 255


class StoredSplit(NamedTuple):
    """The directory of a split, and whether it contains only copies of other splits' records."""

    directory: str
    is_overlapping: bool


class RecordWriter:
    """Writes examples to a new directory, which appears atomically when the writer is closed.

    The directory contains `specs.json`, and the records in `train/` and, with a
    `validation_fraction`, in `validation/`. `write_record` can add further splits. Use the writer
    as a context manager.

    Args:
        directory: A local path or a URL. It must be absent or empty.
        specs: A flat or nested structure with the specs of one example's features and labels.
        num_shards: The number of files per split. Examples are assigned to them round-robin.
        compression: None, 'GZIP' or 'ZLIB'.
        validation_fraction: The fraction of the examples, or of their groups, that is held out.
        seed: Determines which examples or groups are held out.
        jpeg_quality: The quality of JPEG images that are encoded from pixels, from 1 to 100.
        overlapping_splits: The splits that contain only copies of records in other splits. A
            reader of all episodes omits them.

    Attributes:
        record_counts: The number of records written so far, by split.

    Raises:
        T2RError: An argument is invalid, or `directory` is not empty.
    """

    def __init__(
        self,
        directory: PathLike,
        specs: object,
        num_shards: int = 1,
        compression: str | None = None,
        validation_fraction: float = 0.0,
        seed: int = 0,
        jpeg_quality: int = 95,
        overlapping_splits: Collection[str] = (),
    ) -> None:
        require_positive(num_shards=num_shards)
        validate_holdout_fraction("validation_fraction", validation_fraction)
        self._compression = compression.upper() if compression else None
        if self._compression not in _FILE_SUFFIXES:
            raise T2RError(f"compression must be None, 'GZIP' or 'ZLIB', not {compression!r}.")
        self.directory = os.path.expanduser(directory).rstrip("/")
        self._require_unused_directory()
        self.record_counts = dict.fromkeys(_DEFAULT_SPLITS, 0)
        self._overlapping_splits = list(overlapping_splits)
        self._specs = flatten_specs(specs)
        self._encoder = RecordEncoder(specs, jpeg_quality)
        self._num_shards = num_shards
        self._validation_fraction = validation_fraction
        self._seed = seed
        self._temporary_directory = create_temporary_path(self.directory)
        self._files: dict[str, list[RecordFileWriter]] = {}
        self._is_closed = False

    def write(self, example: Mapping[str, object], group: str | int | None = None) -> None:
        """Validates and appends one example.

        Args:
            example: Arrays by spec key, flat or nested, with no batch axis. An image may be the
                bytes of a JPEG or PNG file.
            group: Examples of the same group, such as an episode, are written to the same split.

        Raises:
            T2RError: The example does not match the specs. The writer remains usable.
        """
        index = sum(self.record_counts.values())
        record = self._encoder.encode(example, f"Example {index} does not match its specs")
        group = index if group is None else group
        is_held_out = is_group_held_out(group, self._seed, self._validation_fraction)
        self.write_record(record, "validation" if is_held_out else "train")

    def write_record(self, record: bytes, split: str = "train") -> None:
        """Appends a serialized record, without validation, to a split of any name."""
        if self._is_closed:
            raise T2RError(f"The writer of {self.directory} is closed.")
        if split not in self._files:
            self._add_split(split)
        files = self._files[split]
        shard_index = self.record_counts[split] % self._num_shards
        if shard_index == len(files):
            split_directory = f"{self._temporary_directory}/{_escape_split_name(split)}"
            filesystem.make_directories(split_directory)
            files.append(RecordFileWriter(f"{split_directory}/{shard_index}", self._compression))
        files[shard_index].write(record)
        self.record_counts[split] += 1

    def close(self) -> None:
        """Flushes the files to disk, and moves them to `directory`.

        Raises:
            T2RError: No example was written, or `directory` is no longer empty.
        """
        if self._is_closed:
            return
        self._close_files()
        if not any(self.record_counts.values()):
            raise T2RError(f"No example was written, so {self.directory} was not created.")
        if self._validation_fraction and not all(self.record_counts.values()):
            logging.warning(
                f"A split of {self.directory} is empty: {self.record_counts}. Add more groups."
            )
        suffix = _FILE_SUFFIXES[self._compression]
        for split, files in self._files.items():
            split_directory = f"{self._temporary_directory}/{_escape_split_name(split)}"
            for index in range(len(files)):
                name = f"data-{index:05d}-of-{len(files):05d}.tfrecord{suffix}"
                filesystem.move_path(f"{split_directory}/{index}", f"{split_directory}/{name}")
        metadata: dict[str, object] = {"records": self.record_counts}
        if self._overlapping_splits:
            metadata["overlapping_splits"] = self._overlapping_splits
        write_specs(self._temporary_directory, self._specs, **metadata)
        self._require_unused_directory(f" The new records are in {self._temporary_directory}.")
        commit_path(self._temporary_directory, self.directory)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        elif not self._is_closed:
            self._close_files()
            # The records are kept, since a robot may have needed hours to collect them.
            if count := sum(self.record_counts.values()):
                error.add_note(
                    f"The {count} examples written so far are in {self._temporary_directory}."
                )

    def _add_split(self, split: str) -> None:
        if not 0 < len(_escape_split_name(split).encode()) <= _MAX_FILE_NAME_BYTES:
            raise T2RError(f"The name of a split must have 1 to 255 bytes, but it is {split!r}.")
        for other_split in self._files:
            if other_split.casefold() == split.casefold():
                raise T2RError(
                    f"The splits '{other_split}' and '{split}' differ only in letter case, so "
                    "they would share a directory on some file systems."
                )
        self._files[split] = []
        self.record_counts.setdefault(split, 0)

    def _close_files(self) -> None:
        self._is_closed = True
        for files in self._files.values():
            for file in files:
                file.close()

    def _require_unused_directory(self, hint: str = "") -> None:
        if filesystem.is_file(self.directory) or filesystem.list_directory(self.directory):
            raise T2RError(f"{self.directory} exists already, and is never overwritten.{hint}")


def write_specs(directory: PathLike, specs: object, **metadata: object) -> None:
    """Atomically writes the file that `read_specs` reads, with additional JSON `metadata`."""
    spec_fields = {key: spec.to_dict() for key, spec in flatten_specs(specs).items()}
    content = {"format_version": FORMAT_VERSION, **metadata, "specs": spec_fields}
    write_atomically(posixpath.join(directory, SPECS_FILE), json.dumps(content, indent=1))


def read_specs(directory: PathLike) -> TensorSpecStruct:
    """Returns the flat specs that a RecordWriter stored in `directory`.

    Args:
        directory: A local path or a URL that contains `specs.json`.

    Raises:
        T2RError: A newer version of t2r wrote the dataset.
    """
    spec_fields = _read_metadata(directory)["specs"]
    return TensorSpecStruct(
        {key: ExtendedTensorSpec(**fields) for key, fields in spec_fields.items()}
    )


def list_splits(directory: PathLike) -> dict[str, StoredSplit]:
    """Returns the splits of a RecordWriter's directory by name, or {} for any other path."""
    if not filesystem.exists(posixpath.join(directory, SPECS_FILE)):
        return {}
    metadata = _read_metadata(directory)
    overlapping_splits = metadata.get("overlapping_splits", ())
    return {
        name: StoredSplit(path, name in overlapping_splits)
        for name in (*_DEFAULT_SPLITS, *filter(None, metadata.get("records", ())))
        if filesystem.is_directory(path := posixpath.join(directory, _escape_split_name(name)))
    }


def _read_metadata(directory: PathLike) -> dict[str, Any]:
    with wrap_errors(path := posixpath.join(directory, SPECS_FILE)):
        metadata = json.loads(filesystem.read_bytes(path))
        require_supported_version(path, metadata["format_version"], FORMAT_VERSION)
    return metadata


def _escape_split_name(split: str) -> str:
    """Percent-encodes all that could leave the directory, or denote a glob or a hidden file."""
    return re.sub(r"^_|[^\w-]", lambda match: "%" + match[0].encode().hex("%").upper(), split)
