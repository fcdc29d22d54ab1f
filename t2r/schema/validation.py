"""Converts user values to NumPy arrays that satisfy a spec."""

from collections.abc import Sequence, Sized

import numpy as np

from t2r.errors import T2RError
from t2r.schema.arrays import convert_to_array
from t2r.schema.spec import ArraySpec


class ArrayValidator:
    """Converts and validates the values of one spec. Create it once and reuse it.

    A step has the shape `spec.shape`. An example is one step, or a sequence of steps if
    `spec.is_sequence`. Every method raises a T2RError for an invalid value.

    Args:
        spec: The spec to validate against.
        description: The prefix of error messages, usually the key.
        allow_integral_floats: Whether floats such as 255.0 convert to an integer or bool dtype.
    """

    def __init__(
        self, spec: ArraySpec, description: str, allow_integral_floats: bool = False
    ) -> None:
        self.spec = spec
        self.description = description
        self._allow_integral_floats = allow_integral_floats

    def convert_dtype(self, value: object) -> np.ndarray:
        """Returns `value` as an array of the spec's dtype, without validating its shape."""
        return convert_to_array(
            value, self.spec.numpy_dtype, self.description, self._allow_integral_floats
        )

    def convert_step(self, value: object) -> np.ndarray:
        """Returns one step with a validated dtype and shape. It is truncated, but not padded."""
        array = self.convert_dtype(value)
        shape = self.spec.step_shape
        if self.spec.is_varlen and array.shape == (0,):  # An empty list has no inner axes.
            array = array.reshape(0, *(size or 1 for size in shape[1:]))
        array = self.truncate_axis(array, 0)
        if not self.is_valid_step_shape(array.shape):
            limit = "" if self.spec.varlen_default_value is None else "at most "
            raise T2RError(
                f"{self.description}: expected {limit}the shape {shape}, found {array.shape}"
            )
        return array

    def is_valid_step_shape(self, shape: tuple[int, ...]) -> bool:
        """Returns whether a step may have `shape`. A variable-length axis may be too short."""
        expected_shape = self.spec.step_shape
        if shape == expected_shape:
            return True
        if len(shape) != len(expected_shape):
            return False
        if self.spec.varlen_default_value is not None and shape:
            shape = (max(shape[0], expected_shape[0] or 0), *shape[1:])
        return all(
            expected in (None, actual)
            for expected, actual in zip(expected_shape, shape, strict=True)
        )

    def truncate_axis(self, array: np.ndarray, axis: int) -> np.ndarray:
        """Truncates `axis`, the first axis of a step, to its declared size if `varlen_clip`."""
        if not (self.spec.varlen_clip and self.spec.shape) or array.ndim <= axis:
            return array
        max_length = self.spec.step_shape[0]
        if max_length is None or array.shape[axis] <= max_length:
            return array
        return array.take(range(max_length), axis)

    def pad_axis(self, array: np.ndarray, axis: int) -> np.ndarray:
        """Pads `axis`, the first axis of a valid step, to its declared size."""
        if self.spec.varlen_default_value is None or array.ndim <= axis:
            return array
        padding_size = (self.spec.step_shape[0] or 0) - array.shape[axis]
        if padding_size <= 0:
            return array
        padding_shape = (*array.shape[:axis], padding_size, *array.shape[axis + 1 :])
        return np.concatenate([array, self.create_padding(padding_shape)], axis)

    def stack_examples(self, examples: Sequence[Sized]) -> tuple[np.ndarray, np.ndarray]:
        """Stacks examples that differ in length, and pads them to the longest.

        Args:
            examples: Arrays or lists, of which at least one is not empty.

        Returns:
            The batch, and the length of each example.
        """
        lengths = np.array([len(example) for example in examples])
        arrays = {index: self.convert_dtype(examples[index]) for index in lengths.nonzero()[0]}
        inner_shapes = sorted({array.shape[1:] for array in arrays.values()})
        if len(inner_shapes) > 1:
            raise T2RError(f"{self.description}: expected steps of one shape, found {inner_shapes}")
        batch = self.create_padding((len(examples), lengths.max(), *inner_shapes[0]))
        for index, array in arrays.items():
            batch[index, : len(array)] = array
        return batch, lengths

    def create_padding(self, shape: tuple[int, ...]) -> np.ndarray:
        """Returns an array that is filled with the spec's padding value."""
        return np.full(shape, self.spec.padding, self.spec.numpy_dtype)


def is_list_of_sequences(value: object) -> bool:
    """Returns whether `value` is a list or tuple whose elements all have a first axis."""
    return isinstance(value, list | tuple) and all(map(has_first_axis, value))


def has_first_axis(value: object) -> bool:
    """Returns whether `value` is a sequence or an array. Strings and 0-d arrays are scalars."""
    is_sized = isinstance(value, Sized) and not isinstance(value, str | bytes)
    return is_sized and getattr(value, "ndim", 1) != 0
