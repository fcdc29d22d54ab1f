"""The container for specs, tensors and arrays."""

import collections
import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Self, override

from t2r.errors import MissingKeyError, T2RError, format_suggestion


class TensorSpecStruct(dict[str, Any]):
    """A dict with flat `a/b` keys that can also be accessed as a tree.

    `struct.a.b`, `struct["a"]["b"]` and `struct["a/b"]` are the same entry. `struct.a` is a live
    view: changes to the view and to `struct` are visible in both. A mapping or a named tuple that
    is assigned to a key is flattened under that key.

    Args:
        entries: A nested mapping, a named tuple, or (key, value) pairs.
        **keyword_entries: Additional entries.

    Raises:
        T2RError: A key is a duplicate, is not a string, or is also the prefix of another key.
    """

    # TensorFlow reads a dict's storage directly, so each view stores its own entries, and the root
    # propagates every write to all live views.
    __slots__ = ("__weakref__", "_leaf_counts", "_parent", "_prefix", "_views")
    _parent: TensorSpecStruct | None
    _prefix: str
    _leaf_counts: collections.Counter[str]  # By prefix.
    _views: weakref.WeakValueDictionary[str, TensorSpecStruct]

    def __init__(self, entries: Any = (), /, **keyword_entries: object) -> None:
        self._parent = None
        self._prefix = ""
        self._leaf_counts = collections.Counter()
        self._views = weakref.WeakValueDictionary()
        children = get_named_children(entries)
        pairs = entries if children is None else children.items()
        for key, value in itertools.chain(pairs, keyword_entries.items()):
            for path, leaf in _iterate_leaves(key, value):
                if super().__contains__(path):
                    raise T2RError(f"Two entries have the key '{path}'.")
                self._store_leaf(path, leaf)

    def __missing__(self, key: str) -> TensorSpecStruct:
        if key not in self:
            raise self._create_missing_key_error(key)
        root = self._root
        prefix = f"{self._prefix}{key}/"
        view = root._views.get(prefix)
        if view is None:
            view = root._views[prefix] = TensorSpecStruct()
            view._parent = root
            view._prefix = prefix
            for path, leaf in root.items():
                if path.startswith(prefix):
                    dict.__setitem__(view, path.removeprefix(prefix), leaf)
        return view

    @override
    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or self._root._leaf_counts[f"{self._prefix}{key}/"] > 0

    @override
    def __setitem__(self, key: str, value: object) -> None:
        for path, leaf in list(_iterate_leaves(key, value)):
            self._root._store_leaf(self._prefix + path, leaf)

    @override
    def __delitem__(self, key: str) -> None:
        if not super().__contains__(key):
            raise self._create_missing_key_error(key)
        path = self._prefix + key
        self._root._leaf_counts.subtract(_list_prefixes(path))
        for struct in self._root._list_structs_containing(path):
            dict.__delitem__(struct, path.removeprefix(struct._prefix))

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_"):
            raise AttributeError(key)
        return self[key]

    @override
    def __setattr__(self, key: str, value: object) -> None:
        if key in TensorSpecStruct.__slots__:
            super().__setattr__(key, value)
        else:
            self[key] = value

    # dict's implementations of these methods would bypass the overrides above.
    get = Mapping.get  # type: ignore[assignment]
    update = MutableMapping.update
    setdefault = MutableMapping.setdefault
    popitem = MutableMapping.popitem
    clear = MutableMapping.clear

    @override
    def pop(self, key: str, *default: object) -> Any:
        if default and key not in self:
            return default[0]
        value = self[key]
        del self[key]
        return value

    @override
    def copy(self) -> Self:
        """Returns a shallow copy that shares no views with this struct."""
        return type(self)(self)

    def to_dict(self) -> dict[str, Any]:
        """Returns the entries as a plain flat dict."""
        return dict(self)

    def tree_flatten(self) -> tuple[list[object], list[str], list[str]]:
        """Returns the values, metadata and path entries that `keras.tree` needs, by sorted key."""
        keys = sorted(self)
        return [self[key] for key in keys], keys, keys

    @classmethod
    def tree_unflatten(cls, keys: list[str], values: Iterable[object]) -> Self:
        """Inverts `tree_flatten`."""
        return cls(zip(keys, values, strict=True))

    @override
    def __or__(self, other: Mapping[str, object]) -> Self:  # type: ignore[override]
        return self.copy().__ior__(other)

    @override
    def __ior__(self, other: Mapping[str, object]) -> Self:  # type: ignore[override]
        self.update(other)
        return self

    @override
    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.to_dict(),)

    @override
    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *{key.split("/")[0] for key in self}]

    @override
    def __repr__(self) -> str:
        return f"TensorSpecStruct({super().__repr__()})"

    @property
    def _root(self) -> TensorSpecStruct:
        return self if self._parent is None else self._parent

    def _store_leaf(self, path: str, leaf: object) -> None:
        if not super().__contains__(path):
            prefixes = _list_prefixes(path)
            conflicts = [prefix[:-1] for prefix in prefixes if dict.__contains__(self, prefix[:-1])]
            if conflicts or path in self:
                key = conflicts[0] if conflicts else path
                raise T2RError(f"'{key}' cannot have both a value and nested keys.")
            self._leaf_counts.update(prefixes)
        for struct in self._list_structs_containing(path):
            dict.__setitem__(struct, path.removeprefix(struct._prefix), leaf)

    def _list_structs_containing(self, path: str) -> list[TensorSpecStruct]:
        """Returns this root and its live views that include `path`."""
        views = (self._views.get(prefix) for prefix in _list_prefixes(path))
        return [self, *(view for view in views if view is not None)]

    def _create_missing_key_error(self, key: str) -> MissingKeyError:
        path = f"{self._prefix}{key}"
        if key in self:
            return MissingKeyError(f"'{key}' is a group of keys. Delete each key separately.", path)
        suggestion = format_suggestion(path, (self._prefix + name for name in self))
        return MissingKeyError(f"There is no key '{path}'. {suggestion}", path)


def get_named_children(value: object) -> Mapping[str, object] | None:
    """Returns the children of a mapping or a named tuple, and None for any other value."""
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    return value if isinstance(value, Mapping) else None


def _iterate_leaves(path: str, value: object) -> Iterator[tuple[str, object]]:
    if not isinstance(path, str):
        raise T2RError(f"Keys must be strings, not {path!r}.")
    children = get_named_children(value)
    if children is None:
        yield path, value
    elif not children:
        raise T2RError(f"'{path}' cannot be an empty group of keys.")
    else:
        for key, child in children.items():
            yield from _iterate_leaves(f"{path}/{key}", child)


def _list_prefixes(path: str) -> list[str]:
    """For 'a/b/c', returns ['a/', 'a/b/']."""
    return list(itertools.accumulate(f"{component}/" for component in path.split("/")[:-1]))
