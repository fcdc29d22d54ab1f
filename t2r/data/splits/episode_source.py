"""Separates entire episodes by name, and finds copies of training episodes by content."""

import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Self, override

from absl import logging

from t2r.data.splits.episode_dataset import EpisodeDataset
from t2r.data.splits.source import MAX_COMPARED_BYTES, DatasetDescription, Source
from t2r.episodes import Episode, Selection
from t2r.episodes.holdout import Holdout

_MAX_COMPARED_EPISODES = 1000
_MAX_LOGGED_NAMES = 10


class EpisodeSource(Source):
    """The datasets that an EpisodeInputGenerator reads in one mode.

    Args:
        selections: The generator's own list, which the source modifies in place.
        column_names: The spec names whose values are compared.
        eval_fraction: The generator's setting.
    """

    def __init__(
        self, selections: list[Selection], column_names: Sequence[str], eval_fraction: float
    ) -> None:
        self.eval_fraction = eval_fraction
        self._selections = selections
        self._datasets = [EpisodeDataset(selection, column_names) for selection in selections]

    @override
    def get_locations(self) -> set[str]:
        return {dataset.subset_location for dataset in self._datasets}

    @override
    def exclude_holdout(
        self, fraction: float, stored_datasets: Sequence[DatasetDescription]
    ) -> list[DatasetDescription]:
        descriptions = []
        for index, dataset in enumerate(self._datasets):
            match = dataset.find_match(stored_datasets, compare_samples=True)
            description = dataset.create_description(fraction, match)
            holdout = _create_holdout(fraction, description)
            self._selections[index] = dataset.apply_holdout(holdout, is_held_out=False)
            descriptions.append(description)
            if fraction:
                _log_holdout(dataset.path, fraction, description)
        return descriptions

    @override
    def select_holdout(
        self, fraction: float, datasets: Sequence[DatasetDescription], compare_samples: bool
    ) -> bool:
        matches = [
            dataset.find_match(
                [other for other in datasets if not dataset.is_disjoint_from(other)],
                compare_samples,
            )
            for dataset in self._datasets
        ]
        for index, match in enumerate(matches):
            if match and "fingerprints" in match:
                holdout = _create_holdout(fraction, match)
                self._selections[index] = self._datasets[index].apply_holdout(
                    holdout, is_held_out=True
                )
        return any(matches)

    @override
    def remove_duplicates(self, training_source: Self) -> bool:
        eval_prefix = list(self._iterate_prefix())
        lengths = {episode.length for _, episode in eval_prefix}
        training_fingerprints = {
            dataset.compute_fingerprint(episode)
            for dataset, episode in training_source._iterate_prefix()
            if episode.length in lengths
        }
        duplicates = {
            episode.location
            for dataset, episode in eval_prefix
            if training_fingerprints
            and dataset.compute_fingerprint(episode) in training_fingerprints
        }
        # Comparing locations also finds shared episodes beyond the compared prefix.
        training_locations = set(map(os.path.abspath, training_source._list_episode_locations()))
        duplicates.update(
            location
            for location in self._list_episode_locations()
            if os.path.abspath(location) in training_locations
        )
        if duplicates:
            logging.info(
                f"Evaluation omits {len(duplicates)} episodes that are also training data."
            )
        for selection in self._selections:
            selection.excluded_locations = duplicates
        return all(any(selection.episodes()) for selection in self._selections)

    def _iterate_prefix(self) -> Iterator[tuple[EpisodeDataset, Episode]]:
        """Yields the first selected episodes of each dataset."""
        for dataset, selection in zip(self._datasets, self._selections, strict=True):
            byte_count = 0
            for episode in itertools.islice(selection.episodes(), _MAX_COMPARED_EPISODES):
                yield dataset, episode
                byte_count += episode.bytes_read
                if byte_count > MAX_COMPARED_BYTES:
                    break

    def _list_episode_locations(self) -> Iterator[str]:
        """Yields the locations of the selected episodes that can be listed without reading."""
        for selection in self._selections:
            if isinstance(episodes := selection.episodes(), Sequence):
                yield from (episode.location for episode in episodes)


def _create_holdout(fraction: float, description: DatasetDescription) -> Holdout | None:
    if not fraction:
        return None
    return Holdout(fraction, description.get("episode_names"), description.get("file_names"))


def _log_holdout(path: str, fraction: float, description: DatasetDescription) -> None:
    if names := description.get("episode_names"):
        suffix = "; ..." if len(names) > _MAX_LOGGED_NAMES else ""
        if description["size"] == 1:
            logging.info(f"Holding out {names[0]} of the only episode of {path}.")
            return
        logging.info(
            f"Holding out {len(names)} of the {description['size']} episodes of {path}: "
            f"{'; '.join(names[:_MAX_LOGGED_NAMES])}{suffix}"
        )
    else:
        logging.info(
            f"Holding out {fraction:.0%} of the episodes of {path}, selected by file and position."
        )
