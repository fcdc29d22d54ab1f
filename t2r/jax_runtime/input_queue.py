"""Groups host batches into stacks, and overlaps their transfer with device computation."""

import collections
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from t2r.jax_runtime.sharding import Layout

HostStack = Sequence[np.ndarray]  # Each array has the shape (steps, rows, ...).


class InputQueue:
    """Regroups batches into stacks of any length, without reordering or dropping a batch.

    Args:
        source: Yields stacks of this host's batches.
        layout: The devices to transfer the stacks to.
    """

    def __init__(self, source: Iterator[HostStack], layout: Layout) -> None:
        self._source = source
        self._layout = layout
        self._buffer: collections.deque[HostStack] = collections.deque()
        self._prefetched_stack: tuple[HostStack, list[jax.Array]] | None = None
        self._read_error: Exception | None = None

    def prefetch_stack(self, length: int) -> None:
        """Starts to transfer the next `length` batches. `dequeue_stack` raises any read error."""
        if self._prefetched_stack and len(self._prefetched_stack[0][0]) != length:
            self._buffer.appendleft(self._prefetched_stack[0])
            self._prefetched_stack = None
        if self._prefetched_stack is None and self._fill_buffer(length):
            stack = self._pop_stack(length)
            self._prefetched_stack = stack, [self._layout.put_stack(array) for array in stack]

    def dequeue_stack(self, length: int) -> list[jax.Array]:
        """Removes the next `length` batches from the queue, and returns them as device arrays."""
        self.prefetch_stack(length)
        prefetched_stack, self._prefetched_stack = self._prefetched_stack, None
        if prefetched_stack is None:
            assert self._read_error
            raise self._read_error
        return prefetched_stack[1]

    def _fill_buffer(self, length: int) -> bool:
        """Reads from the source, and returns whether at least `length` batches are buffered."""
        batch_count = sum(len(stack[0]) for stack in self._buffer)
        while batch_count < length and not self._read_error:
            try:
                self._buffer.append(next(self._source))
                batch_count += len(self._buffer[-1][0])
            except Exception as error:
                self._read_error = error
        return batch_count >= length

    def _pop_stack(self, length: int) -> HostStack:
        chunks = []
        while length:
            stack = self._buffer.popleft()
            if len(stack[0]) > length:
                self._buffer.appendleft([array[length:] for array in stack])
            chunks.append([array[:length] for array in stack])
            length -= len(chunks[-1][0])
        if len(chunks) == 1:
            return chunks[0]
        return [np.concatenate(arrays) for arrays in zip(*chunks, strict=True)]
