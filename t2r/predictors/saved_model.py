"""Runs the SavedModel of a t2r export, or of a TensorFlow 1 export from Tensor2Robot."""

import dataclasses
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf import meta_graph_pb2, saved_model_pb2

from t2r.errors import T2RError, wrap_errors
from t2r.graphs.assertions import translate_assertion_errors
from t2r.graphs.callbacks import reraise_callback_errors
from t2r.io.filesystem import join_contained_path
from t2r.io.protos import create_message_class
from t2r.predictors.abstract_predictor import LoadedModel, Outputs
from t2r.schema.manifest import MANIFEST, TF1_ASSETS, Manifest
from t2r.schema.spec import ArraySpec
from t2r.specs import ExtendedTensorSpec

_TF1_MESSAGES = {
    "Assets": {
        "feature_spec": (1, "Specs"),
        "label_spec": (2, "Specs"),
        "global_step": (3, "int64"),
    },
    "Specs": {"key_value": (1, "repeated Entry")},
    "Entry": {"key": (1, "string"), "value": (2, "Spec")},
    "Spec": {
        "shape": (1, "repeated int32"),
        "dtype": (2, "int32"),
        "name": (3, "string"),
        "is_optional": (4, "bool"),
        "is_extracted": (5, "bool"),
        "data_format": (6, "string"),
        "dataset_key": (7, "string"),
        "varlen_default_value": (8, "float"),
    },
}


def load_saved_model(export: Path) -> LoadedModel:
    """Loads the default serving signature of an export.

    Raises:
        T2RError: The export is corrupt, or references an asset outside its directory.
    """
    is_tf1 = (export / TF1_ASSETS).exists() and not (export / MANIFEST).exists()
    manifest = None if is_tf1 else Manifest.read(export)
    _validate_asset_paths(export)
    try:
        root = tf.saved_model.load(str(export))
        signature = root.signatures["serving_default"]
    except Exception as error:
        raise T2RError(f"{export} cannot be loaded: {str(error).splitlines()[0]}") from error
    if manifest is None:
        manifest = _read_tf1_manifest(export / TF1_ASSETS, signature.structured_input_signature[1])
    return wrap_signature(signature, manifest, root)


def wrap_signature(
    signature: tf.types.experimental.ConcreteFunction, manifest: Manifest, root: object
) -> LoadedModel:
    """Returns a model that runs `signature`, and references `root`, which owns its variables."""
    input_names = list(manifest.input_names.values())

    def run_signature(arrays: list[np.ndarray], _root: object = root) -> Outputs:
        with translate_assertion_errors(), reraise_callback_errors():
            outputs = signature(**dict(zip(input_names, map(tf.constant, arrays), strict=True)))
        return {key: np.asarray(outputs[key].numpy()) for key in manifest.outputs or outputs}

    return LoadedModel(manifest, run_signature)


def _validate_asset_paths(export: Path) -> None:
    """Rejects assets outside `export`, because TensorFlow opens any path that the graph names."""
    path = export / "saved_model.pb"
    with wrap_errors(path):
        for graph in saved_model_pb2.SavedModel.FromString(path.read_bytes()).meta_graphs:
            tf1_assets = [
                meta_graph_pb2.AssetFileDef.FromString(entry.value)
                for entry in graph.collection_def["saved_model_assets"].any_list.value
            ]
            for asset in (*graph.asset_file_def, *tf1_assets):
                join_contained_path(export, asset.filename)


def _read_tf1_manifest(path: Path, input_names: Collection[str]) -> Manifest:
    try:
        assets = create_message_class("Assets", _TF1_MESSAGES)()
        text_format.Parse(path.read_bytes(), assets)
        features = _convert_tf1_specs(assets.feature_spec.key_value)
        labels = _convert_tf1_specs(assets.label_spec.key_value)
    except (text_format.ParseError, ValueError, TypeError) as error:
        raise T2RError(f"{path} cannot be read: {error}") from error
    if unknown_names := sorted(set(input_names) - features.keys()):
        raise T2RError(f"{path} has no specs for the signature inputs {unknown_names}.")
    features = {
        key: dataclasses.replace(spec, is_optional=False)
        for key, spec in features.items()
        if key in input_names
    }
    manifest = Manifest(assets.global_step, features, {key: key for key in features}, labels=labels)
    with wrap_errors(path):
        manifest.validate_fields()
    return manifest


def _convert_tf1_specs(entries: Iterable[Any]) -> dict[str, ArraySpec]:
    specs = {}
    for entry in entries:
        fields = {field.name: value for field, value in entry.value.ListFields()}
        fields.pop("is_extracted", None)
        fields["shape"] = [None if size < 0 else size for size in entry.value.shape]
        fields["data_format"] = entry.value.data_format or None
        specs[entry.key] = ExtendedTensorSpec(**fields).array_spec
    return specs
