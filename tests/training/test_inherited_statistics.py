import json

import numpy as np
import pytest

from t2r import T2RError
from t2r.data import EpisodeInputGenerator
from t2r.models import BehaviorCloningModel
from t2r.preprocessors import Normalize
from tests.fixtures.models import create_linear_data, normalize_all
from tests.training.helpers import (
    create_constant_generator,
    create_sgd_model,
    run_constant_training,
    run_training,
)


@pytest.mark.parametrize("x_scale", [1000, 0.001])
def test_warm_start_rejects_data_in_other_units(normalized_run, x_scale, tmp_path):
    model = create_sgd_model(preprocessor_cls=Normalize, warm_start_from=normalized_run)
    with pytest.raises(T2RError, match=r"(?s)warm_start_statistics.*Normalize/features/x\[0]"):
        run_constant_training(tmp_path, 1, model, create_constant_generator(x_scale=x_scale))


@pytest.mark.parametrize(("policy", "expected_scale"), [("keep", 1), ("recompute", 1000)])
def test_warm_start_follows_statistics_policy(normalized_run, policy, expected_scale, tmp_path):
    model = create_sgd_model(preprocessor_cls=Normalize, warm_start_from=normalized_run)
    generator = create_constant_generator(x_scale=1000)
    run_constant_training(tmp_path, 1, model, generator, warm_start_statistics=policy)
    statistics = json.loads((tmp_path / "statistics.json").read_text())["statistics"]
    expected = create_linear_data(16)[0].std(0) * expected_scale
    assert statistics["Normalize/features/x"]["std"] == pytest.approx(expected, 1e-4)


def test_keep_policy_rejects_constant_label_that_now_varies(tmp_path):
    run_constant_training(tmp_path / "source", 1, create_sgd_model(preprocessor_cls=normalize_all))
    model = create_sgd_model(preprocessor_cls=normalize_all, warm_start_from=tmp_path / "source")
    with pytest.raises(T2RError, match=r"labels/y\[0] was always 2"):
        run_training(tmp_path / "target", 1, model, warm_start_statistics="keep")


def test_action_range_follows_current_data_after_warm_start_and_resume(tmp_path):
    """Both keep the old normalization, but not the old action range."""
    state = np.linspace(-1, 1, 9, dtype=np.float32)[:, None]
    data_path = tmp_path / "data.npz"

    def train_and_get_max_action(name, step_count, scale, **options):
        np.savez(data_path, state=state, action=scale * state)
        model = BehaviorCloningModel(data_path, ["state"], encoder_cls=None, **options)
        run_constant_training(tmp_path / name, step_count, model, EpisodeInputGenerator(data_path))
        return model.policy["action_range"]["high"]

    assert train_and_get_max_action("source", 1, 1) == [1]
    assert train_and_get_max_action("target", 1, 2, warm_start_from=tmp_path / "source") == [2]
    assert train_and_get_max_action("source", 2, 3) == [3]
