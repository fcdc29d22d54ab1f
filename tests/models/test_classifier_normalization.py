import pytest
from keras import layers

from t2r import T2RError
from t2r.models import BuiltModel, ClassificationModel
from t2r.preprocessors import Normalize
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures.models import normalize_all


def build_classifier(preprocessor_cls):
    specs = {"x": Spec([3])}, {"y": Spec([2])}
    return BuiltModel(
        ClassificationModel(layers.Dense(2), *specs, preprocessor_cls=preprocessor_cls)
    )


def test_classifier_normalizes_only_features_by_default():
    assert list(build_classifier(Normalize).preprocessor.statistics_paths) == ["features/x"]


def test_classifier_rejects_normalized_labels():
    with pytest.raises(T2RError, match="cannot be normalized"):
        build_classifier(normalize_all)
