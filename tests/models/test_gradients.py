import itertools

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

from t2r import T2RError
from t2r.models import BuiltModel
from t2r.models.gradients import pcgrad
from tests.fixtures.models import LinearModel


def apply_pcgrad(*gradients, seed=0):
    gradients_by_loss = {
        str(index): {key: tf.constant(value, tf.float32) for key, value in gradient.items()}
        for index, gradient in enumerate(gradients)
    }
    result = pcgrad(gradients_by_loss, [seed, 0])
    return {key: value.numpy().tolist() for key, value in result.items()}


def project_vector(vectors, index, order):
    """Removes from `vectors[index]` its conflict with each of the other vectors, in `order`."""
    vector = vectors[index]
    for other_vector in vectors[list(order)]:
        conflict = min(vector @ other_vector, 0)
        vector = vector - conflict / (other_vector @ other_vector) * other_vector
    return vector


def create_model_with_loss(transform_loss):
    model = LinearModel()
    model.model_train_fn = lambda *args: transform_loss(LinearModel.model_train_fn(model, *args))
    return model


@pytest.mark.parametrize(
    ("first_gradient", "second_gradient", "expected"),
    [
        ({"w": [1, 0]}, {"w": [-1, 1]}, {"w": [0.5, 1.5]}),  # (0.5, 0.5) + (0, 1)
        ({"w": [1, 0]}, {"w": [1, 1]}, {"w": [2, 1]}),
        ({"w": [2, 0]}, {"w": [-1, 0]}, {"w": [0, 0]}),
        ({"w": [1, 2]}, {"w": [0, 0]}, {"w": [1, 2]}),
        ({"w": 1}, {}, {"w": 1}),
        # (1, 1, 0) and (-1, 0, 1) become (0.5, 1, 0.5) and (-0.5, 0.5, 1).
        ({"w": 1, "a": 1}, {"w": -1, "b": 1}, {"w": 0, "a": 1.5, "b": 1.5}),
    ],
)
def test_pcgrad_matches_worked_examples(first_gradient, second_gradient, expected):
    assert apply_pcgrad(first_gradient, second_gradient) == expected


@hypothesis.given(st.integers(0, 2**20))
def test_pcgrad_matches_sequential_projection_in_some_order(seed):
    vectors = np.random.default_rng(seed).normal(size=(3, 4))
    projections = [
        [project_vector(vectors, i, order) for order in itertools.permutations({0, 1, 2} - {i})]
        for i in range(3)
    ]
    result = apply_pcgrad(*({"a": vector[:1], "b": vector[1:]} for vector in vectors), seed=seed)
    candidate_sums = np.sum(list(itertools.product(*projections)), 1)
    assert np.abs(candidate_sums - (result["a"] + result["b"])).max(1).min() < 1e-4


def test_pcgrad_order_depends_only_on_seed():
    gradients = {"w": [1, 0]}, {"w": [-1, 1]}, {"w": [-1, -2]}
    assert apply_pcgrad(*gradients, seed=1) == apply_pcgrad(*gradients, seed=1)
    assert len({str(apply_pcgrad(*gradients, seed=seed)) for seed in range(8)}) > 1


@pytest.mark.parametrize(
    ("combine_fn", "message"), [(pcgrad, "requires several losses"), ("pcgrad", "@pcgrad")]
)
def test_build_rejects_invalid_combine_gradients_fn(combine_fn, message):
    with pytest.raises(T2RError, match=message):
        BuiltModel(LinearModel(combine_gradients_fn=combine_fn))


@pytest.mark.parametrize(
    ("transform_loss", "message"),
    [
        (lambda loss: {}, "returned no loss"),
        (lambda loss: {"a": loss, "b": None}, "None for 'loss/b'"),
        (lambda loss: {"a": loss - loss[:, None]}, "each example against every other"),
        (lambda loss: ({"a": loss}, {"loss/a": loss}), "cannot be named"),
    ],
)
def test_build_rejects_invalid_named_losses(transform_loss, message):
    with pytest.raises(T2RError, match=message):
        BuiltModel(create_model_with_loss(transform_loss))


def test_build_rejects_loss_that_broadcasts_over_batch():
    class BroadcastingModel(LinearModel):
        def model_train_fn(self, features, labels, inference_outputs, mode):
            return tf.square(inference_outputs["y"] - labels.y[:, 0])

    with pytest.raises(T2RError, match="each example against every other"):
        BuiltModel(BroadcastingModel())
