import sys
from unittest import mock

import pytest

from t2r import T2RError
from t2r.training import find_devices
from t2r.training.devices import Devices


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"executor": "xla"}, "executor must be one of"),
        ({"executor": "tensorflow", "num_replicas": 2}, "supports only one CPU or GPU"),
        ({"device_type": "tpu", "tpu": "my-tpu"}, "only 'local' is supported"),
    ],
)
def test_find_devices_rejects_invalid_arguments(options, message):
    with pytest.raises(T2RError, match=message):
        find_devices(**options)


def test_find_devices_requires_libtpu_for_tpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "libtpu", None)  # The test must never initialize a TPU.
    with pytest.raises(T2RError, match="requires libtpu"):
        find_devices("tpu")


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        (Devices("cpu"), "the CPU"),
        (Devices("gpu", (mock.sentinel.device,)), "the GPU through JAX"),
        (Devices("gpu", (mock.sentinel.device,) * 4, 0, 2), "4 GPU devices on 2 hosts through JAX"),
    ],
)
def test_devices_string_describes_counts_and_framework(devices, expected):
    assert str(devices) == expected
