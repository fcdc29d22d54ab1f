import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from t2r.checking import check_config
from t2r.data import DefaultRandomInputGenerator
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures.models import LinearModel, create_linear_generator, create_sgd_fn


def check_for_tpu(model, num_replicas=2, **options):
    generator = DefaultRandomInputGenerator(16)
    return check_config(model, generator, generator, "tpu", num_replicas, **options)


def get_source_location(function, line_offset):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + line_offset}"


def select_x(features):
    return features.x


class TransformModel(LinearModel):
    """Feeds `transform(features)` to its network, and optionally declares a feature 'extra'."""

    def __init__(self, transform=select_x, extra_spec=None):
        super().__init__()
        self.transform = transform
        self.extra_specs = {} if extra_spec is None else {"extra": extra_spec}

    def get_feature_specification(self, mode):
        return super().get_feature_specification(mode) | self.extra_specs

    def inference_network_fn(self, features, labels, mode):
        return {"y": self.net(self.transform(features))}


def convert_via_string(features):
    return tf.strings.to_number(tf.as_string(tf.cast(features.x, tf.float32)))


def call_numpy(features):
    sines = tf.numpy_function(np.sin, [features.x], features.x.dtype)
    return tf.ensure_shape(sines, features.x.shape)


def convert_via_string_in_loop(features):
    def convert_row(row):
        return tf.strings.to_number(tf.as_string(row))

    return tf.map_fn(convert_row, tf.cast(features.x, tf.float32))


def resize_bicubic(features):
    return tf.image.resize(features.x[:, None, :, None], (1, 3), "bicubic")[:, 0, :, 0]


def apply_boolean_mask(features):
    return features.x * tf.reduce_mean(tf.boolean_mask(features.x, features.x > 0))


def compute_in_float64(features):
    return tf.cast(tf.sin(tf.cast(features.x, tf.float64)), features.x.dtype)


@pytest.mark.parametrize(
    ("transform", "line_offset", "op_type"),
    [
        (convert_via_string, 1, "AsString"),
        (call_numpy, 1, "PyFunc"),
        (convert_via_string_in_loop, 2, "AsString"),
        (apply_boolean_mask, 1, "Where"),
        (resize_bicubic, 1, "ResizeBicubic"),
    ],
)
def test_unsupported_op_is_reported_with_source_line(transform, line_offset, op_type):
    prefix = f"{get_source_location(transform, line_offset)}: the op {op_type} "
    problems = check_for_tpu(TransformModel(transform)).problems
    assert any(problem.startswith(prefix) for problem in problems)


def test_unused_unsupported_op_is_not_reported():
    def discard_conversion(features):
        convert_via_string(features)
        return features.x

    assert check_for_tpu(TransformModel(discard_conversion)).problems == []


def test_value_dependent_shape_is_reported():
    def draw_variable_count(features):
        count = tf.cast(features.x[0, 0] * 9, tf.int32)
        values = tf.random.stateless_uniform([count], [0, 0], dtype=features.x.dtype)
        return features.x * tf.reduce_sum(values)

    (problem,) = check_for_tpu(TransformModel(draw_variable_count)).problems
    assert "XLA cannot compile" in problem


@pytest.mark.parametrize(
    ("extra_spec", "message"),
    [
        (Spec([], tf.string), "features/extra is a string"),
        (Spec([2], is_sequence=True), "features/extra has the dynamic shape (None, 2)"),
    ],
)
def test_invalid_tpu_spec_is_reported(extra_spec, message):
    (problem,) = check_for_tpu(TransformModel(extra_spec=extra_spec)).problems
    assert message in problem


@pytest.mark.parametrize(
    "transform",
    [
        lambda features: features.x + features.extra,
        lambda features: features.x + features.get("extra", 0),
    ],
)
def test_used_optional_feature_is_reported(transform):
    (problem,) = check_for_tpu(TransformModel(transform, Spec([3], is_optional=True))).problems
    assert "features/extra" in problem
    assert "optional" in problem


def test_unused_optional_feature_is_not_reported():
    assert check_for_tpu(TransformModel(extra_spec=Spec([3], is_optional=True))).problems == []


@pytest.fixture(scope="module")
def fsdp_steps():
    network = keras.Sequential([keras.layers.Dense(2048), keras.layers.Dense(1, use_bias=False)])
    model = LinearModel(network, create_optimizer_fn=create_sgd_fn())
    return check_for_tpu(model, num_replicas=4, fsdp=True).steps


def test_report_contains_train_and_eval_steps(fsdp_steps):
    assert fsdp_steps.keys() == {"train", "eval"}


def test_report_estimates_bytes_per_device(fsdp_steps):
    sizes = fsdp_steps["train"]["bytes_per_device"]
    weight_bytes = 4 * (3 * 2048 // 4 + 2048 + 2048)  # Only the first kernel is sharded.
    assert sizes["state"] == pytest.approx(weight_bytes, abs=64)
    assert sizes["batch"] == 16 // 4 * (3 * 2 + 4)
    assert sizes["total"] == sizes["state"] + sizes["batch"] + sizes["temporary"]


def test_report_lists_collectives(fsdp_steps):
    assert fsdp_steps["train"]["collectives"].keys() == {"all-gather", "all-reduce"}


@pytest.mark.parametrize("key", ["custom_calls", "float64_ops"])
def test_report_lists_no_special_ops_for_dense_model(fsdp_steps, key):
    assert fsdp_steps["train"][key] == []


@pytest.mark.exhaustive
def test_float64_op_is_listed_with_source_line():
    report = check_for_tpu(TransformModel(compute_in_float64))
    expected = f"{get_source_location(compute_in_float64, 1)}: Cast"
    assert report.steps["train"]["float64_ops"] == [expected]


@pytest.mark.exhaustive
def test_portable_custom_call_is_listed_and_accepted():
    def compute_qr(features):
        return tf.linalg.qr(tf.cast(features.x[:, :, None], tf.float32))[0][:, :, 0]

    report = check_for_tpu(TransformModel(compute_qr))
    assert report.problems == []
    assert "Qr" in report.steps["train"]["custom_calls"]


@pytest.mark.exhaustive
def test_unknown_custom_call_is_reported():
    def call_custom_kernel(features):
        if tf.executing_eagerly():
            return features.x
        spec = tf.TensorSpec(features.x.shape, features.x.dtype)
        return xla.custom_call_v2("my_kernel", [features.x], [spec])[0]

    problems = check_for_tpu(TransformModel(call_custom_kernel)).problems
    assert any("custom call my_kernel" in problem for problem in problems)


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{"device_type": "gpu"}, {"num_replicas": 2}])
def test_steps_are_lowered_for_jax_executor(options):
    generator = create_linear_generator()
    (problem,) = check_config(TransformModel(call_numpy), generator, **options).problems
    assert "op PyFunc" in problem
    assert "train" in check_config(LinearModel(), generator, **options).steps


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{"device_type": "gpu", "executor": "tensorflow"}, {}])
def test_steps_are_not_lowered_for_tensorflow_executor(options):
    report = check_config(TransformModel(call_numpy), create_linear_generator(), **options)
    assert (report.problems, report.steps) == ([], {})
