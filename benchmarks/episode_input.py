"""Windows of real episodes: t2r's generator against what a user would write."""

import concurrent.futures
import os
import threading
from pathlib import Path

import av
import numpy as np
import tensorflow as tf
import zarr

from benchmarks.input_pipelines import consume_batches
from benchmarks.subjects import run_rounds
from t2r.data import EpisodeInputGenerator
from t2r.preprocessors import NoOpPreprocessor
from t2r.specs import ExtendedTensorSpec

DATA = Path(os.environ.get("T2R_BENCHMARK_DATA", Path(__file__).parents[2] / "shared/data"))
PAST = range(-1, 1)
FUTURE = range(16)
STATE_BATCH_SIZE = 256
VIDEO_BATCH_SIZE = 32
CAMERA = "observation.images.ego_view"


def require_dataset(directory: str, name: str) -> None:
    if not (DATA / name).is_dir():
        raise SystemExit(f"Set T2R_BENCHMARK_DATA to a directory that contains {name}.")


def read_windows_t2r(directory: str) -> None:
    preprocessor = NoOpPreprocessor(
        lambda _: {"state": ExtendedTensorSpec((2, 5), window=PAST)},
        lambda _: {"action": ExtendedTensorSpec((16, 2), window=FUTURE)},
    )
    generator = EpisodeInputGenerator(DATA / "pusht", STATE_BATCH_SIZE)
    consume_batches(generator.create_dataset(preprocessor, "train"), STATE_BATCH_SIZE, 8000)


def read_windows_tf_data(directory: str) -> None:
    """Gathers all windows of an episode in one op, and caches them."""
    root = zarr.open_group(next(DATA.glob("pusht/*.zarr")), mode="r")
    starts = np.append(0, root["meta/episode_ends"][:])
    episodes = {
        key: tf.RaggedTensor.from_row_splits(root[f"data/{key}"][:], starts)
        for key in ("state", "action")
    }

    def split_episode(episode: dict) -> dict:
        return gather_windows(episode, {"state": PAST, "action": FUTURE})

    dataset = (
        tf.data.Dataset.from_tensor_slices(episodes).map(split_episode).cache().repeat().unbatch()
    )
    dataset = dataset.shuffle(starts[-1]).batch(STATE_BATCH_SIZE, drop_remainder=True)
    consume_batches(dataset.prefetch(2), STATE_BATCH_SIZE, 1500)


def gather_windows(episode: dict, windows: dict[str, range]) -> dict:
    chunks = {}
    for key, window in windows.items():
        length = tf.shape(episode[key])[0]
        unclipped_steps = tf.range(length)[:, None] + list(window)
        steps = tf.clip_by_value(unclipped_steps, 0, length - 1)
        chunks |= {key: tf.gather(episode[key], steps), f"{key}_mask": steps == unclipped_steps}
    return chunks


def read_video_t2r(directory: str, memory_budget_bytes: int = 2**30) -> None:
    spec = ExtendedTensorSpec((2, 256, 256, 3), tf.uint8, window=PAST)
    generator = EpisodeInputGenerator(
        DATA / "lerobot_v2", VIDEO_BATCH_SIZE, memory_budget_bytes=memory_budget_bytes
    )
    # A round is longer than an epoch, so prefetching between rounds has little effect.
    consume_batches(
        generator.create_dataset(NoOpPreprocessor(lambda _: {CAMERA: spec}), "train"),
        VIDEO_BATCH_SIZE,
        150,
    )


def read_video_seek(directory: str) -> None:
    """Uses one thread per core, which keeps the files open and seeks once for both frames."""
    paths = sorted(DATA.glob(f"lerobot_v2/videos/*/{CAMERA}/*.mp4"))
    lengths = [av.open(path).streams.video[0].frames for path in paths]
    samples = [
        (path, step) for path, length in zip(paths, lengths, strict=True) for step in range(length)
    ]
    thread_state = threading.local()
    rng = np.random.default_rng(0)

    def read_window(index: int) -> np.ndarray:
        path, step = samples[index]
        container = vars(thread_state).get(path) or vars(thread_state).setdefault(
            path, av.open(path)
        )
        stream = container.streams.video[0]
        timestamps = [
            round(max(step + offset, 0) / stream.average_rate / stream.time_base) for offset in PAST
        ]
        container.seek(timestamps[0], stream=stream)
        frames = []
        for frame in container.decode(stream):
            frames += [
                frame.to_ndarray(format="rgb24")
                for timestamp in timestamps
                if timestamp == frame.pts
            ]
            if len(frames) == len(timestamps):
                return np.stack(frames)
        raise AssertionError(f"{path} has no frame for step {step}")

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        run_rounds(
            lambda: np.stack(
                [*pool.map(read_window, rng.integers(len(samples), size=2 * VIDEO_BATCH_SIZE))]
            ),
            2 * VIDEO_BATCH_SIZE,
        )
