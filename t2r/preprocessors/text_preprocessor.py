"""Tokenization of string features."""

from collections.abc import Sequence
from dataclasses import InitVar, dataclass
from typing import override

import gin
import numpy as np
import tensorflow as tf

from t2r.errors import T2RError, format_suggestion
from t2r.graphs.callbacks import track_graph_callback
from t2r.modes import ModeKeys
from t2r.preprocessors.abstract_preprocessor import Batch, Labels, TokenizedFeature
from t2r.preprocessors.deferred import Deferred
from t2r.preprocessors.spec_transformation_preprocessor import SpecTransformationPreprocessor
from t2r.schema.auxiliary_keys import Auxiliary
from t2r.specs import ExtendedTensorSpec, TensorSpecStruct
from t2r.text import PADDING_ID, Tokenizer

gin.register(Tokenizer)


@dataclass(frozen=True)
class TokenizedText(Deferred):
    """A placeholder for a string tensor in an export, whose predictor has already tokenized it."""

    tokens: tf.Tensor

    dtype = tf.string

    @property
    @override
    def shape(self) -> tf.TensorShape:
        return self.tokens.shape[:1]

    @override
    def compute_tensor(self) -> tf.Tensor:
        raise T2RError("To export text, put TextPreprocessor first in preprocessor_cls.")


@gin.configurable
@dataclass(eq=False, repr=False)
class TextPreprocessor(SpecTransformationPreprocessor):
    """Reads strings, and outputs padded token ids.

    The model declares each feature as `ExtendedTensorSpec((length,), tf.int32,
    varlen_default_value=0)`, and gets its mask from `data_mask(features, key)`.

    Args:
        model_feature_specification_fn: Takes a mode and returns the model's feature specs.
        model_label_specification_fn: Takes a mode and returns the model's label specs.
        keys: The keys of the features to tokenize.
        tokenizer: The tokenizer. The default has one token for each UTF-8 byte.

    Raises:
        T2RError: An entry of `keys` is not declared as padded token ids.
    """

    keys: InitVar[Sequence[str]] = gin.REQUIRED
    tokenizer: InitVar[Tokenizer | None] = None

    is_example_wise = True
    runs_python = True
    is_exportable = True  # The predictor tokenizes, outside the exported graph.
    _accepts_deferred = True

    def __post_init__(self, keys: Sequence[str], tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer or Tokenizer()
        specs = self.get_out_feature_specification(ModeKeys.TRAIN)
        candidate_keys = [key for key, spec in specs.items() if _is_token_spec(spec)]
        self._token_specs = {}
        for key in [keys] if isinstance(keys, str) else keys:
            if key not in candidate_keys:
                raise T2RError(
                    f"TextPreprocessor.keys contains '{key}', which the model must declare as "
                    "ExtendedTensorSpec((length,), tf.int32, varlen_default_value=0). "
                    + format_suggestion(key, candidate_keys)
                )
            self._token_specs[key] = specs[key]

    @property
    @override
    def tokenized_features(self) -> dict[str, TokenizedFeature]:
        return {
            key: TokenizedFeature(self._tokenizer, spec) for key, spec in self._token_specs.items()
        }

    @override
    def get_accessed_paths(self) -> set[str]:
        return {f"features/{key}" for key in self._token_specs}

    @override
    def _transform_in_feature_specification(self, specs: TensorSpecStruct) -> TensorSpecStruct:
        for key in self._token_specs.keys() & specs.keys():
            specs.pop(Auxiliary.LENGTH.build_key(key), None)
            self.update_spec(
                specs, key, shape=(), dtype=tf.string, varlen_default_value=None, varlen_clip=False
            )
        return specs

    @override
    def _preprocess_fn(self, features: TensorSpecStruct, labels: Labels, mode: ModeKeys) -> Batch:
        for key, spec in self._token_specs.items():
            if key in features:
                tokens = self._tokenize_texts(features[key], spec)
                features[key] = tf.ensure_shape(tokens, [features[key].shape[0], *spec.shape])
                lengths = tf.reduce_sum(tf.cast(features[key] != PADDING_ID, tf.int32), 1)
                features[Auxiliary.LENGTH.build_key(key)] = tf.cast(lengths, tf.int64)
        return features, labels

    def _tokenize_texts(self, texts: tf.Tensor, spec: ExtendedTensorSpec) -> tf.Tensor:
        if isinstance(texts, TokenizedText):
            return texts.tokens

        def encode_texts(array: np.ndarray) -> np.ndarray:
            with track_graph_callback():
                return self._tokenizer.encode_batch(array, spec.shape[0], spec.varlen_clip)

        return tf.numpy_function(encode_texts, [texts], tf.int32, stateful=False)


def _is_token_spec(spec: ExtendedTensorSpec) -> bool:
    is_padded = spec.varlen_default_value == PADDING_ID and spec.shape.is_fully_defined()
    return is_padded and spec.dtype == tf.int32 and not spec.is_sequence
