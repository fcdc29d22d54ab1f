"""An input generator of static shapes, for the sequences that are padded to one length."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import override

import numpy as np
import tensorflow as tf

from t2r.data.abstract_input_generator import AbstractInputGenerator
from t2r.data.batch_paths import flatten_batch
from t2r.data.batch_request import Batches, BatchRequest
from t2r.data.buckets.sequence_store import SequenceStore
from t2r.data.indexed_batches import create_index_dataset
from t2r.errors import T2RError
from t2r.graphs.assertions import assert_in_graph
from t2r.graphs.callbacks import track_graph_callback
from t2r.preprocessors import AbstractPreprocessor
from t2r.preprocessors.abstract_preprocessor import Batch
from t2r.preprocessors.encoded_images import EncodedImages
from t2r.schema.auxiliary_keys import Auxiliary
from t2r.specs import TensorSpecStruct, collect_auxiliary_specs
from t2r.specs.structure import map_with_keys
from t2r.specs.transforms import get_overlap_specs


@dataclasses.dataclass(frozen=True)
class BucketLayout:
    """The shapes of a bucket's batches.

    Attributes:
        length: The number of frames per row.
        padded_lengths: The padded length of each tensor with an unbounded first axis, by path.
        chunked_paths: The tensors of which a chunk contains only its own steps.
        overlap: The number of frames that a chunk repeats from the previous chunk.
    """

    length: int
    padded_lengths: Mapping[str, int]
    chunked_paths: Sequence[str]
    overlap: int

    @functools.cached_property
    def overlap_paths(self) -> list[str]:
        """The paths of the auxiliary tensors that count the repeated frames of each label."""
        label_paths = [path for path in self.chunked_paths if path.startswith("labels/")]
        return list(map(Auxiliary.OVERLAP.build_key, label_paths)) if self.overlap else []


@dataclasses.dataclass(eq=False, repr=False)
class Bucket(AbstractInputGenerator):
    """Creates batches from a subset of the chunks of a store's examples.

    Args:
        store: The examples.
        layout: The shapes of the batches.
        chunks: One row of (example index, start frame) per chunk.
        chunk_counts: How many consecutive chunks belong to each dataset of a mixture.
        weights: The weight of each of those groups in the training loss, relative to all buckets.
        batch_size: The number of chunks per batch.
    """

    store: SequenceStore
    layout: BucketLayout
    chunks: np.ndarray
    chunk_counts: Sequence[int]
    weights: Sequence[float]
    batch_size: int

    @property
    def step_frequency(self) -> float:
        """The relative frequency of this bucket's batches.

        A step's loss is a mean over rows, so a chunk's weight is this value divided by the
        bucket's chunk count, regardless of the batch size.
        """
        return sum(self.weights)

    @override
    def _create_batches(self, request: BatchRequest) -> Batches:
        if request.portable_shard:
            raise T2RError(
                "Buckets are stored in this process, so they do not support a tf.data service."
            )
        all_chunks = tf.constant(self.chunks)
        sample_batch = self._gather_batch(self.chunks[:1])

        def load_batch(indices: tf.Tensor) -> Batch:
            tensors = tf.numpy_function(
                track_graph_callback()(lambda chunks: list(self._gather_batch(chunks).values())),
                [tf.gather(all_chunks, indices)],
                [tf.as_dtype(array.dtype) for array in sample_batch.values()],
                stateful=False,
            )
            batch = TensorSpecStruct()
            for path, tensor in zip(sample_batch, tf.nest.flatten(tensors), strict=True):
                tensor = tf.ensure_shape(tensor, [indices.shape[0], *sample_batch[path].shape[1:]])
                if tensor.dtype == tf.string and self.store.specs[path].is_image:
                    tensor = EncodedImages(tensor, self.store.specs[path])
                batch[path] = tensor
            labels = None if request.label_spec is None else batch.get("labels", {})
            return batch.features, labels

        return Batches(create_index_dataset(self.chunk_counts, self.weights, request), load_batch)

    def _gather_batch(self, chunks: np.ndarray) -> dict[str, np.ndarray]:
        example_indices, start_frames = chunks[:, 0], chunks[:, 1]
        start_steps = dict.fromkeys(self.layout.chunked_paths, start_frames)
        batch = self.store.gather_batch(example_indices, self.layout.padded_lengths, start_steps)
        for path in self.layout.overlap_paths:
            batch[path] = np.where(start_frames > 0, self.layout.overlap, 0)
        return batch

    @override
    def _create_preprocessed_dataset(
        self, preprocessor: AbstractPreprocessor, request: BatchRequest, start_step: int
    ) -> tf.data.Dataset:
        """Also pads the preprocessor's outputs that have no static length."""
        dataset = super()._create_preprocessed_dataset(preprocessor, request, start_step)
        out_specs = preprocessor.get_out_specs(request.mode)
        specs = collect_auxiliary_specs(out_specs) | out_specs.to_dict()

        def pad_tensor(path: str, tensor: tf.Tensor) -> tf.Tensor:
            if path not in specs or not specs[path].is_unbounded or tensor.shape[1] is not None:
                return tensor
            owner = self.store.owners.get(path, path)
            length = self.layout.padded_lengths.get(owner, self.layout.length)
            padding_size = length - tf.shape(tensor)[1]
            reason = f"The preprocessor makes {path} longer than the {length} steps of its bucket."
            with tf.control_dependencies([assert_in_graph(padding_size >= 0, reason)]):
                paddings = [[0, 0], [0, padding_size], *[[0, 0]] * (tensor.shape.rank - 2)]
                result = tf.pad(tensor, paddings, constant_values=specs[path].padding)
            return tf.ensure_shape(result, [tensor.shape[0], length, *tensor.shape[2:]])

        def pad_batch(features: TensorSpecStruct, labels: TensorSpecStruct | None) -> Batch:
            batch = map_with_keys(pad_tensor, {"features": features, "labels": labels})
            return batch["features"], batch["labels"]

        features, labels = dataset.element_spec
        if self.layout.overlap_paths and labels:
            label_spec = preprocessor.get_out_label_specification(request.mode)
            if missing_keys := get_overlap_specs(label_spec).keys() - labels.keys():
                raise T2RError(
                    f"The preprocessor's labels are missing '{min(missing_keys)}', so the frames "
                    "that chunks repeat would be scored twice. Copy "
                    f"{self.layout.overlap_paths[0]} to it."
                )
        element_specs = flatten_batch((features, labels or None))
        if all(spec.shape[1:].is_fully_defined() for spec in element_specs.values()):
            return dataset
        return dataset.map(tf.autograph.experimental.do_not_convert(pad_batch))
