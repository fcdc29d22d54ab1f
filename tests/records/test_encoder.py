import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from t2r import T2RError
from t2r.data import create_parse_tf_example_fn
from t2r.records.encoder import RecordEncoder
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.specs import make_random_numpy

NUMERIC_DTYPES = [tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.bool]
NUMERIC_DTYPES += [
    tf.as_dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)
]
LEADING_SHAPES = st.lists(st.none() | st.integers(1, 3), max_size=1)
FLAGS = {"is_sequence": st.booleans(), "is_optional": st.booleans()}
NUMERIC_SPECS = st.builds(
    Spec,
    shape=LEADING_SHAPES | LEADING_SHAPES.map(lambda sizes: [*sizes, 2]),
    dtype=st.sampled_from(NUMERIC_DTYPES),
    data_format=st.sampled_from([None, "raw", "tensor"]),
    **FLAGS,
)
IMAGE_SPECS = st.builds(
    Spec,
    shape=st.builds(
        lambda sizes, channels: [*sizes, 2, 3, channels], LEADING_SHAPES, st.sampled_from([1, 3, 4])
    ),
    dtype=st.sampled_from([tf.uint8, tf.uint16]),
    data_format=st.just("png"),
    **FLAGS,
)


@given(NUMERIC_SPECS | IMAGE_SPECS, st.integers(0, 9))
def test_encoder_and_parser_are_inverses(spec, seed):
    array = make_random_numpy({"x": spec}, None, seed=seed)["x"]
    encoder = RecordEncoder({"x": spec})
    record = encoder.encode({"x": array})
    features = create_parse_tf_example_fn({"x": spec})(tf.constant([record]))
    assert features.x.dtype == spec.dtype
    np.testing.assert_array_equal(features.x[0], array)
    assert encoder.encode({key: tensor[0].numpy() for key, tensor in features.items()}) == record


def test_encoder_lists_every_problem():
    specs = {
        "id": Spec([], tf.int64),
        "image": Spec([2, 2, 3], tf.uint8, data_format="png"),
        "time": Spec([], tf.float64),
        "row": Spec([2], varlen_default_value=0),
    }
    example = {"ids": 1, "image": np.zeros((2, 2, 3)), "time": 1.7e9 + 0.5, "row": [1, 2, 3]}
    with pytest.raises(T2RError) as error:
        RecordEncoder(specs).encode(example)
    assert [line.strip()[:45] for line in str(error.value).splitlines()[1:]] == [
        "ids: no spec has this key. Did you mean 'id'?",
        "id: expected int64 (), but it is missing",
        "image: expected uint8, found float64",
        "time: a record stores float32, which would ch",
        "row: expected at most the shape (2,), found (",
    ]


@pytest.mark.parametrize("are_files", [False, True])
def test_encoder_pads_variable_length_image_list(are_files):
    specs = {"x": Spec([3, 2, 2, 1], tf.uint8, data_format="png", varlen_default_value=0)}
    images = np.full((1, 2, 2, 1), 7, np.uint8)
    value = [tf.io.encode_png(images[0]).numpy()] if are_files else images
    stored = tf.train.Example.FromString(RecordEncoder(specs).encode({"x": value})).features.feature
    assert list(map(bool, stored["x"].bytes_list.value)) == [True, False, False]
    assert stored["x_length"].int64_list.value == [1]
