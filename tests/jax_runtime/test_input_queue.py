import itertools

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies

from t2r.jax_runtime.input_queue import InputQueue
from t2r.jax_runtime.sharding import Layout
from t2r.training.devices import find_virtual_cpus

LENGTHS = strategies.integers(1, 5)


def create_stacks(lengths):
    """Yields a stack for each of `lengths`. Both rows of a batch contain the batch's index."""
    starts = itertools.accumulate(lengths, initial=0)
    return ([np.arange(*bounds)[:, None].repeat(2, 1)] for bounds in itertools.pairwise(starts))


@hypothesis.given(
    strategies.lists(LENGTHS, min_size=1), strategies.lists(strategies.tuples(LENGTHS, LENGTHS))
)
def test_dequeue_stack_preserves_order_for_any_lengths(source_lengths, requests):
    layout = Layout.create(find_virtual_cpus(2))
    queue = InputQueue(create_stacks(itertools.cycle(source_lengths)), layout)
    position = 0
    for prefetched_length, length in requests:
        queue.prefetch_stack(prefetched_length)
        (stack,) = queue.dequeue_stack(length)
        assert np.asarray(stack)[:, 1].tolist() == list(range(position, position + length))
        assert (stack.dtype, stack.addressable_shards[0].data.shape) == (np.int64, (length, 1))
        position += length


def test_dequeue_stack_defers_read_error_until_its_batch():
    def read_stacks():
        yield from create_stacks([3])
        raise OSError("corrupt record")

    queue = InputQueue(read_stacks(), Layout.create(find_virtual_cpus(1)))
    queue.prefetch_stack(4)
    assert len(queue.dequeue_stack(3)[0]) == 3
    with pytest.raises(OSError, match="corrupt record"):
        queue.dequeue_stack(1)
