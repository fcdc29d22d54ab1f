import numpy as np
import pytest
import tensorflow as tf

from t2r import ModeKeys, T2RError
from t2r.preprocessors import ChainedPreprocessor, SpecTransformationPreprocessor
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures.models import LinearModel, create_noop_preprocessor
from tests.preprocessors.custom_preprocessors import FromMillimeters


class DropFirst(SpecTransformationPreprocessor):
    def _transform_in_feature_specification(self, specs):
        return self.update_spec(specs, "x", shape=(4,))

    def _preprocess_fn(self, features, labels, mode):
        return {"x": features.x[:, 1:]}, labels


@pytest.fixture
def chain():
    return LinearModel(preprocessor_cls=[FromMillimeters, DropFirst]).preprocessor


def test_chain_derives_in_specs_from_model(chain):
    assert chain.get_in_feature_specification(ModeKeys.TRAIN) == {"x": Spec([4], tf.int32)}


def test_chain_applies_steps_in_order(chain):
    features, _ = chain.preprocess({"x": np.int32([[9, 1000, 2000, 3000]])}, None, ModeKeys.TRAIN)
    np.testing.assert_allclose(features.x, [[1, 2, 3]], 1e-6)


def test_chain_rejects_incompatible_steps():
    steps = [create_noop_preprocessor({"x": Spec([3])}), DropFirst(lambda _: {"x": Spec([3])})]
    with pytest.raises(T2RError, match=r"DropFirst requires.*\n.*expected float32 \(4,\)"):
        ChainedPreprocessor(steps)


def test_validate_compatibility_rejects_preprocessor_for_other_model():
    model = LinearModel(preprocessor_cls=lambda *_: create_noop_preprocessor({"x": Spec([5])}))
    with pytest.raises(T2RError, match="do not match the specs that LinearModel requires"):
        _ = model.preprocessor
