"""Compares the parser with Tensor2Robot's recorded results, and lists the intended differences."""

import io

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from t2r.data import create_parse_tf_example_fn
from t2r.specs import ExtendedTensorSpec, flatten_spec_structure
from tests.fixtures.shared_data import SHARED, decode_value, load_cases, needs_shared

CONFORMANCE_DIRECTORY = SHARED / "conformance"
EXPECTED_ERRORS = {
    "png16_as_uint8": "uint16 for a 16-bit",
    "png8_as_uint16": "uint8 for an 8-bit",
    "empty_image_string": "no bytes",
    "varlen": "too long",
    "image_wrong_size": "Resize",
    "image_float_spec": "uint8 or uint16",
    "required_absent": "required",
}
INVALID_CASES = [case for case in load_cases("parsing") if case.id in EXPECTED_ERRORS]
VALID_CASES = [case for case in load_cases("parsing") if case.id not in EXPECTED_ERRORS]


def read_case_records(case):
    return {
        key: list(tf.data.TFRecordDataset(str(CONFORMANCE_DIRECTORY / path)).as_numpy_iterator())
        for key, path in case["files"].items()
    }


def read_stored_values(case, name):
    examples = map(tf.train.Example.FromString, read_case_records(case)[""])
    return [
        list(feature.float_list.value or feature.int64_list.value or feature.bytes_list.value)
        for feature in (example.features.feature[name] for example in examples)
    ]


def read_stored_images(case):
    return [
        [np.asarray(Image.open(io.BytesIO(encoded_image))) for encoded_image in encoded_images]
        for encoded_images in read_stored_values(case, "im")
    ]


def load_arrays(relative_path):
    return dict(np.load(CONFORMANCE_DIRECTORY / relative_path))


def pad_rows(rows, length, value):
    return [row + [value] * (length - len(row)) for row in rows]


# For the cases in which t2r intentionally differs, a function that returns the expected arrays.
EXPECTED_OVERRIDES = {
    "sequence_without_length": lambda _: load_arrays("parsing/sequence_with_length.npz"),
    "image_rgba": lambda case: {"features/im": [read_stored_images(case)[0][0]]},
    "varlen_images": lambda case: {
        "features/im": pad_rows(read_stored_images(case), 3, np.full((6, 8, 3), 7)),
        "features/im_length": list(map(len, read_stored_images(case))),
    },
    "optional_absent": lambda _: {"features/o": [[0] * 4], "features/o_present": [False]},
    "bfloat16_varlen": lambda case: {"features/x": pad_rows(read_stored_values(case, "x"), 3, 0)},
    "int32_spec": lambda case: {"features/i": read_stored_values(case, "i")[0]},
    "unnamed_spec": lambda case: {"features/u": read_stored_values(case, "u")},
    "multi_dataset_key_collision": lambda _: {"features/p": [[1]], "features/q": [[2]]},
}


def parse_case(case, feature_spec=None, is_traced=False):
    feature_spec = feature_spec or decode_value(case["feature_spec"])
    label_spec = decode_value(case["label_spec"])
    parser = create_parse_tf_example_fn(feature_spec, label_spec)
    records = {key: tf.constant(rows) for key, rows in read_case_records(case).items()}
    result = (tf.function(parser) if is_traced else parser)(records.get("", records))
    features, labels = (result, None) if label_spec is None else result
    return flatten_spec_structure({"features": features, "labels": labels})


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("case", INVALID_CASES)
def test_parser_rejects_invalid_case(case, is_traced):
    message = EXPECTED_ERRORS[case["id"]]
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=message):
        parse_case(case, is_traced=is_traced)


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("case", VALID_CASES)
def test_parser_matches_recorded_case(case, is_traced):
    actual = parse_case(case, is_traced=is_traced)
    if case["id"] in EXPECTED_OVERRIDES:
        expected = EXPECTED_OVERRIDES[case["id"]](case)
    else:
        assert case["verdict"] != "bug"
        recorded_arrays = load_arrays(case["result"]["npz"])
        expected = {key: recorded_arrays[key] for key in case["result"]["tensors"]}
        for key, tensor in case["result"]["tensors"].items():
            assert actual[key].dtype.name == tensor["dtype"]
    for key, array in expected.items():
        assert actual[key].shape == np.shape(array)
        if actual[key].dtype == tf.string:
            assert actual[key].numpy().tolist() == array.tolist()
        else:
            # The recording used a less accurate DCT. test_parser compares JPEG pixels with Pillow.
            tolerance = 7 if case["id"] == "jpeg" else 0
            np.testing.assert_allclose(tf.cast(actual[key], tf.float64), array, 0, tolerance)


@needs_shared
def test_parser_matches_recorded_truncation_with_varlen_clip():
    [case] = (parameter.values[0] for parameter in INVALID_CASES if parameter.id == "varlen")
    specs = {
        key: ExtendedTensorSpec.from_spec(spec, varlen_clip=True)
        for key, spec in decode_value(case["feature_spec"]).items()
    }
    actual = parse_case(case, specs)
    for key, array in load_arrays(case["result"]["npz"]).items():
        np.testing.assert_array_equal(actual[key], array)
    expected_lengths = [min(len(values), 3) for values in read_stored_values(case, "v")]
    assert actual.features.v_length.numpy().tolist() == expected_lengths
