import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from t2r import specs
from t2r.specs import ExtendedTensorSpec as Spec
from tests.specs.strategies import SPEC_STRUCTURES


@given(SPEC_STRUCTURES, st.none() | st.integers(1, 3))
def test_make_random_numpy_result_validates_and_packs_by_key(structure, batch_size):
    arrays = specs.make_random_numpy(structure, batch_size, seed=0)
    reversed_arrays = dict(reversed(specs.flatten_spec_structure(arrays).items()))
    result = specs.validate_and_pack(
        structure, reversed_arrays, ignore_batch=batch_size is not None
    )
    tf.nest.assert_same_structure(result, structure)
    for actual, expected in zip(tf.nest.flatten(result), tf.nest.flatten(arrays), strict=True):
        assert actual is expected


def test_make_constant_numpy_creates_matching_auxiliary_arrays():
    feature_specs = specs.flatten_specs(
        {
            "s": Spec([5], is_sequence=True, varlen_default_value=0.0),
            "o": Spec([], is_optional=True),
        }
    )
    arrays = specs.make_constant_numpy(
        feature_specs | specs.collect_auxiliary_specs(feature_specs), 7, 2, 4
    )
    np.testing.assert_array_equal(arrays.s, np.full((2, 4, 5), 7))
    assert arrays.s_length.tolist() == [4, 4]
    assert arrays.s_step_length.tolist() == [[5] * 4] * 2
    assert arrays.o_present.tolist() == [True, True]
