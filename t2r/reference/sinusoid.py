"""The regression tasks of the MAML paper (Finn et al. 2017)."""

from typing import Any

import gin
import keras
import numpy as np

from t2r.models import RegressionModel
from t2r.specs import ExtendedTensorSpec
from t2r.training import Run

_PAPER_MSE = {1: 0.67, 5: 0.38, 10: 0.35}  # By inner step count, for 5 examples.


@gin.configurable
class SinusoidModel(RegressionModel):
    """An MLP with two hidden layers that maps `x` to `y`.

    Args:
        width: The width of the hidden layers.
        **kwargs: Arguments of `RegressionModel`.
    """

    def __init__(self, width: int = 40, **kwargs: Any) -> None:
        hidden_layers = [keras.layers.Dense(width, "relu") for _ in range(2)]
        network = keras.Sequential([*hidden_layers, keras.layers.Dense(1)])
        scalar_spec = ExtendedTensorSpec([1])
        super().__init__(network, {"x": scalar_spec}, {"y": scalar_spec}, **kwargs)


@gin.configurable
def sample_sinusoids(
    rng: np.random.Generator, tasks: int, examples: int
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Samples points of sine waves with an amplitude in [0.1, 5] and a phase in [0, pi]."""
    amplitude, phase = rng.uniform(0.1, 5, (tasks, 1, 1)), rng.uniform(0, np.pi, (tasks, 1, 1))
    x = rng.uniform(-5, 5, (tasks, examples, 1))
    return {"x": x}, {"y": amplitude * np.sin(x - phase)}


@gin.configurable
def report_sinusoid_errors(run: Run) -> None:
    """A hook that prints the final errors, together with those of the MAML paper."""
    if not (run.is_last and run.evaluations):
        return
    row = next(iter(run.evaluations.values()))
    print(f"On {row['examples']:,} new waves the mean squared error is {row['loss_after_0']:.2f}.")
    for steps, paper_mse in _PAPER_MSE.items():
        if (error := row.get(f"loss_after_{steps}")) is not None:
            print(
                f"After step {steps} it is {error:.2f}. The paper has {paper_mse} for 5 examples."
            )
