"""Models and helpers that the tests of the JAX executor share."""

from t2r.training import train_eval_model
from tests.fixtures.models import LinearModel, create_linear_generator


class TransformModel(LinearModel):
    """Feeds `transform(x)` to its network."""

    def __init__(self, transform, **options):
        super().__init__(**options)
        self.transform = transform

    def inference_network_fn(self, features, labels, mode):
        return {"y": self.net(self.transform(features.x))}


def train_model(model, model_dir, step_count=6, generator=None, eval_generator=None, **options):
    """Trains on two virtual CPU devices, and so through JAX, unless `options` override that."""
    options = {"model_dir": model_dir, "num_replicas": 2} | options
    generator = generator or create_linear_generator()
    return train_eval_model(model, generator, eval_generator, step_count, **options)
