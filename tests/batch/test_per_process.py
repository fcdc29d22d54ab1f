"""Tests of values that are created once per process."""

import pickle

from t2r.batch.per_process import PerProcess


def test_unpickled_copy_shares_value():
    instance = PerProcess(object)
    assert pickle.loads(pickle.dumps(instance)).get_value() is instance.get_value()


def test_separate_instances_have_separate_values():
    assert PerProcess(object).get_value() is not PerProcess(object).get_value()
