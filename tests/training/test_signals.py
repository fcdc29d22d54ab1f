import signal
import threading

import pytest

from t2r.training.signals import defer_signals


@pytest.fixture(autouse=True)
def main_thread():
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("Only the main thread receives signals.")


def test_defer_signals_collects_first_signal_of_each_kind():
    with defer_signals() as signals:
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGINT)
    assert signals == [signal.SIGTERM, signal.SIGINT]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_defer_signals_does_not_defer_repeated_signal(signal_number):
    original_handler = signal.getsignal(signal_number)
    with defer_signals():
        signal.raise_signal(signal_number)
        assert signal.getsignal(signal_number) == original_handler


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_defer_signals_restores_handler_on_exit(signal_number):
    original_handler = signal.getsignal(signal_number)
    with defer_signals():
        assert signal.getsignal(signal_number) != original_handler
    assert signal.getsignal(signal_number) == original_handler
