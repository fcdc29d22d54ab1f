"""The spec of one tensor, without TensorFlow."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from t2r.errors import T2RError
from t2r.schema.auxiliary_keys import Auxiliary

IMAGE_FORMATS = ("jpeg", "jpg", "png")
DATA_FORMATS = (*IMAGE_FORMATS, "raw", "tensor")
DIMENSION_FIELDS = ("dimension_names", "units")
DESCRIPTIVE_FIELDS = (*DIMENSION_FIELDS, "frame_rate")  # They affect no computation.

Shape = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """Describes one example's tensor and its encoding in records.

    `t2r.specs.ExtendedTensorSpec` wraps this class and documents the fields. Here `shape` is a
    tuple, or None for an unknown rank, and `dtype` is a TensorFlow dtype name such as 'float32' or
    'string'. The field names and their order are the stored JSON format.
    """

    shape: Shape | None
    dtype: str = "float32"
    name: str | None = None
    is_optional: bool = False
    is_sequence: bool = False
    data_format: str | None = None
    dataset_key: str = ""
    varlen_default_value: float | str | None = None
    varlen_clip: bool = False
    window: tuple[int, ...] | None = None
    is_ragged: bool = False
    is_sparse: bool = False
    dimension_names: tuple[str, ...] | None = None
    units: tuple[str, ...] | None = None
    frame_rate: float | None = None

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        """Inverts `to_dict`, also after a JSON round trip. Unknown fields are ignored."""
        values = {name: fields[name] for name in _FIELD_NAMES if name in fields}
        values["shape"] = None if fields["shape"] is None else tuple(fields["shape"])
        values["dtype"] = fields["dtype"]
        for name in ("window", *DIMENSION_FIELDS):
            values[name] = tuple(fields.get(name) or ()) or None
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields as JSON-serializable values, without unset descriptive fields."""
        fields = {name: getattr(self, name) for name in _FIELD_NAMES}
        return {
            name: value for name, value in fields.items() if value or name not in DESCRIPTIVE_FIELDS
        }

    @property
    def dimension_count(self) -> int | None:
        """The size of the last axis of one step, which is 1 for a scalar."""
        step_shape = (self.shape or ())[1 if self.window else 0 :]
        return step_shape[-1] if step_shape else 1

    @functools.cached_property
    def numpy_dtype(self) -> np.dtype:
        """The dtype of arrays. Strings are bytes in an object array."""
        return np.dtype(object if self.dtype == "string" else self.dtype)

    @functools.cached_property
    def step_shape(self) -> Shape:
        """The same as `shape`, for callers that require a known rank."""
        if self.shape is None:
            raise T2RError(f"The {self.dtype} spec has an unknown rank. Declare its shape.")
        return self.shape

    @functools.cached_property
    def example_shape(self) -> Shape:
        """The shape of one example, including the time axis of a sequence."""
        return (None, *self.step_shape) if self.is_sequence else self.step_shape

    @functools.cached_property
    def is_image(self) -> bool:
        """Whether records store the tensor as JPEG or PNG files."""
        return self.data_format is not None and self.data_format.lower() in IMAGE_FORMATS

    @functools.cached_property
    def is_varlen(self) -> bool:
        """Whether the size of the first axis of `shape` differs between examples."""
        if self.varlen_default_value is not None:
            return True
        shape = self.shape or ()
        element_rank = 3 if self.is_image else 0
        return len(shape) > element_rank and shape[0] is None

    @property
    def is_unbounded(self) -> bool:
        """Whether an example's first axis has no maximum size, so that it differs by batch."""
        return self.is_sequence or (self.is_varlen and self.step_shape[0] is None)

    @property
    def padding(self) -> bytes | np.ndarray:
        """The scalar that pads short examples."""
        value = self.varlen_default_value
        if self.dtype == "string":
            return value.encode() if isinstance(value, str) else b""
        return np.array(0 if self.is_image else value or 0, self.numpy_dtype)

    def get_auxiliary_specs(self) -> "dict[Auxiliary, ArraySpec]":
        """Returns the specs of the auxiliary tensors that readers provide with this tensor."""
        specs = {}
        if self.is_sequence or self.is_varlen:
            specs[Auxiliary.LENGTH] = ArraySpec((), "int64")
        if self.is_sequence and self.is_varlen:
            specs[Auxiliary.STEP_LENGTH] = ArraySpec((), "int64", is_sequence=True)
        if self.is_optional:
            specs[Auxiliary.PRESENT] = ArraySpec((), "bool", is_sequence=self.is_sequence)
        if self.window:
            specs[Auxiliary.IN_EPISODE] = ArraySpec((len(self.window),), "bool")
        return {
            kind: dataclasses.replace(
                spec,
                name=self.name and kind.build_key(self.name),
                is_optional=self.is_optional,
                dataset_key=self.dataset_key,
            )
            for kind, spec in specs.items()
        }

    def validate_fields(self) -> None:
        """Raises a T2RError if a field is invalid or contradicts another field.

        The rules apply to a declared spec. A derived spec with a batch axis need not satisfy them.
        """
        if not isinstance(self.name, str | None):
            raise T2RError(f"A spec's name must be a string, not {self.name!r}.")
        if self.data_format is not None and self.data_format.lower() not in DATA_FORMATS:
            raise T2RError(f"data_format must be one of {DATA_FORMATS}, not {self.data_format!r}.")
        varlen_rank = 4 if self.is_image else 1
        if self.varlen_default_value is not None and len(self.shape or ()) != varlen_rank:
            raise T2RError(
                "varlen_default_value requires the shape (length,), or (length, height, width, "
                f"channels) for images, not {self.shape}."
            )
        if self.varlen_clip and self.varlen_default_value is None:
            raise T2RError("varlen_clip requires a varlen_default_value.")
        for field in DIMENSION_FIELDS:
            if (values := getattr(self, field)) and len(values) != self.dimension_count:
                raise T2RError(
                    f"{field} has {len(values)} entries, but the shape {self.shape} has "
                    f"{self.dimension_count} dimensions per step."
                )
        if self.is_ragged and self.is_sparse:
            raise T2RError("A spec cannot be both ragged and sparse. Unset is_ragged or is_sparse.")
        if (self.is_ragged or self.is_sparse) and not (self.is_sequence or self.is_varlen):
            raise T2RError(
                "A ragged or sparse spec requires is_sequence, a varlen_default_value or None as "
                f"its first size, but its shape is {self.shape}."
            )


_FIELD_NAMES = tuple(field.name for field in dataclasses.fields(ArraySpec))
