"""Open-loop evaluation of a cloned policy on recorded episodes."""

import gin
import numpy as np
from absl import logging

from t2r.data import EpisodeInputGenerator
from t2r.data.splits import apply_stored_split
from t2r.modes import ModeKeys
from t2r.preprocessors import NoOpPreprocessor
from t2r.schema.auxiliary_keys import Auxiliary
from t2r.specs import data_mask, flatten_specs
from t2r.training import Run

_PREVIOUS_ACTION = "previous_action"


@gin.configurable
def report_action_errors(run: Run, generator: EpisodeInputGenerator = gin.REQUIRED) -> None:
    """A hook that logs the final action MSE, with two baselines.

    The baselines repeat the last action and predict the mean. Errors are in the data's units, over
    entire action chunks. The first step of an episode is skipped, since it has no previous action.

    Args:
        run: The training run.
        generator: The episodes, of which the evaluation split is used.
    """
    if not run.is_last:
        return
    preprocessor = run.model.preprocessor
    if run.split:
        apply_stored_split(run.split, {"report_action_errors": generator}, preprocessor)
    ((key, spec),) = flatten_specs(preprocessor.get_in_label_specification(ModeKeys.EVAL)).items()
    chunk_shape = (-1, len(spec.window or [0]), spec.shape[-1])
    previous_spec = spec.from_spec(
        spec, shape=(1, spec.shape[-1]), name=spec.name or key, window=[-1]
    )
    raw_preprocessor = NoOpPreprocessor(
        preprocessor.get_in_feature_specification,
        lambda _: {key: spec, _PREVIOUS_ACTION: previous_spec},
    )
    valid_actions = []
    squared_errors = {"mse": 0.0, "mse_of_repeating_the_last_action": 0.0}
    with run.model.averaged():
        predictor = run.predictor()
        for features, labels in generator.read_one_pass(raw_preprocessor, ModeKeys.EVAL):
            assert labels is not None
            actions = labels[key].numpy().reshape(chunk_shape)
            has_previous = labels[Auxiliary.IN_EPISODE.build_key(_PREVIOUS_ACTION)].numpy()
            is_valid = np.broadcast_to(has_previous, actions.shape[:2])
            if (mask := data_mask(labels, key)) is not None:
                is_valid = is_valid & mask.numpy()[..., 0]
            predictions = (
                predictor.predict(features)[key].reshape(chunk_shape),
                labels[_PREVIOUS_ACTION].numpy(),
            )
            for name, prediction in zip(squared_errors, predictions, strict=True):
                squared_errors[name] += float(np.square(prediction - actions)[is_valid].sum())
            valid_actions.append(actions[is_valid])
    actions = np.concatenate(valid_actions)
    metrics = {name: total / actions.size for name, total in squared_errors.items()}
    metrics["variance"] = float(actions.var(0).mean())
    run.results["actions"] = metrics
    logging.info("Actions: " + ", ".join(f"{name} {value:.4g}" for name, value in metrics.items()))
