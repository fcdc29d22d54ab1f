import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf

from t2r import T2RError
from t2r.data import ArrayInputGenerator
from t2r.models import RegressionModel
from t2r.models.core import checkpoints
from t2r.specs import ExtendedTensorSpec
from tests.fixtures.models import LinearModel, create_linear_data, create_sgd_fn, read_metrics
from tests.training.executors.fixtures import TransformModel, train_model


class DrawLoggingModel(LinearModel):
    """Logs two stateful draws. On two devices, the rows 0 and 8 are in different shards."""

    def model_train_fn(self, features, labels, inference_outputs, mode):
        first_draw, second_draw = tf.random.uniform([16]), tf.random.uniform([16])
        draws = {"row_0": first_draw[0], "row_8": first_draw[8], "second_op": second_draw[0]}
        return inference_outputs["y"][:, 0], draws


@pytest.fixture(scope="module")
def draws_by_replica_count(tmp_path_factory):
    draws = {}
    for replica_count in (1, 2):
        model_dir = tmp_path_factory.mktemp("draws")
        train_model(DrawLoggingModel(), model_dir, 3, num_replicas=replica_count, executor="jax")
        rows = read_metrics(model_dir, "train")
        draws[replica_count] = [row[key] for row in rows for key in ("row_0", "row_8", "second_op")]
    return draws


@pytest.mark.exhaustive
def test_stateful_draws_differ_by_step_row_and_op(draws_by_replica_count):
    assert len(set(draws_by_replica_count[1])) == 9


@pytest.mark.exhaustive
def test_stateful_draws_do_not_depend_on_replica_count(draws_by_replica_count):
    assert draws_by_replica_count[1] == draws_by_replica_count[2]


def assert_small(x):
    tf.debugging.assert_less(x, 100.0, "x is too large")
    return x


def check_finite(x):
    return x + 0 * tf.cast(tf.debugging.check_numerics(tf.exp(x), "x is too large") > 0, x.dtype)


def look_up_rows(x):
    return tf.gather(tf.eye(3), tf.cast(x[:, 0] > 0, tf.int32))


@pytest.mark.parametrize(
    ("transform", "is_tf_function"),
    [
        (assert_small, False),
        pytest.param(assert_small, True, marks=pytest.mark.exhaustive),
        pytest.param(check_finite, False, marks=pytest.mark.exhaustive),
    ],
)
def test_failed_assertion_aborts_run_with_source_line(tmp_path, caplog, transform, is_tf_function):
    line = f"{__file__}:{inspect.getsourcelines(transform)[1] + 1}"
    if is_tf_function:
        transform = tf.function(transform, [tf.TensorSpec([None, 3])], autograph=False)
    model = TransformModel(transform, create_optimizer_fn=create_sgd_fn(0.0))
    x, y = create_linear_data(32)
    dataset = ArrayInputGenerator({"x": x}, {"y": y}, 2).create_dataset(model.preprocessor, "train")
    fifth_features, _ = list(dataset.take(5))[-1]
    x[(x == fifth_features.x[1].numpy()).all(1)] = 1000  # This row goes to the second device.
    generator = ArrayInputGenerator({"x": x}, {"y": y}, 2)
    with pytest.raises(T2RError, match=f"assertion failed at step 5: {line}: x is too large"):
        train_model(model, tmp_path, 8, generator, log_every_steps=4)
    assert checkpoints.list_checkpoint_steps(tmp_path / "checkpoints") == []
    assert "cannot check" not in caplog.text


@pytest.mark.exhaustive
@pytest.mark.parametrize("transform", [assert_small, look_up_rows])
def test_unchecked_op_in_concrete_function_is_logged(tmp_path, caplog, transform):
    function = tf.function(transform).get_concrete_function(tf.TensorSpec([None, 3]))
    train_model(TransformModel(function), tmp_path, 1)
    assert "cannot check the assertion" in caplog.text


@pytest.mark.exhaustive
@pytest.mark.parametrize("create_table", [tf.Variable, tf.constant])
def test_out_of_range_lookup_index_raises(tmp_path, create_table):
    class LookupModel(LinearModel):
        def __init__(self):
            super().__init__()
            self.table = create_table(np.ones((2, 3), np.float32))

        def inference_network_fn(self, features, labels, mode):
            indices = tf.where(features.x[:, 0] > 50, 2, 1)
            return {"y": self.net(tf.nn.embedding_lookup(self.table, indices))}

    generator = ArrayInputGenerator({"x": [[0, 0, 0], [99, 0, 0]]}, {"y": [[0], [0]]}, 2)
    with pytest.raises(T2RError, match=f"at step 1: {__file__}:.*out of range"):
        train_model(LookupModel(), tmp_path, 1, generator)


@pytest.mark.exhaustive
def test_out_of_range_embedding_index_raises(tmp_path):
    network = keras.Sequential([keras.layers.Embedding(4, 1), keras.layers.Flatten()])
    specs = {"x": ExtendedTensorSpec([1], tf.int64)}, {"y": ExtendedTensorSpec([1])}
    generator = ArrayInputGenerator({"x": [[3], [4]]}, {"y": [[0], [0]]}, 2)
    with pytest.raises(T2RError, match="at step 1: .*out of range for an embedding"):
        train_model(RegressionModel(network, *specs), tmp_path, 2, generator)
