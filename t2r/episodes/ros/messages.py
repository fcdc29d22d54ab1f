"""Converts a message, or one of its fields, to the value of a step."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from t2r.episodes.ros.bag import Message
from t2r.episodes.ros.images import convert_compressed_image, convert_raw_image
from t2r.errors import format_suggestion

_IMAGE_CONVERTERS = {
    "sensor_msgs/msg/Image": convert_raw_image,
    "sensor_msgs/msg/CompressedImage": convert_compressed_image,
}
_METADATA_TYPES = ("std_msgs/msg/Header", "std_msgs/msg/MultiArrayLayout")


class StepValue(NamedTuple):
    """A step's value and, for a vector that was flattened from fields, their paths."""

    array: np.ndarray
    names: tuple[str, ...] | None = None


def convert_message(message: Message, field_path: str) -> StepValue:
    """Returns the value at `field_path`, such as 'pose.position' or 'poses.0', or '' for all.

    A message with several numeric fields becomes a float64 vector, in the order of its definition.
    """
    value = message
    for name in filter(None, field_path.split(".")):
        value = _get_child(value, name)
    message_type = getattr(value, "__msgtype__", "")
    if message_type == "sensor_msgs/msg/JointState" and not value.name:
        value = value.position
    if message_type in _IMAGE_CONVERTERS:
        return StepValue(_IMAGE_CONVERTERS[message_type](value))
    if message_type.startswith("std_msgs/") and hasattr(value, "data"):
        value = _reshape_multi_array(value) if hasattr(value, "layout") else value.data
    if isinstance(value, str):
        return StepValue(np.array(value.encode(), object))
    if isinstance(value, np.ndarray | np.number | int | float):
        return StepValue(np.array(value))
    if not (leaves := dict(_flatten_numbers(value, ""))):
        raise ValueError(f"{message_type or field_path} has no numeric field")
    return StepValue(np.array(list(leaves.values()), np.float64), tuple(leaves))


def _list_fields(message: Message) -> list[str]:
    """Returns the names of the fields. Constants have a default value, and are omitted."""
    fields = dataclasses.fields(message) if dataclasses.is_dataclass(message) else ()
    return [
        field.name
        for field in fields
        if field.default is dataclasses.MISSING and not field.name.startswith("__")
    ]


def _get_child(value: Message, name: str) -> Message:
    if isinstance(value, list | np.ndarray) and name.isdecimal():
        if int(name) >= len(value):
            raise ValueError(f"the index {name} is out of range for {len(value)} elements")
        return value[int(name)]
    if name not in (fields := _list_fields(value)):
        raise ValueError(f"the message has no field '{name}'. {format_suggestion(name, fields)}")
    return getattr(value, name)


def _reshape_multi_array(message: Message) -> np.ndarray:
    values = message.data[message.layout.data_offset :]
    shape = [dimension.size for dimension in message.layout.dim]
    # Many publishers leave the layout empty or inconsistent.
    return values.reshape(shape) if shape and np.prod(shape) == len(values) else values


def _flatten_numbers(value: Message, path: str) -> Iterator[tuple[str, float]]:
    prefix = f"{path}." if path else ""
    if isinstance(value, np.number | np.bool_ | int | float):
        yield path, float(value)
    elif isinstance(value, list | np.ndarray):
        for index, element in enumerate(value):
            yield from _flatten_numbers(element, f"{prefix}{index}")
    elif getattr(value, "__msgtype__", "") not in _METADATA_TYPES:
        for name in _list_fields(value):
            if not name.endswith("covariance"):
                yield from _flatten_numbers(getattr(value, name), prefix + name)
