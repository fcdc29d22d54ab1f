import numpy as np
import pytest
import tensorflow as tf

from t2r import ModeKeys
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.specs import TensorSpecStruct
from t2r.testing import assert_specs_equal
from tests.fixtures.models import LinearModel
from tests.preprocessors.custom_preprocessors import FromMillimeters


@pytest.fixture
def preprocessor():
    return LinearModel(preprocessor_cls=FromMillimeters).preprocessor


def test_update_spec_changes_only_named_fields(preprocessor):
    in_specs = preprocessor.get_in_feature_specification(ModeKeys.TRAIN)
    assert_specs_equal(in_specs, {"x": Spec([3], tf.int32, "millimeters")})


def test_preprocess_transforms_copy_of_input(preprocessor):
    inputs = TensorSpecStruct(x=np.int32([[500, 1000, 0]]))
    features, labels = preprocessor.preprocess(inputs, None, ModeKeys.PREDICT)
    np.testing.assert_allclose(features.x, [[0.5, 1, 0]], 1e-6)
    assert labels is None
    assert inputs.x.dtype == np.int32
