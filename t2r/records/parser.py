"""Derives a parser of tf.Example and SequenceExample batches from specs."""

from collections.abc import Callable, Mapping

import tensorflow as tf

from t2r.errors import T2RError, format_suggestion
from t2r.preprocessors.abstract_preprocessor import Batch
from t2r.preprocessors.deferred import materialize_deferred
from t2r.preprocessors.encoded_images import EncodedImages
from t2r.records.fields import Field, ParserFeature
from t2r.specs import TensorSpecStruct, collect_auxiliary_specs, flatten_specs
from t2r.specs.ragged import convert_to_ragged

# A vector of serialized records, or a dict of such vectors by dataset key.
type RecordBatch = tf.Tensor | Mapping[str, tf.Tensor]


class RecordParser:
    """Parses batches of tf.Examples or SequenceExamples. Images stay encoded.

    Attributes:
        fields: The fields to read, by dataset key. Their keys start with 'features/' or 'labels/'.
    """

    def __init__(self, feature_spec: object, label_spec: object = None) -> None:
        self._has_labels = label_spec is not None
        self._auxiliary_dtypes: dict[str, tf.DType] = {}
        self.fields: dict[str, list[Field]] = {}
        for group, specs in {"features": feature_spec, "labels": label_spec}.items():
            auxiliary_specs = collect_auxiliary_specs(specs)
            for key, spec in auxiliary_specs.items():
                self._auxiliary_dtypes[f"{group}/{key}"] = spec.dtype
            for key, spec in flatten_specs(specs).items():
                if key not in auxiliary_specs:
                    field = Field(f"{group}/{key}", spec.from_spec(spec, name=spec.name or key))
                    self.fields.setdefault(spec.dataset_key, []).append(field)
        for fields in self.fields.values():
            _create_parser_features(fields)  # Reports conflicting specs before any data is read.

    def __call__(self, records: RecordBatch) -> Batch:
        """Returns (features, labels). Labels are None without a `label_spec`."""
        tensors: dict[str, tf.Tensor] = {}
        records_by_key: dict[str, tf.Tensor] = self.map_to_dataset_keys(records)
        for dataset_key, fields in self.fields.items():
            tensors |= parse_fields(fields, records_by_key[dataset_key])
        for path in self._auxiliary_dtypes.keys() & tensors.keys():
            tensors[path] = tf.cast(tensors[path], self._auxiliary_dtypes[path])
        batch = TensorSpecStruct(tensors)
        features = TensorSpecStruct(batch.get("features", {}))
        return features, TensorSpecStruct(batch.get("labels", {})) if self._has_labels else None

    def map_to_dataset_keys[Data](self, data: Data | Mapping[str, Data]) -> dict[str, Data]:
        """Returns the data of each dataset key of the specs. A single key needs no dict."""
        if not isinstance(data, Mapping):
            data = dict.fromkeys(self.fields if len(self.fields) == 1 else [""], data)
        for key, fields in self.fields.items():
            if key not in data:
                raise T2RError(
                    f"{fields[0].key} has dataset_key='{key}', so the data must be a dict with "
                    f"that key. {format_suggestion(key, data)}"
                )
        return {key: data[key] for key in self.fields}


def parse_fields(fields: list[Field], records: tf.Tensor) -> dict[str, tf.Tensor | EncodedImages]:
    """Parses a vector of records into the tensors and auxiliary tensors of `fields`, by key."""
    context_features, sequence_features = _create_parser_features(fields)
    if sequence_features:
        context, sequences, step_counts = tf.io.parse_sequence_example(
            records, context_features, sequence_features
        )
    else:
        context = tf.io.parse_example(records, context_features)
        sequences = step_counts = {}
    tensors: dict[str, tf.Tensor | EncodedImages] = {}
    for field in fields:
        feature = (sequences if field.spec.is_sequence else context)[field.name]
        stored_lengths = context.get(field.length_name)
        if isinstance(stored_lengths, tf.RaggedTensor):
            stored_lengths = stored_lengths.to_tensor(-1, shape=[None, 1])
        if stored_lengths is not None:
            stored_lengths = tf.cast(tf.reshape(stored_lengths, [-1]), tf.int64)
        tensors |= field.decode_tensors(feature, step_counts.get(field.name), stored_lengths)
    return tensors


def _create_parser_features(
    fields: list[Field],
) -> tuple[dict[str, ParserFeature], dict[str, ParserFeature]]:
    """Returns the context and the sequence feature configurations for `tf.io`, by name."""
    context_features: dict[str, ParserFeature] = {}
    sequence_features: dict[str, ParserFeature] = {}
    first_fields: dict[tuple[str, bool], Field] = {}
    for field in fields:
        first_field = first_fields.setdefault((field.name, field.spec.is_sequence), field)
        features = sequence_features if field.spec.is_sequence else context_features
        feature = field.create_parser_feature()
        if features.setdefault(field.name, feature) != feature:
            raise T2RError(
                f"{first_field.key} and {field.key} both read the feature '{field.name}', "
                f"but as {first_field.spec} and {field.spec}."
            )
    for field in fields:
        if field.length_name:
            length_feature = tf.io.RaggedFeature(tf.int64, row_splits_dtype=tf.int64)
            context_features.setdefault(field.length_name, length_feature)
    return context_features, sequence_features


def create_parse_tf_example_fn(
    feature_spec: object, label_spec: object = None
) -> Callable[[RecordBatch], TensorSpecStruct | Batch]:
    """Creates a function that parses tf.Examples or SequenceExamples and decodes their images.

    Args:
        feature_spec: A flat or nested structure of specs.
        label_spec: A structure like `feature_spec`, or None.

    Returns:
        A function of a vector of serialized records or, if the specs have several dataset keys, of
        a dict of such vectors. It returns (features, labels), or features without a `label_spec`.

    Raises:
        T2RError: Records cannot store a spec, or two specs read one feature differently.
    """
    parser = RecordParser(feature_spec, label_spec)

    @tf.autograph.experimental.do_not_convert
    def parse_records(records: RecordBatch) -> TensorSpecStruct | Batch:
        features, labels = materialize_deferred(parser(records))
        features = convert_to_ragged(feature_spec, features)
        return features if labels is None else (features, convert_to_ragged(label_spec, labels))

    return parse_records
