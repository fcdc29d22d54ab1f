import subprocess
import sys

import pytest
import tensorflow as tf

from t2r.graphs.callbacks import create_python_dataset, reraise_callback_errors

PREFETCHING_SCRIPT = """
import atexit, time
import tensorflow as tf

active_calls = []
atexit.register(lambda: print("busy" if active_calls else "idle"))  # Runs after t2r's handler.

from t2r.graphs.callbacks import create_python_dataset

def generate_slowly():
    while True:
        active_calls.append(True)
        time.sleep(0.3)
        active_calls.clear()
        yield 1

dataset = create_python_dataset(generate_slowly, tf.TensorSpec([], tf.int32))
iterator = iter(dataset.prefetch(10**5))
next(iterator)
time.sleep(0.1)
"""


def test_exit_waits_for_prefetching_callback():
    command = [sys.executable, "-c", PREFETCHING_SCRIPT]
    process = subprocess.run(command, capture_output=True, timeout=120)
    assert (process.returncode, process.stdout) == (0, b"idle\n")


@pytest.mark.parametrize("message", ["plain", "contains <<another tag>>"])
def test_reraise_callback_errors_raises_original_exception(message):
    original_error = LookupError(message)

    def generate_elements():
        yield 1
        raise original_error

    dataset = create_python_dataset(generate_elements, tf.TensorSpec([], tf.int32))
    with pytest.raises(LookupError) as error, reraise_callback_errors():
        list(dataset)
    assert error.value is original_error


def test_reraise_callback_errors_propagates_other_errors():
    with pytest.raises(ValueError, match="<<unknown>>"), reraise_callback_errors():
        raise ValueError("<<unknown>>")
