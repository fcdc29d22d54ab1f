import numpy as np
import tensorflow as tf

from t2r.layers import TextEncoder

TOKENS = np.int32([[3, 4, 1, 0, 0], [4, 3, 1, 0, 0]])


def test_text_encoder_depends_on_token_order():
    assert not np.allclose(*TextEncoder(9)(TOKENS))


def test_text_encoder_ignores_padding_embedding():
    encoder = TextEncoder(9)
    expected = encoder(TOKENS).numpy()
    encoder.embedding.embeddings.value[0].assign(tf.ones(64))
    np.testing.assert_array_equal(encoder(TOKENS), expected)
