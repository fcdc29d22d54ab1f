"""The input generator that samples windows from episodes."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, cast, override

import gin
import numpy as np
import tensorflow as tf
from absl import logging

from t2r.data.abstract_input_generator import AbstractInputGenerator
from t2r.data.batch_request import Batches, BatchRequest
from t2r.data.example_scan import DataReport
from t2r.data.memory_budget import DEFAULT_MEMORY_BUDGET_BYTES, MemoryBudget
from t2r.data.ordering import Mixture, validate_mixture
from t2r.data.splits.episode_source import EpisodeSource
from t2r.data.splits.source import Source
from t2r.data.windows.batching import WindowBatcher, pad_missing_optionals
from t2r.data.windows.label_leaks import reject_label_leaks
from t2r.data.windows.source import WindowSource
from t2r.data.windows.streams import WindowStream
from t2r.episodes import EpisodeReader, Selection, open_episodes
from t2r.episodes.columns import KeyNames
from t2r.episodes.holdout import Holdout
from t2r.episodes.loading import SegmentLoader
from t2r.episodes.reader import VALIDATION_SPLITS, find_split
from t2r.episodes.subset import SubsetReader
from t2r.episodes.verification import find_read_errors
from t2r.episodes.windows import WindowPlan, Windows, concatenate_windows
from t2r.errors import T2RError, find_closest_name, require_positive
from t2r.io.filesystem import PathLike
from t2r.modes import ModeKeys
from t2r.preprocessors import AbstractPreprocessor
from t2r.schema.key_resolver import KeyResolver
from t2r.specs import ExtendedTensorSpec

type Dataset = PathLike | EpisodeReader
type _Partition = tuple[int, slice]  # The index of a dataset, and a range of its units.
_SCAN_SEGMENT_BYTES = 2**22
_MAX_LISTED_PROBLEMS = 20
_MAX_DESCRIBED_KEYS = 1000


@gin.configurable
class EpisodeInputGenerator(AbstractInputGenerator):
    """Creates one example per episode step, from the steps at the offsets in the specs' windows.

    Args:
        path: A dataset that `open_episodes` accepts, or a list of datasets to mix.
        batch_size: The number of windows per batch.
        weights: The relative sampling weight of each dataset in training. They default to equal.
        rename: Maps a spec's name to a stored key, a slice such as 'state[:2]', or a list of those
            to concatenate. For several datasets, pass one dict for all, or a list of dicts.
        eval_fraction: The fraction of the training episodes that is held out from training, and is
            read in the other modes. If it is 0, those modes read the stored validation split. If
            there is none, the trainer holds out 0.1. `eval_episodes` has precedence.
        split: A stored split to read in every mode.
        stride: The number of steps between consecutive windows.
        pad_edges: Whether a window may extend past its episode, and then repeats the edge step.
        memory_budget_bytes: The memory limit for loaded steps. Data that fits is read only once.
        allow_training_data: Whether the trainer may evaluate on episodes that it trains on.
        **read_options: Arguments of `open_episodes` for every dataset, such as `episodes`,
            `exclude_episodes`, `eval_episodes`, `boundaries`, `topics` and `rate`.

    Attributes:
        pinned_selections: By mode, the episodes that a run has selected instead of the defaults.
    """

    allows_data_scan = False  # Loading validates the episodes, and a split source compares them.

    def __init__(
        self,
        path: Dataset | Sequence[Dataset] = gin.REQUIRED,
        batch_size: int = 32,
        weights: Sequence[float] | None = None,
        rename: Mapping[str, KeyNames] | Sequence[Mapping[str, KeyNames]] | None = None,
        eval_fraction: float = 0.0,
        split: str | None = None,
        stride: int = 1,
        pad_edges: bool = True,
        memory_budget_bytes: int = DEFAULT_MEMORY_BUDGET_BYTES,
        allow_training_data: bool = False,
        **read_options: Any,
    ) -> None:
        super().__init__(batch_size)
        require_positive(stride=stride, memory_budget_bytes=memory_budget_bytes)
        self._datasets = list(path) if isinstance(path, list | tuple) else [cast(Dataset, path)]
        count = len(self._datasets)
        self._weights = [1] * count if weights is None else weights
        validate_mixture(count, self._weights, eval_fraction)
        self._renames = list(rename) if isinstance(rename, Sequence) else [rename or {}] * count
        if len(self._renames) != count:
            raise T2RError(f"rename has {len(self._renames)} dicts, but path has {count} datasets.")
        self.eval_fraction = eval_fraction if read_options.get("eval_episodes") is None else 0.0
        self.allow_training_data = allow_training_data
        self.pinned_selections: dict[ModeKeys, list[Selection]] = {}
        self._read_options = read_options
        self._split = split
        self._stride = stride
        self._pad_edges = pad_edges
        self._budget = MemoryBudget(memory_budget_bytes)
        self._partition: _Partition | None = None
        self._last_loaders: dict[
            tuple[ModeKeys, bool], list[SegmentLoader]
        ] = {}  # (mode, one_pass)

    def get_selections(self, mode: ModeKeys) -> list[Selection]:
        """Returns the episodes that `mode` reads from each dataset."""
        mode = ModeKeys.TRAIN if mode == ModeKeys.TRAIN else ModeKeys.EVAL
        selections = self.pinned_selections.get(mode) or self._create_selections(mode)
        if self._partition:
            dataset_index, unit_range = self._partition
            return [selections[dataset_index].restrict_to_partition(unit_range)]
        return selections

    @override
    def get_step_spec(self, name: str) -> ExtendedTensorSpec:
        """Returns the spec of one step of `name` in the first dataset."""
        return self._training_selection.create_column(name).spec

    @override
    def describe_dataset(self) -> dict[str, Any]:
        """Returns `frame_rate` and `dimensions`, and `renames` and `shadowed_names`, if any."""
        description = self._describe_readers()
        if any(self._renames):
            description["renames"] = [
                {
                    name: [keys] if isinstance(keys, str) else [*keys]
                    for name, keys in rename.items()
                }
                for rename in self._renames
            ]
            description["shadowed_names"] = sorted(self._find_shadowed_names())
        return description

    @override
    def validate_data(
        self,
        preprocessor: AbstractPreprocessor,
        mode: ModeKeys,
        max_records: int | None = None,
        require_finite: bool = False,
    ) -> DataReport | None:
        """Reads the first and last step of each needed key in `max_records` episodes, or all."""
        request = BatchRequest.from_preprocessor(preprocessor, mode)
        report = DataReport()
        for selection in self.get_selections(mode):
            loader = SegmentLoader(selection, WindowPlan(request.specs), request.spec_owner)
            for episode in itertools.islice(selection.episodes(), max_records):
                errors = find_read_errors(episode, loader.columns.values())
                report.record_count += 1
                report.bad_record_count += bool(errors)
                report.problems += errors[: _MAX_LISTED_PROBLEMS - len(report.problems)]
        return report

    @override
    def get_sampling_settings(self) -> dict[str, object]:
        return super().get_sampling_settings() | {
            "stride": self._stride,
            "pad_edges": self._pad_edges,
            "weights": list(map(float, self._weights)),
        }

    @override
    def find_non_finite(self, mode: ModeKeys, one_pass: bool = False) -> str | None:
        messages = (loader.find_non_finite() for loader in self._last_loaders[mode, one_pass])
        return next(filter(None, messages), None)

    @override
    def create_split_source(
        self, preprocessor: AbstractPreprocessor, mode: ModeKeys
    ) -> Source | None:
        plan = WindowPlan(BatchRequest.from_preprocessor(preprocessor, ModeKeys.TRAIN).specs)
        self.pinned_selections[mode] = self._create_selections(mode)
        names = sorted({track.name for track in plan.offset_ranges})
        return EpisodeSource(self.pinned_selections[mode], names, self.eval_fraction)

    @override
    def list_partitions(
        self, preprocessor: AbstractPreprocessor, min_bytes: int, min_steps: int
    ) -> Sequence[object]:
        return [
            (dataset_index, unit_range)
            for dataset_index, selection in enumerate(self.get_selections(ModeKeys.TRAIN))
            for unit_range in selection.list_partitions(min_bytes, min_steps)
        ]

    @override
    def restrict_to_partition(self, partition: object) -> Self:
        generator = copy.copy(self)
        generator._partition = cast(_Partition, partition)
        return generator

    @override
    def _create_batches(self, request: BatchRequest) -> Batches:
        if request.portable_shard:
            raise T2RError("Episodes are read in Python, so a tf.data service cannot serve them.")
        batcher = WindowBatcher(request)
        sources = self._create_sources(batcher.plan, request)
        if request.is_endless and any(source.is_partitioned(request.shard) for source in sources):
            request = request.divide_among_hosts()
            batcher = WindowBatcher(request)
        else:
            request = dataclasses.replace(request, shard=(0, 1))
        encoded_tracks = sources[0].loader.encoded_tracks
        if request.is_endless:
            signature = batcher.create_signature(encoded_tracks)
            generate_chunks = functools.partial(self._mix_sources, sources, request, signature)
        else:
            generate_chunks = functools.partial(_chain_sources, sources)
        return batcher.create_batches(lambda: generate_chunks(batcher.chunk_size), encoded_tracks)

    @override
    def _raise_data_error(self, mode: ModeKeys, one_pass: bool) -> None:
        for loader in self._last_loaders[mode, one_pass]:
            if loader.encoded_tracks:
                episodes = loader.selection.episodes()
                for segment in loader.split_episodes(episodes, _SCAN_SEGMENT_BYTES):
                    loader.load_segment(segment, decode_images=True)

    def _create_selections(self, mode: ModeKeys) -> list[Selection]:
        is_eval = mode != ModeKeys.TRAIN
        holdout = Holdout(self.eval_fraction) if self.eval_fraction else None
        selections = []
        for reader, rename in zip(self._readers, self._renames, strict=True):
            if holdout and isinstance(reader, SubsetReader) and reader.has_eval_episodes:
                raise T2RError("Set either eval_fraction or eval_episodes, not both.")
            validation_split = reader.validation_split if is_eval and not holdout else None
            split = self._split or validation_split or reader.training_split
            if split is None and reader.splits[1:] and find_split(reader.splits, VALIDATION_SPLITS):
                raise T2RError(
                    f"{reader.path} has the splits {list(reader.splits)}, and none is named "
                    "'train'. Set `split` on the training and on the evaluation generator."
                )
            selections.append(Selection(reader, split, rename, holdout, is_held_out=is_eval))
        return selections

    def _create_sources(self, plan: WindowPlan, request: BatchRequest) -> list[WindowSource]:
        if request.is_endless:
            self._reject_misspelled_renames({track.name for track in plan.offset_ranges})
        loaders = self._last_loaders[request.mode, request.one_pass] = [
            SegmentLoader(selection, plan, request.spec_owner, self._stride, self._pad_edges)
            for selection in self.get_selections(request.mode)
        ]
        _reject_mixed_pixel_ranges(loaders)
        # A batch cannot mix encoded and decoded images, so a track stays encoded in all or none.
        encoded_tracks = {track for loader in loaders for track in loader.encoded_tracks}
        for loader in loaders:
            reject_label_leaks(loader)
            encoded_tracks -= loader.columns.keys() - loader.encoded_tracks
        sources = []
        for loader in loaders:
            loader.encoded_tracks = set(encoded_tracks)
            source = WindowSource(loader, self._budget.create_fraction(len(loaders)))
            allow_decoding = len(loaders) == 1
            if not request.one_pass and not source.cache_if_within_budget(allow_decoding):
                logging.info(f"Streaming the episodes of {loader.selection.reader.path}.")
            sources.append(source)
        return sources

    def _describe_readers(self) -> dict[str, Any]:
        """Returns the frame rate that all datasets share, and the first dataset's dimensions."""
        frame_rates = {reader.frame_rate for reader in self._readers}
        dimensions = itertools.islice(self._readers[0].dimensions.items(), _MAX_DESCRIBED_KEYS)
        description = {
            "frame_rate": frame_rates.pop() if len(frame_rates) == 1 else None,
            "dimensions": {
                key: {field: list(labels) for field, labels in entry._asdict().items() if labels}
                for key, entry in dimensions
            },
        }
        return {name: value for name, value in description.items() if value}

    def _find_shadowed_names(self) -> set[str]:
        """Returns the names in `rename` that would otherwise match a key of their dataset."""
        return {
            name
            for reader, rename in zip(self._readers, self._renames, strict=True)
            for name in rename
            if any(map(KeyResolver([name], reader.path).find_key, reader.keys))
        }

    def _reject_misspelled_renames(self, spec_names: set[str]) -> None:
        for rename in self._renames:
            for name in rename.keys() - spec_names:
                if suggestion := find_closest_name(name, spec_names - rename.keys()):
                    raise T2RError(
                        f"rename has the key '{name}', which is not the name of a spec. "
                        f"Did you mean '{suggestion}'?"
                    )

    def _mix_sources(
        self,
        sources: list[WindowSource],
        request: BatchRequest,
        signature: Mapping[str, tf.TensorSpec],
        chunk_size: int,
    ) -> Iterator[Windows]:
        mixture = Mixture(self._weights, request.seed, request.shard)
        starts = mixture.count_draws_before(request.start)
        streams = [
            WindowStream(
                source.stream_for_host(request.shard, (request.seed, index), starts[index])
            )
            for index, source in enumerate(sources)
        ]

        def read_chunk(stream: WindowStream, window_count: int) -> Windows:
            return pad_missing_optionals(stream.read_windows(window_count), signature)

        for position in itertools.count(request.start, chunk_size):
            if len(streams) == 1:
                yield read_chunk(streams[0], chunk_size)
                continue
            choices = mixture.assign_sources(position, position + chunk_size)
            counts = zip(streams, np.bincount(choices).tolist(), strict=False)
            chunk = concatenate_windows(
                [read_chunk(stream, count) for stream, count in counts if count]
            )
            row_indices = np.argsort(np.argsort(choices, stable=True))
            yield {path: values[row_indices] for path, values in chunk.items()}

    @functools.cached_property
    def _training_selection(self) -> Selection:
        return self.get_selections(ModeKeys.TRAIN)[0]

    @functools.cached_property
    def _readers(self) -> list[EpisodeReader]:
        return [open_episodes(dataset, **self._read_options) for dataset in self._datasets]


def _chain_sources(sources: list[WindowSource], chunk_size: int) -> Iterator[Windows]:
    for source in sources:
        stream = WindowStream(source.iterate_in_order())
        while chunk := stream.read_windows(chunk_size):
            yield chunk


def _reject_mixed_pixel_ranges(loaders: Sequence[SegmentLoader]) -> None:
    for track in loaders[0].plan.offset_ranges:
        paths_by_range = {
            column.pixel_range: loader.selection.reader.path
            for loader in loaders
            if (column := loader.columns.get(track)) and column.pixel_range
        }
        if len(paths_by_range) > 1:
            raise T2RError(
                f"The pixels of '{track.name}' are in 0..1 in {paths_by_range['0..1']}, but in "
                f"0..255 in {paths_by_range['0..255']}. Store all images in one range."
            )
