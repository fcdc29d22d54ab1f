from t2r import ModeKeys
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.specs import TensorSpecStruct
from t2r.testing import assert_specs_equal
from tests.fixtures.models import LinearModel, create_noop_preprocessor
from tests.preprocessors.custom_preprocessors import AddNoise

TRAIN = ModeKeys.TRAIN


def test_noop_specs_are_flat_copies():
    model_specs = TensorSpecStruct(arm={"q": Spec([7], name="q")})
    preprocessor = create_noop_preprocessor(model_specs)
    del preprocessor.get_in_feature_specification(TRAIN)["arm/q"]
    actual_specs = preprocessor.get_in_feature_specification(TRAIN)
    assert_specs_equal(actual_specs, {"arm/q": Spec([7], name="q")})
    assert list(model_specs) == ["arm/q"]


def test_noop_label_specs_default_to_empty():
    assert create_noop_preprocessor({"x": Spec([1])}).get_out_label_specification(TRAIN) == {}


def test_noop_is_example_wise_unless_overridden():
    assert LinearModel().preprocessor.is_example_wise
    assert not LinearModel(preprocessor_cls=AddNoise).preprocessor.is_example_wise
