"""python -m benchmarks.corners [CASE ...]: times each job on unusual input shapes.

Each job runs in this process, at 10% and at 100% of the input size.
"""

import sys
import tempfile
import time
from pathlib import Path

import h5py
import keras
import numpy as np

from t2r import batch, predictors
from t2r.batch.conversion import convert_dataset
from t2r.batch.statistics import compute_data_statistics
from t2r.checking import check_config
from t2r.data import (
    DefaultRecordInputGenerator,
    EpisodeInputGenerator,
    RecordWriter,
    open_episodes,
)
from t2r.export import export_model
from t2r.models import BehaviorCloningModel, RegressionModel
from t2r.preprocessors import Normalize
from t2r.preprocessors.image_steps import Resize
from t2r.records.inspection import inspect_records
from t2r.reports.episode_inspection import inspect_episodes
from t2r.specs import ExtendedTensorSpec, make_random_numpy
from t2r.training import eval_model, train_eval_model

TRAIN_STEP_COUNT = 100
RNG = np.random.default_rng(0)


def create_record_jobs(
    directory: Path, feature_count: int, file_count: int, record_count: int, batch_size: int = 32
) -> dict:
    specs = {f"x{index}": ExtendedTensorSpec(3) for index in range(feature_count)}
    labels = {"y": ExtendedTensorSpec(1)}
    data = str(directory / "data/train")

    def write_records() -> None:
        with RecordWriter(directory / "data", specs | labels, num_shards=file_count) as writer:
            example = make_random_numpy(specs | labels, None)
            for _ in range(record_count):
                writer.write(example)

    def create_model() -> RegressionModel:
        return RegressionModel(keras.layers.Dense(1), specs, labels, preprocessor_cls=Normalize)

    generator = DefaultRecordInputGenerator(data, batch_size)
    jobs = {"write": write_records, "inspect": lambda: inspect_records(data)}
    return (
        jobs
        | create_model_jobs(directory, data, create_model, generator)
        | {
            "predict": lambda: batch.predict(directory / "run", data, directory / "out.jsonl"),
            "transform": lambda: batch.transform(
                directory / "run", data, directory / "out.tfrecord"
            ),
        }
    )


def create_episode_jobs(
    directory: Path,
    format_name: str,
    file_count: int,
    step_count: int,
    image_size: tuple | None = None,
) -> dict:
    data_directory = directory / "data"
    data_directory.mkdir()
    state = RNG.random((step_count, 7), np.float32)
    for index in range(file_count):
        if format_name == "csv":
            header = ",".join(f"{key}_{i}" for key in ("state", "action") for i in range(7))
            rows = np.hstack([state, state])
            np.savetxt(
                data_directory / f"{index}.csv", rows, "%.5f", ",", header=header, comments=""
            )
        elif format_name == "npz":
            np.savez(data_directory / str(index), state=state, action=state)
        else:
            with h5py.File(data_directory / f"{index}.hdf5", "w") as file:
                file["data/demo_0/obs/state"] = file["data/demo_0/actions"] = state
                if image_size:
                    ramp = np.add.outer(np.arange(image_size[0]), np.arange(image_size[1])).astype(
                        np.uint8
                    )
                    file["data/demo_0/obs/image"] = np.broadcast_to(
                        ramp[..., None], (step_count, *image_size, 3)
                    )

    def create_model() -> BehaviorCloningModel:
        keys = ["state", "image"] if image_size else ["state"]
        return BehaviorCloningModel(
            data_directory, keys, history=2, horizon=8, image_steps=[Resize((72, 128))]
        )

    return {
        "inspect": lambda: inspect_episodes(open_episodes(data_directory)),
        "convert": lambda: convert_dataset(data_directory, directory / "records"),
    } | create_model_jobs(
        directory,
        str(data_directory),
        create_model,
        EpisodeInputGenerator(data_directory, 8 if image_size else 32),
    )


def create_model_jobs(directory: Path, data: str, create_model, generator) -> dict:
    run = directory / "run"
    return {
        "stats": lambda: compute_data_statistics([data]),
        "check": lambda: check_config(create_model(), generator),
        "train": lambda: train_eval_model(
            create_model(), generator, None, TRAIN_STEP_COUNT, None, run, export=False
        ),
        "eval": lambda: eval_model(
            create_model(), generator, eval_steps=TRAIN_STEP_COUNT, model_dir=run
        ),
        "export": lambda: export_model(create_model(), generator, run),
        "load": lambda: predictors.load(run),
    }


CASES = {
    "500_features": lambda directory, scale: create_record_jobs(directory, 50 * scale, 1, 1000),
    "5000_files": lambda directory, scale: create_record_jobs(
        directory, 2, 500 * scale, 2000 * scale
    ),
    "batch_1_and_4096": lambda directory, scale: create_record_jobs(
        directory, 2, 1, 20_000, 1 if scale == 1 else 4096
    ),
    "5000_csv_files": lambda directory, scale: create_episode_jobs(
        directory, "csv", 500 * scale, 20
    ),
    "5000_npz_files": lambda directory, scale: create_episode_jobs(
        directory, "npz", 500 * scale, 20
    ),
    "50000_steps_csv": lambda directory, scale: create_episode_jobs(
        directory, "csv", 1, 5000 * scale
    ),
    "50000_steps_hdf5": lambda directory, scale: create_episode_jobs(
        directory, "hdf5", 1, 5000 * scale
    ),
    "1280x720": lambda directory, scale: create_episode_jobs(
        directory, "hdf5", 2 * scale, 30, (720, 1280)
    ),
}


def measure_seconds(job) -> float:
    start_time = time.perf_counter()
    job()
    return time.perf_counter() - start_time


def main() -> None:
    for name in sys.argv[1:] or CASES:
        columns = []
        for scale in (1, 10):
            with tempfile.TemporaryDirectory() as directory:
                jobs = CASES[name](Path(directory), scale)
                columns.append({job: measure_seconds(jobs[job]) for job in jobs})
        small_seconds, large_seconds = columns
        print(
            name,
            *(f"{job} {small_seconds[job]:.2f}/{large_seconds[job]:.2f}" for job in jobs),
            sep="  ",
            flush=True,
        )


if __name__ == "__main__":
    main()
