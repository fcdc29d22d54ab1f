"""Predictions for a million CSV rows, of which one in a thousand is invalid.

Each round times a new process from its start to its exit.
"""

import csv
import gc
import itertools
import json
import os
import subprocess
import sys
import time

import numpy as np

from benchmarks.subjects import report_metric
from benchmarks.tasks import TASKS

ROW_COUNT = 1_000_000
INVALID_FRACTION = 0.001
(_WIDTH,) = TASKS["mlp"].x_shape
_PEER_BATCH_SIZE = 4096


def write_data(directory: str) -> None:
    from benchmarks.predict_t2r import write_export

    write_export(directory, "mlp")
    for row_count in (ROW_COUNT, ROW_COUNT // 10):
        _write_table(f"{directory}/{row_count}.csv", row_count)


def run_t2r(directory: str, metric: str, row_count: int = ROW_COUNT) -> None:
    flags = [
        f"--export_dir={directory}",
        f"--input={directory}/{row_count}.csv",
        "--passthrough=id",
    ]
    flags += [f"--output={directory}/out.jsonl", f"--errors={directory}/errors.jsonl"]
    _run_rounds(["-m", "t2r", "predict", *flags], directory, metric, row_count)


def run_python_loop(directory: str, metric: str, row_count: int = ROW_COUNT) -> None:
    code = f"import {__name__} as job; job.predict_rows({directory!r}, {row_count})"
    _run_rounds(["-c", code], directory, metric, row_count)


def predict_rows(directory: str, row_count: int) -> None:
    """Implements the job with the csv and json modules."""
    import tensorflow as tf

    gc.freeze()  # Otherwise each collection traverses all of TensorFlow's objects.
    root = tf.saved_model.load(f"{directory}/export/latest/1")
    signature = root.signatures["serving_default"]
    source = f"{directory}/{row_count}.csv"
    with (
        open(source, newline="") as table,
        open(f"{directory}/out.jsonl", "w") as output,
        open(f"{directory}/errors.jsonl", "w") as errors,
    ):
        reader = csv.reader(table)
        next(reader)

        while True:
            ids, values = [], []
            for row in itertools.islice(reader, _PEER_BATCH_SIZE):
                try:
                    if len(row) != 1 + _WIDTH:
                        raise ValueError(f"expected {1 + _WIDTH} cells, got {len(row)}")
                    values += list(map(float, row[1:]))
                    ids.append(row[0])
                except ValueError as error:
                    problem = {"source": source, "position": reader.line_num, "reason": str(error)}
                    errors.write(json.dumps(problem) + "\n")
            if not ids:
                break
            x = np.array(values, np.float32).reshape(-1, _WIDTH)
            y = signature(x=tf.constant(x))["y"].numpy().tolist()
            output.writelines(
                json.dumps({"id": row_id, "y": row}) + "\n"
                for row_id, row in zip(ids, y, strict=True)
            )


def _write_table(path: str, row_count: int) -> None:
    rng = np.random.default_rng(0)
    invalid_rows = set(
        rng.choice(row_count, round(row_count * INVALID_FRACTION), replace=False).tolist()
    )
    invalid_cells = itertools.cycle([[""], ["n/a"], []])  # Empty, non-numeric and missing.
    row_format = ",".join(["%.6g"] * _WIDTH)
    with open(path, "w") as file:
        print("id", *(f"x{index}" for index in range(_WIDTH)), sep=",", file=file)
        for row in range(row_count):
            cells = row_format % tuple(rng.normal(size=_WIDTH).tolist())
            if row in invalid_rows:
                cell_list = cells.split(",")
                index = rng.integers(_WIDTH)
                cells = ",".join(cell_list[:index] + next(invalid_cells) + cell_list[index + 1 :])
            file.write(f"row{row},{cells}\n")


def _run_rounds(arguments: list[str], directory: str, metric: str, row_count: int) -> None:
    report_metric(0)
    while True:
        start_time = time.perf_counter()
        process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        assert status == 0
        error_count = round(row_count * INVALID_FRACTION)
        for name, expected in {"out": row_count - error_count, "errors": error_count}.items():
            with open(f"{directory}/{name}.jsonl", "rb") as file:
                assert sum(1 for _ in file) == expected
            os.remove(file.name)
        report_metric(row_count / seconds if metric == "rows/s" else usage.ru_maxrss / 1024)
