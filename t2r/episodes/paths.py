"""Path handling for readers. Every function accepts local paths and URLs."""

import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from t2r.errors import T2RError
from t2r.io import filesystem

_MAX_LFS_POINTER_BYTES = 1024


def normalize_path(path: filesystem.PathLike) -> str:
    """Expands `~`, and removes redundant separators."""
    if filesystem.get_scheme(path):
        return os.fspath(path).rstrip("/")
    return str(Path(path).expanduser())


def resolve_path(path: str) -> str:
    """Returns a local path as an absolute path without symbolic links, and a URL unchanged."""
    return path if filesystem.get_scheme(path) else os.path.realpath(path)


def open_source(path: str) -> str | BinaryIO:
    """Returns the argument with which a native library opens `path`.

    For a local file it is the absolute path, because a Python file object is slower to read.

    Raises:
        T2RError: The file is a Git LFS pointer.
    """
    reject_lfs_pointer(path)
    if filesystem.is_local(path):
        return filesystem.resolve_filesystem(path)[1]
    return filesystem.open_file(path)


def reject_lfs_pointer(path: str) -> None:
    """Raises a T2RError if the file is a Git LFS pointer in place of its content."""
    if filesystem.get_file_size(path) > _MAX_LFS_POINTER_BYTES:
        return
    if filesystem.read_bytes(path).startswith(b"version https://git-lfs."):
        raise T2RError(
            f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository."
        )


def sort_naturally(names: Iterable[str]) -> list[str]:
    """Sorts names by the value of their numbers, so that 'demo_2' precedes 'demo_10'."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda match: match[0].zfill(20), name))


def get_relative_name(dataset_path: str, location: str) -> str:
    """Strips the components that a file's or an episode's location shares with `dataset_path`.

    The result stays the same when the dataset is moved.
    """

    def split_components(path: str) -> list[str]:
        return re.split("(?<=/)|(?<=, )", f"{path}/")

    pairs = itertools.zip_longest(*map(split_components, (dataset_path, location)), fillvalue="")
    remainder = itertools.dropwhile(
        lambda pair: pair[0].rstrip("/, ") == pair[1].rstrip("/, "), pairs
    )
    return "".join(component for _, component in remainder).rstrip("/")
