"""The input generator that samples from a growing directory of episodes."""

import collections
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, override

import gin
import numpy as np
import tensorflow as tf
from absl import logging

from t2r.data.batch_request import Batches, BatchRequest
from t2r.data.memory_budget import DEFAULT_MEMORY_BUDGET_BYTES
from t2r.data.partitioning import HostShard
from t2r.data.replay.buffer import ReplayBuffer
from t2r.data.replay.directory_watcher import POLL_INTERVAL_SECONDS, DirectoryWatcher
from t2r.data.replay.episode_log import list_logged_files
from t2r.data.splits.source import DatasetDescription, Source
from t2r.data.windows.batching import WindowBatcher
from t2r.data.windows.input_generator import EpisodeInputGenerator
from t2r.data.windows.label_leaks import reject_label_leaks
from t2r.episodes.columns import KeyNames
from t2r.episodes.loading import SegmentLoader
from t2r.episodes.paths import normalize_path, resolve_path
from t2r.episodes.records import RecordEpisodeReader
from t2r.episodes.selection import Selection
from t2r.episodes.windows import Windows
from t2r.errors import T2RError, require_positive, wrap_errors
from t2r.io.atomic import stage_path
from t2r.io.filesystem import PathLike
from t2r.modes import ModeKeys
from t2r.preprocessors import AbstractPreprocessor
from t2r.schema.format_version import require_supported_version
from t2r.specs import TensorSpecStruct

IMPORTANCE_WEIGHT = "importance_weight"
FORMAT_VERSION = 1
_MAX_PENDING_CHUNKS = 2**12
_LOSS_EPSILON = 1e-6  # Keeps the sampling probability of every step above 0.
_LOG_INTERVAL_SECONDS = 60


class _PendingChunk(NamedTuple):
    """Sampled steps whose losses have not been recorded yet."""

    start: int
    stop: int
    indices: np.ndarray
    weights: np.ndarray


