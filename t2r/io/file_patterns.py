"""Expands file patterns: paths, globs, directories and `name@N` shard sets."""

import collections
import fnmatch
import glob
import os
import posixpath
import re
from collections.abc import Iterable, Sequence

from t2r.errors import T2RError, format_suggestion
from t2r.io import filesystem
from t2r.io.filesystem import PathLike

FilePatterns = PathLike | Sequence[PathLike]

_SHARD_SET = re.compile(r"(?P<stem>.+)@(?P<count>\d{1,9})(?P<suffix>\.[^/@]*)?")
_SHARD_NAME = re.compile(
    r"(?P<stem>.*\D|)(?P<index>\d{2,6})-of-(?P<count>\d{2,6})(?P<suffix>\D.*|)"
)
_SIDECAR_FILE = re.compile(
    r"[._].*|(LICEN[CS]E|README|NOTICE).*|Thumbs\.db|desktop\.ini"
    r"|.*\.(json|spec|txt|md|pbtxt|yaml|yml|gin|csv|png|jpg|log|idx|index|tfindex)",
    re.IGNORECASE,
)


def split_patterns(patterns: FilePatterns) -> list[str]:
    """Returns the individual patterns in a list or a comma-separated string, with `~` expanded.

    A string that names an existing path is not split, even if it contains a comma.

    Raises:
        T2RError: There is no pattern, or a pattern is not valid UTF-8.
    """
    if isinstance(patterns, str | os.PathLike):
        patterns = [patterns]
    individual_patterns = []
    for pattern in map(str, patterns):
        if re.search("[\0\ud800-\udfff]", pattern):
            raise T2RError(f"The file pattern {pattern!r} must be UTF-8 text without NUL.")
        parts = [pattern] if filesystem.exists(pattern) else pattern.split(",")
        individual_patterns += [os.path.expanduser(part.strip()) for part in parts if part.strip()]
    if not individual_patterns:
        raise T2RError(f"Expected at least one file pattern, got {patterns!r}.")
    return individual_patterns


def expand_glob(pattern: PathLike) -> list[str]:
    """Returns the files and directories that match `pattern`, sorted by path.

    As in a shell, `*`, `?` and `[...]` match within one path component, and do not match a
    leading dot. A path that exists matches only itself, even if its name contains wildcards.
    The results keep the pattern's form: relative, absolute or URL.
    """
    pattern = os.path.expanduser(pattern)
    if filesystem.exists(pattern):
        return [pattern]
    if not glob.has_magic(pattern):
        return []
    directory, name_pattern = posixpath.split(pattern)
    if directory == f"{filesystem.get_scheme(pattern)}:":
        directory += "//"
    parents = expand_glob(directory) if glob.has_magic(directory) else [directory]
    if name_pattern in ("", ".", ".."):
        return [
            posixpath.join(path, name_pattern) for path in parents if filesystem.is_directory(path)
        ]
    name_pattern = _convert_to_fnmatch(name_pattern)
    return sorted(
        posixpath.join(parent, name)
        for parent in parents
        for name in fnmatch.filter(filesystem.list_directory(parent), name_pattern)
        if name_pattern.startswith(".") or not name.startswith(".")
    )


def find_files(patterns: FilePatterns) -> list[str]:
    """Returns the record files that `patterns` name, without duplicates.

    The patterns keep their order, and the matches of each are sorted. Directories and globs omit
    sidecar files.

    Raises:
        T2RError: A pattern matches nothing, a shard is missing, or a directory contains several
            subdirectories and no record file.
    """
    paths = (path for pattern in split_patterns(patterns) for path in _expand_pattern(pattern))
    return list(dict.fromkeys(paths))


def is_sidecar_file(path: str) -> bool:
    """Returns whether a file name denotes metadata, documentation or a hidden file."""
    return bool(_SIDECAR_FILE.fullmatch(os.path.basename(path)))


