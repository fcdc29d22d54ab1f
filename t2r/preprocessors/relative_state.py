"""Expresses states and actions relative to the robot's current pose, which is easier to learn."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, override

import numpy as np
import tensorflow as tf

from t2r.errors import T2RError, format_suggestion
from t2r.modes import ModeKeys
from t2r.preprocessors.abstract_preprocessor import Batch, Labels, OffsetFn
from t2r.preprocessors.spec_transformation_preprocessor import SpecTransformationPreprocessor
from t2r.schema.key_resolver import parse_slice
from t2r.specs import TensorSpecStruct

ORIGIN_KEY = "action_origin"


class StateLayout:
    """Assigns roles to slices of the state vectors. A slice is written 'state' or 'state[2:4]'.

    Args:
        sizes: The size of each state vector in one time step, by key.
        origin: The slice with the robot's position.
        heading: The slice with the robot's heading, in radians. The first two dimensions of each
            relative position are then rotated into the robot's frame.
        positions: Slices, each of which is appended to its vector relative to the current origin.
            An entry of coordinates is a fixed landmark, and is appended to the origin's vector.
        angles: Slices in radians. Each angle is replaced by its cosine, and its sine is appended.

    Attributes:
        frame_size: The size of the feature `action_origin`, or 0 if there is none.
        added_sizes: The number of dimensions appended to each vector, by key.

    Raises:
        T2RError: A slice is out of range, or the sizes of the slices are inconsistent.
    """

    def __init__(
        self,
        sizes: dict[str, int],
        origin: str | None = None,
        heading: str | None = None,
        positions: Sequence[str | Sequence[float]] = (),
        angles: Sequence[str] = (),
    ) -> None:
        self.sizes = sizes
        self.origin = self._resolve_slice(origin) if origin else None
        self.heading = self._resolve_slice(heading) if heading else None
        self.positions = [self._resolve_slice(name) for name in positions if isinstance(name, str)]
        self.landmarks = [position for position in positions if not isinstance(position, str)]
        self.angles = [self._resolve_slice(name) for name in angles]
        origin_key, origin_indices = self.origin or ("", range(0))
        origin_size = len(origin_indices)
        slices = self.positions + [(origin_key, range(len(point))) for point in self.landmarks]
        if any(len(indices) != origin_size for _, indices in slices):
            raise T2RError(
                f"Each of positions={positions} requires a relative_to of its size, got {origin!r}."
            )
        if self.heading and (len(self.heading[1]) != 1 or origin_size < 2):
            raise T2RError(
                f"heading={heading!r} must have size 1, and relative_to={origin!r} size 2 or more."
            )
        self.frame_size = origin_size + 1 if heading else origin_size
        self.added_sizes = dict.fromkeys(sizes, 0)
        for key, indices in slices + self.angles:
            self.added_sizes[key] += len(indices)

    def _resolve_slice(self, name: str) -> tuple[str, range]:
        key, bounds = (name, None) if name in self.sizes else parse_slice(name)
        if key not in self.sizes:
            raise T2RError(f"'{name}' is not a state vector. {format_suggestion(key, self.sizes)}")
        size = self.sizes[key]
        indices = range(size)[bounds or slice(None)]
        if not indices or (bounds and (bounds.stop or 0) > size):
            raise T2RError(f"'{name}' is out of range for the {size} values of '{key}'.")
        return key, indices


@dataclass(eq=False, repr=False, kw_only=True)
class RelativeState(SpecTransformationPreprocessor):
    """Applies a StateLayout, and subtracts the origin from the first dimensions of each action.

    With an origin, the model declares the feature `action_origin` and returns it as an output.
    Postprocessing adds it back to the action.

    Args:
        layout: The roles of the state dimensions.
        action_key: The key of the action label, and of the output that predicts it.
        get_offset: Returns the offset that an earlier step has subtracted from a path.
    """

    layout: StateLayout
    action_key: str = "action"
    get_offset: OffsetFn | None = None

    is_example_wise = True
    _accepts_deferred = True

    @override
    def postprocess(self, outputs: Mapping[str, tf.Tensor]) -> TensorSpecStruct:
        outputs = TensorSpecStruct(outputs)
        if self.layout.origin:
            frame = _RobotFrame.from_pose(outputs.pop(ORIGIN_KEY), self.layout)
            action = frame.convert_to_world(outputs[self.action_key])
            outputs[self.action_key] = _add_constant(action, -self._get_action_shift(action))
        return outputs

    @override
    def get_accessed_paths(self) -> set[str]:
        feature_paths = {f"features/{key}" for key in (*self.layout.sizes, ORIGIN_KEY)}
        return feature_paths | {f"labels/{self.action_key}"}

    @override
    def propagate_offsets(self, get_offset: OffsetFn | None = None) -> OffsetFn | None:
        self.get_offset = get_offset
        return get_offset

    @override
    def _transform_in_feature_specification(self, specs: TensorSpecStruct) -> TensorSpecStruct:
        specs.pop(ORIGIN_KEY, None)
        for key, size in self.layout.sizes.items():
            self.update_spec(specs, key, shape=[*specs[key].shape[:-1], size])
        return specs

    @override
    def _preprocess_fn(self, features: TensorSpecStruct, labels: Labels, mode: ModeKeys) -> Batch:
        layout = self.layout
        inputs = features.to_dict()

        def get_angles(key: str, indices: range) -> tf.Tensor:
            shift = self._get_offset(f"features/{key}", indices) % math.tau
            return _add_constant(inputs[key][..., indices.start : indices.stop], shift)

        for key, indices in layout.angles:
            angles = get_angles(key, indices)
            prefix, suffix = features[key][..., : indices.start], features[key][..., indices.stop :]
            features[key] = tf.concat([prefix, tf.cos(angles), suffix, tf.sin(angles)], -1)
        if not layout.origin:
            return features, labels

        # Positions are shifted to the origin's offset, which then cancels in their differences.
        origin_offset = self._get_origin_offset()

        def get_position(key: str, indices: range) -> tf.Tensor:
            shift = self._get_offset(f"features/{key}", indices) - origin_offset
            return _add_constant(inputs[key][..., indices.start : indices.stop], shift)

        origin = get_position(*layout.origin)
        pose = [origin, get_angles(*layout.heading)] if layout.heading else [origin]
        last_pose = [tensor[:, -1] if len(tensor.shape) == 3 else tensor for tensor in pose]
        features[ORIGIN_KEY] = tf.concat(last_pose, 1)
        frame = _RobotFrame.from_pose(features[ORIGIN_KEY], layout)
        positions = [(key, get_position(key, indices)) for key, indices in layout.positions]
        for landmark in layout.landmarks:
            position = _add_constant(tf.zeros_like(origin), np.subtract(landmark, origin_offset))
            positions.append((layout.origin[0], position))
        for key, position in positions:
            features[key] = tf.concat([features[key], frame.convert_from_world(position)], -1)
        if labels is not None:
            action = labels[self.action_key]
            action = _add_constant(action, self._get_action_shift(action))
            labels[self.action_key] = frame.convert_from_world(action)
        return features, labels

    def _get_offset(self, path: str, indices: range) -> np.ndarray:
        offset = self.get_offset(path) if self.get_offset else None
        return np.zeros(len(indices)) if offset is None else offset[indices]

    def _get_origin_offset(self) -> np.ndarray:
        assert self.layout.origin
        key, indices = self.layout.origin
        return self._get_offset(f"features/{key}", indices)

    def _get_action_shift(self, action: tf.Tensor) -> np.ndarray:
        """Returns the shift from the offset of the relative action dimensions to the origin's."""
        origin_offset = self._get_origin_offset()
        action_offset = self._get_offset(f"labels/{self.action_key}", range(len(origin_offset)))
        return np.pad(action_offset - origin_offset, (0, action.shape[-1] - len(origin_offset)))


