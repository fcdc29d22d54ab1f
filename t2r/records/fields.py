"""Maps one spec to its feature in a record, and decodes the parsed feature to tensors."""

import math

import numpy as np
import tensorflow as tf

from t2r.errors import T2RError
from t2r.graphs.assertions import assert_in_graph
from t2r.preprocessors.encoded_images import MAX_IMAGE_PIXELS, EncodedImages
from t2r.schema.auxiliary_keys import Auxiliary
from t2r.specs import ExtendedTensorSpec, data_mask

type ParserFeature = tf.io.RaggedFeature | tf.io.FixedLenFeature | tf.io.FixedLenSequenceFeature

_EMPTY_IMAGE_MESSAGE = "An image has no bytes. Declare it optional if frames may be missing."
_EMPTY_SEQUENCE_MESSAGE = "A sequence that may be empty must be declared optional."
_VALUE_COUNT_MESSAGE = "The number of values does not fit the shape."
_TOO_LONG_MESSAGE = "The feature is too long. Declare a longer shape, or varlen_clip=True."


class Field:
    """The stored form of one spec.

    Args:
        key: The key of the decoded tensor.
        spec: The spec of that tensor.

    Attributes:
        name: The name of the feature in the records.
        encoding: 'image', 'raw' or 'tensor', or 'list' for plain numbers and strings.
        stored_dtype: The type of the feature's list: string, float32 or int64.
        value_shape: The shape of one example or time step, in which an image is one value.

    Raises:
        T2RError: Records cannot store `spec`.
    """

    def __init__(self, key: str, spec: ExtendedTensorSpec) -> None:
        self.key = key
        self.spec = spec
        self.name = spec.name or key
        self.encoding = "image" if spec.is_image else (spec.data_format or "list").lower()
        if problem := self._find_spec_problem():
            raise T2RError(f"'{key}' cannot be stored in records as {spec}: {problem}")
        self.value_shape = (spec.shape[:-3] if spec.is_image else spec.shape).as_list()
        if self.encoding != "list" or spec.dtype == tf.string:
            self.stored_dtype = tf.string
        else:
            self.stored_dtype = tf.float32 if spec.dtype.is_floating else tf.int64
        is_packed = self.encoding in ("raw", "tensor")
        self._has_fixed_length = not (spec.is_optional or spec.is_varlen or is_packed)

    @property
    def length_name(self) -> str | None:
        """The name of the feature that stores the unpadded length, if a record stores padding."""
        has_length = self.spec.is_sequence or self.spec.is_varlen
        return Auxiliary.LENGTH.build_key(self.name) if has_length else None

    @property
    def padding(self) -> bytes | np.ndarray:
        """The value that pads short rows. For images it is the empty file."""
        return b"" if self.spec.is_image else self.spec.padding

    def create_parser_feature(self) -> ParserFeature:
        """Returns the feature configuration for TensorFlow's parser."""
        if not self._has_fixed_length:
            return tf.io.RaggedFeature(self.stored_dtype, row_splits_dtype=tf.int64)
        if self.spec.is_sequence:
            return tf.io.FixedLenSequenceFeature(self.value_shape, self.stored_dtype)
        return tf.io.FixedLenFeature(self.value_shape, self.stored_dtype)

    def decode_tensors(
        self,
        feature: tf.Tensor | tf.RaggedTensor,
        step_counts: tf.Tensor | None,
        stored_lengths: tf.Tensor | None,
    ) -> dict[str, tf.Tensor | EncodedImages]:
        """Returns the tensor and its auxiliary tensors, by key.

        Args:
            feature: The parser's result for `create_parser_feature`, for a batch.
            step_counts: The parser's lengths, for a sequence of fixed-size steps.
            stored_lengths: The values of the feature `length_name`, or -1 where a record has none.
        """
        spec = self.spec
        row_counts: tf.Tensor = None
        if self._has_fixed_length:
            values = self._cast_values(feature)
        elif spec.is_sequence:
            values, row_counts = self._convert_to_dense(feature.values)
            values = feature.with_values(values).to_tensor(self.padding)
            row_counts = feature.with_values(row_counts).to_tensor()
            step_counts = feature.row_lengths()
            if not spec.is_optional:
                assert_in_graph(tf.greater(step_counts, 0), _EMPTY_SEQUENCE_MESSAGE)
        else:
            values, row_counts = self._convert_to_dense(feature)

        auxiliaries = {}
        if stored_lengths is not None:
            lengths = step_counts if spec.is_sequence else row_counts
            lengths = tf.where(stored_lengths < 0, lengths, tf.minimum(stored_lengths, lengths))
            auxiliaries[Auxiliary.LENGTH] = lengths
            row_counts = row_counts if spec.is_sequence else lengths
        if spec.is_sequence and spec.is_varlen:
            auxiliaries[Auxiliary.STEP_LENGTH] = row_counts
        if spec.is_optional:
            auxiliaries[Auxiliary.PRESENT] = row_counts > 0
        if spec.window:
            window_shape = [tf.shape(values)[0], len(spec.window)]
            auxiliaries[Auxiliary.IN_EPISODE] = tf.ones(window_shape, tf.bool)

        leading_shape = [None, None] if spec.is_sequence else [None]
        values = tf.ensure_shape(values, leading_shape + self.value_shape)
        tensors = {self.key: values}
        tensors |= {kind.build_key(self.key): tensor for kind, tensor in auxiliaries.items()}
        if spec.is_image:
            is_empty = tf.strings.length(values) == 0
            mask = data_mask(tensors, self.key)
            assert_in_graph(~is_empty if mask is None else ~(is_empty & mask), _EMPTY_IMAGE_MESSAGE)
            tensors[self.key] = EncodedImages(values, spec)
        return tensors

    def _convert_to_dense(self, value_lists: tf.RaggedTensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Pads and reshapes the value list of each example or step, and returns the row counts."""
        spec = self.spec
        value_lists = self._unpack_values(value_lists)
        max_rows, *row_shape = self.value_shape if spec.is_varlen else [1, *self.value_shape]
        row_size = math.prod(row_shape)
        value_counts = value_lists.row_lengths()
        row_counts = value_counts // row_size
        assert_in_graph(value_counts == row_counts * row_size, _VALUE_COUNT_MESSAGE)
        if not spec.is_varlen:
            is_valid = row_counts <= 1 if spec.is_optional else row_counts == 1
            assert_in_graph(is_valid, _VALUE_COUNT_MESSAGE)
        elif max_rows is None:
            max_rows = tf.maximum(tf.reduce_max(row_counts), 0)
        elif spec.varlen_clip:
            row_counts = tf.minimum(row_counts, max_rows)
        else:
            assert_in_graph(row_counts <= max_rows, _TOO_LONG_MESSAGE)
        list_count = value_lists.nrows()
        flat_shape = tf.stack([list_count, max_rows * row_size])
        values = value_lists.to_tensor(self.padding, shape=flat_shape)
        shape = [list_count, max_rows, *row_shape] if spec.is_varlen else [-1, *row_shape]
        return tf.reshape(values, shape), row_counts

    def _unpack_values(self, value_lists: tf.RaggedTensor) -> tf.RaggedTensor:
        """Returns the value lists in the spec's dtype, decoding 'raw' and 'tensor' bytes."""
        if self.encoding == "list":
            return value_lists.with_values(self._cast_values(value_lists.values))
        if self.encoding == "image" and not self.spec.is_optional:
            return value_lists
        keep_mask = tf.strings.length(value_lists.values) > 0
        if self.encoding == "image":  # A list of only empty files means that the camera was off.
            has_any_file = tf.reduce_any(value_lists.with_values(keep_mask), 1)
            keep_mask = tf.gather(has_any_file, value_lists.value_rowids())
        value_lists = tf.ragged.boolean_mask(value_lists, value_lists.with_values(keep_mask))
        if self.encoding == "image":
            return value_lists
        decode = self._decode_raw if self.encoding == "raw" else self._decode_serialized_tensors
        return value_lists.with_values(decode(value_lists.values)).merge_dims(1, 2)

    def _decode_raw(self, strings: tf.Tensor) -> tf.RaggedTensor:
        dtype = self.spec.dtype
        byte_counts = tf.cast(tf.strings.length(strings), tf.int64)
        assert_in_graph(byte_counts % dtype.size == 0, _VALUE_COUNT_MESSAGE)
        data = tf.io.decode_raw(tf.strings.reduce_join(strings), tf.uint8)
        if dtype == tf.bool:
            values = self._cast_values(tf.cast(data, tf.int64))
        else:
            values = tf.reshape(tf.bitcast(tf.reshape(data, [-1, dtype.size]), dtype), [-1])
        return tf.RaggedTensor.from_row_lengths(values, byte_counts // dtype.size, validate=False)

    def _decode_serialized_tensors(self, strings: tf.Tensor) -> tf.RaggedTensor:
        shape = [None, *self.value_shape[1:]] if self.spec.is_varlen else self.value_shape

        def parse_flat_tensor(string: tf.Tensor) -> tf.Tensor:
            tensor = tf.ensure_shape(tf.io.parse_tensor(string, self.spec.dtype), shape)
            return tf.reshape(tensor, [-1])

        signature = tf.RaggedTensorSpec([None], self.spec.dtype, ragged_rank=0)
        return tf.map_fn(parse_flat_tensor, strings, fn_output_signature=signature)

    def _cast_values(self, values: tf.Tensor) -> tf.Tensor:
        """Casts numbers to the spec's dtype, and asserts that they are in its range."""
        dtype = self.spec.dtype
        if values.dtype in (dtype, tf.string):
            return values
        result = tf.cast(values, dtype)
        message = f"A value is out of range for {dtype.name}."
        if dtype == tf.float16:
            assert_in_graph(tf.math.is_finite(result) == tf.math.is_finite(values), message)
        elif not dtype.is_floating:
            low, high = (0, 1) if dtype == tf.bool else (dtype.min, min(dtype.max, tf.int64.max))
            assert_in_graph((values >= int(low)) & (values <= int(high)), message)
        return result

    def _find_spec_problem(self) -> str | None:
        spec = self.spec
        if spec.shape.rank is None:
            return "its rank must be known."
        if spec.is_image:
            if spec.dtype not in (tf.uint8, tf.uint16):
                return "images are uint8 or uint16. Convert them in a preprocessor."
            if spec.shape.rank < 3 or spec.shape[-1] not in (1, 3, 4):
                return "the shape must end in height, width and 1, 3 or 4 channels."
            if (spec.shape[-3:-1].num_elements() or 0) > MAX_IMAGE_PIXELS:
                return f"the limit is {MAX_IMAGE_PIXELS:,} pixels."
        if None in (spec.shape[:-3] if spec.is_image else spec.shape).as_list()[1:]:
            return "only its first axis may have an unknown size."
        if self.encoding == "list" and spec.dtype.is_complex:
            return "complex numbers need data_format='raw' or 'tensor'."
        if self.encoding == "raw" and spec.dtype == tf.string:
            return "strings need no data_format."
        return None
