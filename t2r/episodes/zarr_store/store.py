"""Lists and opens the arrays of a Zarr directory or zip file, one array at a time."""

import json
import os
import posixpath
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import fsspec

from t2r.episodes.paths import open_source, reject_lfs_pointer
from t2r.errors import import_extra, wrap_errors
from t2r.io import filesystem

if TYPE_CHECKING:
    from zarr import Array

EPISODE_ENDS = "meta/episode_ends"
_METADATA_VERSIONS = {"zarr.json": 3, ".zarray": 2}
_ARCHIVE_MARKER = re.compile(rf"(|.*/){EPISODE_ENDS}/(\.zarray|zarr\.json)")


class Store:
    """A group in Zarr format 2 or 3. In a zip file, it may be inside a directory.

    Args:
        path: A directory or a zip file, as a local path or a URL.
    """

    def __init__(self, path: str) -> None:
        self._zarr = import_extra("zarr", "zarr", "Reading Zarr")
        self.path = path
        self._filesystem, self._root = filesystem.resolve_filesystem(path)
        self._store = store_root = self._root  # For local files, Zarr's stores are the fastest.
        self._prefix = ""  # The group's path in `_store`.
        if filesystem.is_file(path):
            source = open_source(path)
            if isinstance(source, str):
                self._store = self._zarr.storage.ZipStore(source, mode="r")
            self._filesystem = fsspec.filesystem("zip", fo=filesystem.open_file(path))
            self._root = self._prefix = _find_archive_root(self._filesystem.zip.namelist())
            store_root = ""
        if not filesystem.is_local(path):
            mapper = self._filesystem.get_mapper(store_root)
            self._store = self._zarr.storage.FsspecStore.from_mapper(mapper, read_only=True)

    def list_arrays(self, group: str) -> Iterator[str]:
        """Returns the names of the arrays in `group` and its subgroups."""
        for path in self._filesystem.ls(posixpath.join(self._root, group), detail=False):
            name = f"{group}/{posixpath.basename(path.rstrip('/'))}"
            if not self._filesystem.isdir(posixpath.join(self._root, name)):
                continue
            if self._read_array_metadata(name) is None:
                yield from self.list_arrays(name)
            else:
                yield name

    def list_files(self, name: str) -> list[str]:
        """Returns the paths of an array's files, relative to the array."""
        directory = posixpath.join(self._root, name)
        if self._filesystem.protocol == "zip":
            paths = set(self._filesystem.zip.namelist())
        elif filesystem.is_local(self.path):  # fsspec would call stat on every chunk.
            return [
                posixpath.join(parent[len(directory) + 1 :], file)
                for parent, _, files in os.walk(directory, followlinks=True)
                for file in files
            ]
        else:
            paths = self._filesystem.find(directory)
        return [path[len(directory) + 1 :] for path in paths if path.startswith(f"{directory}/")]

    def open_array(self, name: str) -> Array:
        """Opens a single array, because another array may need a codec that is not installed.

        Raises:
            ValueError: The array is missing or pickled, or one of its codecs is not installed.
        """
        if (metadata := self._read_array_metadata(name)) is None:
            raise ValueError(f"it has no array {name}")
        version = metadata["zarr_format"]
        codecs = json.dumps([metadata.get(field) for field in ("filters", "compressor", "codecs")])
        if "pickle" in codecs.lower():
            raise ValueError("it is pickled, and unpickling could execute code")
        if names := re.findall(r'"(imagecodecs_\w+)"', codecs):
            purpose = f"Reading {self.path}/{name}, whose codec is {names[0]},"
            module = "imagecodecs.numcodecs" if version == 2 else "imagecodecs.zarr"
            import_extra(module, "imagecodecs", purpose).register_codecs(names, verbose=False)
        path = posixpath.join(self._prefix, name)
        return self._zarr.open_array(self._store, path=path, mode="r", zarr_format=version)

    def reject_lfs_pointer(self, relative_path: str) -> None:
        """Raises a T2RError if a file in a directory store is a Git LFS pointer."""
        if filesystem.is_file(path := f"{self.path}/{relative_path}"):
            reject_lfs_pointer(path)

    def _read_array_metadata(self, name: str) -> dict[str, Any] | None:
        """Returns the metadata of the node `name`, or None if the node is not an array."""
        for file_name, version in _METADATA_VERSIONS.items():
            path = posixpath.join(self._root, name, file_name)
            if self._filesystem.exists(path):
                self.reject_lfs_pointer(f"{name}/{file_name}")
                with wrap_errors(f"{self.path}/{name}/{file_name}"):
                    metadata = json.loads(self._filesystem.cat_file(path))
                    if metadata.get("zarr_format") != version:
                        raise ValueError(f"zarr_format must be {version}")
                return None if metadata.get("node_type") == "group" else metadata
        return None


def _find_archive_root(names: list[str]) -> str:
    roots = sorted({match[1] for name in names if (match := _ARCHIVE_MARKER.fullmatch(name))})
    if len(roots) > 1 and roots[0]:
        raise ValueError(f"it contains several datasets: {', '.join(roots[:5])}")
    return roots[0].rstrip("/") if roots else ""
