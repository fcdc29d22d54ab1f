"""Writes a run's metrics to metrics.jsonl and to TensorBoard event files."""

import contextlib
import json
from pathlib import Path
from typing import Any

import tensorflow as tf

from t2r.io.atomic import write_atomically

Row = dict[str, Any]  # One JSON object of metrics.jsonl.

NEW_BASELINE = "new_baseline"  # Marks a row that is not comparable with earlier rows of its set.
_NON_METRIC_KEYS = ("step", "mode", "set", NEW_BASELINE)


class MetricsLog:
    """The metric rows of a run.

    Args:
        model_dir: The run's directory.
        is_writable: Whether to write rows to the directory, or only to append them to `rows`.

    Attributes:
        rows: All rows so far, including those that earlier processes wrote.
    """

    def __init__(self, model_dir: Path, is_writable: bool = True) -> None:
        self._path = model_dir / "metrics.jsonl"
        self._is_writable = is_writable
        self._writers: dict[str, tf.summary.SummaryWriter] = {}
        self.rows: list[Row] = []
        for line in self._path.read_text().splitlines() if self._path.exists() else []:
            with contextlib.suppress(json.JSONDecodeError):  # A crash may have truncated the line.
                self.rows.append(json.loads(line))

    def discard_rows_after(self, step: int) -> None:
        """Removes the rows of unsaved steps, which a run that resumes from `step` will repeat."""
        self.rows = [row for row in self.rows if 0 < row["step"] <= step]
        text = "".join(f"{serialize_json(row)}\n" for row in self.rows)
        if self._is_writable and self._path.exists() and self._path.read_text() != text:
            write_atomically(self._path, text)

    def add_row(self, step: int, mode: str, metrics: Row, set_name: str = "") -> Row:
        """Logs `metrics` for `step`, and returns the row. `set_name` names an evaluation set."""
        set_entry = {"set": set_name} if set_name else {}
        row = {"step": step, "mode": str(mode), **set_entry, **metrics}
        self.rows.append(row)
        if not self._is_writable:
            return row
        with self._path.open("a") as file:
            file.write(f"{serialize_json(row)}\n")
        summary = tf.compat.v1.Summary()
        for name, value in metrics.items():
            if isinstance(value, int | float):
                summary.value.add(tag=name, simple_value=value)
        with self.get_summary_writer(set_name or mode).as_default():
            tf.summary.experimental.write_raw_pb(summary.SerializeToString(), step)
        return row

    def get_last_train_row(self) -> Row:
        """Returns the latest training row, or an empty dict."""
        return next((row for row in reversed(self.rows) if row["mode"] == "train"), {})

    def get_summary_writer(self, name: str) -> tf.summary.SummaryWriter:
        """Returns the TensorBoard writer for 'train', or for the evaluation set `name`."""
        if name not in self._writers:
            directory = str(self._path.parent / "events" / name)
            self._writers[name] = tf.summary.create_file_writer(directory, flush_millis=10_000)
        return self._writers[name]

    def close(self) -> None:
        """Flushes and closes the TensorBoard writers."""
        for writer in self._writers.values():
            writer.close()


def get_metrics(row: Row) -> Row:
    """Returns the entries of `row` that are metrics, without those that identify the row."""
    return {name: value for name, value in row.items() if name not in _NON_METRIC_KEYS}


def describe_row(row: Row) -> str:
    """Formats `row` as one line for the console."""
    metrics = (
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in get_metrics(row).items()
    )
    return f"Step {row['step']}, {row.get('set', row['mode'])}: {', '.join(metrics)}"


def serialize_json(value: object) -> str:
    """Serializes `value` as strict JSON, in which NaN and infinity become null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None))
