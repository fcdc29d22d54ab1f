"""The state of a run that hooks receive."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

from t2r.data.splits import Split
from t2r.export import Exporter
from t2r.export.serving_graph import ServingGraph
from t2r.models import BuiltModel
from t2r.predictors import AbstractPredictor
from t2r.predictors.checkpoint_predictor import LivePredictor
from t2r.training.evaluation import Evaluator
from t2r.training.executors import Executor
from t2r.training.metrics_log import MetricsLog, Row


@dataclasses.dataclass
class Run:
    """The state of a run between two compiled calls. The trainer passes it to each hook.

    Attributes:
        model: The model and its variables.
        model_dir: The output directory.
        log: The metric rows so far, and the TensorBoard writers.
        evaluators: The evaluator of each evaluation set, by name.
        executor: Runs the steps, and holds the state on the devices.
        step: The number of completed steps.
        train: The latest training row.
        evaluations: The evaluation rows of this step, by set. Empty if it was not evaluated.
        is_checkpoint: Whether this step was saved.
        is_last: Whether training ends at this step.
        results: Additional entries for the result of `train_eval_model`. Hooks may add to it.
        should_stop: Whether a hook has called `stop`.
        exporter: Writes the exports, or None if the run has no exports.
        split: The training datasets and their held-out parts.
    """

    model: BuiltModel
    model_dir: Path
    log: MetricsLog
    evaluators: dict[str, Evaluator]
    executor: Executor
    step: int
    train: Row = dataclasses.field(default_factory=dict)
    evaluations: dict[str, Row] = dataclasses.field(default_factory=dict)
    is_checkpoint: bool = False
    is_last: bool = False
    results: dict[str, object] = dataclasses.field(default_factory=dict)
    should_stop: bool = False
    exporter: Exporter | None = None
    split: Split | None = None

    def predictor(self) -> AbstractPredictor:
        """Returns a predictor that takes raw features and uses the model's current weights."""
        return LivePredictor(self._serving_graph.create_loaded_model(self.step))

    def export(self) -> Path | None:
        """Exports this step, and waits until the export is complete.

        Returns:
            The export directory, or None if exports are disabled or the export failed.
        """
        if self.exporter is None:
            return None
        self.exporter.submit_export(self.step)
        return self.exporter.wait_for_export()

    def stop(self) -> None:
        """Ends training at this step, with a checkpoint and an evaluation."""
        self.should_stop = True

    @functools.cached_property
    def _serving_graph(self) -> ServingGraph:
        return ServingGraph(self.model)


Hook = Callable[[Run], None]