@gin.configurable
class ReplayInputGenerator(EpisodeInputGenerator):
    """Trains on the most recent episodes of a directory, and loads new files as they appear.

    The directory is the persistent store, so a restarted run has the same experience. Outside
    training, the generator reads the directory once, like an EpisodeInputGenerator.

    Args:
        folder: The directory that `t2r collect` or an EpisodeLog writes to.
        batch_size: The number of windows per batch.
        capacity: The maximum number of steps in the buffer.
        min_steps: Training waits until this many steps have been loaded.
        priority_exponent: 0 samples uniformly. Otherwise a step is sampled in proportion to its
            latest loss raised to this power, and the model must declare the label
            `importance_weight`.
        importance_exponent: The strength of the correction for the sampling bias, from 0 to 1.
        rename: As for EpisodeInputGenerator.
        memory_budget_bytes: Lowers the capacity, based on the step size in the first episode.
        allow_training_data: Whether the trainer may evaluate on the directory that it trains on.

    Attributes:
        buffer: The ReplayBuffer. It exists once a training dataset has been created.
    """

    buffer: ReplayBuffer

    def __init__(
        self,
        folder: PathLike = gin.REQUIRED,
        batch_size: int = 32,
        capacity: int = 1_000_000,
        min_steps: int = 1,
        priority_exponent: float = 0.0,
        importance_exponent: float = 0.5,
        rename: Mapping[str, KeyNames] | None = None,
        memory_budget_bytes: int = DEFAULT_MEMORY_BUDGET_BYTES,
        allow_training_data: bool = False,
    ) -> None:
        # Every argument is passed, so that gin bindings for EpisodeInputGenerator do not apply.
        super().__init__(
            folder,
            batch_size,
            None,
            rename,
            0,
            None,
            1,
            True,
            memory_budget_bytes,
            allow_training_data,
        )
        self._read_options = {}
        require_positive(capacity=capacity, min_steps=min_steps)
        if min_steps > capacity:
            raise T2RError(f"min_steps={min_steps} must not exceed capacity={capacity}.")
        if priority_exponent < 0:
            raise T2RError(f"priority_exponent must be at least 0, not {priority_exponent}.")
        if not 0 <= importance_exponent <= 1:
            raise T2RError(f"importance_exponent must be in [0, 1], not {importance_exponent}.")
        self.directory = normalize_path(folder)
        self._capacity = capacity
        self._min_steps = min_steps
        self._priority_exponent = priority_exponent
        self._importance_exponent = importance_exponent
        self._pending_chunks = collections.deque[_PendingChunk](maxlen=_MAX_PENDING_CHUNKS)
        self._shard: HostShard = (0, 1)

    @override
    def create_split_source(
        self, preprocessor: AbstractPreprocessor, mode: ModeKeys
    ) -> Source | None:
        """Returns None for training, because replay has no holdout and may still be empty."""
        return None if mode == ModeKeys.TRAIN else super().create_split_source(preprocessor, mode)

    @override
    def describe_training_data(self) -> DatasetDescription:
        return {"locations": [f"{resolve_path(self.directory)}#train"], "sample": [], "size": 0}

    @property
    @override
    def uses_losses(self) -> bool:
        return self._priority_exponent > 0

    @override
    def record_losses(self, first_position: int, losses: np.ndarray) -> None:
        """Sets priorities from the weighted losses of the examples from `first_position` on.

        Positions and `losses` cover the global batches, with rows in host order. Only this host's
        rows are applied, since the other hosts sampled theirs from their own buffers.
        """
        stop_position = first_position + len(losses)
        host_index, host_count = self._shard
        for chunk in list(self._pending_chunks):
            start, stop = max(chunk.start, first_position), min(chunk.stop, stop_position)
            if start < stop:
                positions = np.arange(start, stop)
                host_indices = positions % self.batch_size // (self.batch_size // host_count)
                positions = positions[host_indices == host_index]
                rows = positions - chunk.start
                unweighted_losses = np.abs(losses[positions - first_position]) / chunk.weights[rows]
                priorities = (unweighted_losses + _LOSS_EPSILON) ** self._priority_exponent
                self.buffer.set_priorities(chunk.indices[rows], priorities)
        while self._pending_chunks and self._pending_chunks[0].stop <= stop_position:
            self._pending_chunks.popleft()

    @override
    def save_sampling_state(self, path: Path) -> None:
        episode_priorities = self.buffer.get_priorities_by_episode()
        with stage_path(path) as temporary_path:
            np.savez(
                temporary_path,
                format_version=FORMAT_VERSION,
                episodes=np.array(list(episode_priorities), "S"),
                lengths=list(map(len, episode_priorities.values())),
                priorities=np.concatenate(list(episode_priorities.values()), dtype=np.float32),
            )

    @override
    def load_sampling_state(self, path: Path) -> None:
        with wrap_errors(path), np.load(path) as archive:
            require_supported_version(path, archive["format_version"], FORMAT_VERSION)
            priorities = np.split(archive["priorities"], np.cumsum(archive["lengths"])[:-1])
            names = [name.decode() for name in archive["episodes"]]
            self.buffer.restore_priorities(dict(zip(names, priorities, strict=True)))

    @override
    def validate_data(self, *args: object, **kwargs: object) -> None:
        """Validates nothing, because the directory may still be empty."""

    @override
    def _describe_readers(self) -> dict[str, object]:
        return {}

    @override
    def _find_shadowed_names(self) -> set[str]:
        return set()  # The directory may still be empty.

    @override
    def _create_batches(self, request: BatchRequest) -> Batches:
        label_spec = TensorSpecStruct(request.label_spec or {})
        has_weight_label = label_spec.pop(IMPORTANCE_WEIGHT, None) is not None
        if self.uses_losses and request.is_endless and not has_weight_label:
            raise T2RError(
                "Prioritized replay is biased unless the model declares the label "
                f"'{IMPORTANCE_WEIGHT}' and scales its loss by it. For a critic, set weighted=True."
            )
        self._wait_until(lambda: bool(list_logged_files(self.directory)))
        if not has_weight_label:
            return self._create_unweighted_batches(request)
        request = dataclasses.replace(request, label_spec=label_spec)
        batches = self._create_unweighted_batches(request)

        def load_with_weights(batch: dict[str, tf.Tensor]) -> tuple[object, object]:
            unit_weights = tf.ones(tf.shape(next(iter(batch.values())))[:1])
            features, labels = batches.load(batch)
            weights = batch.get(IMPORTANCE_WEIGHT, unit_weights)
            return features, TensorSpecStruct(labels) | {IMPORTANCE_WEIGHT: weights}

        return Batches(batches.dataset, load_with_weights)

    def _create_unweighted_batches(self, request: BatchRequest) -> Batches:
        """In training, the dataset contains the importance weights, but `load` omits them."""
        if not request.is_endless or request.portable_shard:
            return super()._create_batches(request)
        batcher = WindowBatcher(request)
        reader = RecordEpisodeReader(self.directory)
        selection = Selection(reader, reader.training_split, self._renames[0])
        loader = SegmentLoader(selection, batcher.plan, request.spec_owner)
        reject_label_leaks(loader)
        self._last_loaders[request.mode, False] = [loader]
        watcher = DirectoryWatcher(reader, loader, self._capacity, self._budget)
        buffer = self.buffer = watcher.buffer
        if buffer.capacity < self._min_steps:
            raise T2RError(
                f"Only {buffer.capacity:,} steps fit in memory_budget_bytes="
                f"{self._budget.limit_bytes}, but min_steps is {self._min_steps}."
            )
        self._wait_until(lambda: watcher.poll() >= self._min_steps and buffer.can_sample)
        logging.info(f"The replay buffer contains {len(buffer):,} of {buffer.capacity:,} steps.")
        self._shard = request.shard

        def sample_chunks() -> Iterator[Windows]:
            # Each host samples entire global batches and feeds its slice. Normalizing the weights
            # over the slice alone would weaken the correction, and cancel it for a single row.
            rng = np.random.default_rng([request.seed, request.start])
            self._pending_chunks.clear()
            row_count = request.batch_size * max(batcher.chunk_size // request.batch_size // 8, 1)
            for start in itertools.count(request.start, row_count):
                watcher.poll()
                indices, probabilities, windows = buffer.sample(row_count, rng)
                weights = probabilities.reshape(-1, self.batch_size) ** -self._importance_exponent
                weights = (weights / weights.max(1, keepdims=True)).ravel().astype(np.float32)
                if self.uses_losses:
                    chunk = _PendingChunk(start, start + row_count, indices, weights)
                    self._pending_chunks.append(chunk)
                yield windows | {IMPORTANCE_WEIGHT: weights}

        extra_specs = {IMPORTANCE_WEIGHT: tf.TensorSpec([])}
        return batcher.create_batches(sample_chunks, loader.encoded_tracks, extra_specs)

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        poll_count = 0
        while not is_ready():
            if poll_count % int(_LOG_INTERVAL_SECONDS / POLL_INTERVAL_SECONDS) == 0:
                logging.info(
                    f"Waiting until {self.directory} contains min_steps={self._min_steps:,} steps. "
                    "Is `t2r collect` running?"
                )
            time.sleep(POLL_INTERVAL_SECONDS)
            poll_count += 1
