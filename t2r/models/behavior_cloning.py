"""Learns a policy from demonstrations, and is configured entirely through arguments."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, override

import gin
import keras
import tensorflow as tf

from t2r.episodes import is_image_shape
from t2r.errors import T2RError, require_positive
from t2r.layers import (
    ActionHead,
    RegressionHead,
    ResidualMLP,
    SpatialSoftmaxTower,
    TextEncoder,
    seeded,
)
from t2r.models import cloning_inputs
from t2r.models.abstract_model import AbstractT2RModel, PreprocessorFactories, Tensors
from t2r.modes import SAMPLING_SEED, ModeKeys
from t2r.preprocessors import AbstractPreprocessor, TextPreprocessor
from t2r.preprocessors.action_range import insert_action_range
from t2r.preprocessors.chained_preprocessor import PreprocessorFactory
from t2r.preprocessors.depth_moments import (
    MOMENT_COUNT,
    DepthMoments,
    NormalizeDepthMoments,
    get_moments_key,
    has_depth_channel,
)
from t2r.preprocessors.image_steps import ImageStep
from t2r.preprocessors.relative_state import ORIGIN_KEY, StateLayout
from t2r.specs import ExtendedTensorSpec, TensorSpecStruct, data_mask, mean_over_data
from t2r.text import Tokenizer

# The configurable versions, so that gin bindings also apply to the default arguments.
_DEFAULT_ENCODER = gin.get_configurable(ResidualMLP)
_DEFAULT_IMAGE_ENCODER = gin.get_configurable(SpatialSoftmaxTower)


@gin.configurable
class BehaviorCloningModel(AbstractT2RModel):
    """Encodes a history of observations, and predicts a chunk of actions.

    Its preprocessor normalizes vectors and actions with the statistics of the training data.

    Args:
        data: The source of the shapes and dtypes: the path of a dataset, an EpisodeReader, a dict
            with the spec of one step of each key, or an input generator with `get_step_spec`.
        observation_keys: The keys of the vector and image observations.
        action_key: The key of the action to predict.
        language_key: The key of an instruction, which is text or a precomputed embedding.
        history: The number of observations per prediction, or a dict of such numbers by key.
        horizon: The number of actions per chunk.
        execute_steps: The number of environment steps after which a policy predicts a new chunk.
            The default is the entire chunk.
        stride: The number of steps between consecutive observations, and consecutive actions.
        relative_to: The observed position of the robot. With 'state[:2]', action dimensions 0 and
            1 are learned as deltas from `state[0]` and `state[1]`.
        heading: An observed angle in radians, such as 'state[4]', that rotates the planar axes of
            those deltas.
        positions: Observed values or fixed coordinates that are added to the inputs as deltas.
        angles: Observed values that are encoded as their cosine and sine.
        head_cls: Creates the ActionHead from the shape of a chunk.
        sample: Whether the action is a sample from the head's distribution, or else its mode.
        encoder_cls: Creates the layer between the concatenated observations and the head, or None.
        image_encoder_cls: Creates the encoder of each image key. If its `call` has a parameter
            `condition`, it receives the embedding of the instruction.
        image_steps: The crops, resizes and augmentations of an ImagePreprocessor.
        tokenizer: The tokenizer for a text instruction. The default uses bytes as tokens.
        max_tokens: The maximum length of a text instruction, including its end token.
        preprocessor_cls: Preprocessors that run before the model's own steps.
        **kwargs: The other arguments of AbstractT2RModel.
    """

    def __init__(
        self,
        data: cloning_inputs.DataSource = gin.REQUIRED,
        observation_keys: Sequence[str] = gin.REQUIRED,
        action_key: str = "action",
        language_key: str | None = None,
        history: int | Mapping[str, int] = 1,
        horizon: int = 1,
        execute_steps: int | None = None,
        stride: int = 1,
        relative_to: str | None = None,
        heading: str | None = None,
        positions: Sequence[str | Sequence[float]] = (),
        angles: Sequence[str] = (),
        head_cls: Callable[[list[int]], ActionHead] = RegressionHead,
        sample: bool = True,
        encoder_cls: Callable[[], keras.Layer] | None = _DEFAULT_ENCODER,
        image_encoder_cls: Callable[[], keras.Layer] = _DEFAULT_IMAGE_ENCODER,
        image_steps: Sequence[ImageStep] = (),
        tokenizer: Tokenizer | None = None,
        max_tokens: int = 128,
        preprocessor_cls: PreprocessorFactories = (),
        **kwargs: Any,
    ) -> None:
        keys = [observation_keys] if isinstance(observation_keys, str) else list(observation_keys)
        _validate_keys(keys, action_key)
        require_positive(horizon=horizon, stride=stride, execute_steps=execute_steps)
        windows = cloning_inputs.create_history_windows(history, keys, stride)
        chunk_steps = horizon * stride if horizon > 1 else 1
        if execute_steps and execute_steps > chunk_steps:
            raise T2RError(
                f"execute_steps is {execute_steps}, but a chunk has {chunk_steps} steps."
            )
        if isinstance(encoder_cls, keras.Layer) or isinstance(image_encoder_cls, keras.Layer):
            raise T2RError(
                "encoder_cls and image_encoder_cls must be classes, got an instance. In gin, omit "
                "the parentheses."
            )

        language_keys = [language_key] if language_key else []
        step_specs = cloning_inputs.read_step_specs(data, [*keys, action_key, *language_keys])
        self._action_key = action_key
        self._language_key = language_key
        self._image_keys = [key for key in keys if is_image_shape(step_specs[key])]
        self._vector_keys = [key for key in keys if key not in self._image_keys]
        sizes = {key: cloning_inputs.get_vector_size(step_specs, key) for key in self._vector_keys}
        layout = StateLayout(sizes, relative_to, heading, positions, angles)
        action_size = cloning_inputs.get_vector_size(step_specs, action_key)
        if layout.origin and len(layout.origin[1]) > action_size:
            raise T2RError(
                f"relative_to='{relative_to}' has more values than an action ({action_size})."
            )

        self._feature_specs = TensorSpecStruct()
        for key in keys:
            if key in self._image_keys:
                shape = cloning_inputs.get_image_shape(step_specs, key, image_steps)
            else:
                shape = [sizes[key] + layout.added_sizes[key]]
            self._feature_specs[key] = cloning_inputs.create_window_spec(
                step_specs[key], shape, windows[key]
            )
        action_spec = cloning_inputs.create_window_spec(
            step_specs[action_key], [action_size], range(0, horizon * stride, stride)
        )
        self._label_specs = TensorSpecStruct({action_key: action_spec})

        self.head = head_cls(action_spec.shape.as_list())
        self.encoder = encoder_cls and encoder_cls()
        self.image_encoders = {key: image_encoder_cls() for key in self._image_keys}
        self.text_encoder: TextEncoder | None = None
        self.samples = sample and self.head.is_random
        self.policy = {"action_key": action_key, "execute_steps": execute_steps or chunk_steps}

        steps = self._add_language_feature(step_specs, tokenizer, max_tokens)
        steps += preprocessor_cls if isinstance(preprocessor_cls, Sequence) else [preprocessor_cls]
        if layout.origin:
            self._feature_specs[ORIGIN_KEY] = ExtendedTensorSpec(layout.frame_size)
        steps += cloning_inputs.create_vector_steps(
            step_specs, self._vector_keys, action_key, layout, self.head.normalization
        )
        steps += cloning_inputs.create_image_steps(step_specs, self._image_keys, image_steps)
        steps += self._add_depth_features(step_specs)
        super().__init__(preprocessor_cls=steps, **kwargs)

    @functools.cached_property
    def preprocessor(self) -> AbstractPreprocessor:
        """The user's steps, followed by the model's steps, which also record the action range."""
        chain = super().preprocessor
        chain.propagate_offsets()
        return insert_action_range(chain, self._action_key)

    @property
    def policy(self) -> Mapping[str, object]:
        """The settings for policies. They include `action_range` once statistics are fitted."""
        return {**self.preprocessor.policy_settings, **self._policy}

    @policy.setter
    def policy(self, policy: Mapping[str, object]) -> None:
        self._policy = policy

    @override
    def get_feature_specification(self, mode: ModeKeys) -> TensorSpecStruct:
        return self._feature_specs.copy()

    @override
    def get_label_specification(self, mode: ModeKeys) -> TensorSpecStruct:
        return self._label_specs.copy()

    @override
    def inference_network_fn(
        self, features: Tensors, labels: Tensors | None, mode: ModeKeys
    ) -> Tensors:
        embedding = self._encode_observations(features)
        if mode == ModeKeys.TRAIN:
            return {"embedding": embedding}
        if not self.samples:
            action = self.head.mode(embedding)
        elif SAMPLING_SEED in features:
            action = self.head.sample(embedding, features[SAMPLING_SEED])
        else:
            seed_source = embedding if labels is None else labels[self._action_key]
            action = self.head.sample(embedding, seeded.derive_example_seeds(seed_source) + 1)
        outputs = {self._action_key: action}
        if ORIGIN_KEY in features:
            outputs[ORIGIN_KEY] = features[ORIGIN_KEY]
        return outputs if mode == ModeKeys.PREDICT else outputs | {"embedding": embedding}

    @override
    def model_train_fn(
        self, features: Tensors, labels: Tensors, inference_outputs: Tensors, mode: ModeKeys
    ) -> tf.Tensor:
        embedding = inference_outputs["embedding"]
        mask = data_mask(labels, self._action_key)
        return self.head.loss(embedding, labels[self._action_key], mask, mode == ModeKeys.TRAIN)

    @override
    def model_eval_fn(
        self, features: Tensors, labels: Tensors, inference_outputs: Tensors, mode: ModeKeys
    ) -> Tensors:
        errors = tf.square(inference_outputs[self._action_key] - labels[self._action_key])
        return {"action_mse": mean_over_data(errors, data_mask(labels, self._action_key))}

    def _encode_observations(self, features: Tensors) -> tf.Tensor:
        inputs = [features[key] for key in self._vector_keys]
        instruction = None
        if self._language_key:
            instruction = features[self._language_key]
            if self.text_encoder:
                instruction = self.text_encoder(instruction)
            inputs.append(instruction)
        inputs += [self._encode_images(features, key, instruction) for key in self.image_encoders]
        rows = [tf.reshape(tf.cast(x, tf.float32), [-1, math.prod(x.shape[1:])]) for x in inputs]
        embedding = tf.concat(rows, 1)
        return self.encoder(embedding) if self.encoder else embedding

    def _encode_images(
        self, features: Tensors, key: str, instruction: tf.Tensor | None
    ) -> tf.Tensor:
        """Encodes each frame of the history of `key`, and returns one row per example."""
        encoder = self.image_encoders[key]
        images = features[key]
        frame_count = math.prod(images.shape[1:-3])
        kwargs = {}
        if instruction is not None and "condition" in inspect.signature(encoder.call).parameters:
            conditions = tf.tile(instruction, [1, frame_count])
            kwargs["condition"] = tf.reshape(conditions, [-1, instruction.shape[1]])
        encoding = encoder(tf.reshape(images, [-1, *images.shape[-3:]]), **kwargs)
        if (moments := features.get(get_moments_key(key))) is not None:
            # A sum, unlike a concatenation, leaves the shapes of all variables unchanged.
            moments = tf.cast(tf.reshape(moments, [-1, MOMENT_COUNT]), encoding.dtype)
            encoding += tf.pad(moments, [[0, 0], [0, encoding.shape[1] - MOMENT_COUNT]])
        return tf.reshape(encoding, [-1, frame_count * math.prod(encoding.shape[1:])])

    def _add_language_feature(
        self, step_specs: cloning_inputs.StepSpecs, tokenizer: Tokenizer | None, max_tokens: int
    ) -> list[PreprocessorFactory]:
        """Adds the spec and the encoder of the instruction, and returns its preprocessor steps."""
        if not (key := self._language_key):
            return []
        if step_specs[key].dtype != tf.string:
            self._feature_specs[key] = ExtendedTensorSpec(step_specs[key].shape.num_elements())
            return []
        tokenizer = tokenizer or Tokenizer()
        self.text_encoder = TextEncoder(tokenizer.size)
        self._feature_specs[key] = ExtendedTensorSpec(max_tokens, tf.int32, varlen_default_value=0)
        return [functools.partial(TextPreprocessor, keys=[key], tokenizer=tokenizer)]

    def _add_depth_features(
        self, step_specs: cloning_inputs.StepSpecs
    ) -> list[PreprocessorFactory]:
        """Adds specs for the depth scale, which a tower discards, and returns their steps."""
        keys = [
            key
            for key, encoder in self.image_encoders.items()
            if isinstance(encoder, SpatialSoftmaxTower) and has_depth_channel(step_specs[key])
        ]
        if not keys:
            return []
        for key in keys:
            shape = [*self._feature_specs[key].shape[:-3], MOMENT_COUNT]
            self._feature_specs[get_moments_key(key)] = ExtendedTensorSpec(shape)
        return [
            functools.partial(DepthMoments, keys=keys),
            functools.partial(NormalizeDepthMoments, keys=list(map(get_moments_key, keys))),
        ]


def _validate_keys(observation_keys: list[str], action_key: str) -> None:
    if not all(isinstance(key, str) for key in (*observation_keys, action_key)):
        raise T2RError(
            "action_key and each of observation_keys must be a string. To concatenate columns, "
            "bind EpisodeInputGenerator.rename = {'action': ['vx', 'vy']}."
        )
    if not observation_keys or action_key in observation_keys:
        raise T2RError(
            f"observation_keys must contain at least one key, and not the action '{action_key}', "
            f"got {observation_keys}."
        )
    if len(set(observation_keys)) < len(observation_keys):
        raise T2RError(f"observation_keys must be unique, got {observation_keys}.")
