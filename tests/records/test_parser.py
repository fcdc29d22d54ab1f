import io

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from t2r.data import create_parse_tf_example_fn
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures.models import serialize_example

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
MATRIX = np.float64([[0.1, 2], [3, 1e300]])
PACKED_RECORD = serialize_example(
    raw=MATRIX.tobytes(), proto=tf.io.serialize_tensor(MATRIX).numpy()
)
IMAGE_PAIR_SEQUENCE = Spec((2, 6, 8, 3), tf.uint8, data_format="png", is_sequence=True)
NARROW_DTYPES = pytest.mark.parametrize(
    ("dtype", "valid_value", "invalid_value"),
    [
        (tf.uint8, 255, 256),
        (tf.int8, -128, -129),
        (tf.int32, 2**31 - 1, 2**31),
        (tf.uint64, 2**63 - 1, -1),
        (tf.bool, 1, 2),
        (tf.float16, 65504.0, 1e5),
    ],
)


def parse_records(specs, *records):
    features = tf.function(create_parse_tf_example_fn(specs))(tf.constant(records))
    return {key: tensor.numpy().tolist() for key, tensor in features.items()}


def encode_image(pixels, image_format="PNG"):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format)
    return buffer.getvalue()


def test_parser_decodes_jpeg_like_pillow():
    jpeg = encode_image(PIXELS, "JPEG")
    specs = {"x": Spec((6, 8, 3), tf.uint8, data_format="jpeg")}
    features = parse_records(specs, serialize_example(x=jpeg))
    np.testing.assert_array_equal(features["x"][0], Image.open(io.BytesIO(jpeg)))


def test_parser_preserves_16_bit_png_values():
    depth = np.uint16([[0, 1, 300], [65535, 4000, 2]])
    specs = {"x": Spec((2, 3, 1), tf.uint16, data_format="png")}
    features = parse_records(specs, serialize_example(x=encode_image(depth)))
    np.testing.assert_array_equal(features["x"], depth[None, ..., None])


def test_parser_converts_grayscale_to_rgb():
    specs = {"x": Spec((6, 8, 3), tf.uint8, data_format="png")}
    features = parse_records(specs, serialize_example(x=encode_image(PIXELS[..., 0])))
    np.testing.assert_array_equal(features["x"][0], PIXELS[..., [0, 0, 0]])


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_parser_rejects_color_image_for_grayscale_spec(image_format):
    record = serialize_example(x=encode_image(PIXELS, image_format))
    with pytest.raises(tf.errors.InvalidArgumentError, match="channels"):
        parse_records({"x": Spec((6, 8, 1), tf.uint8, data_format="png")}, record)


@NARROW_DTYPES
def test_parser_validates_range_of_narrow_dtype(dtype, valid_value, invalid_value):
    specs = {"x": Spec((), dtype)}
    assert parse_records(specs, serialize_example(x=valid_value)) == {"x": [valid_value]}
    with pytest.raises(tf.errors.InvalidArgumentError, match="out of range"):
        parse_records(specs, serialize_example(x=invalid_value))


def test_parser_decodes_raw_and_serialized_tensors():
    specs = {
        "raw": Spec((2, 2), tf.float64, data_format="raw"),
        "proto": Spec((None, 2), tf.float64, data_format="tensor"),
    }
    assert parse_records(specs, PACKED_RECORD) == {
        "raw": [MATRIX.tolist()],
        "proto": [MATRIX.tolist()],
        "proto_length": [2],
    }


@pytest.mark.parametrize(
    "spec",
    [
        Spec((3,), tf.float64, "raw", data_format="raw"),
        Spec((4,), tf.float64, "proto", data_format="tensor"),
    ],
)
def test_parser_rejects_packed_tensor_of_other_shape(spec):
    with pytest.raises(tf.errors.InvalidArgumentError):
        parse_records({"x": spec}, PACKED_RECORD)