def require_complete_shards(paths: Iterable[str], pattern: str = "*") -> None:
    """Validates that `paths` contain all files of each set such as `data-00001-of-00004`.

    Args:
        paths: The files that `pattern` matches.
        pattern: A glob. A shard whose name it does not match was omitted on purpose.

    Raises:
        T2RError: A shard is missing.
    """
    name_pattern = _convert_to_fnmatch(posixpath.basename(pattern))
    shard_sets = collections.defaultdict(list)
    for directory, name in map(posixpath.split, paths):
        if match := _SHARD_NAME.fullmatch(name):
            shard_sets[directory, match["stem"], match["count"]].append(match)
    for (directory, stem, count), matches in shard_sets.items():
        indices = {int(match["index"]) for match in matches}
        first_index = int(int(count) in indices and 0 not in indices)  # Some tools count from 1.
        width, suffix = len(matches[0]["index"]), matches[0]["suffix"]
        missing_names = (
            f"{stem}{index:0{width}}-of-{count}{suffix}"
            for index in range(first_index, first_index + int(count))
            if index not in indices
        )
        for name in missing_names:
            if fnmatch.fnmatch(name, name_pattern):
                raise T2RError(
                    f"The shard '{posixpath.join(directory, name)}' is missing: found "
                    f"{len(indices)} of {int(count)}. To read only some shards, list them, or use "
                    "a pattern that matches only their names."
                )


def _convert_to_fnmatch(name_pattern: str) -> str:
    """Rewrites the POSIX forms that fnmatch lacks: backslash escapes, and negation with '^'."""
    name_pattern = re.sub(r"\\(.)", lambda match: glob.escape(match[1]), name_pattern)
    return name_pattern.replace("[^", "[!")


def _create_no_match_error(pattern: str) -> T2RError:
    """Returns the error for a pattern without matches, which suggests a similar file name."""
    directory, name = posixpath.split(pattern)
    message = f"No file matches '{pattern}'."
    if filesystem.is_directory(directory):
        suggestion = format_suggestion(name, filesystem.list_directory(directory))
        message += f" In its directory: {suggestion}"
    return T2RError(message)


def _expand_pattern(pattern: str) -> list[str]:
    if filesystem.is_directory(pattern):
        return _list_record_files(pattern)
    if filesystem.exists(pattern):
        return [pattern]
    if match := _SHARD_SET.fullmatch(pattern):
        return _list_shard_files(match["stem"], int(match["count"]), match["suffix"] or "")
    matches = expand_glob(pattern)
    if not matches:
        raise _create_no_match_error(pattern)
    matches = _omit_sidecars(matches) or matches
    require_complete_shards(matches, pattern)
    return [path for match in matches for path in _expand_pattern(match)]


def _omit_sidecars(paths: list[str]) -> list[str]:
    return [path for path in paths if not is_sidecar_file(path)]


def _list_record_files(directory: str) -> list[str]:
    names = _omit_sidecars(filesystem.list_directory(directory))
    paths = [posixpath.join(directory, name) for name in names]
    if files := [path for path in paths if not filesystem.is_directory(path)]:
        require_complete_shards(files)
        return files
    if len(paths) == 1:
        return _list_record_files(paths[0])
    # Subdirectories are usually splits, which must not be merged.
    hint = f" Name one of its subdirectories: {', '.join(paths[:5])}" if paths else ""
    raise T2RError(f"The directory '{directory}' contains no record files.{hint}")


def _list_shard_files(stem: str, shard_count: int, suffix: str) -> list[str]:
    paths = _omit_sidecars(expand_glob(f"{stem}-?????-of-{shard_count:05d}{suffix or '*'}"))
    indices = {int(index) for path in paths for index in re.findall(r"-(\d{5})-of-", path)[-1:]}
    missing_index = min(set(range(len(indices) + 1)) - indices)
    if missing_index < shard_count or not paths:
        raise T2RError(
            f"'{stem}@{shard_count}{suffix}' has {len(indices)} of its {shard_count} shards: "
            f"'{stem}-{missing_index:05d}-of-{shard_count:05d}{suffix}' is missing."
        )
    return paths
