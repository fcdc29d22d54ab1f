"""Selects the episodes of one dataset that a mode, a host or a worker reads."""

import copy
import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Self, cast

import numpy as np

from t2r.episodes.columns import Column, KeyNames
from t2r.episodes.holdout import Holdout
from t2r.episodes.reader import Episode, EpisodeFile, EpisodeReader
from t2r.errors import T2RError
from t2r.records.iteration import partition_by_size

# The smallest partitions of a dataset that can be read independently.
type Units = Sequence[Episode | EpisodeFile]


@dataclasses.dataclass
class Selection:
    """A subset of a dataset's non-empty episodes, and the mapping from spec names to stored keys.

    Args:
        reader: The dataset.
        split: A stored split, or None for all episodes.
        rename: For a spec name, the stored key, slice or list of keys to read in its place.
        holdout: Divides the split in two. Without it, the entire split is selected.
        is_held_out: Whether to select the held-out episodes, or else the remaining episodes.
        excluded_locations: The `location` of each further episode to omit.
        unit_range: Restricts the selection to this slice of its units. See `list_partitions`.
    """

    reader: EpisodeReader
    split: str | None = None
    rename: Mapping[str, KeyNames] = dataclasses.field(default_factory=dict)
    holdout: Holdout | None = None
    is_held_out: bool = False
    excluded_locations: Collection[str] = ()
    unit_range: slice | None = None

    @functools.cached_property
    def first_episode(self) -> Episode:
        """The episode that determines the columns' specs. It is the same in all partitions."""
        if episode := next(iter(self._get_all_episodes()), None):
            return episode
        message = f"{self.reader.path} has no episode for this mode."
        if self.holdout:
            message += (
                " Change eval_fraction, or add data. To train and evaluate without a holdout, set "
                "allow_training_data=True on the evaluation generator."
            )
        raise T2RError(message)

    def episodes(self, rng: np.random.Generator | None = None) -> Iterable[Episode]:
        """Returns the selected episodes, as `EpisodeReader.episodes` does."""
        if self.unit_range is None:
            return self._get_all_episodes(rng)
        return self.read_units(self.list_units(), rng)

    def list_units(self) -> Units:
        """Returns the sequential files, or else the episodes. A plain iterator has no units."""
        units = self.reader.list_files(self.split) or self._get_all_episodes()
        return units[self.unit_range or slice(None)] if isinstance(units, Sequence) else []

    def read_units(self, units: Units, rng: np.random.Generator | None = None) -> Iterable[Episode]:
        """Returns the selected episodes, possibly none, in a subset of `list_units()`."""
        if units and isinstance(units[0], EpisodeFile):
            episodes = self.reader.read_files(cast(Sequence[EpisodeFile], units), rng)
            return filter(self._is_selected, episodes)
        return cast(Sequence[Episode], units)

    def list_partitions(self, min_bytes: int, min_steps: int) -> list[slice]:
        """Divides the units into consecutive ranges, which different processes can read.

        Args:
            min_bytes: The minimum size of a range of sequential files.
            min_steps: The minimum step count of a range of episodes.

        Returns:
            At least one argument for `restrict_to_partition`.
        """
        if files := self.reader.list_files(self.split):
            return partition_by_size([file.size for file in files], min_bytes)
        lengths = [episode.length for episode in self.read_units(self.list_units())]
        return partition_by_size(lengths, min_steps)

    def restrict_to_partition(self, unit_range: slice) -> Self:
        """Returns a copy that is restricted to one result of `list_partitions`."""
        is_complete = unit_range == slice(0, None)  # A selection without units has only this range.
        selection = copy.copy(self)
        selection.unit_range = None if is_complete else unit_range
        return selection

    def create_column(self, name: str) -> Column:
        """Returns the column for a spec name, after applying `rename`."""
        return Column(self.reader, self.rename.get(name, name), self.first_episode)

    def find_readable_columns(self) -> tuple[dict[str, Column], dict[str, str]]:
        """Returns a column for each readable key, and an error message for each other key."""
        _ = self.first_episode  # An empty selection is an error of the dataset, not of a key.
        columns, errors = {}, {}
        for key in self.reader.keys:
            try:
                columns[key] = self.create_column(key)
            except T2RError as error:
                errors[key] = str(error)
        return columns, errors

    def _get_all_episodes(self, rng: np.random.Generator | None = None) -> Iterable[Episode]:
        episodes = self.reader.episodes(self.split, rng)
        if not isinstance(episodes, Sequence):
            return filter(self._is_selected, episodes)
        episodes = [episode for episode in episodes if episode.length]
        if self.holdout:
            labels = self.holdout.label_episodes(self.reader, episodes)
            episodes = [episode for episode, flag in labels if flag == self.is_held_out]
        return [episode for episode in episodes if episode.location not in self.excluded_locations]

    def _is_selected(self, episode: Episode) -> bool:
        if not episode.length or episode.location in self.excluded_locations:
            return False
        if self.holdout is None:
            return True
        return self.holdout.contains_episode(self.reader, episode) == self.is_held_out
