"""Defers termination signals until the trainer has saved a checkpoint."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yields a list that collects SIGINT and SIGTERM. A repeated signal takes effect immediately.

    Only the main thread can handle signals, so in any other thread the list stays empty.
    """
    received_signals: list[int] = []

    def record_signal(signal_number: int, _frame: object) -> None:
        received_signals.append(signal_number)
        signal.signal(signal_number, previous_handlers[signal_number])

    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers: list[int] = [signal.SIGINT, signal.SIGTERM] if is_main_thread else []
    previous_handlers = {
        signal_number: signal.signal(signal_number, record_signal)
        for signal_number in signal_numbers
    }
    try:
        yield received_signals
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
