import numpy as np

from t2r.episodes.cache import LruCache


def list_misses(cache, sizes):
    misses = []

    def create_array(size):
        misses.append(size)
        return np.zeros(size * 10_000, np.uint8)

    for size in sizes:
        assert len(cache.get(create_array, size)) == size * 10_000
    return misses


def test_least_recently_used_value_is_evicted():
    assert list_misses(LruCache(65_000, 1), [2, 3, 2, 4, 2, 3]) == [2, 3, 4, 3]


def test_min_entries_are_kept_whatever_their_size():
    assert list_misses(LruCache(1, 2), [5, 6, 5, 6, 7, 5]) == [5, 6, 7, 5]
