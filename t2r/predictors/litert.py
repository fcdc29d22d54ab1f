"""Runs an export's LiteRT model."""

import collections
import functools
import math
import os
import threading
import zlib
from pathlib import Path

import numpy as np

from t2r.errors import T2RError
from t2r.predictors.abstract_predictor import LoadedModel, Outputs
from t2r.schema.manifest import ASSERTIONS_OUTPUT, LITERT_MODEL, Manifest

_MAX_THREADS = 4
# For an example with fewer values, waking a second thread costs more time than it saves.
_MIN_VALUES_FOR_THREADS = 4096
_MAX_CHUNK_BYTES = 2**19  # A large batch runs in chunks that fit in the CPU cache.


class NoLiteRTModelError(T2RError):
    """An export is valid, but has no LiteRT model."""


class _Interpreter:
    """A thread-safe LiteRT interpreter that reuses its buffers while input shapes are constant."""

    def __init__(self, content: bytes, manifest: Manifest, thread_count: int) -> None:
        from ai_edge_litert.interpreter import Interpreter

        self._interpreter = Interpreter(model_content=content, num_threads=thread_count)
        signature = self._interpreter.get_signature_runner()
        inputs = signature.get_input_details()
        outputs = signature.get_output_details()
        del signature  # An interpreter cannot run while another object references it.
        self._input_indices = [int(inputs[name]["index"]) for name in manifest.input_names.values()]
        self._output_indices = [(key, int(outputs[key]["index"])) for key in manifest.outputs]
        self._assertion_messages = manifest.litert.get("assertions")
        if self._assertion_messages:
            self._assertions_index = int(outputs[ASSERTIONS_OUTPUT]["index"])
        self._allocated_shapes: list[tuple[int, ...]] | None = None
        self._lock = threading.Lock()

    def run_chunk(self, arrays: list[np.ndarray]) -> Outputs:
        """Invokes the interpreter once, and raises a T2RError if an assertion fails."""
        interpreter = self._interpreter
        shapes = [array.shape for array in arrays]
        with self._lock:
            if shapes != self._allocated_shapes:
                self._allocated_shapes = None  # Resizing or allocating may fail.
                for index, shape in zip(self._input_indices, shapes, strict=True):
                    interpreter.resize_tensor_input(index, shape)
                interpreter.allocate_tensors()
                self._allocated_shapes = shapes
            for position, index in enumerate(self._input_indices):
                interpreter.set_tensor(index, arrays[position])
            interpreter.invoke()
            if self._assertion_messages:
                results = interpreter.get_tensor(self._assertions_index).tolist()
                if 0 in results:
                    message = self._assertion_messages[results.index(0)]
                    raise T2RError(f"An assertion failed: {message}")
            return {key: interpreter.get_tensor(index) for key, index in self._output_indices}


class _BatchRunner:
    """Runs single examples and batches on separate interpreters, so that neither reallocates."""

    def __init__(self, content: bytes, manifest: Manifest, thread_count: int) -> None:
        self._create_interpreter = functools.partial(_Interpreter, content, manifest)
        self._thread_count = thread_count
        self._supports_batches = manifest.litert["batch_size"] != 1
        value_count = sum(
            math.prod(size or 1 for size in spec.step_shape) for spec in manifest.features.values()
        )
        self._example_interpreter = self._create_interpreter(
            thread_count if value_count >= _MIN_VALUES_FOR_THREADS else 1
        )
        self._batch_interpreter: _Interpreter | None = None

    def run_batch(self, arrays: list[np.ndarray]) -> Outputs:
        """Runs a batch of any size."""
        batch_size = len(arrays[0])
        if batch_size == 1:
            return self._example_interpreter.run_chunk(arrays)
        if self._supports_batches:
            if self._batch_interpreter is None:
                self._batch_interpreter = self._create_interpreter(self._thread_count)
            interpreter = self._batch_interpreter
            chunk_size = _choose_chunk_size(arrays)
        else:
            interpreter = self._example_interpreter
            chunk_size = 1
        chunks = [
            interpreter.run_chunk([array[start : start + chunk_size] for array in arrays])
            for start in range(0, batch_size, chunk_size)
        ]
        if len(chunks) == 1:
            return chunks[0]
        return {key: np.concatenate([chunk[key] for chunk in chunks]) for key in chunks[0]}


def load_litert(export: Path, manifest: Manifest, is_parallel: bool = False) -> LoadedModel:
    """Loads the LiteRT model of an export.

    Args:
        export: The export directory.
        manifest: The manifest of `export`.
        is_parallel: Whether the caller's threads already occupy all cores. Each concurrent call
            then gets its own single-threaded interpreter, so that no call blocks another.

    Raises:
        NoLiteRTModelError: The export has no LiteRT model.
        T2RError: The model's checksum does not match the manifest.
    """
    if "crc32" not in manifest.litert:
        raise NoLiteRTModelError(
            f"{export} has no LiteRT model: {manifest.litert.get('absent_because')}"
        )
    content = (export / LITERT_MODEL).read_bytes()
    if zlib.crc32(content) != manifest.litert["crc32"]:
        raise T2RError(f"{export / LITERT_MODEL} is corrupt: checksum mismatch.")
    if not is_parallel:
        thread_count = min(os.cpu_count() or 1, _MAX_THREADS)
        return LoadedModel(manifest, _BatchRunner(content, manifest, thread_count).run_batch)
    idle_runners = collections.deque([_BatchRunner(content, manifest, 1)])

    def run_on_idle_runner(arrays: list[np.ndarray]) -> Outputs:
        try:
            runner = idle_runners.pop()
        except IndexError:
            runner = _BatchRunner(content, manifest, 1)
        try:
            return runner.run_batch(arrays)
        finally:
            idle_runners.append(runner)

    return LoadedModel(manifest, run_on_idle_runner)


def _choose_chunk_size(arrays: list[np.ndarray]) -> int:
    """Returns the batch size if it fits in `_MAX_CHUNK_BYTES`, or else a power of two that does."""
    batch_size = len(arrays[0])
    batch_bytes = sum(array.nbytes for array in arrays)
    max_size = max(_MAX_CHUNK_BYTES * batch_size // (batch_bytes + 1), 1)
    return batch_size if batch_size <= max_size else 2 ** (max_size.bit_length() - 1)
