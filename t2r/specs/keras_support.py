"""Lets Keras layers store a TensorSpecStruct as an attribute, and take one as input.

Keras replaces each dict that is assigned to a layer with its own dict subclass, which has no
attribute access. Importing this module makes Keras use `TrackedStruct` instead.
"""

from typing import override

from t2r.keras_internals import TrackFn, register_tracked_mapping, register_tree_node_class
from t2r.specs.struct import TensorSpecStruct


@register_tree_node_class
class TrackedStruct(TensorSpecStruct):
    """A struct whose layers and variables are tracked by the Keras layer that stores it."""

    _track_fn: TrackFn | None = None

    @override
    def _store_leaf(self, path: str, leaf: object) -> None:
        super()._store_leaf(path, self._track_fn(leaf) if self._track_fn else leaf)


def _create_tracked_struct(items: dict[str, object], track_fn: TrackFn) -> TrackedStruct:
    struct = TrackedStruct(items)
    vars(struct)["_track_fn"] = track_fn  # Attribute assignment would add an entry.
    return struct


register_tree_node_class(TensorSpecStruct)
register_tracked_mapping(TensorSpecStruct, _create_tracked_struct)
