"""The interface through which a run applies its holdout to an input generator."""

import abc
from collections.abc import Sequence
from typing import NotRequired, Self, TypedDict

MAX_COMPARED_BYTES = 2**26


class DatasetDescription(TypedDict):
    """One training dataset, as a checkpoint stores it.

    Attributes:
        locations: The absolute paths of the record files, or an episode dataset's path and split.
        sample: Fingerprints of some examples, which identify a moved dataset.
        size: The number of training episodes, or the total bytes of the files.
        sample_names: The names of the sampled episodes.
        rename: The generator's `rename` for this dataset, as JSON.
        number_ranges: If `episodes` or a related option was set, the [start, stop) ranges of the
            episode numbers that training has ever selected.
        episode_names: See `Holdout`.
        file_names: See `Holdout`.
        fingerprints: By name, the checksums of the first held-out episodes, or the file sizes.
    """

    locations: list[str]
    sample: list[int]
    size: int
    sample_names: NotRequired[list[str]]
    rename: NotRequired[str]
    number_ranges: NotRequired[list[list[int]]]
    episode_names: NotRequired[list[str]]
    file_names: NotRequired[list[str]]
    fingerprints: NotRequired[dict[str, int]]


class Source(abc.ABC):
    """The data that a generator reads in one mode. Creating it resets any earlier separation.

    Attributes:
        eval_fraction: The generator's own setting.
        allows_partial_overlap: Whether the default holdout applies if training and evaluation
            share only some of their locations. Otherwise that is an error.
    """

    eval_fraction: float
    allows_partial_overlap = True

    @abc.abstractmethod
    def get_locations(self) -> set[str]:
        """Returns the paths of the data, regardless of any holdout."""

    @abc.abstractmethod
    def exclude_holdout(
        self, fraction: float, stored_datasets: Sequence[DatasetDescription]
    ) -> list[DatasetDescription]:
        """Removes the stored holdout, or a new one, from the training data. Describes that data."""

    @abc.abstractmethod
    def select_holdout(
        self, fraction: float, datasets: Sequence[DatasetDescription], compare_samples: bool
    ) -> bool:
        """Restricts any evaluation data that belongs to `datasets` to their holdout.

        Args:
            fraction: The run's holdout fraction.
            datasets: Data that the run has trained on.
            compare_samples: Whether to match `datasets` by content, in addition to location.

        Returns:
            Whether any of the evaluation data belongs to `datasets`.
        """

    @abc.abstractmethod
    def remove_duplicates(self, training_source: Self) -> bool:
        """Compares the examples by content, and returns whether any evaluation data remains."""
