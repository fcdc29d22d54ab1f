"""Converts chunks of NumPy windows to a tf.data.Dataset of batches."""

from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np
import tensorflow as tf

from t2r.data.batch_request import Batches, BatchRequest
from t2r.episodes.windows import Track, WindowPlan, Windows
from t2r.graphs.callbacks import create_python_dataset
from t2r.preprocessors.encoded_images import EncodedImages
from t2r.specs import TensorSpecStruct, collect_auxiliary_specs

_MAX_CHUNK_BYTES = 2**22
_MAX_CHUNK_WINDOWS = 2**14


class WindowBatcher:
    """Passes windows to TensorFlow in chunks, since each call costs as much as a small train step.

    Attributes:
        plan: The tracks and offsets that the request needs.
        chunk_size: The preferred number of windows per chunk, a multiple of the batch size.
    """

    def __init__(self, request: BatchRequest) -> None:
        self._request = request
        self.plan = WindowPlan(request.specs)
        specs = self.plan.specs.values()
        window_bytes = sum(spec.shape.num_elements() * spec.dtype.size for spec in specs)
        max_windows = min(_MAX_CHUNK_BYTES // (window_bytes + 1), _MAX_CHUNK_WINDOWS)
        self.chunk_size = max(max_windows // request.batch_size, 1) * request.batch_size

    def create_signature(self, encoded_tracks: Collection[Track]) -> dict[str, tf.TensorSpec]:
        """Returns the specs of one window in a chunk, where an encoded image is a string."""
        signature = {}
        for path, spec in (self.plan.specs | collect_auxiliary_specs(self.plan.specs)).items():
            if self.plan.tracks.get(path) in encoded_tracks:
                signature[path] = tf.TensorSpec(spec.shape[:-3], tf.string)
            else:
                signature[path] = tf.TensorSpec(spec.shape, spec.dtype)
        return signature

    def create_batches(
        self,
        generate_chunks: Callable[[], Iterator[Windows]],
        encoded_tracks: Collection[Track],
        extra_specs: Mapping[str, tf.TensorSpec] | None = None,
    ) -> Batches:
        """Returns the batches of the request.

        Args:
            generate_chunks: Yields the windows. In training, each chunk must contain full batches.
            encoded_tracks: The tracks whose values are JPEG or PNG bytes.
            extra_specs: Further arrays of each window. They are in the dataset, but not loaded.
        """
        request = self._request
        window_signature = self.create_signature(encoded_tracks)
        signature = window_signature | dict(extra_specs or {})
        batch_shape = [request.batch_size] if request.is_endless else []

        def generate_elements() -> Iterator[Windows]:
            for chunk in generate_chunks():
                chunk = pad_missing_optionals(chunk, signature)
                yield {
                    path: chunk[path].reshape(-1, *batch_shape, *spec.shape)
                    for path, spec in signature.items()
                }

        def load_batch(batch: dict[str, tf.Tensor]) -> tuple[TensorSpecStruct, object]:
            tensors = TensorSpecStruct()
            for path, values in batch.items():
                if (track := self.plan.tracks.get(path)) and track in encoded_tracks:
                    tensors[path] = EncodedImages(values, track.spec)
                elif path in window_signature:
                    tensors[path] = values
            labels = TensorSpecStruct(tensors.get("labels", {}))
            features = TensorSpecStruct(tensors.get("features", {}))
            return features, None if request.label_spec is None else labels

        element_specs = {
            path: tf.TensorSpec([None, *batch_shape, *spec.shape], spec.dtype)
            for path, spec in signature.items()
        }
        dataset = create_python_dataset(generate_elements, element_specs).prefetch(1)
        dataset = dataset.unbatch() if request.is_endless else dataset.rebatch(request.batch_size)
        return Batches(dataset, load_batch)


def pad_missing_optionals(chunk: Windows, signature: Mapping[str, tf.TensorSpec]) -> Windows:
    """Adds padding to `chunk` for the optional tensors that its dataset lacks, and returns it."""
    window_count = len(next(iter(chunk.values())))
    for path in signature.keys() - chunk.keys():
        spec = signature[path]
        padding = b"" if spec.dtype == tf.string else 0
        chunk[path] = np.full([window_count, *spec.shape], padding, spec.dtype.as_numpy_dtype)
    return chunk
