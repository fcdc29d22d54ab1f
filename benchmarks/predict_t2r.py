"""Latency of one prediction: t2r's `predict`, the SavedModel's signature, and bare LiteRT."""

import os
import subprocess
import sys
import time

import numpy as np

from benchmarks.latency import create_example, report_latency
from benchmarks.subjects import report_metric


def write_export(directory: str, name: str) -> None:
    from benchmarks.tasks import TASKS
    from benchmarks.train_data import create_specs
    from benchmarks.train_keras import create_network
    from t2r.data import DefaultRandomInputGenerator
    from t2r.layers import SpatialSoftmaxTower
    from t2r.models import RegressionModel
    from t2r.training import train_eval_model

    model = RegressionModel(create_network(name, SpatialSoftmaxTower), *create_specs(TASKS[name]))
    train_eval_model(model, DefaultRandomInputGenerator(), max_train_steps=1, model_dir=directory)


def predict_t2r(directory: str, name: str, batch_size: int, quantile: float) -> None:
    from t2r import predictors

    predictor = predictors.load(directory)
    features = {"x": create_example(name, batch_size)}
    report_latency(lambda: predictor.predict(features), quantile)


def predict_saved_model(directory: str, name: str, batch_size: int, quantile: float) -> None:
    import tensorflow as tf

    root = tf.saved_model.load(f"{directory}/export/latest/1")
    x = create_example(name, batch_size)
    signature = root.signatures["serving_default"]
    report_latency(lambda: signature(x=tf.constant(x))["y"].numpy(), quantile)


def predict_litert(directory: str, name: str, batch_size: int, quantile: float) -> None:
    from ai_edge_litert.interpreter import Interpreter

    thread_count = 1 if (name, batch_size) == ("mlp", 1) else os.cpu_count()  # The fastest.
    interpreter = Interpreter(f"{directory}/export/latest/1/model.tflite", num_threads=thread_count)
    x = create_example(name, batch_size)
    input_index = interpreter.get_input_details()[0]["index"]
    output_index = interpreter.get_output_details()[0]["index"]
    interpreter.resize_tensor_input(input_index, x.shape)
    interpreter.allocate_tensors()

    def predict() -> np.ndarray:
        interpreter.set_tensor(input_index, x)
        interpreter.invoke()
        return interpreter.get_tensor(output_index)

    report_latency(predict, quantile)


def measure_cold_start(directory: str, is_t2r: bool, metric: str) -> None:
    """Measures a new process until its first action, or until the end of `import tensorflow`."""
    code = "import tensorflow"
    if is_t2r:
        code = (
            "import numpy; from t2r.policies import RegressionPolicy; "
            f"RegressionPolicy({directory!r}).select_action(numpy.zeros((64, 64, 3), 'uint8'))"
        )
    while True:
        start_time = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-c", f"{code}; import os; os._exit(0)"])
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        report_metric(
            time.perf_counter() - start_time if metric == "seconds" else usage.ru_maxrss / 1024
        )
