"""Output files of commands, which replace an existing file only on request."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import pyarrow as pa

from t2r.errors import T2RError
from t2r.io import filesystem
from t2r.io.atomic import stage_path
from t2r.io.text_files import get_compression


def validate_output_paths(
    output_paths: Sequence[str], input_paths: Sequence[str], overwrite: bool
) -> None:
    """Checks, before any work is done, that writing `output_paths` would lose no data.

    Raises:
        T2RError: An output path equals an input path or another output path, or
            `reject_existing_output` rejects it.
    """
    roles = {_get_canonical_path(path): "an input" for path in input_paths}
    for path in output_paths:
        canonical_path = _get_canonical_path(path)
        if canonical_path in roles:
            raise T2RError(f"{path} is also {roles[canonical_path]}. Choose another output path.")
        reject_existing_output(path, overwrite)
        roles[canonical_path] = "the output"


def reject_existing_output(path: str, overwrite: bool) -> None:
    """Raises a T2RError if `path` exists, unless it is a regular file and `overwrite` is set."""
    if not filesystem.exists(path):
        return
    if not filesystem.is_file(path):
        raise T2RError(f"The output path {path} is not a regular file.")
    if not overwrite:
        raise T2RError(f"{path} already exists. To replace it, pass --overwrite.")


@contextlib.contextmanager
def open_atomic_output(path: str, overwrite: bool = False) -> Iterator[BinaryIO]:
    """Yields a binary stream whose content appears at `path` only if the block succeeds.

    A suffix such as `.gz` selects compression.
    """
    reject_existing_output(path, overwrite)
    with contextlib.ExitStack() as stack:
        try:
            file = filesystem.open_file(stack.enter_context(stage_path(path)), "wb")
        except OSError as error:
            raise T2RError(f"{path} cannot be written: {error}") from error
        with file, pa.output_stream(file, get_compression(path)) as stream:
            yield stream
        reject_existing_output(path, overwrite)  # Another process may have created it meanwhile.


def _get_canonical_path(path: str) -> str:
    _, inner_path = filesystem.resolve_filesystem(path)
    return os.path.realpath(inner_path) if filesystem.is_local(path) else path
