import numpy as np
import pytest

from t2r import T2RError
from t2r.data import ArrayInputGenerator
from tests.fixtures.models import create_linear_data
from tests.training.helpers import create_sgd_model, run_training


class LossRecordingGenerator(ArrayInputGenerator):
    """A user-written generator that collects the loss of each example, by position."""

    uses_losses = True

    def __init__(self):
        x, y = create_linear_data(8)
        super().__init__({"x": x}, {"y": y}, 4)
        self.losses = {}

    def record_losses(self, first_position, losses):
        self.losses.update(enumerate(losses, first_position))


def test_generator_receives_loss_of_each_example(tmp_path):
    generator = LossRecordingGenerator()
    model = create_sgd_model(0.0)  # It always predicts 0.
    run_training(tmp_path, 5, model, generator, log_every_steps=2, jit_compile=False)
    batches = generator.create_dataset(model.preprocessor, "train").take(5)
    expected = np.concatenate([labels.y[:, 0] ** 2 for _, labels in batches])
    assert generator.losses == pytest.approx(dict(enumerate(expected)))


def test_loss_feedback_rejects_gradient_accumulation(tmp_path):
    with pytest.raises(T2RError, match="LossRecordingGenerator requires a loss for each example"):
        run_training(tmp_path, 1, generator=LossRecordingGenerator(), gradient_accumulation_steps=2)
