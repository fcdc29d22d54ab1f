import numpy as np
import pytest

from t2r.errors import T2RError
from t2r.policies import RegressionPolicy
from t2r.predictors import EnsemblePredictor
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures.predictors import create_predictor


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_predict_rejects_non_finite_output(value):
    predictor = create_predictor(lambda _: {"y": np.float32([value])}, {"x": Spec([])}, {})
    with pytest.raises(T2RError, match=f"output 'y': expected finite numbers, found {value}"):
        predictor.predict({"x": 0})


def test_predict_validates_only_requested_outputs():
    outputs = {"y": np.float32([1]), "logit": np.float32([-np.inf])}
    predictor = create_predictor(lambda _: dict(outputs), {"x": Spec([])}, {})
    assert predictor.predict({"x": 0}, ["y"]) == {"y": 1}


def test_policy_ignores_unused_non_finite_output():
    def compute_outputs(features):
        return {"action": features["x"], "logits": np.full_like(features["x"], -np.inf)}

    member = create_predictor(
        compute_outputs, {"x": Spec(1)}, {"action": Spec(1), "logits": Spec(1)}
    )
    for predictor in (member, EnsemblePredictor([member, member])):
        assert RegressionPolicy(predictor).select_action({"x": [2]}).tolist() == [2]
        with pytest.raises(T2RError, match="logits"):
            predictor.predict({"x": [2]})
