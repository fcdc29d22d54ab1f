"""Training datasets without Python callbacks, which the workers of a tf.data service can run.

Each is a counter of tasks, such as one per file and epoch. The counter is sharded among the hosts,
and by the service's dispatcher among its workers.
"""

from collections.abc import Sequence

import tensorflow as tf

from t2r.data.batch_request import BatchRequest
from t2r.errors import T2RError
from t2r.io import filesystem
from t2r.records.files import detect_compression

_MAX_OPEN_FILES = 8
_disable_autograph = tf.autograph.experimental.do_not_convert


def create_portable_rows(
    shards: Sequence[tuple[str, ...]], buffer_row_count: int, request: BatchRequest
) -> tf.data.Dataset:
    """Returns infinite shuffled rows, each a vector with one record per dataset key.

    Raises:
        T2RError: TensorFlow's native reader does not support the file system of a path.
    """
    for shard in shards:
        for path in shard:
            if filesystem.get_scheme(path) not in tf.io.gfile.get_registered_schemes():
                raise T2RError(
                    f"A tf.data service cannot read {path}: TensorFlow does not support its file "
                    "system. Copy the files, or train without data_service."
                )
    paths = tf.constant(shards)
    compressions = tf.constant([list(map(detect_compression, shard)) for shard in shards])

    def read_shard(task_index: tf.Tensor) -> tf.data.Dataset:
        permutation = _create_permutation(len(shards), task_index // len(shards), request)
        shard_index = permutation[task_index % len(shards)]
        files = tuple(
            tf.data.TFRecordDataset(paths[shard_index, column], compressions[shard_index, column])
            for column in range(paths.shape[1])
        )
        return tf.data.Dataset.zip(files).map(_disable_autograph(lambda *row: tf.stack(row)))

    cycle_length = min(len(shards), _MAX_OPEN_FILES)
    rows = _create_task_counter(request).interleave(
        _disable_autograph(read_shard), cycle_length, num_parallel_calls=cycle_length
    )
    return rows.shuffle(buffer_row_count, seed=request.seed + request.start)


def create_portable_indices(example_count: int, request: BatchRequest) -> tf.data.Dataset:
    """Returns infinite batches of shuffled indices below `example_count`."""
    epochs = _create_task_counter(request).map(
        _disable_autograph(lambda epoch: _create_permutation(example_count, epoch, request))
    )
    return epochs.rebatch(request.batch_size, drop_remainder=True)


def _create_task_counter(request: BatchRequest) -> tf.data.Dataset:
    host_index, host_count = request.portable_shard or (0, 1)
    return tf.data.Dataset.range(host_index, 2**62, host_count)


def _create_permutation(element_count: int, epoch: tf.Tensor, request: BatchRequest) -> tf.Tensor:
    # A resumed run cannot continue this order. `start` changes the seed so that it is not repeated.
    seed = tf.stack([tf.constant(request.seed + request.start, tf.int64), epoch])
    return tf.random.experimental.stateless_shuffle(tf.range(element_count, dtype=tf.int64), seed)
