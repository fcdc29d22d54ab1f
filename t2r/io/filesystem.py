"""One API for local paths and URLs, on fsspec.

Each function takes a local path, in which `~` is expanded, or a URL such as `s3://bucket/key`.
Join paths with `posixpath.join`, because `pathlib.Path` collapses the `//` of a URL.
"""

import contextlib
import errno
import os
import posixpath
import re
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Literal, cast

from t2r.errors import T2RError

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

PathLike = str | os.PathLike[str]

_SCHEME = re.compile(r"([a-zA-Z][\w+.-]*)://")


def get_scheme(path: PathLike) -> str:
    """Returns the scheme of a URL, such as 's3', or '' for a plain path.

    TensorFlow's native readers and writers can open the path if the result is in
    `tf.io.gfile.get_registered_schemes()`.
    """
    match = _SCHEME.match(os.fspath(path))
    return match[1] if match else ""


def is_local(path: PathLike) -> bool:
    """Returns whether `path` is a plain path or a `file://` URL."""
    return get_scheme(path) in ("", "file")


def resolve_filesystem(path: PathLike) -> tuple[AbstractFileSystem, str]:
    """Returns the fsspec file system of `path`, and the path within that file system.

    For a local path, the second value is an absolute path that any library can open.

    Raises:
        T2RError: The URL scheme is unknown, or needs a package that is not installed.
    """
    import fsspec  # Imported on demand, to keep the command line's startup fast.

    path = os.fspath(path)
    if not get_scheme(path):
        # url_to_fs would interpret '::' in a file name as a chain of URLs.
        return fsspec.filesystem("file"), str(Path(os.path.expanduser(path)).absolute())
    try:
        return fsspec.url_to_fs(path)
    except (ImportError, ValueError) as error:
        raise T2RError(f"Cannot access {path}: {error}") from error


def exists(path: PathLike) -> bool:
    """Returns whether `path` is an existing file or directory."""
    filesystem, inner_path = resolve_filesystem(path)
    return filesystem.exists(inner_path)


def is_file(path: PathLike) -> bool:
    """Returns whether `path` is an existing regular file."""
    filesystem, inner_path = resolve_filesystem(path)
    return filesystem.isfile(inner_path)


def is_directory(path: PathLike) -> bool:
    """Returns whether `path` is an existing directory, or a prefix in an object store."""
    filesystem, inner_path = resolve_filesystem(path)
    return filesystem.isdir(inner_path)


def get_file_size(path: PathLike) -> int:
    """Returns the size of a file in bytes."""
    filesystem, inner_path = resolve_filesystem(path)
    return filesystem.size(inner_path)


def list_directory(directory: PathLike) -> list[str]:
    """Returns the sorted names in `directory`, hidden ones included, or [] if it is absent."""
    filesystem, inner_path = resolve_filesystem(directory)
    if is_local(directory):  # fsspec would call stat on every entry.
        return sorted(os.listdir(inner_path)) if os.path.isdir(inner_path) else []
    filesystem.invalidate_cache(inner_path)
    if not filesystem.isdir(inner_path):
        return []
    # An object store may list the directory's own placeholder object.
    paths = {path.rstrip("/") for path in filesystem.ls(inner_path, detail=False)}
    return sorted(posixpath.basename(path) for path in paths - {inner_path.rstrip("/")})


def open_file(path: PathLike, mode: Literal["rb", "wb"] = "rb") -> BinaryIO:
    """Opens a file in binary mode, without decompression. A file opened to read is seekable."""
    filesystem, inner_path = resolve_filesystem(path)
    if is_local(path):  # fsspec's wrapper would add a Python call to every read.
        return cast(BinaryIO, open(inner_path, mode))
    return filesystem.open(inner_path, mode)


def read_bytes(path: PathLike) -> bytes:
    """Returns the content of a file."""
    with open_file(path) as file:
        return file.read()


def make_directories(directory: PathLike) -> None:
    """Creates `directory` and its parents, unless they exist."""
    filesystem, inner_path = resolve_filesystem(directory)
    filesystem.makedirs(inner_path, exist_ok=True)


def move_path(source: PathLike, destination: PathLike) -> None:
    """Renames a file or a directory within one file system.

    It replaces a file or an empty directory at `destination`. The rename is atomic on a local
    disk. On other file systems, it copies one file at a time.
    """
    filesystem, inner_source = resolve_filesystem(source)
    _, inner_destination = resolve_filesystem(destination)
    if is_local(source):
        os.replace(inner_source, inner_destination)
        return
    if not exists(source):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), source)
    if list_directory(destination):
        raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), destination)
    for path in filesystem.find(inner_source):  # fsspec's mv would expand wildcards in the names.
        new_path = inner_destination + path.removeprefix(inner_source)
        filesystem.makedirs(posixpath.dirname(new_path), exist_ok=True)
        filesystem.cp_file(path, new_path)
    remove_path(source)


def remove_path(path: PathLike) -> None:
    """Removes a file, or a directory with its content, if it exists."""
    filesystem, inner_path = resolve_filesystem(path)
    if not filesystem.exists(inner_path):
        return
    if is_local(path):
        filesystem.rm(inner_path, recursive=True)
    elif filesystem.isfile(inner_path):  # fsspec's remote rm would expand wildcards in the name.
        filesystem.rm_file(inner_path)
    else:
        for name in list_directory(path):
            remove_path(posixpath.join(path, name))
        if filesystem.isdir(inner_path):  # In an object store, it disappears with its content.
            with contextlib.suppress(OSError):
                filesystem.rmdir(inner_path)


def join_contained_path(directory: PathLike, relative_path: str) -> str:
    """Joins `directory` and a path that the metadata of a dataset or an export supplies.

    Raises:
        T2RError: `relative_path` is absolute or contains '..'.
    """
    if os.path.isabs(relative_path) or ".." in re.split(r"[/\\]", relative_path):
        raise T2RError(f"{directory} refers to {relative_path}, which is outside that directory.")
    return posixpath.join(directory, relative_path)
