"""Streamed input: t2r's generator against hand-written tf.data pipelines."""

import io
import itertools
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from matplotlib import cbook
from PIL import Image

from benchmarks.subjects import run_rounds
from t2r.data import DefaultRecordInputGenerator, RecordWriter
from t2r.preprocessors import ImagePreprocessor, NoOpPreprocessor, TPUPreprocessorWrapper
from t2r.preprocessors import image_steps as steps
from t2r.specs import ExtendedTensorSpec
from t2r.training.allocator import disable_malloc_trim

CAMERA_SIZE = (512, 640)
CROP_SIZE = 472
IMAGE_BATCH_SIZE = 32
VECTOR_BATCH_SIZE = 256
VECTOR_SPECS = {
    f"sensor_{index}": ExtendedTensorSpec(
        [1 + index % 7], tf.int64 if index % 5 == 0 else tf.float32
    )
    for index in range(20)
}
AUTOTUNE = tf.data.AUTOTUNE
BUFFER_BYTES = 2**23


def write_camera(directory: str, record_count: int = 512, name: str = "data") -> None:
    """Writes shifted copies of a sample photograph from Matplotlib, at JPEG quality 90."""
    photo = np.asarray(
        Image.open(cbook.get_sample_data("grace_hopper.jpg")).resize(CAMERA_SIZE[::-1])
    )
    encoded_images = []
    for index in range(64):
        buffer = io.BytesIO()
        Image.fromarray(np.roll(photo, 7 * index, (0, 1))).save(buffer, "JPEG", quality=90)
        encoded_images.append(buffer.getvalue())
    specs = {"image": ExtendedTensorSpec((*CAMERA_SIZE, 3), tf.uint8, data_format="jpeg")}
    with RecordWriter(f"{directory}/{name}", specs, num_shards=4) as writer:
        for encoded_image in itertools.islice(itertools.cycle(encoded_images), record_count):
            writer.write({"image": encoded_image})


def write_vectors(directory: str) -> None:
    rng = np.random.default_rng(0)
    with RecordWriter(
        f"{directory}/data", VECTOR_SPECS, num_shards=4, compression="GZIP"
    ) as writer:
        for _ in range(40_000):
            values = rng.normal(0, 50, (len(VECTOR_SPECS), 7))
            writer.write(
                {
                    key: row[: spec.shape[0]].astype(spec.dtype.name)
                    for (key, spec), row in zip(VECTOR_SPECS.items(), values, strict=True)
                }
            )


def create_camera_preprocessor(image_size: int) -> TPUPreprocessorWrapper:
    """Returns the preprocessor of a float32 model under precision='bfloat16'."""
    geometric_steps = [steps.RandomCrop(CROP_SIZE)]
    if image_size != CROP_SIZE:
        geometric_steps.append(steps.Resize(image_size))
    color_steps = [
        steps.RandomBrightness(),
        steps.RandomContrast(),
        steps.RandomSaturation(),
        steps.RandomHue(),
    ]
    specs = {"image": ExtendedTensorSpec((image_size, image_size, 3), tf.float32)}
    return TPUPreprocessorWrapper(
        ImagePreprocessor(
            lambda _: specs, steps=geometric_steps + color_steps, source_size=CAMERA_SIZE
        )
    )


def read_camera_t2r(directory: str, image_size: int) -> None:
    consume_batches(
        _create_streamed_dataset(
            directory, create_camera_preprocessor(image_size), IMAGE_BATCH_SIZE
        ),
        IMAGE_BATCH_SIZE,
        48,
    )


