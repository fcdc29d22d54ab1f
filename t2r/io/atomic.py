"""Atomic writes: a file or a directory is written under a hidden name, and then renamed."""

import contextlib
import os
import posixpath
import uuid
from collections.abc import Iterator

from t2r.io import filesystem
from t2r.io.filesystem import PathLike

_TEMPORARY_PREFIX = ".unfinished-"


def write_atomically(path: PathLike, content: str | bytes) -> None:
    """Writes bytes or UTF-8 text. A crash leaves either the old file or the new file."""
    with stage_path(path) as temporary_path, filesystem.open_file(temporary_path, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextlib.contextmanager
def stage_path(path: PathLike) -> Iterator[str]:
    """Yields a temporary path at which the caller creates a file or a directory.

    If the block succeeds, the temporary path is committed to `path`. Otherwise it is removed.
    """
    temporary_path = create_temporary_path(path)
    try:
        yield temporary_path
        commit_path(temporary_path, path)
    except BaseException:
        with contextlib.suppress(OSError):
            filesystem.remove_path(temporary_path)
        raise


def create_temporary_path(path: PathLike) -> str:
    """Creates the parent directory of `path`, and returns an unused hidden path in it.

    The result ends with the name of `path`, since some writers select a format by the suffix.
    """
    directory, name = posixpath.split(os.path.expanduser(path).rstrip("/"))
    filesystem.make_directories(directory)
    return posixpath.join(directory, f"{_TEMPORARY_PREFIX}{uuid.uuid4().hex[:8]}-{name}")


def commit_path(temporary_path: PathLike, path: PathLike) -> None:
    """Flushes a file or a directory tree to disk if it is local, and renames it to `path`.

    It replaces a file or an empty directory at `path`.
    """
    if filesystem.is_local(temporary_path):
        local_filesystem, local_path = filesystem.resolve_filesystem(temporary_path)
        for file_path in local_filesystem.find(local_path):
            with open(file_path, "rb+") as file:
                os.fsync(file)
    filesystem.move_path(temporary_path, path)


def remove_temporary_paths(directory: PathLike) -> None:
    """Removes the temporary paths in `directory`. No other writer may be using the directory."""
    for name in filesystem.list_directory(directory):
        if name.startswith(_TEMPORARY_PREFIX):
            with contextlib.suppress(OSError):
                filesystem.remove_path(posixpath.join(directory, name))
