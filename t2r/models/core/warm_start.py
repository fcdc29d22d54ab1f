"""Initializes a model from the matching variables of another run."""

from t2r.errors import T2RError
from t2r.keras_internals import is_seed_state
from t2r.models.core.built_model import BuiltModel
from t2r.models.core.checkpoints import Checkpoint, format_tensor_type
from t2r.models.core.tracking import get_tf_variable


def apply_warm_start(built_model: BuiltModel, checkpoint: Checkpoint) -> str:
    """Loads each variable whose key, shape and dtype match, from its moving average if stored.

    Returns:
        A report that lists the variables that were not loaded.

    Raises:
        T2RError: No variable matches.
    """
    arrays = {
        key: checkpoint.arrays.get(f"average/{key}", array)
        for checkpoint_key, array in checkpoint.arrays.items()
        if (key := checkpoint_key.removeprefix("model/")) != checkpoint_key
    }
    variables = {
        key: variable
        for key, variable in built_model.variables.items()
        if not is_seed_state(variable)
    }
    loaded_count = 0
    mismatches = []
    for key in sorted(variables.keys() & arrays):
        model_type = format_tensor_type(variables[key])
        stored_type = format_tensor_type(arrays[key])
        if model_type != stored_type:
            mismatches.append(f"{key}: {model_type}, was {stored_type}")
            continue
        loaded_count += 1
        get_tf_variable(variables[key]).assign(arrays[key])
        if key in built_model.averages:
            built_model.averages[key].assign(arrays[key])
    built_model.finalize_layer_state()

    sections = {
        "Not loaded, because the shape or dtype differs": mismatches,
        "Not loaded, because the checkpoint omits them": sorted(variables.keys() - arrays),
        "Only in the checkpoint": sorted(arrays.keys() - built_model.variables),
    }
    report = (
        f"Warm start from {checkpoint.path}: {loaded_count} of {len(variables)} variables match."
    )
    for heading, lines in sections.items():
        if lines:
            report += "\n    ".join([f"\n  {heading}:", *lines])
    if not loaded_count:
        raise T2RError(report)
    return report
