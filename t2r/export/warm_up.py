"""Writes the warm-up request that TensorFlow Serving runs before it accepts traffic."""

from pathlib import Path

import tensorflow as tf

from t2r.export.serving_graph import TENSOR_SIGNATURE, ConcreteFunction, Tensors
from t2r.io.protos import create_message_class

_WARM_UP_FILE = "assets.extra/tf_serving_warmup_requests"

# A subset of tensorflow_serving's prediction_log.proto, with a repeated field in place of the map.
_MESSAGES = {
    "PredictionLog": {"predict_log": (6, "PredictLog")},
    "PredictLog": {"request": (1, "PredictRequest")},
    "PredictRequest": {"model_spec": (1, "ModelSpec"), "inputs": (2, "repeated Input")},
    "ModelSpec": {"signature_name": (3, "string")},
    "Input": {"key": (1, "string"), "value": (2, "bytes")},
}


def write_warm_up_request(directory: Path, signature: ConcreteFunction, examples: Tensors) -> None:
    """Writes one all-zero example shaped like `examples`, so the export has no training data."""
    inputs = {name: tf.zeros_like(batch[:1]) for name, batch in examples.items()}
    try:
        signature(**inputs)
    except tf.errors.OpError:
        return  # A failing request would prevent the server from loading the model.
    prediction_log = create_message_class("PredictionLog", _MESSAGES)()
    request = prediction_log.predict_log.request
    request.model_spec.signature_name = TENSOR_SIGNATURE
    for name, tensor in inputs.items():
        request.inputs.add(key=name, value=tf.io.serialize_tensor(tensor).numpy())
    with tf.io.TFRecordWriter(str(directory / _WARM_UP_FILE)) as writer:
        writer.write(prediction_log.SerializeToString())
