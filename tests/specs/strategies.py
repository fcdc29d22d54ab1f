"""Hypothesis strategies for specs."""

import tensorflow as tf
from hypothesis import strategies as st

from t2r.specs import ExtendedTensorSpec

SPECS = st.builds(
    ExtendedTensorSpec,
    shape=st.lists(st.none() | st.integers(1, 3), max_size=3),
    dtype=st.sampled_from([tf.float32, tf.bfloat16, tf.int32, tf.uint8, tf.bool, tf.string]),
    name=st.none() | st.just("stored/name"),
    is_optional=st.booleans(),
    is_sequence=st.booleans(),
    dataset_key=st.sampled_from(["", "left"]),
)


def _create_dict_strategy(values):
    return st.dictionaries(st.sampled_from("zyxw"), values, min_size=1)


SPEC_STRUCTURES = _create_dict_strategy(st.recursive(SPECS, _create_dict_strategy, max_leaves=4))
