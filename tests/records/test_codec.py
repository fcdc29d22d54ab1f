import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from t2r.records.codec import append_sequences, decode_features, encode_features
from tests.fixtures.models import serialize_example

VECTORS = numpy_strategies.arrays(st.sampled_from([np.float32, np.int64]), st.integers(0, 4))


def test_codec_does_not_import_tensorflow():
    script = "import sys, t2r.records.codec; sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_encode_features_matches_tensorflow_bytes():
    record = encode_features(
        {"floats": np.float16([[1.5], [2]]), "flags": np.array([True, False]), "text": b"a"},
        {"steps": [np.int8([-1]), None, np.int8([2, 3])], "empty": []},
    )
    expected = tf.train.SequenceExample.FromString(
        serialize_example(
            {"steps": [[-1], [], [2, 3]], "empty": []}, floats=[1.5, 2.0], flags=[1, 0], text=b"a"
        )
    )
    assert record == expected.SerializeToString(deterministic=True)


@pytest.mark.parametrize("values", [np.float64([0.1, 1e300]), np.uint64([2**64 - 1])])
def test_encode_features_stores_wide_dtypes_as_raw_bytes(values):
    example = tf.train.Example.FromString(encode_features({"x": values}, {}))
    assert example.features.feature["x"].bytes_list.value == [values.tobytes()]


def test_decode_features_reads_tensorflow_record():
    features = decode_features(serialize_example({"b": [[], [1.5]]}, c=[], a=[b"x", b"y"]))
    assert [
        (name, feature.kind, feature.is_sequence, list(map(list, feature.steps)))
        for name, feature in features.items()
    ] == [
        ("a", "bytes", False, [[b"x", b"y"]]),
        ("b", "float", True, [[], [1.5]]),
        ("c", None, False, [[]]),
    ]


def test_decoded_record_reports_sequence_lengths():
    features = decode_features(serialize_example({"a": [1, 2, 3], "b": []}, c=1))
    assert features.get_sequence_lengths() == {"a": 3, "b": 0}


def test_decoded_record_lookup_does_not_insert_missing_name():
    features = decode_features(serialize_example(a=1))
    assert features.get("b") is None
    assert list(features) == ["a"]


def test_decode_features_returns_none_for_other_bytes():
    assert decode_features(b"\xff\xff\xff") is None


@given(VECTORS, st.integers(0, 3))
def test_decode_features_inverts_encode_features(values, step_count):
    features = decode_features(encode_features({"a": values}, {"b": [values] * step_count}))
    arrays = [*features["a"].convert_to_arrays(), *features["b"].convert_to_arrays()]
    assert len(arrays) == 1 + step_count
    for array in arrays:
        np.testing.assert_array_equal(array, values, strict=True)


@given(
    numpy_strategies.arrays(
        st.sampled_from(["?", "i1", "u1", "i2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]),
        numpy_strategies.array_shapes(max_dims=3, max_side=8),
    )
    | st.lists(st.binary(max_size=200), min_size=1).map(lambda texts: np.array(texts, object))
)
def test_append_sequences_matches_encoding_each_step(steps):
    expected = encode_features(
        {"id": b"a"}, {"x": [steps[index, ...] for index in range(len(steps))]}
    )
    assert append_sequences(encode_features({"id": b"a"}, {}), {"x": steps}) == expected
