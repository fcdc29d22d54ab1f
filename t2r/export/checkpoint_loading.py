"""Loads a checkpoint into a traced function that shares no state with the model object."""

import contextlib
import threading
from collections.abc import Iterator

import tensorflow as tf

from t2r.export.serving_graph import ServingGraph
from t2r.models import AbstractT2RModel, BuiltModel
from t2r.models.core.checkpoints import Checkpoint
from t2r.models.core.tracking import find_variables, get_tf_variable
from t2r.predictors.abstract_predictor import LoadedModel

# Tracing temporarily loads a checkpoint into the model, and models may share layers.
_TRACING_LOCK = threading.Lock()


def load_checkpoint(model: AbstractT2RModel, checkpoint: Checkpoint) -> LoadedModel:
    """Traces `model` with the statistics of `checkpoint`, and a private copy of its weights.

    Statistics are graph constants, so each checkpoint requires a new trace. The existing variables
    and statistics of `model` keep their values.

    Raises:
        T2RError: The checkpoint does not match the model.
    """
    precision = checkpoint.metadata["precision"]
    with _TRACING_LOCK, _build_temporary_model(model, precision) as built_model:
        built_model.restore(checkpoint)
        built_model.assign_averages()
        graph = ServingGraph(built_model)
        graph.detach_variables()
    return graph.create_loaded_model(checkpoint.step)


@contextlib.contextmanager
def _build_temporary_model(model: AbstractT2RModel, precision: str) -> Iterator[BuiltModel]:
    """Builds `model`, and restores its variable values and statistics on exit."""
    existing_values = _copy_variable_values(model)
    built_model = BuiltModel(model, precision)
    values = _copy_variable_values(model) | existing_values
    step_states = [
        (step, dict(step.statistics), step.omitted_paths)
        for step in built_model.preprocessor.get_steps()
        if step.statistics_paths
    ]
    try:
        yield built_model
    finally:
        for variable, value in values.values():
            variable.assign(value)
        for step, statistics, omitted_paths in step_states:
            step.statistics = statistics
            step.omitted_paths = omitted_paths
        built_model.finalize_layer_state()


def _copy_variable_values(model: AbstractT2RModel) -> dict[int, tuple[tf.Variable, tf.Tensor]]:
    variables = map(get_tf_variable, find_variables(model).values())
    return {id(variable): (variable, tf.identity(variable)) for variable in variables}
