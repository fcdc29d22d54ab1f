"""Describes, for the manifest of an export, how a policy assembles a task from examples."""

from collections.abc import Mapping

import tensorflow as tf

from t2r.modes import SAMPLING_SEED
from t2r.specs import ExtendedTensorSpec, TensorSpecStruct, collect_auxiliary_specs, flatten_specs
from t2r.specs.tasks import TaskLayout


def describe_task(layout: TaskLayout, is_stochastic: bool) -> dict[str, object]:
    """Returns the manifest fields of one condition example and of one inference example.

    Their `input_names` map the keys of an example to the keys of a task. The keys of a condition
    example start with 'features/' or 'labels/'. A stochastic model also takes a sampling seed.
    """
    condition_specs = flatten_specs(
        {"features": layout.condition.feature_spec, "labels": layout.condition.label_spec}
    )
    condition_paths = {
        f"{group}/{key}": path
        for group in ("features", "labels")
        for key, path in layout.paths[f"condition/{group}"].items()
    }
    inference = _describe_example(layout.inference.feature_spec, layout.paths["inference/features"])
    if is_stochastic:
        inference["features"][SAMPLING_SEED] = ExtendedTensorSpec((), tf.int64).to_dict()
        inference["input_names"][SAMPLING_SEED] = SAMPLING_SEED
    return {
        "condition": _describe_example(condition_specs, condition_paths),
        "inference": inference,
    }


def _describe_example(
    specs: TensorSpecStruct, paths: Mapping[str, str]
) -> dict[str, dict[str, object]]:
    return {
        "features": {key: spec.to_dict() for key, spec in specs.items()},
        "companions": {key: spec.to_dict() for key, spec in collect_auxiliary_specs(specs).items()},
        "input_names": dict(paths),
    }
