import numpy as np
import pytest

from t2r.schema.low_discrepancy import hash_to_unit_interval


def test_hash_to_unit_interval_matches_known_values():
    assert hash_to_unit_interval(np.arange(3), 0.5) == pytest.approx([0.5, 0.118034, 0.736068])


@pytest.mark.parametrize("start", [0, 12345])
def test_hash_to_unit_interval_covers_interval_evenly(start):
    counts, _ = np.histogram(hash_to_unit_interval(np.arange(start, start + 1000)), 10, (0, 1))
    assert abs(counts - 100).max() <= 3