def _add_constant(values: tf.Tensor, constant: np.ndarray) -> tf.Tensor:
    return values + constant.astype(np.float32) if constant.any() else values


class _RobotFrame(NamedTuple):
    """A coordinate frame for the first dimensions of (batch, n) or (batch, steps, n) tensors."""

    origin: tf.Tensor
    heading: tf.Tensor | None

    @classmethod
    def from_pose(cls, pose: tf.Tensor, layout: StateLayout) -> _RobotFrame:
        return cls(pose[:, :-1], pose[:, -1:]) if layout.heading else cls(pose, None)

    def convert_from_world(self, vectors: tf.Tensor) -> tf.Tensor:
        return self._rotate_vectors(vectors - self._broadcast_origin(vectors), sign=-1)

    def convert_to_world(self, vectors: tf.Tensor) -> tf.Tensor:
        return self._rotate_vectors(vectors, sign=1) + self._broadcast_origin(vectors)

    def _broadcast_origin(self, vectors: tf.Tensor) -> tf.Tensor:
        padding_size = vectors.shape[-1] - self.origin.shape[-1]
        origin = tf.pad(self.origin, [[0, 0], [0, padding_size]]) if padding_size else self.origin
        return origin[:, None] if len(vectors.shape) == 3 else origin

    def _rotate_vectors(self, vectors: tf.Tensor, sign: int) -> tf.Tensor:
        if self.heading is None:
            return vectors
        angle = sign * (self.heading[:, None] if len(vectors.shape) == 3 else self.heading)
        cosine, sine = tf.cos(angle), tf.sin(angle)
        x, y = vectors[..., :1], vectors[..., 1:2]
        other_dimensions = [vectors[..., 2:]] if vectors.shape[-1] > 2 else []
        return tf.concat([cosine * x - sine * y, sine * x + cosine * y, *other_dimensions], -1)
