"""Detects that files were modified or replaced."""

from collections.abc import Iterable
from pathlib import Path

FileVersions = dict[Path, tuple[int, ...]]


def read_file_versions(paths: Iterable[Path]) -> FileVersions:
    """Returns a value that changes when a file is rewritten, replaced, added or removed.

    Symbolic links are followed. The change time is included because copying tools preserve the
    modification time, and file systems reuse inode numbers.
    """
    statuses = {path: path.stat() for path in paths if path.is_file()}
    return {
        path: (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        for path, status in statuses.items()
    }
