"""The process-wide cache of decoded blocks and file indices, which all readers share."""

import collections
import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, Protocol

_ENTRY_OVERHEAD_BYTES = 1024


class HasSize(Protocol):
    """A value that reports its memory use, as NumPy and Arrow arrays do."""

    @property
    def nbytes(self) -> int: ...


class LruCache:
    """A thread-safe cache that evicts its least recently used values.

    Args:
        max_bytes: The limit for the total size of the values.
        min_entries: The number of values that are kept whatever their size, so that alternating
            reads of a few large blocks do not decode them again.
    """

    def __init__(self, max_bytes: int, min_entries: int) -> None:
        self._max_bytes = max_bytes
        self._min_entries = min_entries
        self.clear()

    def clear(self) -> None:
        """Removes all values. It replaces the lock, which another thread may hold at a fork."""
        self._lock = threading.Lock()
        self._entries = collections.OrderedDict[Hashable, tuple[Any, int]]()
        self._total_bytes = 0

    def get[Value: HasSize](self, function: Callable[..., Value], *arguments: Hashable) -> Value:
        """Returns `function(*arguments)`, which runs outside the lock if it is not cached.

        A bound method's entries belong to its instance, so a new reader never gets stale data.
        """
        key = (function, arguments)
        with self._lock:
            if entry := self._entries.get(key):
                self._entries.move_to_end(key)
                return entry[0]
        value = function(*arguments)
        size = value.nbytes + _ENTRY_OVERHEAD_BYTES
        with self._lock:
            if key not in self._entries:
                self._entries[key] = (value, size)
                self._total_bytes += size
            while self._total_bytes > self._max_bytes and len(self._entries) > self._min_entries:
                self._total_bytes -= self._entries.popitem(last=False)[1][1]
        return value


READ_CACHE = LruCache(max_bytes=2**28, min_entries=8)
os.register_at_fork(after_in_child=READ_CACHE.clear)
