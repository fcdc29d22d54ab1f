"""One network learns a value for each frame of sequences whose lengths are uniform in 10 to 500.

All subjects have about the same mean batch size, and count only unpadded frames.
"""

import tempfile
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks.subjects import end_round
from benchmarks.tasks import get_record_path
from t2r.data import DefaultRecordInputGenerator, RecordWriter
from t2r.data.buckets.input_generator import BucketedInputGenerator
from t2r.layers.temporal_encoders import CausalAttentionEncoder
from t2r.models import RegressionModel
from t2r.specs import ExtendedTensorSpec
from t2r.training import Run, train_eval_model

SEQUENCE_COUNT = 2048
BATCH_SIZE = 32
STEPS_PER_ROUND = 10
LENGTHS = [64, 112, 160, 208, 256, *range(288, 500, 32), 500]
FRAMES_PER_BATCH = 8800
BUCKET_BATCH_SIZES = [FRAMES_PER_BATCH // length for length in LENGTHS]
WARMUP_ROUND_COUNT = 6  # Until even the rarest bucket has had its first step.
FEATURES = {"x": ExtendedTensorSpec((None, 32), data_format="raw")}
LABELS = {"y": ExtendedTensorSpec((None, 7), data_format="raw")}


def write_data(directory: str) -> None:
    rng = np.random.default_rng(0)
    with RecordWriter(f"{directory}/data", FEATURES | LABELS) as writer:
        for length in rng.integers(10, 500, SEQUENCE_COUNT, endpoint=True):
            x = rng.normal(size=(length, 32))
            writer.write({"x": x, "y": np.sin(np.cumsum(x[:, :7], 0) / 10)})


def create_network() -> keras.Sequential:
    return keras.Sequential([CausalAttentionEncoder(64), keras.layers.Dense(7)])


class _FrameCountingModel(RegressionModel):
    def model_train_fn(self, features: Any, *arguments: Any) -> Any:
        loss = super().model_train_fn(features, *arguments)
        return loss, {"frames": tf.reduce_sum(features.x_length)}


def train_t2r(directory: str) -> None:
    records = DefaultRecordInputGenerator(get_record_path(directory))
    generator = BucketedInputGenerator(records, LENGTHS, FRAMES_PER_BATCH, batch_multiple=1)
    frame_counts = []

    def report_round(run: Run) -> None:
        frame_counts.append(run.train["frames"] * STEPS_PER_ROUND)
        if len(frame_counts) >= WARMUP_ROUND_COUNT:
            end_round(frame_counts[-1])

    train_eval_model(
        _FrameCountingModel(create_network(), FEATURES, LABELS),
        generator,
        max_train_steps=100 * STEPS_PER_ROUND,
        model_dir=tempfile.mkdtemp(dir=directory),
        log_every_steps=STEPS_PER_ROUND,
        hooks=[report_round],
        export=False,  # No peer exports, and the export worker would run during their rounds.
    )


def train_keras(directory: str, has_buckets: bool, jit_compile: bool) -> None:
    """Runs Keras `fit` on cached data, with tf.data's buckets or with padding.

    Padding is to the maximum length of the batch or, since XLA needs one shape, of the dataset.
    """
    feature_specs = dict.fromkeys("xy", tf.io.FixedLenFeature([], tf.string))

    def parse_record(record: tf.Tensor) -> tuple:
        example = tf.io.parse_single_example(record, feature_specs)
        x = tf.reshape(tf.io.decode_raw(example["x"], tf.float32), [-1, 32])
        y = tf.reshape(tf.io.decode_raw(example["y"], tf.float32), [-1, 7])
        return x, y, tf.ones_like(y[:, 0])

    examples = tf.data.TFRecordDataset(get_record_path(directory)).map(parse_record).cache()
    examples = examples.shuffle(SEQUENCE_COUNT).repeat()
    if has_buckets:
        batches = examples.bucket_by_sequence_length(
            lambda x, *_: tf.shape(x)[0],
            [length + 1 for length in LENGTHS],
            [*BUCKET_BATCH_SIZES, 1],
            pad_to_bucket_boundary=jit_compile,
        )
    else:
        padded_length = LENGTHS[-1] if jit_compile else None
        batches = examples.padded_batch(
            BATCH_SIZE, ([padded_length, 32], [padded_length, 7], [padded_length]), None, True
        )

    class FrameCount(keras.metrics.Sum):
        def update_state(
            self, y_true: tf.Tensor, y_pred: tf.Tensor, sample_weight: tf.Tensor
        ) -> None:
            super().update_state(sample_weight)

    def report_round(epoch: int, logs: dict) -> None:
        if epoch:  # Keras traces again for a second shape.
            end_round(logs["frames"])

    model = keras.Sequential(
        [keras.Input((None if has_buckets else padded_length, 32)), create_network()]
    )
    loss = keras.losses.MeanSquaredError("mean_with_sample_weight")
    model.compile("adam", loss, weighted_metrics=[FrameCount("frames")], jit_compile=jit_compile)
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=report_round)]
    batches = batches.prefetch(2)
    model.fit(batches, epochs=100, steps_per_epoch=STEPS_PER_ROUND, callbacks=callbacks, verbose=0)
