"""The demo: regresses a block's position on a table from one camera image."""

from pathlib import Path
from typing import Any, override

import gin
import keras
import numpy as np
import tensorflow as tf

from t2r.envs import run_rollouts
from t2r.layers import SpatialSoftmaxTower
from t2r.models import RegressionModel
from t2r.modes import ModeKeys
from t2r.policies import RegressionPolicy
from t2r.specs import ExtendedTensorSpec, TensorSpecStruct
from t2r.training import Run

_PLOTTED_SCENE_COUNT = 6
_MAX_PLOTTED_POINTS = 200


@gin.configurable
class PoseRegressionModel(RegressionModel):
    """A spatial-softmax tower and an MLP that map a 64x64 image to the block's position.

    Args:
        width: The width of the two hidden layers.
        **kwargs: Arguments of `RegressionModel`.
    """

    def __init__(self, width: int = 100, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.tower = SpatialSoftmaxTower()
        self.head = keras.Sequential()
        for _ in range(2):
            self.head.add(keras.layers.Dense(width))
            self.head.add(keras.layers.LayerNormalization())
            self.head.add(keras.layers.ReLU())
        self.head.add(keras.layers.Dense(2))

    @override
    def get_feature_specification(self, mode: ModeKeys) -> TensorSpecStruct:
        image = ExtendedTensorSpec((64, 64, 3), tf.uint8, data_format="jpeg")
        return TensorSpecStruct({"state/image": image})

    @override
    def get_label_specification(self, mode: ModeKeys) -> TensorSpecStruct:
        return TensorSpecStruct(target_pose=ExtendedTensorSpec((2,), tf.float32))

    @override
    def a_func(self, features: TensorSpecStruct, mode: ModeKeys) -> tf.Tensor:
        return self.head(self.tower(features.state.image))


@gin.configurable
def report_pose_predictions(run: Run) -> None:
    """A hook that prints the final MSE with a baseline, and plots `predictions.png`."""
    if not (run.is_last and run.evaluators):
        return
    images: list[np.ndarray] = []
    target_batches, prediction_batches = [], []
    with run.model.averaged():
        for features, labels in next(iter(run.evaluators.values())).iterate_batches():
            assert labels is not None
            images.extend(features.state.image.numpy()[: _PLOTTED_SCENE_COUNT - len(images)])
            target_batches.append(labels.target_pose.numpy().astype(np.float32))
            prediction_batches.append(run.model.predict(features).target_pose.numpy())
    targets = np.concatenate(target_batches)
    predictions = np.concatenate(prediction_batches)
    mse = float(np.mean((predictions - targets) ** 2))
    baseline_mse = float(np.mean(targets.var(0)))
    path = run.model_dir / "predictions.png"
    _plot_predictions(
        images, targets[:_MAX_PLOTTED_POINTS], predictions[:_MAX_PLOTTED_POINTS], path
    )
    run.results["pose"] = {"mse": mse, "mse_of_guessing_the_mean": baseline_mse}
    print(
        f"On {len(targets)} unseen scenes the mean squared error is {mse:.2g}. Predicting the mean "
        f"gives {baseline_mse:.2g}, which is {baseline_mse / mse:.0f} times that.\nSee {path}."
    )


@gin.configurable
def act_with_export(run: Run, episodes: int = 100, first_seed: int = 100_000) -> None:
    """A hook that evaluates the final export in `t2r/Pose-v0`, and writes `rollout.gif`.

    Args:
        run: The training run.
        episodes: The number of episodes.
        first_seed: Episode i is reset with the seed `first_seed + i`.
    """
    if not run.is_last or not (export := run.export()):
        return
    video = run.model_dir / "rollout.gif"
    summary = run_rollouts(
        RegressionPolicy(export), "t2r/Pose-v0", episodes, first_seed, video=video
    )
    run.results["rollout"] = summary
    print(
        f"In t2r/Pose-v0 the export succeeds in {summary['success']:.0%} of {episodes} episodes, "
        f"with a mean distance of {-summary['return']:.2g}.\nSee {video}."
    )


def _plot_predictions(
    images: list[np.ndarray], targets: np.ndarray, predictions: np.ndarray, path: Path
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.4), layout="constrained")
    grid = figure.add_gridspec(1, 2, width_ratios=[1.3, 1])
    left, right = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    for index, image in enumerate(images):
        axes = left.add_subplot(2, 3, index + 1)
        axes.imshow(image)
        captions = ("({:+.2f}, {:+.2f})".format(*pose[index]) for pose in (targets, predictions))
        axes.set_title("true {}\npredicted {}".format(*captions), fontsize=8, loc="right")
        axes.axis("off")
    axes = right.add_subplot(aspect="equal", xlabel="x", ylabel="y", title="Unseen scenes")
    axes.plot(*np.stack([targets, predictions]).transpose(2, 0, 1), color="gray", linewidth=0.6)
    axes.scatter(
        targets[:, 0], targets[:, 1], s=34, facecolors="none", edgecolors="C0", label="true"
    )
    axes.scatter(predictions[:, 0], predictions[:, 1], s=8, color="C1", label="predicted")
    right.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)
