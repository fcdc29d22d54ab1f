"""Derives the names and units of a column's dimensions from those of its keys."""

from collections.abc import Sequence

from t2r.episodes.reader import Dimensions, Episode, EpisodeReader
from t2r.schema.key_resolver import KeySelection
from t2r.specs import ExtendedTensorSpec


def collect_dimensions(
    reader: EpisodeReader,
    selections: Sequence[KeySelection],
    episode: Episode,
    spec: ExtendedTensorSpec,
) -> Dimensions:
    """Slices and concatenates the dataset's names and units, as `spec` does with the values.

    Among several keys, a scalar without a name is named by its key. Stale metadata, whose length
    differs from that of the data, is ignored.
    """
    if spec.shape.rank > 1 or (len(selections) == 1 and selections[0].key not in reader.dimensions):
        return Dimensions()
    names: list[str] = []
    units: list[str] = []
    for key, last_axis in selections:
        size = episode.read(key, 0, 1).size
        stored = reader.dimensions.get(key, Dimensions())
        default_name = key if size == 1 and len(selections) > 1 else ""
        names += _select_labels(stored.names, size, default_name)[last_axis or slice(None)]
        units += _select_labels(stored.units, size, "")[last_axis or slice(None)]
    return Dimensions(tuple(names) if any(names) else None, tuple(units) if any(units) else None)


def _select_labels(labels: Sequence[str] | None, size: int, default: str) -> Sequence[str]:
    return labels if labels and len(labels) == size else [default] * size
