import pytest
import tensorflow as tf

from t2r.errors import T2RError
from t2r.graphs.assertions import (
    assert_in_graph,
    translate_assertion_errors,
    translate_tagged_errors,
)


@tf.function(autograph=False)
def validate_range(values):
    assert_in_graph(values > 0, "Values must be positive.")
    tf.Assert(tf.reduce_all(values < 10), ["Values must be below 10."])


def test_assert_in_graph_accepts_true_condition():
    validate_range(tf.constant([1, 2]))


def test_translate_tagged_errors_raises_only_reason():
    with pytest.raises(T2RError, match=r"^Values must be positive\.$"), translate_tagged_errors():
        validate_range(tf.constant([1, -2]))


def test_translate_tagged_errors_propagates_untagged_assertion():
    with pytest.raises(tf.errors.InvalidArgumentError), translate_tagged_errors():
        validate_range(tf.constant([1, 20]))


def test_translate_assertion_errors_converts_untagged_assertion():
    with pytest.raises(T2RError, match="assertion failed.*below 10"), translate_assertion_errors():
        validate_range(tf.constant([1, 20]))
