"""Finds the records that do not match their specs, and explains each mismatch.

It runs the real parser to decide what is invalid, so that no parsing rule is duplicated here.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import tensorflow as tf
from absl import logging

from t2r.errors import T2RError, find_closest_name, format_suggestion
from t2r.graphs.assertions import GRAPH_ERRORS, assert_in_graph
from t2r.graphs.error_tags import extract_tag, get_error_message
from t2r.preprocessors.encoded_images import EncodedImages, map_images
from t2r.records.byte_formats import read_image_header, read_tensor_spec
from t2r.records.codec import NOT_AN_EXAMPLE, StoredFeature, decode_features
from t2r.records.fields import Field
from t2r.records.parser import parse_fields

SAMPLE_ROW_COUNT = 64  # The number of records to pass to `reject_misspelled_optionals`.

_MAX_LISTED_DESCRIPTIONS = 4
_KINDS_BY_DTYPE = {tf.string: "bytes", tf.float32: "float", tf.int64: "int64"}


class RecordValidator:
    """Validates serialized records against fields.

    Args:
        fields: The fields to read from each record.
        spec_owner: The name of the class that declares the specs, for error messages.
        require_finite: Whether a record that contains a NaN or an infinity is invalid.
    """

    def __init__(self, fields: list[Field], spec_owner: str, require_finite: bool = False) -> None:
        self._fields = fields
        self._spec_owner = spec_owner
        self._check_all_fields = _create_check(fields, require_finite)
        self._get_field_check = functools.cache(
            lambda field: _create_check([field], require_finite)
        )

    def find_problems(self, records: Sequence[bytes], start: int = 0) -> Iterator[tuple[int, str]]:
        """Yields the index, counted from `start`, and the problem of each bad record."""
        error = self._check_all_fields(records) if records else None
        if error is None:
            return
        if len(records) == 1:
            yield start, self._explain_record(records[0]) or get_error_message(error)
            return
        middle = len(records) // 2  # Bisection needs few parser calls if few records are bad.
        yield from self.find_problems(records[:middle], start)
        yield from self.find_problems(records[middle:], start + middle)

    def _explain_record(self, record: bytes) -> str:
        features = decode_features(record)
        if features is None:
            return NOT_AN_EXAMPLE
        return "\n  and ".join(
            self._explain_field(field, features, error)
            for field in self._fields
            if (error := self._get_field_check(field)([record]))
        )

    def _explain_field(
        self, field: Field, features: Mapping[str, StoredFeature], error: Exception
    ) -> str:
        declaration = (
            f"{self._spec_owner} declares {_describe_field(field)} for "
            f"{field.key.replace('/', '.')}."
        )
        feature = features.get(field.name)
        if feature is None:
            hint = format_suggestion(field.name, _list_unused(features, self._fields) or features)
            return f"feature '{field.name}' is missing, but {declaration} {hint}"
        hint = _suggest_fix(field, feature, error)
        description = _describe_feature(feature)
        return f"feature '{field.name}' is {description}, but {declaration} {hint}".strip()


def reject_misspelled_optionals(fields: list[Field], records: Sequence[bytes], path: str) -> None:
    """Logs a warning for each optional or variable-length field that none of `records` contains.

    The parser reads such a feature as empty, so it would not report a misspelled name.

    Raises:
        T2RError: The field is not optional, and the records contain a similar name.
    """
    names = {name for record in records for name in decode_features(record) or ()}
    for field in fields:
        if field.name in names or not (field.spec.is_optional or field.spec.is_varlen):
            continue
        message = (
            f"{path}: none of the first {len(records)} records has the feature '{field.name}'."
        )
        if closest_name := find_closest_name(field.name, _list_unused(names, fields)):
            message += f" Did you mean '{closest_name}'?"
            if not field.spec.is_optional:
                raise T2RError(message)
        logging.warning(message)


def _list_unused(names: Iterable[str], fields: list[Field]) -> list[str]:
    return sorted(set(names) - {field.name for field in fields})


def _create_check(
    fields: list[Field], require_finite: bool
) -> Callable[[Sequence[bytes]], Exception | None]:
    """Returns a function that parses and decodes records, and returns any error."""

    def evaluate_value(value: tf.Tensor | EncodedImages) -> tf.Tensor:
        if not isinstance(value, EncodedImages):
            if require_finite and value.dtype.is_floating:
                assert_in_graph(tf.math.is_finite(value), "A value is not finite.")
            return tf.identity(value)
        # One pixel per image is enough to keep the decoder from being pruned.
        files = tf.reshape(value.contents, [-1])
        pixel_spec = tf.TensorSpec([1, 1, 1], value.dtype)
        return map_images(
            lambda index: value.decode_image(files[index])[:1, :1, :1], tf.shape(files), pixel_spec
        )

    parse_records = tf.function(
        lambda records: list(map(evaluate_value, parse_fields(fields, records).values())),
        autograph=False,
    ).get_concrete_function(tf.TensorSpec([None], tf.string))

    def check_records(records: Sequence[bytes]) -> Exception | None:
        try:
            parse_records(tf.constant(records))
        except GRAPH_ERRORS as error:
            return error
        return None

    return check_records


def _suggest_fix(field: Field, feature: StoredFeature, error: Exception) -> str:
    if feature.is_sequence != field.spec.is_sequence:
        return f"Declare is_sequence={feature.is_sequence}."
    if reason := extract_tag(error):
        return reason
    steps = feature.steps
    if not steps or not all(steps):
        return "Declare it optional if it may be empty."
    if feature.kind == _KINDS_BY_DTYPE[field.stored_dtype]:
        is_single_image = field.spec.is_image and len(steps[0]) == 1
        return "The image is corrupt and cannot be decoded." if is_single_image else ""
    if feature.kind != "bytes":
        return f"Declare {'a float' if feature.kind == 'float' else 'an integer'} dtype."
    if header := read_image_header(steps[0][0]):
        return f"Declare data_format='{header.format}'."
    return "Declare a data_format, or the dtype tf.string."


def _describe_field(field: Field) -> str:
    spec = field.spec
    description = f"{spec.shape} {spec.dtype.name}"
    if field.encoding == "image":
        description += f" {spec.data_format}"
    elif field.encoding != "list":
        description += f" as '{field.encoding}' bytes"
    return f"a sequence of {description}" if spec.is_sequence else description


def _describe_feature(feature: StoredFeature) -> str:
    """Returns a noun phrase such as '3 float values (0 to 1)'."""
    description = _join_alternatives(_describe_values(step, feature.kind) for step in feature.steps)
    if not feature.is_sequence:
        return description
    sequence = f"a sequence of {feature.step_count} steps"
    return f"{sequence}, each {description}" if description else sequence


def _describe_values(values: Sequence, feature_kind: str | None) -> str:
    if not values:
        return "empty"
    if feature_kind == "bytes":
        description = _join_alternatives(map(_describe_bytes, values))
        if len(values) == 1:
            return description
        return f"a list of {len(values)} values, each {description}"
    low, high = min(values), max(values)
    value_range = f"{low:g}" if low == high else f"{low:g} to {high:g}"
    noun = "value" if len(values) == 1 else "values"
    return f"{len(values)} {feature_kind} {noun} ({value_range})"


def _describe_bytes(data: bytes) -> str:
    if header := read_image_header(data):
        return f"a {header}"
    if spec := read_tensor_spec(data):
        return f"a serialized {spec.dtype.name} tensor of shape {spec.shape}"
    return f"a string of {len(data)} bytes"


def _join_alternatives(descriptions: Iterable[str]) -> str:
    return " or ".join(list(dict.fromkeys(descriptions))[:_MAX_LISTED_DESCRIPTIONS])
