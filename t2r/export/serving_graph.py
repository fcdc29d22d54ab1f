"""The graph that predictors run: from raw features to float32 outputs in the data's units."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping

import gin
import numpy as np
import tensorflow as tf

from t2r.errors import T2RError
from t2r.graphs.assertions import translate_assertion_errors
from t2r.graphs.callbacks import reraise_callback_errors
from t2r.models import BuiltModel
from t2r.modes import SAMPLING_SEED, ModeKeys
from t2r.predictors.abstract_predictor import LoadedModel, Outputs
from t2r.preprocessors.text_preprocessor import TokenizedText
from t2r.records.parser import RecordParser
from t2r.schema.manifest import DATASET_DESCRIPTION, Manifest
from t2r.schema.spec import ArraySpec
from t2r.specs import ExtendedTensorSpec, collect_auxiliary_specs, flatten_specs

TENSOR_SIGNATURE = "serving_default"
RECORD_SIGNATURE = "from_records"

type ConcreteFunction = tf.types.experimental.ConcreteFunction
type Tensors = dict[str, tf.Tensor]


class ServingGraph:
    """Traces preprocessing, the network and postprocessing as one function of any batch size.

    Attributes:
        built_model: The model, whose variables the function captures.
        preprocessor: The model's preprocessor, without a bfloat16 cast.
        feature_specs: The preprocessor's feature in-specs, by key.
        input_specs: `feature_specs`, their auxiliary specs, and the sampling seed if there is one.
        tensor_function: Takes one batched tensor for each of `input_specs`, with token ids in
            place of text, and returns the outputs by key.
        manifest: The manifest of an export at step 0.

    Raises:
        T2RError: An output of the model has no batch axis.
    """

    def __init__(self, built_model: BuiltModel) -> None:
        self.built_model = built_model
        self.preprocessor = preprocessor = built_model.preprocessor.get_serving_preprocessor()
        self.feature_specs = flatten_specs(
            preprocessor.get_in_feature_specification(ModeKeys.PREDICT)
        )
        auxiliary_specs = flatten_specs(collect_auxiliary_specs(self.feature_specs))
        seed_spec = ExtendedTensorSpec((), tf.int64, is_optional=True)
        seed_specs = {SAMPLING_SEED: seed_spec} if built_model.model.samples else {}
        self.input_specs = self.feature_specs | auxiliary_specs | seed_specs
        self._text_features = {
            key: feature
            for step in preprocessor.get_steps()
            for key, feature in step.tokenized_features.items()
            if key in self.feature_specs
        }
        self._input_names = _create_input_names(self.input_specs)
        self.tensor_function = self.trace_tensor_function(batch_size=None)

        label_specs = flatten_specs(preprocessor.get_in_label_specification(ModeKeys.TRAIN))
        windows = {key: spec.window for key, spec in label_specs.items()}
        output_specs = {}
        for key, tensor in self.tensor_function.structured_outputs.items():
            if tensor.shape.rank == 0:
                raise T2RError(f"The output '{key}' is a scalar, but must have a batch axis.")
            shape = tensor.shape[1:]
            output_specs[key] = ExtendedTensorSpec(shape, tensor.dtype, window=windows.get(key))
        policy = dict(built_model.model.policy)
        if built_model.dataset_description:
            policy[DATASET_DESCRIPTION] = built_model.dataset_description
        self.manifest = Manifest(
            step=0,
            features=get_array_specs(self.feature_specs | seed_specs),
            input_names=self._input_names,
            companions=get_array_specs(auxiliary_specs),
            labels=get_array_specs(label_specs),
            outputs=get_array_specs(output_specs),
            policy=policy,
            tokenizers={
                key: tokenizer.to_json() | {"length": spec.shape[0], "clip": spec.varlen_clip}
                for key, (tokenizer, spec) in self._text_features.items()
            },
        )

    def trace_tensor_function(
        self, batch_size: int | None, transform_outputs: Callable[[Tensors], Tensors] = dict
    ) -> ConcreteFunction:
        """Traces a variant of `tensor_function`.

        Args:
            batch_size: The static batch size, or None for a dynamic batch size.
            transform_outputs: Is traced last, and returns the function's outputs.
        """

        def serve_tensors(*tensors: tf.Tensor) -> Tensors:
            inputs = dict(zip(self.input_specs, tensors, strict=True))
            return transform_outputs(self._compute_outputs(inputs))

        token_specs = {key: feature.token_spec for key, feature in self._text_features.items()}
        signature = [
            tf.TensorSpec([batch_size, *spec.example_shape], spec.dtype, self._input_names[key])
            for key, spec in (self.input_specs | token_specs).items()
        ]
        return self._trace_in_float32(serve_tensors, signature)

    def trace_record_function(self) -> ConcreteFunction:
        """Traces a function of serialized records: `records`, or `records_<key>` per dataset key.

        Raises:
            T2RError: The features cannot be parsed from records.
        """
        if self._text_features:
            raise T2RError("Text is tokenized outside the graph, so it cannot come from records.")
        parser = RecordParser(self.feature_specs)

        def serve_records(*records: tf.Tensor) -> Tensors:
            features, _ = parser(dict(zip(parser.fields, records, strict=True)))
            return self._compute_outputs(features)

        keys = [f"records_{key}" if len(parser.fields) > 1 else "records" for key in parser.fields]
        names = _create_input_names(keys).values()
        signature = [tf.TensorSpec([None], tf.string, name) for name in names]
        return self._trace_in_float32(serve_records, signature)

    def create_manifest(self, step: int) -> Manifest:
        """Returns `manifest` with `step` and the current operative gin config."""
        return dataclasses.replace(self.manifest, step=step, gin_config=gin.operative_config_str())

    def run_batch(self, arrays: list[np.ndarray]) -> Outputs:
        """Runs `tensor_function` on batched arrays in the order of `input_specs`."""
        with translate_assertion_errors(), reraise_callback_errors():
            outputs = self.tensor_function(*map(tf.constant, arrays))
        return {key: output.numpy() for key, output in outputs.items()}

    def create_loaded_model(self, step: int) -> LoadedModel:
        """Returns a predictor's model, which reads the current variable values on each call."""
        return LoadedModel(self.create_manifest(step), self.run_batch)

    def detach_variables(self) -> None:
        """Makes `tensor_function` use copies of the variables, which training does not update."""
        function = self.tensor_function
        self._variable_copies = {
            id(variable.handle): tf.Variable(variable.read_value(), trainable=False)
            for variable in function.variables
        }
        handles = {key: copy.handle for key, copy in self._variable_copies.items()}
        captures = [handles.get(id(tensor), tensor) for tensor in function.captured_inputs]
        function.set_external_captures(captures)

    def _compute_outputs(self, inputs: Tensors) -> Tensors:
        inputs = inputs | {key: TokenizedText(inputs[key]) for key in self._text_features}
        features, _ = self.preprocessor.preprocess(inputs, None, ModeKeys.PREDICT, seed=(0, 0))
        if SAMPLING_SEED in self.input_specs:
            zeros = tf.zeros(tf.shape(next(iter(features.values())))[:1], tf.int64)
            features[SAMPLING_SEED] = inputs.get(SAMPLING_SEED, zeros)
        return self.preprocessor.postprocess(self.built_model.predict(features)).to_dict()

    def _trace_in_float32(
        self, function: Callable[..., Tensors], signature: list[tf.TensorSpec]
    ) -> ConcreteFunction:
        with self.built_model.use_float32():
            return tf.function(function, signature, autograph=False).get_concrete_function()


def get_array_specs(specs: Mapping[str, ExtendedTensorSpec]) -> dict[str, ArraySpec]:
    """Converts flat specs to the TensorFlow-free specs that a manifest stores."""
    return {key: spec.array_spec for key, spec in specs.items()}


def _create_input_names(keys: Iterable[str]) -> dict[str, str]:
    """Maps each key to a unique lowercase identifier, as a SavedModel signature requires."""
    names: dict[str, str] = {}
    for key in keys:
        name = re.sub(r"^(?![a-z])", "x", re.sub(r"[^a-z0-9]", "_", key.lower()))
        while name in names.values():
            name += "_"
        names[key] = name
    return names
