"""Opens a dataset of thousands of episodes and reads each of them, against pyarrow alone."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet

from benchmarks.subjects import report_metric

STEP_COUNT = 100
CSV_COLUMNS = ["time", *(f"state_{index}" for index in range(7)), "action_0", "action_1"]
LEROBOT_KEYS = ["observation.state", "action"]


def write_csv_logs(directory: str, episode_count: int) -> None:
    rng = np.random.default_rng(0)
    for index in range(episode_count):
        rows = rng.normal(size=(STEP_COUNT, len(CSV_COLUMNS)))
        rows[:, 0] = np.arange(STEP_COUNT) / 10
        path = f"{directory}/log_{index}.csv"
        np.savetxt(path, rows, "%.5f", ",", header=",".join(CSV_COLUMNS), comments="")


def write_lerobot(directory: str, episode_count: int) -> None:
    """Writes LeRobot v3.0 with all episodes in one Parquet file."""
    rng = np.random.default_rng(0)
    row_count = episode_count * STEP_COUNT
    columns = {
        key: pa.FixedSizeListArray.from_arrays(rng.random(row_count * 14, np.float32), 14)
        for key in LEROBOT_KEYS
    }
    episodes = np.arange(episode_count)
    tables = {
        "data": columns | {"episode_index": episodes.repeat(STEP_COUNT)},
        "meta/episodes": {
            "episode_index": episodes,
            "length": np.full(episode_count, STEP_COUNT),
            "data/chunk_index": 0 * episodes,
            "data/file_index": 0 * episodes,
        },
    }
    for name, table in tables.items():
        Path(directory, name, "chunk-000").mkdir(parents=True)
        parquet.write_table(pa.table(table), f"{directory}/{name}/chunk-000/file-000.parquet")
    info = {
        "codebase_version": "v3.0",
        "fps": 30,
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "features": {key: {"dtype": "float32", "shape": [14]} for key in LEROBOT_KEYS},
    }
    Path(directory, "meta/info.json").write_text(json.dumps(info))


def read_t2r(directory: str) -> list:
    from t2r.episodes import open_episodes

    reader = open_episodes(directory)
    return [[episode.read(key) for key in reader.keys] for episode in reader.episodes()]


def read_csv_pyarrow(directory: str) -> list:
    options = csv.ReadOptions(use_threads=False)  # Threads are slower for small files.
    tables = (csv.read_csv(path, options) for path in Path(directory).glob("*.csv"))
    return [[column.to_numpy() for column in table.columns] for table in tables]


def read_lerobot_pyarrow(directory: str) -> list:
    table = parquet.ParquetFile(f"{directory}/data/chunk-000/file-000.parquet").read()
    cuts = np.flatnonzero(np.diff(table["episode_index"].to_numpy())) + 1
    arrays = (table[key].combine_chunks().flatten().to_numpy() for key in LEROBOT_KEYS)
    return [np.split(array.reshape(len(table), -1), cuts) for array in arrays]


def print_duration(directory: str, function_name: str) -> None:
    if function_name == "read_t2r":
        import t2r.episodes  # noqa: F401
    start_time = time.perf_counter()
    globals()[function_name](directory)
    print(time.perf_counter() - start_time)


def measure_subject(directory: str, function_name: str) -> None:
    """Uses a new process for each round, because t2r caches what it reads. Imports are untimed."""
    code = f"from {__name__} import print_duration as run; run({directory!r}, {function_name!r})"
    while True:
        report_metric(float(subprocess.check_output([sys.executable, "-c", code])))
