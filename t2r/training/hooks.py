"""Built-in hooks. A hook is any callable that takes a Run."""

from collections.abc import Sequence

import gin
import tensorflow as tf
from absl import logging

from t2r.errors import T2RError, require_positive
from t2r.models.core.tracking import get_tf_variable
from t2r.specs import TensorSpecStruct
from t2r.training.criterion import Criterion
from t2r.training.run import Run


@gin.configurable
class EarlyStopping:
    """Stops training when an evaluation metric no longer improves.

    Args:
        criterion: The direction and the metric, such as 'min loss' or 'max held_out/accuracy'.
        patience: The number of consecutive evaluations without improvement after which to stop.
        min_delta: The margin by which the metric must exceed its best value to be an improvement.
    """

    uses_variables = False

    def __init__(
        self, criterion: str = "min loss", patience: int = 3, min_delta: float = 0
    ) -> None:
        require_positive(patience=patience)
        self._criterion, self._patience, self._min_delta = Criterion(criterion), patience, min_delta

    def __call__(self, run: Run) -> None:
        if not run.evaluators:
            raise T2RError("EarlyStopping requires input_generator_eval.")
        if run.is_last or not run.evaluations:
            return
        # The log is the only state, so resuming does not change the step at which a run stops.
        costs = [cost for _, cost in sorted(self._criterion.compute_costs(run.log.rows).items())]
        earlier_costs, recent_costs = costs[: -self._patience], costs[-self._patience :]
        if earlier_costs and min(recent_costs) >= min(earlier_costs) - self._min_delta:
            logging.info(f"Stopping early: no improvement in {self._patience} evaluations.")
            run.stop()


@gin.configurable
class ImageSummaries:
    """Writes the model's input, label and output images to TensorBoard at each evaluation.

    Args:
        keys: Paths such as 'features/image' or 'outputs/depth'. The default is every batch of
            images with 1, 3 or 4 channels.
        max_images: The number of examples to write per key.
    """

    uses_variables = False  # It reads them only at checkpoints, where they are always current.

    def __init__(self, keys: Sequence[str] | None = None, max_images: int = 4) -> None:
        self._keys, self._max_images = keys, max_images

    def __call__(self, run: Run) -> None:
        if not run.evaluators:
            raise T2RError("ImageSummaries requires input_generator_eval.")
        for name in run.evaluations.keys() & run.evaluators.keys():
            features, labels = next(run.evaluators[name].iterate_batches())
            with run.model.averaged():
                tensors = TensorSpecStruct(features=features, outputs=run.model.predict(features))
            if labels:
                tensors["labels"] = labels
            keys = self._keys or [
                key for key, x in tensors.items() if x.shape.rank == 4 and x.shape[3] in (1, 3, 4)
            ]
            with run.log.get_summary_writer(name).as_default(run.step):
                for key in keys:
                    images = _rescale_images(tensors[key][: self._max_images])
                    tf.summary.image(key, images, max_outputs=self._max_images)


@gin.configurable
class HistogramSummaries:
    """Writes a histogram of each trainable variable to TensorBoard at each checkpoint."""

    uses_variables = False  # It reads them only at checkpoints, where they are always current.

    def __call__(self, run: Run) -> None:
        if run.is_checkpoint:
            with run.log.get_summary_writer("train").as_default(run.step):
                for key, variable in run.model.trainable_variables.items():
                    tf.summary.histogram(key, get_tf_variable(variable).numpy())


@gin.configurable
class ProfilerTrace:
    """Records a range of training steps for TensorBoard's profiler.

    Args:
        start_step: The step after which recording starts.
        stop_step: The last recorded step.
    """

    uses_variables = False

    def __init__(self, start_step: int = 10, stop_step: int = 20) -> None:
        if not 0 < start_step < stop_step:
            raise T2RError(f"Expected 0 < start_step < stop_step, got {start_step}, {stop_step}.")
        self.steps = (start_step, stop_step)  # The trainer also calls hooks at these steps.
        self._is_recording = False

    def __call__(self, run: Run) -> None:
        should_record = self.steps[0] <= run.step < self.steps[1] and not run.is_last
        if should_record and not self._is_recording:
            run.executor.start_profile(run.model_dir / "events" / "train")
        elif self._is_recording and not should_record:
            run.executor.stop_profile()
        self._is_recording = should_record


def _rescale_images(images: tf.Tensor) -> tf.Tensor:
    """Maps the range of the values to [0, 1], unless they are uint8."""
    if images.dtype == tf.uint8:
        return images
    images = tf.cast(images, tf.float32)
    minimum, maximum = tf.reduce_min(images), tf.reduce_max(images)
    return tf.math.divide_no_nan(images - minimum, maximum - minimum)
