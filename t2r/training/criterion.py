"""Ranks a run's evaluated steps by one metric."""

import math
from collections.abc import Iterable

from t2r.errors import T2RError, format_suggestion
from t2r.training.metrics_log import NEW_BASELINE, Row, get_metrics


class Criterion:
    """Selects the best checkpoint.

    Args:
        text: 'min' or 'max', and a metric name: 'min loss', or 'max held_out/accuracy'. A name
            without a set prefix refers to the first evaluation set that reports the metric.
    """

    def __init__(self, text: str) -> None:
        direction, _, metric_name = text.partition(" ")
        self._metric_name = metric_name.strip()
        if direction not in ("min", "max") or not self._metric_name:
            raise T2RError(f"Expected a criterion like 'min loss' or 'max accuracy', got {text!r}.")
        self._sign = 1 if direction == "min" else -1

    def compute_costs(self, rows: Iterable[Row]) -> dict[int, float]:
        """Returns the metric by step, signed so that lower is better. Non-finite values cost inf.

        Raises:
            T2RError: `rows` contains evaluations, but none of them reports the metric.
        """
        series_by_name: dict[str, dict[int, float | None]] = {}
        for row in (row for row in rows if "set" in row):
            for name, value in get_metrics(row).items():
                series = series_by_name.setdefault(f"{row['set']}/{name}", {})
                if row.get(NEW_BASELINE):
                    series.clear()
                series[row["step"]] = value
                series_by_name.setdefault(name, series)
        if series_by_name and self._metric_name not in series_by_name:
            suggestion = format_suggestion(self._metric_name, series_by_name)
            raise T2RError(f"No evaluation reports '{self._metric_name}'. {suggestion}")
        return {
            step: self._sign * value if value is not None and math.isfinite(value) else math.inf
            for step, value in series_by_name.get(self._metric_name, {}).items()
        }

    def find_best_step(self, rows: Iterable[Row]) -> int | None:
        """Returns the step with the lowest cost, or None if no step has a finite value."""
        costs = {step: cost for step, cost in self.compute_costs(rows).items() if cost < math.inf}
        return min(costs, key=costs.__getitem__, default=None)
