import keras
import numpy as np
import pytest
import tensorflow as tf

from t2r.layers import FilmResNet

RNG = np.random.default_rng(0)
IMAGES = RNG.random((2, 32, 32, 3), np.float32)
CONDITION = RNG.normal(size=(2, 3)).astype(np.float32)


@pytest.fixture(scope="module")
def network():
    return FilmResNet(width=8, norm="group")


# The parameter counts of He et al.'s networks, without their classifiers.
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("depth", "parameter_count", "output_size"),
    [(18, 11_176_512, 512), (34, 21_284_672, 512), (50, 23_508_032, 2048)],
)
def test_resnet_has_published_size(depth, parameter_count, output_size):
    network = FilmResNet(depth)
    assert network(IMAGES[:1]).shape == (1, output_size)
    assert sum(np.prod(weight.shape) for weight in network.trainable_variables) == parameter_count


def test_film_is_initially_identity(network):
    np.testing.assert_allclose(network(IMAGES, condition=CONDITION), network(IMAGES), atol=1e-6)


def test_film_kernels_have_nonzero_gradients(network):
    with tf.GradientTape() as tape:
        outputs = network(IMAGES, condition=CONDITION)
    gradients = tape.gradient(outputs, [block.film.kernel for block in network.blocks])
    assert all(map(np.any, gradients))


def test_functional_model_passes_condition():
    images, condition = keras.Input(IMAGES.shape[1:]), keras.Input(CONDITION.shape[1:])
    network = FilmResNet(width=2)
    model = keras.Model([images, condition], network(images, condition=condition))
    initial_outputs = model([IMAGES, CONDITION])
    network.blocks[-1].film.kernel.assign(tf.ones_like(network.blocks[-1].film.kernel))
    assert not np.allclose(model([IMAGES, CONDITION]), initial_outputs)
