import numpy as np
import pytest

from t2r import T2RError
from t2r.training.criterion import Criterion

ROWS = [
    {"step": 1, "mode": "train", "loss": 0.0},
    {"step": 1, "set": "near", "loss": 2.0},
    {"step": 1, "set": "far", "loss": 5.0},
    {"step": 2, "set": "near", "loss": 3.0},
    {"step": 2, "set": "far", "loss": 4.0},
]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("min loss", {1: 2, 2: 3}), ("max loss", {1: -2, 2: -3}), ("min far/loss", {1: 5, 2: 4})],
)
def test_compute_costs_selects_set_and_sign(text, expected):
    assert Criterion(text).compute_costs(ROWS) == expected


def test_find_best_step_ignores_rows_before_new_baseline():
    rows = [*ROWS, {"step": 3, "set": "near", "loss": 9.0, "new_baseline": True}]
    assert Criterion("min loss").find_best_step(rows) == 3


def test_find_best_step_ignores_non_finite_values():
    rows = [{"step": 1, "set": "eval", "loss": None}, {"step": 2, "set": "eval", "loss": np.nan}]
    assert Criterion("min loss").find_best_step(rows) is None


@pytest.mark.parametrize("text", ["loss", "min", "min ", "lowest loss"])
def test_criterion_rejects_malformed_text(text):
    with pytest.raises(T2RError, match="like 'min loss'"):
        Criterion(text)
