import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from t2r.data import ArrayInputGenerator, DefaultRecordInputGenerator, create_parse_tf_example_fn
from t2r.errors import T2RError
from t2r.graphs.inspection import get_op_types
from t2r.preprocessors import NoOpPreprocessor
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.specs import validate_and_pack
from t2r.specs.ragged import convert_to_padded, convert_to_ragged
from tests.fixtures.models import (
    create_noop_preprocessor,
    read_features,
    serialize_example,
    write_records,
)

ROWS = [[3, 0, 4], [], [0]]
RECORDS = [serialize_example(ids=row) for row in ROWS]
RAGGED_AND_SPARSE = pytest.mark.parametrize("kind", ["is_ragged", "is_sparse"])
NESTED_ROWS = [[[1, 2], [], [3]], [[4, 5, 6]]]
NESTED_SPECS = {"ids": Spec([None], tf.int64, is_sequence=True, is_ragged=True)}
VARLEN_SPECS = {"ids": Spec([2], tf.int64, varlen_default_value=0)}


def create_preprocessor(transform_ids, specs):
    class IdPreprocessor(NoOpPreprocessor):
        def _preprocess_fn(self, features, labels, mode):
            return {"ids": transform_ids(features.ids)}, labels

    return IdPreprocessor(lambda _: specs)


def parse_nested_rows():
    records = [serialize_example({"ids": steps}) for steps in NESTED_ROWS]
    return create_parse_tf_example_fn(NESTED_SPECS)(records).ids


def read_doubled_rows(**fields):
    specs = {"ids": Spec([4], tf.int64, varlen_default_value=0, is_ragged=True, **fields)}
    preprocessor = create_preprocessor(lambda ids: tf.concat([ids, ids], 1), specs)
    features, _ = next(ArrayInputGenerator({"ids": ROWS}).read_one_pass(preprocessor, "eval"))
    return features


def test_parser_returns_ragged_and_sparse_tensors():
    specs = {
        "ragged": Spec([None], tf.int64, "ids", is_ragged=True),
        "sparse": Spec([5], tf.int32, "ids", varlen_default_value=-1, is_sparse=True),
    }
    features = validate_and_pack(specs, create_parse_tf_example_fn(specs)(RECORDS), True)
    assert features["ragged"].to_list() == ROWS
    assert features["sparse"].indices.numpy().tolist() == [[0, 0], [0, 1], [0, 2], [2, 0]]
    assert features["sparse"].values.numpy().tolist() == [3, 0, 4, 0]


def test_parser_returns_two_ragged_axes_for_sequence_of_lists():
    assert parse_nested_rows().to_list() == NESTED_ROWS


def test_convert_to_padded_returns_step_lengths_for_two_ragged_axes():
    features = convert_to_padded(NESTED_SPECS, {"ids": parse_nested_rows()})
    assert features.ids.shape == (2, 3, 3)
    assert features.ids_step_length.numpy().tolist() == [[2, 0, 1], [3, 0, 0]]


def test_preprocessor_updates_lengths_of_ragged_rows(tmp_path):
    specs = {"ids": Spec([4], tf.int64, varlen_default_value=-1, is_ragged=True)}
    preprocessor = create_preprocessor(lambda ids: tf.ragged.boolean_mask(ids, ids > 0), specs)
    generator = DefaultRecordInputGenerator(write_records(tmp_path / "data", RECORDS))
    ((features, _),) = generator.create_dataset(preprocessor, "eval")
    assert features.ids.numpy().tolist() == [[3, 4, -1, -1], [-1] * 4, [-1] * 4]
    assert features.ids_length.numpy().tolist() == [2, 0, 0]


def test_convert_to_padded_ends_sparse_row_at_last_entry():
    specs = {"ids": Spec([None], tf.int32, is_sparse=True)}
    preprocessor = create_preprocessor(lambda ids: tf.sparse.retain(ids, ids.values > 0), specs)
    features, _ = preprocessor.preprocess({"ids": tf.ragged.constant(ROWS)}, None, "eval")
    assert features.ids.numpy().tolist() == [[3, 0, 4], [0, 0, 0], [0, 0, 0]]
    assert features.ids_length.numpy().tolist() == [3, 0, 0]


@RAGGED_AND_SPARSE
def test_preprocessor_keeps_static_shape_of_unmodified_tensor(kind):
    preprocessor = create_noop_preprocessor({"x": Spec([None, 2], **{kind: True})})
    batch = {"x": tf.TensorSpec([4, 9, 2]), "x_length": tf.TensorSpec([4], tf.int64)}
    preprocess_batch = tf.function(
        lambda inputs: preprocessor.preprocess(inputs, None, "eval", (0, 0))[0], autograph=False
    )
    concrete_function = preprocess_batch.get_concrete_function(batch)
    assert concrete_function.structured_outputs["x"].shape == (4, 9, 2)
    assert "Assert" not in get_op_types(concrete_function)


@RAGGED_AND_SPARSE
@given(st.lists(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3))), min_size=1, max_size=4))
def test_convert_to_padded_inverts_convert_to_ragged(kind, rows):
    specs = {"x": Spec([2], tf.int32, is_sequence=True, **{kind: True})}
    padded_array = np.zeros((len(rows), max(map(len, rows)), 2), np.int32)
    for index, row in enumerate(rows):
        padded_array[index, : len(row)] = np.reshape(row, (-1, 2))
    lengths = np.int64([len(row) for row in rows])
    ragged_batch = convert_to_ragged(specs, {"x": padded_array, "x_length": lengths})
    result = convert_to_padded(specs, {"x": ragged_batch.x})
    np.testing.assert_array_equal(result.x, padded_array)
    np.testing.assert_array_equal(result.x_length, lengths)


@pytest.mark.parametrize("rows", [ROWS, tf.ragged.constant(ROWS, tf.int64)])
def test_array_generator_pads_rows_of_different_lengths(rows):
    features = read_features(ArrayInputGenerator({"ids": rows}), {"ids": Spec([None], tf.int64)})
    assert (features.ids.tolist(), features.ids_length.tolist()) == (
        [[3, 0, 4], [0] * 3, [0] * 3],
        [3, 0, 1],
    )


def test_array_generator_keeps_provided_lengths():
    generator = ArrayInputGenerator({"ids": [[1, 0]], "ids_length": [1]})
    assert read_features(generator, VARLEN_SPECS).ids_length.tolist() == [1]


def test_array_generator_rejects_row_above_max_length():
    with pytest.raises(T2RError, match="features.*ids has more than the 2 values"):
        read_features(ArrayInputGenerator({"ids": ROWS}), VARLEN_SPECS)


def test_convert_to_padded_rejects_row_above_max_length():
    with pytest.raises(T2RError, match="ids has more than the 4 values"):
        read_doubled_rows()


def test_convert_to_padded_truncates_row_with_varlen_clip():
    assert read_doubled_rows(varlen_clip=True).ids_length.numpy().tolist() == [4, 0, 2]


def test_convert_to_padded_rejects_ragged_tensor_for_fixed_shape():
    with pytest.raises(T2RError, match="is a RaggedTensor, but .* has a fixed shape"):
        convert_to_padded({"ids": Spec([3], tf.int32)}, {"ids": tf.ragged.constant(ROWS)})
