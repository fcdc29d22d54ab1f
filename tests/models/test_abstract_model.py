import keras
import pytest

from t2r import ModeKeys, T2RError
from t2r.preprocessors import NoOpPreprocessor, Normalize
from tests.fixtures.models import LinearModel


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"create_optimizer_fn": keras.optimizers.SGD()}, "create_optimizer_fn must be a function"),
        ({"preprocessor_cls": NoOpPreprocessor()}, "must contain classes"),
        ({"preprocessor_cls": [Normalize, NoOpPreprocessor()]}, "must contain classes"),
        ({"weight_average_decay": 1}, r"weight_average_decay must be in \(0, 1\), got 1"),
        ({"combine_gradients_fn": "pcgrad"}, "combine_gradients_fn must be a function"),
    ],
)
def test_constructor_rejects_invalid_argument(options, message):
    with pytest.raises(T2RError, match=message):
        LinearModel(**options)


def test_preprocessor_chains_list_of_factories():
    steps = LinearModel(preprocessor_cls=[NoOpPreprocessor, Normalize]).preprocessor.get_steps()
    assert [type(step).__name__ for step in steps] == ["NoOpPreprocessor", "Normalize"]


def test_get_task_layout_returns_none_for_model_of_examples():
    assert LinearModel().get_task_layout(ModeKeys.TRAIN) is None
