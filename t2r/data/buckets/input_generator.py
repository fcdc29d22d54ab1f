"""The input generator that batches sequences by length."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import override

import gin
import numpy as np
import tensorflow as tf
from absl import logging

from t2r.data.abstract_input_generator import AbstractInputGenerator, TrainingStream
from t2r.data.batch_request import Batches, BatchRequest
from t2r.data.buckets.bucket import Bucket, BucketLayout
from t2r.data.buckets.chunking import find_chunked_paths, find_length_offsets, split_into_chunks
from t2r.data.buckets.sequence_store import SequenceStore
from t2r.data.example_scan import DataReport
from t2r.data.ordering import Mixture
from t2r.data.partitioning import HostShard
from t2r.errors import T2RError, format_suggestion, require_positive
from t2r.graphs.callbacks import create_python_dataset
from t2r.modes import ModeKeys
from t2r.preprocessors import AbstractPreprocessor
from t2r.preprocessors.abstract_preprocessor import Batch

_SEED_STRIDE = 2**32  # Keeps a bucket's seed distinct from those of other buckets and runs.
_CHOICE_CHUNK_SIZE = 1024


@gin.configurable
class BucketedInputGenerator(AbstractInputGenerator):
    """Pads another generator's sequences to the next of a few lengths, and batches equal lengths.

    Args:
        generator: Provides the sequences, which are read once and stored in temporary files.
        lengths: The length of each bucket in frames, in increasing order.
        frames_per_batch: The maximum number of frames per batch, including padding. A batch has as
            many rows as fit.
        batch_multiple: The row count is a multiple of this, which the replica count must divide.
        chunk_overlap: If not None, a sequence that is longer than the last bucket is split into
            chunks that each repeat this many frames of the previous chunk. If None, such a
            sequence is an error.
        key: The feature whose length selects the bucket. The default is the first feature with an
            unbounded first axis.
    """

    has_buckets = True

    def __init__(
        self,
        generator: AbstractInputGenerator,
        lengths: Sequence[int],
        frames_per_batch: int,
        batch_multiple: int = 8,
        chunk_overlap: int | None = None,
        key: str | None = None,
    ) -> None:
        if not isinstance(generator, AbstractInputGenerator) or generator.has_buckets:
            raise T2RError(
                f"generator must be another input generator, without buckets, got {generator!r}. "
                "In gin, write @DefaultRecordInputGenerator() with parentheses."
            )
        require_positive(frames_per_batch=frames_per_batch, batch_multiple=batch_multiple)
        self.lengths = _validate_lengths(lengths)
        max_length = self.lengths[-1]
        if frames_per_batch < batch_multiple * max_length:
            raise T2RError(
                f"{batch_multiple} rows of {max_length} frames exceed frames_per_batch="
                f"{frames_per_batch}. Increase frames_per_batch, or decrease batch_multiple."
            )
        if chunk_overlap is not None and chunk_overlap not in range(max_length):
            raise T2RError(
                f"chunk_overlap must be from 0 to {max_length - 1}, not {chunk_overlap!r}."
            )
        self._batch_sizes = [
            frames_per_batch // length // batch_multiple * batch_multiple for length in lengths
        ]
        super().__init__(math.gcd(*self._batch_sizes))  # Its divisors divide every batch size.
        self.generator = generator
        self._chunk_overlap = chunk_overlap
        self._key = key
        self._buckets_by_request: dict[str, list[Bucket]] = {}

    @property
    @override
    def source_generator(self) -> AbstractInputGenerator:
        return self.generator

    @override
    def get_buckets(self, preprocessor: AbstractPreprocessor, mode: ModeKeys) -> list[Bucket]:
        request = BatchRequest.from_preprocessor(
            preprocessor, mode, batch_size=self.generator.batch_size, one_pass=True
        )
        if repr(request) not in self._buckets_by_request:
            self._buckets_by_request[repr(request)] = self._create_buckets(request)
        return self._buckets_by_request[repr(request)]

    @override
    def create_streams(
        self, preprocessor: AbstractPreprocessor, seed: int, start_step: int
    ) -> tuple[list[TrainingStream], Mixture]:
        buckets = self.get_buckets(preprocessor, ModeKeys.TRAIN)
        mixture = Mixture([bucket.step_frequency for bucket in buckets], seed)
        start_steps = mixture.count_draws_before(start_step)
        streams = [
            TrainingStream(bucket, seed + index * _SEED_STRIDE, start_steps[index])
            for index, bucket in enumerate(buckets)
        ]
        return streams, mixture

    @override
    def create_dataset(
        self,
        preprocessor: AbstractPreprocessor,
        mode: ModeKeys,
        seed: int = 0,
        start_step: int = 0,
        shard: HostShard = (0, 1),
        stack: int = 0,
        portable: bool = False,
    ) -> tf.data.Dataset:
        if stack:
            raise T2RError(f"Batches of different buckets cannot be stacked, but stack={stack}.")
        if mode == ModeKeys.TRAIN:
            streams, mixture = self.create_streams(preprocessor, seed, start_step)
            bucket_indices = create_python_dataset(
                lambda: mixture.generate_choices(start_step, _CHOICE_CHUNK_SIZE),
                tf.TensorSpec([_CHOICE_CHUNK_SIZE], tf.int64),
            ).unbatch()
        else:
            buckets = self.get_buckets(preprocessor, mode)
            streams = [TrainingStream(bucket, seed, 0) for bucket in buckets]
            bucket_indices = _interleave_buckets(buckets)
        datasets = [
            stream.generator.create_dataset(
                preprocessor, mode, stream.seed, stream.start_step, shard, portable=portable
            )
            for stream in streams
        ]
        return tf.data.Dataset.choose_from_datasets(datasets, bucket_indices)

    @override
    def read_one_pass(self, preprocessor: AbstractPreprocessor, mode: ModeKeys) -> Iterator[Batch]:
        """Yields the unchunked sequences in order, so that statistics count each frame once."""
        return self.generator.read_one_pass(preprocessor, mode)

    @override
    def explaining_errors(  # type: ignore[override]
        self, mode: ModeKeys, one_pass: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        return self.generator.explaining_errors(mode, one_pass=True)

    @override
    def find_non_finite(self, mode: ModeKeys, one_pass: bool = False) -> str | None:
        return self.generator.find_non_finite(mode, one_pass=True)

    @override
    def validate_data(
        self,
        preprocessor: AbstractPreprocessor,
        mode: ModeKeys,
        max_records: int | None = None,
        require_finite: bool = False,
    ) -> DataReport | None:
        return self.generator.validate_data(preprocessor, mode, max_records, require_finite)

    @override
    def _create_batches(self, request: BatchRequest) -> Batches:
        return self.generator._create_batches(request)

    def _create_buckets(self, request: BatchRequest) -> list[Bucket]:
        frames_path = self._select_frames_path(request)
        store = SequenceStore(request.specs, self.generator.read_arrays(request))
        if frames_path not in store.lengths:
            raise T2RError(f"The {request.mode} data has no example with '{frames_path}'.")
        frame_counts = store.lengths[frames_path]
        max_length = self.lengths[-1]
        needs_chunks = frame_counts.max() > max_length
        if needs_chunks and self._chunk_overlap is None:
            raise T2RError(
                f"Example {frame_counts.argmax()} of the {request.mode} data has "
                f"{frame_counts.max()} frames in '{frames_path}', but the maximum bucket length "
                f"is {max_length}. Add a longer bucket, or set chunk_overlap to split long "
                "sequences."
            )
        overlap = self._chunk_overlap or 0
        length_offsets = find_length_offsets(store, frame_counts)
        chunked_paths = (
            find_chunked_paths(store, length_offsets, frames_path) if needs_chunks else []
        )
        chunks = split_into_chunks(frame_counts, max_length, overlap)
        example_indices, start_frames = chunks.T
        chunk_lengths = np.minimum(frame_counts[example_indices] - start_frames, max_length)
        bucket_indices = np.searchsorted(self.lengths, chunk_lengths)

        components = self.generator.get_mixture_components(request.mode)
        dataset_sizes, dataset_weights = components or ([len(frame_counts)], [1])
        dataset_indices = np.searchsorted(np.cumsum(dataset_sizes), example_indices, side="right")
        chunks_per_dataset = np.bincount(dataset_indices, minlength=len(dataset_sizes))

        def create_bucket(bucket_index: int) -> Bucket:
            length = self.lengths[bucket_index]
            mask = bucket_indices == bucket_index
            padded_lengths = dict.fromkeys(store.lengths, length)
            for path in store.lengths.keys() - chunked_paths:
                # A length that follows the frame count gets the same size for any data.
                min_length = length + length_offsets[path] if path in length_offsets else 0
                max_data_length = store.lengths[path][example_indices[mask]].max()
                padded_lengths[path] = int(max(max_data_length, min_length, 1))
            datasets, counts = np.unique(dataset_indices[mask], return_counts=True)
            weights = counts * np.take(dataset_weights, datasets) / chunks_per_dataset[datasets]
            layout = BucketLayout(length, padded_lengths, chunked_paths, overlap)
            batch_size = self._batch_sizes[bucket_index]
            return Bucket(store, layout, chunks[mask], counts.tolist(), weights, batch_size)

        buckets = list(map(create_bucket, np.unique(bucket_indices)))
        padding_fraction = 1 - chunk_lengths.sum() / np.take(self.lengths, bucket_indices).sum()
        shapes = ", ".join(f"{bucket.batch_size}x{bucket.layout.length}" for bucket in buckets)
        logging.info(
            f"Bucketed {len(frame_counts):,} {request.mode} sequences into batches of {shapes} "
            f"frames, with {padding_fraction:.0%} padding."
        )
        return buckets

    def _select_frames_path(self, request: BatchRequest) -> str:
        keys = [key for key, spec in request.feature_spec.items() if spec.is_unbounded]
        if not keys:
            raise T2RError(
                f"Buckets require a sequence, or a first axis of size None, but "
                f"{request.spec_owner} declares no such feature."
            )
        if self._key and self._key not in keys:
            raise T2RError(
                f"key='{self._key}' is not a feature with an unbounded first axis. "
                f"{format_suggestion(self._key, keys)}"
            )
        return f"features/{self._key or keys[0]}"


def _interleave_buckets(buckets: list[Bucket]) -> tf.data.Dataset:
    """Returns the bucket index of each batch of a pass. Any prefix has the buckets' proportions."""
    batch_counts = [math.ceil(len(bucket.chunks) / bucket.batch_size) for bucket in buckets]
    positions = np.concatenate([(np.arange(count) + 0.5) / count for count in batch_counts])
    bucket_indices = np.repeat(np.arange(len(buckets)), batch_counts)
    return tf.data.Dataset.from_tensor_slices(bucket_indices[np.argsort(positions, kind="stable")])


def _validate_lengths(lengths: Sequence[int]) -> list[int]:
    length_list = list(lengths) if np.ndim(lengths) == 1 else []
    for length in length_list:
        require_positive(length=length)
    if not length_list or length_list != sorted(set(length_list)):
        raise T2RError(
            f"lengths must be a list of increasing sizes, such as [32, 64, 128], not {lengths!r}."
        )
    return length_list
