"""Finds files of rows, and detects their format by name: CSV, JSON Lines or else TFRecord."""

import posixpath
import re

from t2r.errors import T2RError
from t2r.io import filesystem
from t2r.io.file_patterns import (
    FilePatterns,
    expand_glob,
    find_files,
    is_sidecar_file,
    require_complete_shards,
    split_patterns,
)

_CSV_NAME = re.compile(r"(?i).*\.(csv|tsv)(\.(gz|bz2|zst))?")
_JSON_LINES_NAME = re.compile(r"(?i).*\.(jsonl|ndjson|json)(\.(gz|bz2|zst))?")


def is_csv(path: str) -> bool:
    """Returns whether the name of `path` denotes CSV, optionally compressed."""
    return bool(_CSV_NAME.fullmatch(path))


def is_json_lines(path: str) -> bool:
    """Returns whether the name of `path` denotes JSON Lines, optionally compressed."""
    return bool(_JSON_LINES_NAME.fullmatch(path))


def find_row_files(patterns: FilePatterns) -> list[str]:
    """Like `find_files`, but CSV and JSON Lines files are data, and not sidecar files.

    Raises:
        T2RError: A pattern matches nothing, or matches tables together with other data.
    """
    paths = (path for pattern in split_patterns(patterns) for path in _expand_pattern(pattern))
    return list(dict.fromkeys(paths))


def _expand_pattern(pattern: str) -> list[str]:
    is_directory = filesystem.is_directory(pattern)
    paths = expand_glob(posixpath.join(pattern, "*") if is_directory else pattern)
    if not filesystem.is_file(pattern):
        require_complete_shards(filter(_is_text, paths), "*" if is_directory else pattern)
    # A .json file among other files may contain either rows or metadata.
    tables = [path for path in paths if _is_text(path) and not path.lower().endswith(".json")]
    if tables:
        other_paths = set(paths) - set(tables)
        if conflicts := [
            path for path in other_paths if _is_text(path) or not is_sidecar_file(path)
        ]:
            raise T2RError(
                f"'{pattern}' matches both {tables[0]} and {min(conflicts)}, which may not belong "
                "to one input. Pass a pattern for each file type, as in 'logs/*.csv,logs/*/*.csv'."
            )
        return tables
    if paths and not is_directory and all(map(_is_text, paths)):
        return paths
    return find_files(pattern)


def _is_text(path: str) -> bool:
    return is_csv(path) or is_json_lines(path)