def read_camera_tf_data(directory: str, image_size: int) -> None:
    def preprocess_record(record: tf.Tensor) -> tf.Tensor:
        image = tf.image.random_crop(
            tf.io.decode_jpeg(_parse_image(record), 3), (CROP_SIZE, CROP_SIZE, 3)
        )
        image = tf.image.convert_image_dtype(image, tf.float32)
        image = (
            image if image_size == CROP_SIZE else tf.image.resize(image, (image_size, image_size))
        )
        image = tf.image.random_contrast(tf.image.random_brightness(image, 0.125), 0.5, 1.5)
        image = tf.image.random_hue(tf.image.random_saturation(image, 0.5, 1.5), 0.05)
        return tf.cast(tf.clip_by_value(image, 0, 1), tf.bfloat16)

    dataset = (
        _read_records(directory, 128)
        .map(preprocess_record, AUTOTUNE)
        .batch(IMAGE_BATCH_SIZE, drop_remainder=True)
    )
    consume_batches(dataset.prefetch(2), IMAGE_BATCH_SIZE, 48)


def read_camera_decode_only(directory: str, image_size: int) -> None:
    """Measures the upper bound: decodes only the needed pixels, and discards them."""
    ratio = 1 if image_size == CROP_SIZE else 4
    window = [value // ratio for value in (20, 84, CROP_SIZE, CROP_SIZE)]
    dataset = _read_records(directory, 128).map(
        lambda record: tf.io.decode_and_crop_jpeg(_parse_image(record), window, 3, ratio)[0, 0],
        AUTOTUNE,
    )
    consume_batches(dataset.batch(IMAGE_BATCH_SIZE).prefetch(2), IMAGE_BATCH_SIZE, 48)


def read_vectors_t2r(directory: str) -> None:
    consume_batches(
        _create_streamed_dataset(
            directory, NoOpPreprocessor(lambda _: VECTOR_SPECS), VECTOR_BATCH_SIZE
        ),
        VECTOR_BATCH_SIZE,
        800,
    )


def read_vectors_tf_data(directory: str) -> None:
    features = {
        key: tf.io.FixedLenFeature(spec.shape, spec.dtype) for key, spec in VECTOR_SPECS.items()
    }
    dataset = _read_records(directory, 10_000, "GZIP").batch(VECTOR_BATCH_SIZE, drop_remainder=True)
    dataset = dataset.map(lambda records: tf.io.parse_example(records, features), AUTOTUNE)
    consume_batches(dataset.prefetch(2), VECTOR_BATCH_SIZE, 800)


def _create_streamed_dataset(
    directory: str, preprocessor: object, batch_size: int
) -> tf.data.Dataset:
    generator = DefaultRecordInputGenerator(
        f"{directory}/data", batch_size, memory_budget_bytes=0, shuffle_buffer_bytes=BUFFER_BYTES
    )
    return generator.create_dataset(preprocessor, "train")


def _read_records(directory: str, buffer_size: int, compression: str = "") -> tf.data.Dataset:
    """Interleaves the files. Small records pass between threads in blocks, which is faster."""
    files = tf.data.Dataset.list_files(f"{directory}/data/train/*").repeat()
    if not compression:
        return files.interleave(tf.data.TFRecordDataset, 4).shuffle(buffer_size)
    blocks = files.interleave(
        lambda path: tf.data.TFRecordDataset(path, compression).batch(256), 4, 1, AUTOTUNE
    )
    return blocks.unbatch().shuffle(buffer_size)


def _parse_image(record: tf.Tensor) -> tf.Tensor:
    features = {"image": tf.io.FixedLenFeature([], tf.string)}
    return tf.io.parse_single_example(record, features)["image"]


def consume_batches(dataset: tf.data.Dataset, batch_size: int, batch_count: int) -> None:
    run_rounds(create_consumer(dataset, batch_count), batch_size * batch_count)


def create_consumer(dataset: tf.data.Dataset, batch_count: int) -> Callable[[], None]:
    """Returns a function that consumes batches inside a graph, as a training loop does."""
    iterator = iter(dataset)
    disable_malloc_trim()  # As the trainer does. The peers benefit from it too.

    @tf.function
    def consume_round() -> None:
        for _ in tf.range(batch_count):
            next(iterator)

    return consume_round
