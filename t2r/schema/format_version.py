"""Rejects files that a newer version of t2r wrote."""

from typing import SupportsInt

from t2r.errors import T2RError


def require_supported_version(path: object, version: SupportsInt | str, max_version: int) -> None:
    """Validates the format version of a stored file.

    Args:
        path: The file or directory, for the error message.
        version: The `format_version` that the file declares.
        max_version: The newest format version that the caller can read.

    Raises:
        T2RError: `version` is not a number, or is greater than `max_version`.
    """
    try:
        version_number = int(version)
    except (TypeError, ValueError, OverflowError):
        raise T2RError(f"{path}: format_version must be an integer, not {version!r}.") from None
    if version_number > max_version:
        raise T2RError(
            f"{path} was written by a newer version of t2r: its format_version is "
            f"{version_number}, and this version reads up to {max_version}. Upgrade t2r to read it."
        )
