"""Resolves the name of a spec to the keys of a dataset, a table or an observation."""

import functools
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import NamedTuple

from t2r.errors import T2RError, format_suggestion

# These patterns apply to the result of `_normalize_spelling`.
_GROUP_PREFIX = re.compile(r"^(steps/|data/)?(obs/|observations?/)?(images?/)?")
_PLURAL = re.compile(r"^(action|reward|done|observation)s$")
_INDEXED_KEY = re.compile(r"(.+?) ?[/\[(]?(\d{1,9})[\])]?")


class KeySelection(NamedTuple):
    """A key, or a slice of its last axis, that provides values for a name.

    Attributes:
        key: The key as the source spells it.
        last_axis: None for the entire value. `slice(None)` for a scalar that is one element of a
            vector. Any other slice selects from the last axis.
    """

    key: str
    last_axis: slice | None = None


class KeyResolver:
    """Resolves names in the same way for training, batch prediction and policies.

    A key that equals the name has precedence. Otherwise the comparison ignores case, space versus
    '_', '.' versus '/', group prefixes such as 'observation/' and 'images/', and the plural of
    'action', 'reward', 'done' and 'observation'. Several matches raise a T2RError that lists them.

    Args:
        keys: The keys of the source.
        description: Names the source in error messages, such as a path.
    """

    def __init__(self, keys: Iterable[str], description: str) -> None:
        self.keys = list(keys)
        self.description = description
        self._keys_by_canonical_name: dict[str, list[str]] = {}
        for key in self.keys:
            self._keys_by_canonical_name.setdefault(_canonicalize_name(key), []).append(key)

    def find_key(self, name: str) -> str | None:
        """Returns the key that matches `name`, or None."""
        candidates = self._keys_by_canonical_name.get(_canonicalize_name(name), [])
        candidates = [key for key in candidates if key == name] or candidates
        if (
            len(candidates) > 1
            and _canonicalize_name(name) == "action"
            and not _is_observation(name)
        ):
            # An action among the observations is that of the previous step.
            candidates = [key for key in candidates if not _is_observation(key)] or candidates
        if len(candidates) > 1:
            raise T2RError(
                f"In {self.description}, '{name}' is ambiguous: it matches {candidates}. "
                "Specify the exact key, or remove the duplicates."
            )
        return candidates[0] if candidates else None

    def require_key(self, name: str, noun: str = "key") -> str:
        """Like `find_key`, but raises a T2RError that says "no <noun>" if nothing matches."""
        key = self.find_key(name)
        if key is None:
            suggestion = format_suggestion(name, self.keys)
            raise T2RError(f"{self.description} has no {noun} '{name}'. {suggestion}")
        return key

    def find_indexed_keys(
        self, name: str, is_scalar: Callable[[str], bool] | None = None
    ) -> list[str]:
        """Returns the keys such as x0, x_1, x.2 or x[3] that hold the elements of a vector.

        Args:
            name: The name of the vector.
            is_scalar: Tests the first key. If it returns False, as for the images 'camera_0' and
                'camera_1', the keys are not a vector and the result is empty.

        Raises:
            T2RError: The indices are not consecutive from 0 or 1.
        """
        elements = sorted(self._elements_by_canonical_name.get(_canonicalize_name(name), []))
        indices = [index for index, _ in elements]
        keys = [key for _, key in elements]
        if not keys or (is_scalar and not is_scalar(keys[0])):
            return []
        if indices[0] > 1 or indices != list(range(indices[0], indices[0] + len(indices))):
            raise T2RError(
                f"In {self.description}, the columns of '{name}' have the indices {indices}: "
                f"{keys}. The indices must be consecutive from 0 or 1."
            )
        return keys

    def find_selections(
        self, name: str, is_scalar: Callable[[str], bool] | None = None
    ) -> list[KeySelection]:
        """Resolves `name` as one key, else as a slice such as 'state[:2]', else as indexed keys.

        Args:
            name: The name to resolve.
            is_scalar: See `find_indexed_keys`.

        Returns:
            The selections to concatenate along the last axis. Empty if nothing matches.
        """
        key = self.find_key(name)
        if key is not None:
            return [KeySelection(key)]
        base_name, last_axis = parse_slice(name)
        if last_axis is None:
            keys = self.find_indexed_keys(name, is_scalar)
            return [KeySelection(key, slice(None)) for key in keys]
        selections = self.find_selections(base_name, is_scalar)
        if len(selections) == 1:
            return [KeySelection(selections[0].key, last_axis)]
        return selections[last_axis]

    @functools.cached_property
    def _elements_by_canonical_name(self) -> dict[str, list[tuple[int, str]]]:
        elements: dict[str, list[tuple[int, str]]] = {}
        for key in self.keys:
            if match := _INDEXED_KEY.fullmatch(_normalize_spelling(key)):
                elements.setdefault(_canonicalize_name(match[1]), []).append((int(match[2]), key))
        return elements


def parse_slice(name: str) -> tuple[str, slice | None]:
    """Splits 'state[2:4]' or 'state[4]' into a name and a slice of its last axis, or None."""
    if match := re.fullmatch(r"(.+)\[ *(\d*) *: *(\d*) *]", name):
        return match[1], slice(int(match[2] or 0), int(match[3]) if match[3] else None)
    if match := re.fullmatch(r"(.+)\[ *(\d+) *]", name):
        return match[1], slice(int(match[2]), int(match[2]) + 1)
    return name, None


def _is_observation(key: str) -> bool:
    return bool(re.search("(^|/)(obs|observations?)/", _normalize_spelling(key)))


def _normalize_spelling(name: str) -> str:
    name = unicodedata.normalize("NFKC", name).casefold().replace(".", "/")
    return re.sub(r"[\s_]+", " ", name).strip()


@functools.lru_cache(2**12)  # Readers resolve the same names for each file or row.
def _canonicalize_name(name: str) -> str:
    return _PLURAL.sub(r"\1", _GROUP_PREFIX.sub("", _normalize_spelling(name)))
