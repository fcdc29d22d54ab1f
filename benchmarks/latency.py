"""The inputs and the timing loop of the prediction benchmarks."""

import time
from collections.abc import Callable

import numpy as np

from benchmarks.subjects import report_metric
from benchmarks.tasks import TASKS


def create_example(name: str, batch_size: int) -> np.ndarray:
    task = TASKS[name]
    values = np.random.default_rng(0).uniform(0, 255, (batch_size, *task.x_shape))
    return values.astype(np.uint8 if task.has_images else np.float32)


def report_latency(predict: Callable[[], object], quantile: float, item_count: int = 1) -> None:
    """Calls `predict` for 0.5 s per round, and reports a latency quantile in microseconds."""
    while True:
        latencies = []
        deadline = time.perf_counter() + 0.5
        while (start_time := time.perf_counter()) < deadline:
            predict()
            latencies.append(time.perf_counter() - start_time)
        report_metric(1e6 * np.quantile(latencies, quantile) / item_count)
