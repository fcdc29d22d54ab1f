"""Operations on streams of windows, which are iterators over (table, window indices) groups."""

import concurrent.futures
import threading
from collections.abc import Callable, Iterator

import numpy as np

from t2r.data.partitioning import HostShard
from t2r.episodes.windows import StepTable, Windows, concatenate_windows

type WindowGroup = tuple[StepTable, np.ndarray]
type CancelCheck = Callable[[], None]  # Raises CancelledError if the consumer has stopped.


class WindowStream:
    """Reads any number of windows at a time, across the boundaries of `groups`."""

    def __init__(self, groups: Iterator[WindowGroup]) -> None:
        self._groups = groups
        self._remainder: WindowGroup | None = None

    def read_windows(self, window_count: int) -> Windows:
        """Returns the next `window_count` windows, fewer at the end, and then an empty dict."""
        chunks = []
        while window_count and (group := self._remainder or next(self._groups, None)):
            table, indices = group
            chunks.append(table.gather_windows(indices[:window_count]))
            self._remainder = (
                (table, indices[window_count:]) if window_count < len(indices) else None
            )
            window_count -= min(window_count, len(indices))
            del group, table  # Frees this table before the next table is loaded.
        return concatenate_windows(chunks) if chunks else {}


def select_host_windows(groups: Iterator[WindowGroup], shard: HostShard) -> Iterator[WindowGroup]:
    """Keeps the windows whose position modulo the host count is the host's index."""
    offset, host_count = shard

    def select_windows(group: WindowGroup) -> WindowGroup:
        nonlocal offset
        table, indices = group
        host_indices = indices[offset::host_count]
        offset = (offset - len(indices)) % host_count
        return table, host_indices

    # Unlike a generator, filter and map keep no reference to a table while the next one loads.
    return filter(lambda group: len(group[1]), map(select_windows, groups))


def prefetch_groups(
    create_groups: Callable[[CancelCheck], Iterator[WindowGroup]],
) -> Iterator[WindowGroup]:
    """Loads the next group of an endless stream in a thread, while the current group is in use."""
    closed_event = threading.Event()

    def raise_if_canceled() -> None:
        if closed_event.is_set() or not threading.main_thread().is_alive():
            raise concurrent.futures.CancelledError

    groups = create_groups(raise_if_canceled)
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        try:
            # The futures are popped from a list, so that no variable refers to a yielded group.
            futures = [executor.submit(next, groups)]
            while True:
                futures[0].result()
                futures.append(executor.submit(next, groups))
                yield futures.pop(0).result()
        finally:
            closed_event.set()
