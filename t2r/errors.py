"""Errors that the user can fix, and helpers that format their messages."""

import contextlib
import difflib
import importlib
import os
import sysconfig
from collections.abc import Iterable, Iterator
from types import ModuleType

PACKAGE_DIRECTORY = os.path.dirname(__file__) + os.sep
_MAX_LISTED_NAMES = 12
_LIBRARY_PATH_PREFIXES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts")),
    PACKAGE_DIRECTORY,
    "<",  # Frozen and generated code, such as "<string>".
)


class T2RError(ValueError):
    """An invalid spec, model, config or dataset. `t2r` prints it without a traceback."""


class MissingKeyError(KeyError, AttributeError):
    """A struct has no entry for a key that was accessed by subscript or as an attribute.

    Attributes:
        key: The missing key.
    """

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would quote the message.


def is_user_file(path: str) -> bool:
    """Returns whether a source file is outside t2r, the standard library and site-packages."""
    return not path.startswith(_LIBRARY_PATH_PREFIXES)


def find_closest_name(
    name: str, candidates: Iterable[str], min_similarity: float = 0.6
) -> str | None:
    """Returns the candidate that is most similar to `name`, ignoring case.

    If none reaches `min_similarity`, returns the first with the same last path component, or None.
    """
    candidates_by_lowercase = {candidate.lower(): candidate for candidate in candidates}
    query = name.lower()
    matches = difflib.get_close_matches(query, candidates_by_lowercase, 1, min_similarity) or [
        candidate
        for candidate in candidates_by_lowercase
        if candidate.split("/")[-1] == query.split("/")[-1]
    ]
    return candidates_by_lowercase[matches[0]] if matches else None


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Returns a sentence that suggests the closest candidate or, if none is close, lists them."""
    names = list(candidates)
    if match := find_closest_name(name, names):
        return f"Did you mean '{match}'?"
    if not names:
        return "No names are available."
    listing = ", ".join(f"'{candidate}'" for candidate in names[:_MAX_LISTED_NAMES])
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"Found {listing}" + (f" and {omitted_count} more." if omitted_count > 0 else ".")


def raise_problems(heading: str, problems: Iterable[str]) -> None:
    """Raises one T2RError that lists all `problems` under `heading`, unless there are none."""
    if lines := [f"  {problem}" for problem in problems]:
        raise T2RError("\n".join([f"{heading}:", *lines]))


def require_positive(**values: int | None) -> None:
    """Raises a T2RError for a keyword argument that is neither None nor a positive integer."""
    for name, value in values.items():
        if value is not None and not (hasattr(value, "__index__") and value > 0):
            raise T2RError(f"{name} must be a positive integer, got {value!r}.")


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional dependency.

    Args:
        module: The module to import.
        extra: The extra of t2r that installs it.
        purpose: The feature that needs it, as the subject of the error message.

    Raises:
        T2RError: The module is not installed.
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise T2RError(f"{purpose} requires {error.name}: pip install 't2r[{extra}]'") from error


@contextlib.contextmanager
def wrap_errors(location: object) -> Iterator[None]:
    """Converts any exception of a file format's library to a T2RError that names `location`."""
    try:
        yield
    except T2RError:
        raise
    except Exception as error:
        reason = f"{error} is missing" if type(error) is KeyError else str(error) or repr(error)
        raise T2RError(f"{location} cannot be read: {reason.rstrip('.')}.") from error
