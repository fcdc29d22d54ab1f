"""Derives the specs and the preprocessor steps of a BehaviorCloningModel from its dataset."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from t2r.data import AbstractInputGenerator
from t2r.episodes import EpisodeReader, Selection, open_episodes
from t2r.errors import T2RError, format_suggestion, require_positive
from t2r.preprocessors import ImagePreprocessor, Normalize
from t2r.preprocessors.chained_preprocessor import PreprocessorFactory
from t2r.preprocessors.flattening import FlattenSteps
from t2r.preprocessors.image_geometry import GeometryTransform
from t2r.preprocessors.image_steps import ImageStep
from t2r.preprocessors.recentering import Recenter
from t2r.preprocessors.relative_state import RelativeState, StateLayout
from t2r.specs import ExtendedTensorSpec, TensorSpecStruct

type StepSpecs = Mapping[str, ExtendedTensorSpec]  # The specs of one time step, by key.
type DataSource = AbstractInputGenerator | EpisodeReader | str | os.PathLike[str] | StepSpecs

_PIXEL_DTYPES = (tf.uint8, tf.uint16)


def read_step_specs(data: DataSource, keys: list[str]) -> StepSpecs:
    """Returns the spec of one step of each key, as `data` stores it."""
    if isinstance(data, Mapping):
        specs = TensorSpecStruct(data)
        return {key: specs[key] for key in keys}
    if isinstance(data, AbstractInputGenerator):
        return {key: data.get_step_spec(key) for key in keys}
    selection = Selection(open_episodes(data))
    return {key: selection.create_column(key).spec for key in keys}


def get_vector_size(step_specs: StepSpecs, key: str) -> int:
    """Returns the number of values in one step of `key`, which must be numeric."""
    if step_specs[key].dtype == tf.string:
        raise T2RError(f"'{key}' contains text, which is supported only for language_key.")
    return step_specs[key].shape.num_elements()


def create_history_windows(
    history: int | Mapping[str, int], keys: list[str], stride: int
) -> dict[str, range]:
    """Returns the step offsets of each observation, which end with 0 for the current step."""
    lengths = history if isinstance(history, Mapping) else dict.fromkeys(keys, history)
    for key, length in lengths.items():
        require_positive(history=length)
        if key not in keys:
            suggestion = format_suggestion(key, keys)
            raise T2RError(f"history has the key '{key}', which is not observed. {suggestion}")
    return {key: range((1 - lengths.get(key, 1)) * stride, 1, stride) for key in keys}


def create_window_spec(
    step_spec: ExtendedTensorSpec, step_shape: Sequence[int | None], window: range
) -> ExtendedTensorSpec:
    """Returns a float32 spec for the steps at the offsets `window`. One step gets no time axis.

    It has the descriptive fields of the stored `step_spec`, as far as they fit `step_shape`.
    """
    has_time_axis = len(window) > 1
    return ExtendedTensorSpec.from_spec(
        ExtendedTensorSpec(
            step_spec.shape,
            dimension_names=step_spec.dimension_names,
            units=step_spec.units,
            frame_rate=step_spec.frame_rate,
        ),
        shape=[len(window), *step_shape] if has_time_axis else step_shape,
        window=window if has_time_axis else None,
    )


def get_image_shape(
    step_specs: StepSpecs, key: str, image_steps: Sequence[ImageStep]
) -> list[int | None]:
    """Returns the shape of one image of `key` after `image_steps`."""
    spec = step_specs[key]
    if spec.dtype in _PIXEL_DTYPES:
        return [*GeometryTransform(image_steps).compute_output_size(spec.shape[:2]), spec.shape[2]]
    if image_steps:
        raise T2RError(
            f"image_steps require 8-bit or 16-bit images, but '{key}' is {spec.dtype.name}."
        )
    return spec.shape.as_list()


def create_vector_steps(
    step_specs: StepSpecs,
    vector_keys: list[str],
    action_key: str,
    layout: StateLayout,
    action_normalization: Mapping[str, Any],
) -> list[PreprocessorFactory]:
    """Returns the steps that flatten, recenter, make relative and normalize vectors and actions.

    A stored language embedding is not normalized: a few instructions give no usable statistics.
    """
    steps: list[PreprocessorFactory] = []
    shapes = {key: step_specs[key].shape.as_list() for key in vector_keys}
    if nonvector_shapes := {key: shape for key, shape in shapes.items() if len(shape) != 1}:
        steps.append(functools.partial(FlattenSteps, shapes=nonvector_shapes))
    paths = {key: f"features/{key}" for key in vector_keys} | {action_key: f"labels/{action_key}"}
    if float64_paths := [path for key, path in paths.items() if _needs_float64(step_specs[key])]:
        steps.append(functools.partial(Recenter, keys=float64_paths))
    if layout.origin or layout.angles:
        steps.append(functools.partial(RelativeState, layout=layout, action_key=action_key))
    if not action_normalization:
        return [*steps, functools.partial(Normalize, keys=list(paths.values()))]
    *vector_paths, action_path = paths.values()
    steps.append(functools.partial(Normalize, keys=vector_paths))
    return [*steps, functools.partial(Normalize, keys=[action_path], **action_normalization)]


def create_image_steps(
    step_specs: StepSpecs, image_keys: list[str], image_steps: Sequence[ImageStep]
) -> list[PreprocessorFactory]:
    """Returns the step that transforms the 8-bit and 16-bit images, if there are any."""
    keys = [key for key in image_keys if step_specs[key].dtype in _PIXEL_DTYPES]
    factory = functools.partial(
        ImagePreprocessor,
        steps=image_steps,
        source_size={key: step_specs[key].shape.as_list()[:2] for key in keys},
        keys=keys,
        depth_keys=[key for key in keys if step_specs[key].dtype == tf.uint16],
    )
    return [factory] if keys else []


def _needs_float64(spec: ExtendedTensorSpec) -> bool:
    """Returns whether float32 cannot represent every value of `spec.dtype`."""
    return spec.dtype == tf.float64 or (spec.dtype.is_integer and spec.dtype.size >= 4)
