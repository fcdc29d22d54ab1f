import keras
import pytest
import tensorflow as tf

from t2r.reference import PoseRegressionModel
from t2r.training.executors.cpu_tuning import limit_threads_per_op
from tests.fixtures.models import LinearModel


def create_model_with_convolution():
    model = PoseRegressionModel()
    model.extra = keras.layers.Conv2D(64, 3)
    return model


@pytest.mark.parametrize(
    ("create_model", "batch_size", "core_count", "expected"),
    [
        (PoseRegressionModel, 64, 2, [1]),
        (PoseRegressionModel, 8, 2, []),
        (PoseRegressionModel, 64, 32, []),
        (lambda: PoseRegressionModel(width=2048), 64, 2, []),
        (create_model_with_convolution, 64, 2, []),
        (LinearModel, 64, 2, []),
    ],
)
def test_limit_threads_per_op_applies_only_if_splits_use_all_cores(
    monkeypatch, create_model, batch_size, core_count, expected
):
    thread_counts = []
    monkeypatch.setattr("os.cpu_count", lambda: core_count)
    monkeypatch.delenv("TF_NUM_INTRAOP_THREADS", raising=False)
    monkeypatch.setattr(tf.config.threading, "get_intra_op_parallelism_threads", lambda: 0)
    monkeypatch.setattr(
        tf.config.threading, "set_intra_op_parallelism_threads", thread_counts.append
    )
    limit_threads_per_op(create_model(), batch_size)
    assert thread_counts == expected
