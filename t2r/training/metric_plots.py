"""Plots a run's metrics against the step."""

import collections
import math
from collections.abc import Iterable
from pathlib import Path

from t2r.training.metrics_log import Row, get_metrics

_EXCLUDED_METRICS = ("examples", "input_wait")
_MAX_PANELS, _MAX_COLUMNS = 12, 3


def plot_metrics(rows: Iterable[Row], path: Path) -> None:
    """Saves an image with a panel per metric, and a line for training and each evaluation set."""
    from matplotlib.figure import Figure

    panels: dict[str, dict[str, dict[int, float]]] = {"loss": {}}
    for row in rows:
        for name, value in get_metrics(row).items():
            if name not in _EXCLUDED_METRICS and isinstance(value, int | float):
                line = panels.setdefault(name, {}).setdefault(row.get("set") or row["mode"], {})
                line[row["step"]] = value
    names = sorted(panels, key=lambda name: name == "steps_per_sec")[:_MAX_PANELS]  # Speed last.
    column_count = 2 if len(names) == 4 else min(len(names), _MAX_COLUMNS)
    row_count = math.ceil(len(names) / column_count)
    figure = Figure(figsize=(4.2 * column_count, 3.1 * row_count), layout="constrained")
    colors: dict[str, str] = collections.defaultdict(lambda: f"C{len(colors)}")
    for index, name in enumerate(names, 1):
        axes = figure.add_subplot(row_count, column_count, index, xlabel="step")
        axes.set_title(name, parse_math=False)
        axes.grid(alpha=0.3)
        for label, line in panels[name].items():
            marker = "." if len(line) < 30 else ""
            axes.plot(list(line), list(line.values()), marker=marker, c=colors[label], label=label)
        if values := [value for line in panels[name].values() for value in line.values()]:
            axes.set_yscale("log" if 0 < 20 * min(values) < max(values) else "linear")
            axes.legend()
    figure.savefig(path, dpi=100)