def test_parser_distinguishes_absent_optional_from_zero():
    examples = {"x": [0.0, 0.0]}, {}, {"x": []}, {"x": [1.0, 2.0]}
    records = [serialize_example(**example) for example in examples]
    assert parse_records({"x": Spec([2], is_optional=True)}, *records) == {
        "x": [[0, 0], [0, 0], [0, 0], [1, 2]],
        "x_present": [True, False, False, True],
    }


def test_parser_rejects_optional_of_other_size():
    with pytest.raises(tf.errors.InvalidArgumentError, match="does not fit"):
        parse_records({"x": Spec([2], is_optional=True)}, serialize_example(x=[1.0]))


def test_parser_treats_empty_optional_image_as_absent():
    specs = {"x": Spec((6, 8, 3), tf.uint8, data_format="png", is_optional=True)}
    examples = {"x": b""}, {"x": encode_image(PIXELS)}, {}
    features = parse_records(specs, *(serialize_example(**example) for example in examples))
    assert features["x_present"] == [False, True, False]
    np.testing.assert_array_equal(features["x"], [0 * PIXELS, PIXELS, 0 * PIXELS])


def test_parser_pads_variable_length_features_and_returns_lengths():
    specs = {"x": Spec([3], varlen_default_value=-1.0), "points": Spec([None, 2], tf.int32)}
    records = serialize_example(x=[5.0], points=[1, 2, 3, 4]), serialize_example(points=[5, 6])
    assert parse_records(specs, *records) == {
        "x": [[5, -1, -1], [-1, -1, -1]],
        "x_length": [1, 0],
        "points": [[[1, 2], [3, 4]], [[5, 6], [0, 0]]],
        "points_length": [2, 1],
    }


def test_parser_prefers_stored_length_to_value_count():
    specs = {"x": Spec([3], varlen_default_value=0.0), "x_length": Spec([], tf.int32)}
    assert parse_records(specs, serialize_example(x=[5.0, 0.0, 0.0], x_length=1))["x_length"] == [1]


def test_parser_reads_sequences_with_absent_and_variable_length_steps():
    specs = {
        "touch": Spec([], is_sequence=True, is_optional=True),
        "words": Spec([2], tf.string, is_sequence=True, varlen_default_value="-"),
    }
    records = [
        serialize_example({"touch": [1.0, [], 0.0], "words": [[b"a"], [b"b", b"c"]]}),
        serialize_example({"words": [[b"d"]]}),
    ]
    assert parse_records(specs, *records) == {
        "touch": [[1, 0, 0], [0, 0, 0]],
        "touch_length": [3, 0],
        "touch_present": [[True, False, True], [False, False, False]],
        "words": [[[b"a", b"-"], [b"b", b"c"]], [[b"d", b"-"], [b"-", b"-"]]],
        "words_length": [2, 1],
        "words_step_length": [[1, 2], [1, 0]],
    }


def test_parser_reads_sequence_of_image_stacks():
    pair = [encode_image(PIXELS), encode_image(255 - PIXELS)]
    records = serialize_example({"x": [pair]}), serialize_example({"x": [pair[::-1], pair]})
    features = parse_records({"x": IMAGE_PAIR_SEQUENCE}, *records)
    stack = np.stack([PIXELS, 255 - PIXELS])
    np.testing.assert_array_equal(features["x"], [[stack, 0 * stack], [stack[::-1], stack]])


def test_parser_rejects_empty_file_in_required_image_sequence():
    png = encode_image(PIXELS)
    record = serialize_example({"x": [[png, png], [png, b""]]})
    with pytest.raises(tf.errors.InvalidArgumentError, match="no bytes"):
        parse_records({"x": IMAGE_PAIR_SEQUENCE}, record)


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ({"a": Spec([1], name="x"), "b": Spec([2], name="x")}, "both read the feature 'x'"),
        ({"a": Spec([2, None])}, "only its first axis"),
        ({"a": Spec([9000, 9000, 3], tf.uint8, data_format="png")}, "limit is 67,108,864 pixels"),
    ],
)
def test_parser_creation_rejects_unreadable_specs(specs, message):
    with pytest.raises(ValueError, match=message):
        create_parse_tf_example_fn(specs)
