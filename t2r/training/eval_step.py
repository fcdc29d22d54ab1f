"""The evaluation of one batch."""

from collections.abc import Mapping

import keras
import numpy as np

from t2r.models import BuiltModel
from t2r.modes import ModeKeys
from t2r.preprocessors.abstract_preprocessor import Batch
from t2r.training.train_step import Means


class EvalStep:
    """Computes the metrics of a batch. An executor traces and runs it."""

    def __init__(self, built_model: BuiltModel) -> None:
        self.built_model = built_model
        self._keras_metrics: dict[str, keras.Metric] = {}

    def __call__(self, batch: Batch) -> Means:
        """Updates the Keras metrics, and returns the other metrics as means over the batch."""
        scores = self.built_model.compute_scores(batch, ModeKeys.EVAL)
        self._keras_metrics = scores.metrics
        return scores.means

    def reset_metrics(self) -> None:
        """Resets the state of the model's Keras metrics."""
        for metric in self.built_model.metrics:
            metric.reset_state()

    def get_metric_results(self) -> dict[str, float | list[float]]:
        """Returns the reported Keras metrics by name. A mapping is flattened to `name/key`."""
        results = {}
        for name, metric in self._keras_metrics.items():
            result = metric.result()
            values = result if isinstance(result, Mapping) else {"": result}
            for key, value in values.items():
                results[f"{name}/{key}".rstrip("/")] = np.asarray(value).tolist()
        return results
