"""Converts between padded tensors with lengths, and ragged or sparse tensors."""

from collections.abc import Mapping

import tensorflow as tf

from t2r.errors import T2RError
from t2r.graphs.assertions import assert_in_graph
from t2r.schema.auxiliary_keys import LENGTH_KINDS, Auxiliary
from t2r.specs.struct import TensorSpecStruct
from t2r.specs.structure import flatten_spec_structure, flatten_specs
from t2r.specs.tensor_spec import ExtendedTensorSpec
from t2r.specs.transforms import collect_auxiliary_specs


def convert_to_ragged(specs: object, tensors: Mapping[str, tf.Tensor]) -> TensorSpecStruct:
    """Returns the batch with a RaggedTensor or SparseTensor for each spec that declares one."""
    result = TensorSpecStruct(tensors)
    for key, spec in flatten_specs(specs).items():
        if (spec.is_ragged or spec.is_sparse) and key in tensors:
            lengths = [tensors.get(kind.build_key(key)) for kind in _get_length_kinds(spec)]
            ragged = _remove_padding(tf.convert_to_tensor(tensors[key]), lengths)
            result[key] = ragged.to_sparse() if spec.is_sparse else ragged
    return result


def convert_to_padded(specs: object, tensors: object) -> TensorSpecStruct:
    """Returns the batch with a padded tensor and its lengths for each ragged or sparse tensor."""
    result = flatten_spec_structure(tensors)
    specs = flatten_specs(specs)
    for key, spec in specs.items():
        value = result.get(key)
        if not isinstance(value, tf.RaggedTensor | tf.SparseTensor):
            continue
        length_kinds = _get_length_kinds(spec)
        if not length_kinds:
            raise T2RError(f"'{key}' is a {type(value).__name__}, but {spec} has a fixed shape.")
        if value.dtype != spec.dtype or value.shape.rank != spec.example_shape.rank + 1:
            continue  # Validation reports the mismatch.
        if isinstance(value, tf.SparseTensor):
            value = _convert_sparse_to_ragged(value, spec)
        result[key], lengths = _add_padding(key, value, spec)
        for kind, length in zip(length_kinds, lengths, strict=True):
            length_key = kind.build_key(key)
            dtype = collect_auxiliary_specs(specs).get(length_key, length).dtype
            result[length_key] = tf.cast(length, dtype)
    return result


def _get_length_kinds(spec: ExtendedTensorSpec) -> tuple[Auxiliary, ...]:
    """Returns the auxiliary tensor that contains the lengths of each variable axis."""
    return LENGTH_KINDS[: spec.is_sequence + spec.is_varlen]


def _remove_padding(padded: tf.Tensor, lengths: list[tf.Tensor | None]) -> tf.RaggedTensor:
    row_lengths, *inner_lengths = (
        None if length is None else tf.cast(length, tf.int64) for length in lengths
    )
    ragged = tf.RaggedTensor.from_tensor(padded, row_lengths)
    for step_lengths in inner_lengths:
        if step_lengths is not None:
            step_lengths = tf.RaggedTensor.from_tensor(step_lengths, row_lengths).values
        ragged = ragged.with_values(tf.RaggedTensor.from_tensor(ragged.values, step_lengths))
    return ragged


def _convert_sparse_to_ragged(sparse: tf.SparseTensor, spec: ExtendedTensorSpec) -> tf.RaggedTensor:
    """Ends each row at its last entry, and fills earlier gaps with the padding value."""
    lengths = [
        tf.tensor_scatter_nd_max(
            tf.zeros(sparse.dense_shape[:axis], tf.int64),
            sparse.indices[:, :axis],
            sparse.indices[:, axis] + 1,
        )
        for axis, _ in enumerate(_get_length_kinds(spec), 1)
    ]
    return _remove_padding(tf.sparse.to_dense(tf.sparse.reorder(sparse), spec.padding), lengths)


def _add_padding(
    key: str, ragged: tf.RaggedTensor, spec: ExtendedTensorSpec
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    lengths = [ragged.row_lengths()]
    if spec.is_sequence and spec.is_varlen:
        if ragged.ragged_rank == 1:
            ragged = ragged.with_values(tf.RaggedTensor.from_tensor(ragged.values))
        lengths.append(ragged.row_lengths(2).to_tensor())
    shape = [None] * ragged.shape.rank
    if spec.is_varlen and (max_length := spec.shape[0]) is not None:
        if not spec.varlen_clip:
            message = f"{key} has more than the {max_length} values of its spec."
            assert_in_graph(lengths[-1] <= max_length, message)
        lengths[-1] = tf.minimum(lengths[-1], max_length)
        shape[len(lengths)] = max_length
    return ragged.to_tensor(spec.padding, shape=tf.TensorShape(shape)), lengths
