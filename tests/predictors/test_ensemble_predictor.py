import numpy as np
import pytest

from t2r.errors import T2RError
from t2r.predictors import EnsemblePredictor
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures.predictors import create_model, create_predictor


def create_constant_predictor(value, policy=None, window=None):
    specs = {"x": Spec([1], window=window)}, {"y": Spec([1])}
    return create_predictor(lambda _: {"y": np.float32([[value]])}, *specs, policy=policy)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("method_name", ["predict", "predict_each"])
def test_ensemble_rejects_non_finite_member_output(value, method_name):
    ensemble = EnsemblePredictor([create_constant_predictor(1), create_constant_predictor(value)])
    with pytest.raises(T2RError, match=f"output 'y': expected finite numbers, found {value}"):
        getattr(ensemble, method_name)({"x": [0]})


def test_ensemble_follows_member_that_was_restored_directly():
    members = [create_constant_predictor(1), create_constant_predictor(3)]
    ensemble = EnsemblePredictor(members)
    members[1]._model = create_model(
        lambda _: {"y": np.float32([[7]])}, {"x": Spec([1])}, {"y": Spec([1])}
    )
    assert (ensemble.restore(), ensemble.restore()) == (True, False)
    assert ensemble.predict({"x": [0]})["y"] == 4


def test_ensemble_rejects_members_with_different_windows():
    with pytest.raises(T2RError, match="inputs and outputs differ"):
        EnsemblePredictor([create_constant_predictor(1, window=[step]) for step in (0, -1)])


def test_ensemble_action_range_covers_all_members():
    policies = [{"action_range": {"low": [low], "high": [low + 1]}} for low in (0, 5)]
    ensemble = EnsemblePredictor([create_constant_predictor(1, policy) for policy in policies])
    assert ensemble.manifest.policy["action_range"] == {"low": [0], "high": [6]}
