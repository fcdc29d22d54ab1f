"""Traces or loads a preprocessor without its model, behind the interface of a predictor's model."""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path

import tensorflow as tf

from t2r.errors import T2RError
from t2r.export.serving_graph import ConcreteFunction, ServingGraph, Tensors, get_array_specs
from t2r.modes import ModeKeys
from t2r.predictors.abstract_predictor import LoadedModel
from t2r.predictors.saved_model import wrap_signature
from t2r.preprocessors import AbstractPreprocessor
from t2r.preprocessors.text_preprocessor import TokenizedText
from t2r.schema.manifest import Manifest
from t2r.schema.spec import ArraySpec
from t2r.specs import ExtendedTensorSpec, TensorSpecStruct, collect_auxiliary_specs

PREPROCESS_SIGNATURE = "preprocess"


def trace_preprocess_signature(graph: ServingGraph) -> ConcreteFunction:
    """Returns a function with the inputs of `graph.tensor_function` that only preprocesses."""
    signature, _ = graph.tensor_function.structured_input_signature
    inputs = dict(zip(graph.input_specs, signature, strict=True))
    return _trace_function(graph.preprocessor, ModeKeys.PREDICT, inputs, graph.manifest.tokenizers)


def load_preprocessing(export_directory: Path) -> LoadedModel:
    """Loads the preprocessor of an export.

    Raises:
        T2RError: The export has no `preprocess` signature.
    """
    manifest = Manifest.read(export_directory)
    root = tf.saved_model.load(str(export_directory))
    if PREPROCESS_SIGNATURE not in root.signatures:
        raise T2RError(
            f"{export_directory} has no '{PREPROCESS_SIGNATURE}' signature. Export the checkpoint "
            "again, or pass the run's config with --gin_configs and --model_dir."
        )
    return _wrap_function(root.signatures[PREPROCESS_SIGNATURE], manifest, manifest.features, root)


def trace_preprocessing(preprocessor: AbstractPreprocessor, with_labels: bool) -> LoadedModel:
    """Traces a preprocessor.

    Args:
        preprocessor: A preprocessor whose statistics are fitted.
        with_labels: If true, it runs in the mode EVAL, and its inputs and outputs contain features
            and labels in one flat dict. Otherwise it runs in the mode PREDICT.
    """
    mode = ModeKeys.EVAL if with_labels else ModeKeys.PREDICT
    in_specs, out_specs = (
        _merge_features_and_labels(specs.get("features"), specs.get("labels"))
        for specs in (preprocessor.get_in_specs(mode), preprocessor.get_out_specs(mode))
    )
    auxiliary_specs = collect_auxiliary_specs(in_specs)
    inputs = {
        key: tf.TensorSpec([None, *spec.example_shape], spec.dtype, f"x{index}")
        for index, (key, spec) in enumerate((in_specs | auxiliary_specs).items())
    }
    names = {key: spec.name for key, spec in inputs.items()}
    manifest = Manifest(0, get_array_specs(in_specs), names, get_array_specs(auxiliary_specs))
    function = _trace_function(preprocessor, mode, inputs)
    return _wrap_function(function, manifest, get_array_specs(out_specs))


def _trace_function(
    preprocessor: AbstractPreprocessor,
    mode: ModeKeys,
    input_specs: Mapping[str, tf.TensorSpec],
    tokenized_keys: Collection[str] = (),
) -> ConcreteFunction:
    def preprocess_tensors(*tensors: tf.Tensor) -> Tensors:
        inputs = dict(zip(input_specs, tensors, strict=True))
        inputs |= {key: TokenizedText(inputs[key]) for key in tokenized_keys}
        # The feature specs and the label specs each select their own keys from `inputs`.
        labels = None if mode == ModeKeys.PREDICT else inputs
        return _merge_features_and_labels(*preprocessor.preprocess(inputs, labels, mode, (0, 0)))

    function = tf.function(preprocess_tensors, list(input_specs.values()), autograph=False)
    return function.get_concrete_function()


def _wrap_function(
    function: ConcreteFunction,
    manifest: Manifest,
    declared_specs: Mapping[str, ArraySpec],
    root: object = None,
) -> LoadedModel:
    """Wraps `function`, and keeps alive the SavedModel `root` that owns its variables.

    An output is a sequence if `declared_specs` declares it as one and its time axis is dynamic.
    """
    sequence_keys = {key for key, spec in declared_specs.items() if spec.is_sequence}
    output_specs = {}
    for key, tensor in sorted(function.structured_outputs.items()):
        is_sequence = key in sequence_keys and list(tensor.shape[1:2]) == [None]
        shape = tensor.shape[2 if is_sequence else 1 :]
        output_specs[key] = ExtendedTensorSpec(shape, tensor.dtype, is_sequence=is_sequence)
    manifest = dataclasses.replace(manifest, outputs=get_array_specs(output_specs))
    return wrap_signature(function, manifest, root)


def _merge_features_and_labels(
    features: TensorSpecStruct | None, labels: TensorSpecStruct | None
) -> dict[str, tf.Tensor | ExtendedTensorSpec]:
    flat_features, flat_labels = (group.to_dict() if group else {} for group in (features, labels))
    if keys := flat_features.keys() & flat_labels.keys():
        raise T2RError(f"'{min(keys)}' is both a feature and a label, but row keys must be unique.")
    return flat_features | flat_labels
