"""The TensorFlow spec of one tensor."""

import dataclasses
import operator
from collections.abc import Iterable
from typing import Any, Self, override

import numpy as np
import tensorflow as tf

from t2r.errors import T2RError
from t2r.schema.spec import DIMENSION_FIELDS, ArraySpec

_FIELD_DEFAULTS: dict[str, Any] = {
    field.name: field.default
    for field in dataclasses.fields(ArraySpec)
    if field.name not in ("shape", "dtype")
}


def _delegate_property(name: str) -> Any:
    """Returns a read-only property that reads the attribute `name` of `array_spec`."""
    return property(operator.attrgetter(f"_array_spec.{name}"))


class ExtendedTensorSpec(tf.TensorSpec):
    """An immutable description of one example's tensor and of its encoding in records.

    Each argument is also a read-only attribute. `==` and `hash` compare only the shape and the
    dtype; `t2r.testing.assert_specs_equal` compares all fields.

    Args:
        shape: The shape without the batch axis, and without the time axis of a sequence.
        dtype: The dtype of the parsed tensor.
        name: The feature's name in the records. The default is the spec's key.
        is_optional: Whether an example may lack the tensor.
        is_sequence: Whether a time axis of any length precedes `shape`.
        data_format: 'jpeg' or 'png' for images, 'raw' for little-endian bytes, or 'tensor' for
            the output of `tf.io.serialize_tensor`. The default is a list of numbers or strings.
        dataset_key: Which of several paired datasets contains the feature.
        varlen_default_value: If set, the first axis may be shorter, and is padded with this value.
        varlen_clip: Whether to truncate a first axis that is too long. The default is an error.
        window: For episodes, the step offsets along the first axis of `shape`, relative to the
            current step. (-1, 0) is the last two observations, and range(16) the next 16 actions.
        is_ragged: Whether the parser and preprocessors exchange a tf.RaggedTensor. The model
            receives a padded tensor and its lengths.
        is_sparse: Like `is_ragged`, with a tf.SparseTensor that has an entry per stored value.
        dimension_names: The name of each element of a step's last axis, such as joint names.
        units: The unit of each of those elements. An empty string is an unknown unit.
        frame_rate: For episodes, the number of steps per second.

    Raises:
        T2RError: An argument is invalid or contradicts another argument.
    """

    def __init__(
        self,
        shape: int | Iterable[int | None] | tf.TensorShape | None,
        dtype: tf.DType | np.dtype | type | str = tf.float32,
        name: str | None = None,
        is_optional: bool = False,
        is_sequence: bool = False,
        data_format: str | None = None,
        dataset_key: str | None = "",
        varlen_default_value: float | str | None = None,
        varlen_clip: bool = False,
        window: Iterable[int] | None = None,
        is_ragged: bool = False,
        is_sparse: bool = False,
        dimension_names: Iterable[str] | None = None,
        units: Iterable[str] | None = None,
        frame_rate: float | None = None,
    ) -> None:
        super().__init__([shape] if isinstance(shape, int) else shape, dtype, name)
        self._array_spec = ArraySpec(
            _convert_shape_to_tuple(self.shape),
            self.dtype.name,
            name,
            bool(is_optional),
            bool(is_sequence),
            data_format,
            dataset_key or "",
            varlen_default_value,
            varlen_clip,
            None if window is None else _validate_window(window),
            bool(is_ragged),
            bool(is_sparse),
            tuple(dimension_names or ()) or None,
            tuple(units or ()) or None,
            float(frame_rate) if frame_rate else None,
        )
        self._array_spec.validate_fields()

    is_optional = _delegate_property("is_optional")
    is_sequence = _delegate_property("is_sequence")
    data_format = _delegate_property("data_format")
    dataset_key = _delegate_property("dataset_key")
    varlen_default_value = _delegate_property("varlen_default_value")
    varlen_clip = _delegate_property("varlen_clip")
    window = _delegate_property("window")
    is_ragged = _delegate_property("is_ragged")
    is_sparse = _delegate_property("is_sparse")
    dimension_names = _delegate_property("dimension_names")
    units = _delegate_property("units")
    frame_rate = _delegate_property("frame_rate")
    is_image = _delegate_property("is_image")
    is_varlen = _delegate_property("is_varlen")
    is_unbounded = _delegate_property("is_unbounded")
    padding = _delegate_property("padding")

    @property
    def array_spec(self) -> ArraySpec:
        """The same spec without TensorFlow types."""
        return self._array_spec

    @property
    def example_shape(self) -> tf.TensorShape:
        """The shape of one example, including the time axis of a sequence."""
        return tf.TensorShape([None] if self.is_sequence else []).concatenate(self.shape)

    @classmethod
    def from_array_spec(cls, spec: ArraySpec) -> Self:
        """Inverts `array_spec`."""
        return cls(**spec.to_dict())

    @classmethod
    def from_spec(cls, spec: tf.TensorSpec, batch_size: int | None = None, **changes: Any) -> Self:
        """Returns a modified copy of a spec.

        Args:
            spec: A tf.TensorSpec or an ExtendedTensorSpec.
            batch_size: A positive value prepends an axis of that size, and -1 of unknown size.
            **changes: The constructor arguments to replace. A new size of the last axis discards
                `dimension_names` and `units`.
        """
        fields = {name: getattr(spec, name, default) for name, default in _FIELD_DEFAULTS.items()}
        fields |= {"shape": spec.shape, "dtype": spec.dtype}
        dimensions = {name: values for name in DIMENSION_FIELDS if (values := fields.pop(name))}
        copy = cls(**fields | changes)
        for name, values in dimensions.items():
            if name not in changes and len(values) == copy._array_spec.dimension_count:
                copy._array_spec = dataclasses.replace(copy._array_spec, **{name: values})
        if batch_size:
            # Bypasses the constructor, whose rules on rank apply to a single example.
            batch_axis = tf.TensorShape([batch_size if batch_size > 0 else None])
            copy._shape = batch_axis.concatenate(copy.shape)
            shape = _convert_shape_to_tuple(copy.shape)
            copy._array_spec = dataclasses.replace(copy._array_spec, shape=shape)
        return copy

    @classmethod
    def from_tensor(cls, tensor: tf.Tensor | np.ndarray, name: str | None = None) -> Self:
        """Returns the spec of a tensor or an array, with all of its axes."""
        is_string = isinstance(tensor.dtype, np.dtype) and tensor.dtype.kind in "OSU"
        shape = tensor.shape
        if isinstance(tensor, tf.SparseTensor) and (tensor.shape.rank or 0) > 1:
            shape = (shape[0], None, *shape[2:])  # Axis 1 is only the length of the longest row.
        return cls(shape, tf.string if is_string else tensor.dtype, name)

    def to_dict(self) -> dict[str, Any]:
        """Returns all fields as JSON-serializable constructor arguments."""
        return self._array_spec.to_dict()

    @override
    def __eq__(self, other: object) -> bool:
        if not isinstance(other, tf.TensorSpec):
            return NotImplemented
        return bool(self.shape == other.shape and self.dtype == other.dtype)

    @override
    def __hash__(self) -> int:
        return super().__hash__()

    @override
    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.shape, self.dtype, self.name), vars(self)

    @override
    def __repr__(self) -> str:
        fields = self.to_dict()
        keywords = [
            f"{name}={fields[name]!r}"
            for name, default in _FIELD_DEFAULTS.items()
            if fields.get(name) != default
        ]
        arguments = ", ".join([str(fields["shape"]), f"tf.{self.dtype.name}", *keywords])
        return f"ExtendedTensorSpec({arguments})"


def _convert_shape_to_tuple(shape: tf.TensorShape) -> tuple[int | None, ...] | None:
    return None if shape.rank is None else tuple(shape)


def _validate_window(window: Iterable[int]) -> tuple[int, ...]:
    try:
        offsets = tuple(map(operator.index, window))
    except TypeError:
        offsets = ()
    if not offsets or offsets != tuple(sorted(set(offsets))):
        raise T2RError(
            "window must list strictly increasing integer step offsets, such as (-1, 0) or "
            f"range(8), not {window!r}."
        )
    return offsets
