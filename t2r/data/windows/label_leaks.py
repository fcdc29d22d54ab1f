"""Detects a feature that `rename` has made a copy of a label."""

import itertools

from t2r.episodes.loading import SegmentLoader
from t2r.errors import T2RError


def reject_label_leaks(loader: SegmentLoader) -> None:
    """Raises if a feature and a label with different names read the same values of the same step.

    Specs with the same name, as in an autoencoder, state that intent and are accepted.
    """
    plan = loader.plan
    tracks = {path: track for path, track in plan.tracks.items() if track in loader.columns}
    feature_paths = [path for path in tracks if path.startswith("features/")]
    label_paths = [path for path in tracks if path.startswith("labels/")]
    for feature, label in itertools.product(feature_paths, label_paths):
        common_offsets = set(plan.specs[feature].window or (0,)) & set(
            plan.specs[label].window or (0,)
        )
        if tracks[feature].name == tracks[label].name or not common_offsets:
            continue
        feature_column, label_column = (
            loader.columns[tracks[feature]],
            loader.columns[tracks[label]],
        )
        if key := feature_column.find_common_key(label_column, loader.selection.first_episode):
            raise T2RError(
                f"{feature} and {label} both read '{key}' at step offset {min(common_offsets)}, so "
                "the label would be an input. For the previous step's value, give the feature's "
                "spec the label's name and window=(-1,). Otherwise change `rename`."
            )
