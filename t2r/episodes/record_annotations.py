"""Context features with which a converted episode states what its sequences do not show."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from t2r.records.codec import DecodedRecord, encode_features

_LENGTH_NAME = "t2r/episode_length"
_INVALID_LAST_KEYS_NAME = "t2r/invalid_last_keys"
ANNOTATION_NAMES = (_LENGTH_NAME, _INVALID_LAST_KEYS_NAME)


class Annotations(NamedTuple):
    """The `length` and the `invalid_last_keys` of an `Episode`."""

    length: int
    invalid_last_keys: Collection[str]


def add_annotations(record: bytes, annotations: Annotations) -> bytes:
    """Returns a serialized SequenceExample with `annotations` in its context."""
    context = {_LENGTH_NAME: np.array(annotations.length)}
    if keys := sorted(annotations.invalid_last_keys):
        context[_INVALID_LAST_KEYS_NAME] = np.array([key.encode() for key in keys], object)
    # The record's context is empty, and protobuf merges concatenated messages.
    return encode_features(context, {}) + record


def read_annotations(features: DecodedRecord) -> Annotations | None:
    """Returns the annotations of a record, or None if it has none."""
    if _LENGTH_NAME not in features.context_names:
        return None
    (length,) = features[_LENGTH_NAME].steps[0]
    keys = features[_INVALID_LAST_KEYS_NAME].steps[0] if _INVALID_LAST_KEYS_NAME in features else ()
    return Annotations(length, [key.decode() for key in keys])
