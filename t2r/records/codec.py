"""Encodes and decodes tf.Example and SequenceExample records without specs or TensorFlow."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

FeatureKind = Literal["bytes", "float", "int64"]
# The values of one feature or time step. See `encode_features`.
FeatureValues = np.ndarray | bytes | None

NOT_AN_EXAMPLE = "the record is neither a tf.Example nor a SequenceExample."

# TensorFlow's example.proto. A SequenceExample without feature lists has the bytes of an Example.
_DESCRIPTOR_TEMPLATE = """
name: "example.proto" syntax: "proto3"
message_type { name: "SequenceExample"
  field { name: "context" number: 1 type_name: "Features" }
  field { name: "feature_lists" number: 2 type_name: "FeatureLists" } }
message_type { name: "Features"
  field { name: "feature" number: 1 label: LABEL_REPEATED type_name: "FeatureEntry" }
  nested_type { name: "FeatureEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type_name: "Feature" } } }
message_type { name: "FeatureLists"
  field { name: "feature_list" number: 1 label: LABEL_REPEATED type_name: "FeatureListEntry" }
  nested_type { name: "FeatureListEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type_name: "FeatureList" } } }
message_type { name: "FeatureList"
  field { name: "feature" number: 1 label: LABEL_REPEATED type_name: "Feature" } }
message_type { name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes" number: 1 type_name: "BytesList" oneof_index: 0 }
  field { name: "float" number: 2 type_name: "FloatList" oneof_index: 0 }
  field { name: "int64" number: 3 type_name: "Int64List" oneof_index: 0 } }
message_type { name: "BytesList"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "FloatList" field { name: "value" number: 1 %s } }
message_type { name: "Int64List"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
"""

_FIELD_NUMBERS = {"bytes": 1, "float": 2, "int64": 3}
_VARINT_SHIFTS = np.arange(0, 64, 7, dtype=np.uint64)

type _Message = Any  # The message classes are created at run time, so they have no static type.


def _create_example_class(float_declaration: str) -> _Message:
    descriptor_text = _DESCRIPTOR_TEMPLATE % float_declaration
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(descriptor_text, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("SequenceExample"))


_ReadableExample = _create_example_class("label: LABEL_REPEATED type: TYPE_FLOAT")
# Packed floats have the wire format of a byte string, which is assigned without a Python loop.
_WritableExample = _create_example_class("type: TYPE_BYTES")


class StoredFeature:
    """One feature of one record. Its values are converted to Python objects on access.

    Attributes:
        is_sequence: Whether it is a feature list. Any other feature has exactly one step.
        step_count: The number of time steps.
    """

    def __init__(self, step_messages: Sequence[_Message], is_sequence: bool) -> None:
        self._step_messages = step_messages
        self.is_sequence = is_sequence
        self.step_count = len(step_messages)

    @property
    def kind(self) -> FeatureKind | None:
        """The type of the first step that has a value list, or None if no step does."""
        return next(filter(None, (step.WhichOneof("kind") for step in self._step_messages)), None)

    @property
    def steps(self) -> list[Sequence[Any]]:
        """The flat list of bytes, floats or integers of each step."""
        return [
            getattr(step, kind).value if (kind := step.WhichOneof("kind")) else ()
            for step in self._step_messages
        ]

    def convert_to_arrays(self) -> list[np.ndarray]:
        """Returns a flat float32, int64 or object array for each step."""
        dtype = {"float": np.float32, "int64": np.int64}.get(self.kind or "bytes", object)
        return [np.array(list(values), dtype) for values in self.steps]


class DecodedRecord(Mapping[str, StoredFeature]):
    """The features of a record by name, in sorted order. A sequence shadows a context feature.

    Attributes:
        context_names: The names of the features that are not sequences.
        sequence_names: The names of the feature lists.
    """

    def __init__(self, message: _Message) -> None:
        self._context = message.context.feature
        self._sequences = message.feature_lists.feature_list
        self.context_names: Collection[str] = self._context
        self.sequence_names: Collection[str] = self._sequences

    def __getitem__(self, name: str) -> StoredFeature:
        if name in self._sequences:
            return StoredFeature(self._sequences[name].feature, is_sequence=True)
        if name in self._context:
            return StoredFeature([self._context[name]], is_sequence=False)
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted({*self._context, *self._sequences}))

    def __len__(self) -> int:
        return len({*self._context, *self._sequences})

    def get_sequence_lengths(self) -> dict[str, int]:
        """Returns the number of steps of each feature list."""
        return {name: len(self._sequences[name].feature) for name in self._sequences}


def decode_features(record: bytes) -> DecodedRecord | None:
    """Decodes a serialized tf.Example or SequenceExample. Returns None if `record` is neither."""
    try:
        return DecodedRecord(_ReadableExample.FromString(record))
    except DecodeError:
        return None


def encode_features(
    context: Mapping[str, FeatureValues], sequences: Mapping[str, Iterable[FeatureValues]]
) -> bytes:
    """Serializes a tf.Example, or a SequenceExample if `sequences` is not empty.

    An array is flattened. Object arrays and bytes become a bytes list, float16 and float32 a float
    list, and booleans and integers an int64 list. No list can represent float64 or uint64, so their
    raw bytes are stored. None stores a feature that has no list.

    Args:
        context: The values of each feature that is not a sequence, by name.
        sequences: The values of each step of each sequence, by name.
    """
    message = _WritableExample()
    for name, values in context.items():
        _assign_values(message.context.feature[name], values)
    for name, steps in sequences.items():
        add_step = message.feature_lists.feature_list[name].feature.add
        for values in steps:
            _assign_values(add_step(), values)
    return message.SerializeToString(deterministic=True)


def append_sequences(record: bytes, sequences: Mapping[str, np.ndarray]) -> bytes:
    """Adds sequences to a serialized record, without Python work per step.

    Args:
        record: A result of `encode_features`.
        sequences: By name, an array with one non-empty row per step. The rows are stored as
            `encode_features` stores them. Complex numbers are stored as raw bytes. An object
            array must be a vector of bytes.
    """
    if not sequences:
        return record
    message = _WritableExample.FromString(record)
    for name, steps in sequences.items():
        message.feature_lists.feature_list[name].MergeFromString(_serialize_steps(steps))
    return message.SerializeToString(deterministic=True)


def _serialize_steps(steps: np.ndarray) -> bytes:
    """Returns a FeatureList, in which all numeric steps have the same size."""
    dtype = steps.dtype
    if dtype.hasobject:  # Text usually repeats in an episode.
        entries = {
            text: _create_step_header("bytes", len(text)).tobytes() + text for text in set(steps)
        }
        return b"".join(map(entries.__getitem__, steps))
    if dtype.kind == "c" or (dtype.itemsize == 8 and dtype.kind in "fu"):
        kind, values = "bytes", steps
    elif dtype.kind == "f":
        kind, values = "float", steps.astype("<f4", copy=False)
    else:
        kind, values = "int64", _encode_varints(steps)
    rows = np.ascontiguousarray(values).reshape(len(steps), -1).view(np.uint8)
    header = _create_step_header(kind, rows.shape[1])
    table = np.empty((len(rows), len(header) + rows.shape[1]), np.uint8)
    table[:, : len(header)], table[:, len(header) :] = header, rows
    return table.tobytes()


def _encode_varints(values: np.ndarray) -> np.ndarray:
    """Pads each varint to 10 bytes. Serializing the parsed message removes the padding."""
    groups = (values.astype(np.uint64)[..., None] >> _VARINT_SHIFTS).astype(np.uint8)
    groups[..., :-1] |= 0x80
    return groups


@functools.lru_cache(2**10)
def _create_step_header(kind: str, value_bytes: int) -> np.ndarray:
    """Returns the tags and lengths of a step's Feature, of its list, and of the packed values."""
    header = b""
    for field_number in (1, _FIELD_NUMBERS[kind], 1):
        length = np.array(len(header) + value_bytes)
        varint = _encode_varints(length)[:5] & [0xFF, 0xFF, 0xFF, 0xFF, 0x7F]  # A 32-bit length.
        header = bytes([field_number << 3 | 2, *varint]) + header
    return np.frombuffer(header, np.uint8)


def _assign_values(feature: _Message, values: FeatureValues) -> None:
    if values is None:
        return
    if isinstance(values, bytes):
        feature.bytes.value.append(values)
        return
    dtype = values.dtype
    if dtype.hasobject:
        feature.bytes.value.extend(values.ravel().tolist())
    elif dtype.itemsize == 8 and dtype.kind in "fu":
        feature.bytes.value.append(values.tobytes())
    elif dtype.kind == "f":
        feature.float.value = values.astype("<f4", copy=False).tobytes()
    else:
        feature.int64.value.extend(values.astype(np.int64, copy=False).ravel().tolist())
