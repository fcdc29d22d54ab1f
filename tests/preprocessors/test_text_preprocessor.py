import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from t2r import ModeKeys, T2RError
from t2r.preprocessors import TextPreprocessor, Tokenizer
from t2r.specs import ExtendedTensorSpec, data_mask

TOKEN_SPEC = ExtendedTensorSpec(6, tf.int32, varlen_default_value=0, varlen_clip=True)


@given(st.lists(st.binary(max_size=12), min_size=1, max_size=3))
def test_lengths_and_mask_end_at_the_end_token(texts):
    preprocessor = TextPreprocessor(lambda _: {"task": TOKEN_SPEC}, keys=["task"])
    features, _ = preprocessor.preprocess({"task": tf.constant(texts)}, None, ModeKeys.TRAIN)
    tokens = features.task.numpy()
    np.testing.assert_equal(data_mask(features, "task").numpy(), tokens != 0)
    last_positions = [[row, length - 1] for row, length in enumerate(features.task_length.numpy())]
    assert np.argwhere(tokens == 1).tolist() == last_positions


def test_tokenized_features_contain_tokenizer_and_spec():
    tokenizer = Tokenizer("characters", "ab")
    preprocessor = TextPreprocessor(lambda _: {"task": TOKEN_SPEC}, None, ["task"], tokenizer)
    assert preprocessor.tokenized_features == {"task": (tokenizer, TOKEN_SPEC)}


def test_constructor_rejects_spec_without_padding():
    with pytest.raises(T2RError, match="'task'.*varlen_default_value=0"):
        TextPreprocessor(lambda _: {"task": ExtendedTensorSpec(6, tf.int32)}, keys=["task"])
