import numpy as np
import pytest
import tensorflow as tf

from t2r import ModeKeys, T2RError
from t2r.preprocessors import NoOpPreprocessor
from t2r.preprocessors.tpu_preprocessor_wrapper import TPUPreprocessorWrapper, add_bfloat16_cast
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.specs import tensorspec_utils
from t2r.testing import assert_specs_equal
from tests.fixtures.models import create_noop_preprocessor
from tests.fixtures.shared_data import decode_value, load_cases

TRAIN = ModeKeys.TRAIN
FEATURE_SPECS = {
    "arm": {"q": Spec([2]), "dq": Spec([2], tf.bfloat16)},
    "count": Spec([], tf.int64),
    "force": Spec([6], is_optional=True),
}
LABEL_SPECS = {"goal": Spec([2])}
FEATURES = {
    "arm/q": np.float32([[1.001, 2]]),
    "arm/dq": np.float32([[3, 4]]),
    "count": np.int64([5]),
    "force": np.zeros((1, 6), np.float32),
}
LABELS = {"goal": np.float32([[1.001, 0]])}


@pytest.fixture
def wrapped_preprocessor():
    return create_noop_preprocessor(FEATURE_SPECS, LABEL_SPECS)


def test_in_specs_are_float32(wrapped_preprocessor):
    specs = wrapped_preprocessor.get_in_feature_specification(TRAIN)
    expected = tensorspec_utils.replace_dtype(specs, from_dtype=tf.bfloat16, to_dtype=tf.float32)
    assert (
        TPUPreprocessorWrapper(wrapped_preprocessor).get_in_feature_specification(TRAIN) == expected
    )


def test_out_specs_are_bfloat16_and_required(wrapped_preprocessor):
    specs = wrapped_preprocessor.get_out_feature_specification(TRAIN)
    del specs["force"]
    expected = tensorspec_utils.replace_dtype(specs, from_dtype=tf.float32, to_dtype=tf.bfloat16)
    assert (
        TPUPreprocessorWrapper(wrapped_preprocessor).get_out_feature_specification(TRAIN)
        == expected
    )


@pytest.mark.parametrize("case", load_cases("tpu_wrapper"))
def test_specs_match_recorded_cases(case):
    model_specs = decode_value(case["model_feature_spec"]), decode_value(case["model_label_spec"])
    wrapper = TPUPreprocessorWrapper(create_noop_preprocessor(*model_specs))
    for name in ("in_feature", "in_label", "out_feature", "out_label"):
        specs = getattr(wrapper, f"get_{name}_specification")(case["mode"])
        assert_specs_equal(specs, decode_value(case[name]["result"]))


def test_preprocess_casts_to_out_specs(wrapped_preprocessor):
    features, labels = TPUPreprocessorWrapper(wrapped_preprocessor).preprocess(
        FEATURES, LABELS, TRAIN
    )
    dtypes = {key: tensor.dtype for key, tensor in features.items()}
    assert dtypes == {"arm/q": tf.bfloat16, "arm/dq": tf.bfloat16, "count": tf.int64}
    assert tf.cast(labels.goal, tf.float32).numpy().tolist() == [[1, 0]]


def test_keep_float32_accepts_keys_and_prefixes(wrapped_preprocessor):
    wrapper = TPUPreprocessorWrapper(wrapped_preprocessor, keep_float32=["goal", "arm"])
    features, labels = wrapper.preprocess(FEATURES, LABELS, TRAIN)
    assert features.arm.q[0, 0] == labels.goal[0, 0] == np.float32(1.001)


def test_keep_float32_rejects_unknown_key(wrapped_preprocessor):
    with pytest.raises(T2RError, match="'gaol'.*Did you mean 'goal'"):
        TPUPreprocessorWrapper(wrapped_preprocessor, keep_float32=["gaol"])


def test_preprocess_rejects_input_of_other_dtype():
    wrapper = TPUPreprocessorWrapper(create_noop_preprocessor(LABEL_SPECS))
    with pytest.raises(T2RError, match="expected float32.*float64"):
        wrapper.preprocess({"goal": np.zeros((1, 2))}, None, TRAIN)


def test_preprocess_rejects_child_output_of_other_dtype():
    class CastToFloat16(NoOpPreprocessor):
        def _preprocess_fn(self, features, labels, mode):
            return {"goal": tf.cast(features.goal, tf.float16)}, labels

    with pytest.raises(T2RError, match="expected float32.*float16"):
        TPUPreprocessorWrapper(CastToFloat16(lambda _: LABEL_SPECS)).preprocess(LABELS, None, TRAIN)


def test_add_bfloat16_cast_defers_label_cast(wrapped_preprocessor):
    wrapper = add_bfloat16_cast(wrapped_preprocessor)
    features, labels = wrapper.preprocess(FEATURES, LABELS, TRAIN)
    assert (features.arm.q.dtype, labels.goal.dtype) == (tf.bfloat16, tf.float32)
    assert wrapper.get_deferred_cast_keys(TRAIN) == ["goal"]


def test_add_bfloat16_cast_returns_existing_wrapper_unchanged(wrapped_preprocessor):
    wrapper = TPUPreprocessorWrapper(wrapped_preprocessor)
    assert add_bfloat16_cast(wrapper) is wrapper
    assert wrapper.get_deferred_cast_keys(TRAIN) == []


def test_serving_preprocessor_drops_optional_features_without_rounding(wrapped_preprocessor):
    preprocessor = TPUPreprocessorWrapper(wrapped_preprocessor).get_serving_preprocessor()
    features, _ = preprocessor.preprocess(FEATURES, None, ModeKeys.PREDICT)
    assert "force" not in features
    assert features.arm.q[0, 0] == np.float32(1.001)
