"""Two camera frames and four actions from an RLDS directory that is larger than the memory budget.

All subjects shuffle among the same number of windows.
"""

import itertools
import json
import resource
from pathlib import Path

import tensorflow as tf

from benchmarks.episode_input import DATA, PAST, gather_windows, require_dataset
from benchmarks.input_pipelines import create_consumer
from benchmarks.subjects import report_metric, run_rounds
from t2r.data import EpisodeInputGenerator
from t2r.preprocessors import NoOpPreprocessor
from t2r.specs import ExtendedTensorSpec

SHARD_COUNT = 8
EPISODES_PER_SHARD = 2000
SHUFFLED_WINDOWS = 50_000
BATCH_SIZE = 64
BATCHES_PER_ROUND = 400
FUTURE = range(4)
IMAGE_KEY = "steps/observation/image_0"
ACTION_KEY = "steps/action"
AUTOTUNE = tf.data.AUTOTUNE


def write_data(directory: str) -> None:
    """Writes repeated BridgeData episodes, with only one camera and the actions."""
    require_dataset(directory, "rlds_bridge")
    source = next(DATA.glob("rlds_bridge/*/*"))
    records = []
    for record in tf.data.TFRecordDataset(next(source.glob("*-train.*"))):
        feature_map = tf.train.Example.FromString(record.numpy()).features.feature
        selected_features = tf.train.Features(
            feature={name: feature_map[name] for name in (IMAGE_KEY, ACTION_KEY)}
        )
        records.append(tf.train.Example(features=selected_features).SerializeToString())
    for shard in range(SHARD_COUNT):
        path = f"{directory}/b-train.tfrecord-{shard:05}-of-{SHARD_COUNT:05}"
        with tf.io.TFRecordWriter(path) as writer:
            for record in itertools.islice(itertools.cycle(records), EPISODES_PER_SHARD):
                writer.write(record)
    features = json.loads((source / "features.json").read_text())
    splits = [{"name": "train", "shardLengths": [EPISODES_PER_SHARD] * SHARD_COUNT}]
    Path(directory, "features.json").write_text(json.dumps(features))
    Path(directory, "dataset_info.json").write_text(json.dumps({"name": "b", "splits": splits}))


def measure_subject(directory: str, name: str, unit: str) -> None:
    if name == "t2r":
        dataset = create_t2r_dataset(directory)
    else:
        dataset = create_peer_dataset(directory, decodes_first=name == "tf_data")
    consume_round = create_consumer(dataset, BATCHES_PER_ROUND)
    if unit != "peak MiB":
        run_rounds(consume_round, BATCH_SIZE * BATCHES_PER_ROUND)
    for _ in range(3 * SHUFFLED_WINDOWS // (BATCH_SIZE * BATCHES_PER_ROUND)):
        consume_round()
    while True:
        report_metric(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def create_t2r_dataset(directory: str) -> tf.data.Dataset:
    preprocessor = NoOpPreprocessor(
        lambda _: {"image_0": ExtendedTensorSpec((2, 64, 64, 3), tf.uint8, window=PAST)},
        lambda _: {"action": ExtendedTensorSpec((4, 7), window=FUTURE)},
    )
    file_bytes = sum(path.stat().st_size for path in Path(directory).glob("b-*"))
    bytes_per_step = file_bytes // (SHARD_COUNT * EPISODES_PER_SHARD * 10) + 150
    budget = 2 * SHUFFLED_WINDOWS * bytes_per_step  # One half is shuffled while the other loads.
    generator = EpisodeInputGenerator(directory, BATCH_SIZE, memory_budget_bytes=budget)
    return generator.create_dataset(preprocessor, "train")


def create_peer_dataset(directory: str, decodes_first: bool) -> tf.data.Dataset:
    """Decodes each frame once, as TFDS does, or shuffles encoded frames and decodes each window."""
    features = {
        IMAGE_KEY: tf.io.FixedLenSequenceFeature([], tf.string, allow_missing=True),
        ACTION_KEY: tf.io.FixedLenSequenceFeature([7], tf.float32, allow_missing=True),
    }

    def decode_image(encoded_image: tf.Tensor) -> tf.Tensor:
        return tf.io.decode_jpeg(encoded_image, 3, dct_method="INTEGER_ACCURATE")

    def split_episode(record: tf.Tensor) -> dict:
        episode = tf.io.parse_single_example(record, features)
        if decodes_first:
            episode[IMAGE_KEY] = tf.map_fn(
                decode_image, episode[IMAGE_KEY], fn_output_signature=tf.uint8
            )
        return gather_windows(episode, {IMAGE_KEY: PAST, ACTION_KEY: FUTURE})

    def decode_window(window: dict) -> dict:
        images = list(map(decode_image, tf.unstack(window[IMAGE_KEY])))
        return window | {IMAGE_KEY: tf.stack(images)}

    files = tf.data.Dataset.list_files(f"{directory}/b-*").repeat()
    dataset = files.interleave(tf.data.TFRecordDataset, SHARD_COUNT).map(split_episode, AUTOTUNE)
    dataset = dataset.unbatch().shuffle(SHUFFLED_WINDOWS)
    dataset = dataset if decodes_first else dataset.map(decode_window, AUTOTUNE)
    return dataset.batch(BATCH_SIZE, drop_remainder=True).prefetch(2)
