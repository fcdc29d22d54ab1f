"""Converts stored camera images to the size and dtype that a model declares."""

from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass
from typing import override

import gin
import tensorflow as tf

from t2r.errors import T2RError, format_suggestion
from t2r.modes import ModeKeys
from t2r.preprocessors.abstract_preprocessor import Batch, Labels
from t2r.preprocessors.image_geometry import GeometryTransform
from t2r.preprocessors.image_steps import ImageStep
from t2r.preprocessors.image_values import augment_color, augment_depth
from t2r.preprocessors.spec_transformation_preprocessor import SpecTransformationPreprocessor
from t2r.specs import ExtendedTensorSpec, TensorSpecStruct

SourceSize = Sequence[int | None] | Mapping[str, Sequence[int | None]] | None
KeyGroups = Sequence[Sequence[str]]


@gin.configurable
@dataclass(eq=False, repr=False)
class ImagePreprocessor(SpecTransformationPreprocessor):
    """Crops, resizes and augments images.

    Crops and resizes are applied in their order, then flips, then color steps in their order, then
    noise. Color images are read as uint8. If the model declares a float dtype, they are scaled to
    [0, 1].

    Args:
        model_feature_specification_fn: Takes a mode and returns the model's feature specs.
        model_label_specification_fn: Takes a mode and returns the model's label specs.
        steps: Instances of the classes in `t2r.preprocessors.image_steps`.
        source_size: The stored (height, width), or a dict of sizes by key. A height or width of
            None accepts any value. The default is the size that the model declares.
        keys: The keys of the images. The default is every feature with the shape (..., height,
            width, 1, 3 or 4), and every label with the size of such a feature. Labels are only
            cropped, resized and flipped, together with their image.
        groups: Lists of keys that share their random crops, flips and color changes, such as the
            color and depth images of one camera.
        depth_keys: The features to read as uint16 depth, in addition to those declared as uint16.
        depth_scale: The factor from stored depth to a float feature. The default converts
            millimeters to meters.

    Raises:
        T2RError: A key is not declared as an image, or `steps` do not produce its declared size.
    """

    steps: InitVar[Sequence[ImageStep]] = ()
    source_size: InitVar[SourceSize] = None
    keys: InitVar[Sequence[str] | None] = None
    groups: InitVar[KeyGroups] = ()
    depth_keys: Sequence[str] = ()
    depth_scale: float = 0.001

    _accepts_deferred = True

    def __post_init__(
        self,
        steps: Sequence[ImageStep],
        source_size: SourceSize,
        keys: Sequence[str] | None,
        groups: KeyGroups,
    ) -> None:
        for step in steps:
            if not isinstance(step, ImageStep):
                raise T2RError(
                    f"steps must contain image step instances, got {step!r}. In gin, write "
                    "@RandomCrop() with parentheses."
                )
        self._steps = steps
        self._geometry = GeometryTransform(steps)
        feature_specs = self.get_out_feature_specification(ModeKeys.TRAIN).to_dict()
        specs = self.get_out_label_specification(ModeKeys.TRAIN).to_dict() | feature_specs
        sizes = {key: spec.shape[-3:-1] for key, spec in specs.items() if _is_image(spec)}
        if keys is None:
            feature_sizes = [size for key, size in sizes.items() if key in feature_specs]
            keys = [key for key, size in sizes.items() if size in feature_sizes]
        grouped_keys = [key for group in groups for key in group]
        # Checkpoints record `_keys`, `_source_sizes` and `_group_of` as settings.
        self._keys = list(dict.fromkeys([*keys, *grouped_keys, *self.depth_keys]))
        self._source_sizes: Mapping[str, Sequence[int | None] | None]
        if isinstance(source_size, Mapping):
            self._source_sizes = dict(source_size)
        else:
            self._source_sizes = dict.fromkeys(self._keys, source_size)
        for key in [*self._keys, *self._source_sizes] or ["any feature"]:
            if key not in sizes:
                raise T2RError(
                    f"ImagePreprocessor requires '{key}' to be declared with the shape (..., "
                    f"height, width, channels). {format_suggestion(key, sizes)}"
                )
        self._group_of = _assign_groups(self._keys, groups, feature_specs)
        self._validate_sizes(specs)

    @override
    def get_accessed_paths(self) -> set[str]:
        return {f"{group}/{key}" for group in ("features", "labels") for key in self._keys}

    @override
    def _transform_in_feature_specification(self, specs: TensorSpecStruct) -> TensorSpecStruct:
        for key in self._select_keys(specs):
            spec = specs[key]
            is_depth = self._is_depth(key, spec)
            default_format = "png" if is_depth or spec.shape[-1] == 4 else "jpeg"
            specs[key] = spec.from_spec(
                spec,
                shape=self._get_source_shape(key, spec),
                dtype=tf.uint16 if is_depth else tf.uint8,
                data_format=spec.data_format or default_format,
            )
        return specs

    @override
    def _transform_in_label_specification(self, specs: TensorSpecStruct) -> TensorSpecStruct:
        for key in self._select_keys(specs):
            self.update_spec(specs, key, shape=self._get_source_shape(key, specs[key]))
        return specs

    @override
    def _preprocess_fn(self, features: TensorSpecStruct, labels: Labels, mode: ModeKeys) -> Batch:
        def draw_seed_pair() -> list[tf.Tensor | None]:
            if mode != ModeKeys.TRAIN:
                return [None, None]
            return tf.unstack(tf.random.split(self.next_seed()))

        group_seeds = {group: draw_seed_pair() for group in dict.fromkeys(self._group_of.values())}
        specs = self.get_out_feature_specification(mode)
        for key in self._select_keys(features):
            geometry_seed, color_seed = group_seeds[self._group_of[key]]
            noise_seed, _ = draw_seed_pair()
            dtype = specs[key].dtype
            is_depth = self._is_depth(key, specs[key])
            images = self._geometry.transform_images(
                features[key], geometry_seed, not is_depth, for_serving=mode == ModeKeys.PREDICT
            )
            if is_depth:
                images = augment_depth(images, self._steps, noise_seed, dtype, self.depth_scale)
            else:
                images = augment_color(images, self._steps, color_seed, noise_seed, dtype)
            features[key] = images
        if labels is not None:
            for key in self._select_keys(labels):
                geometry_seed, _ = group_seeds[self._group_of[key]]
                labels[key] = self._geometry.transform_images(labels[key], geometry_seed, False)
        return features, labels

    def _select_keys(self, entries: TensorSpecStruct) -> list[str]:
        return [key for key in self._keys if key in entries]

    def _is_depth(self, key: str, spec: ExtendedTensorSpec) -> bool:
        return key in self.depth_keys or spec.dtype == tf.uint16

    def _get_source_shape(self, key: str, spec: ExtendedTensorSpec) -> tf.TensorShape:
        size = self._source_sizes.get(key) or spec.shape[-3:-1]
        return tf.TensorShape([*spec.shape[:-3], *size, spec.shape[-1]])

    def _validate_sizes(self, specs: Mapping[str, ExtendedTensorSpec]) -> None:
        sizes = {key: self._get_source_shape(key, specs[key])[-3:-1] for key in self._keys}
        for key, size in sizes.items():
            if size != sizes[group_key := self._group_of[key]]:
                raise T2RError(
                    f"'{key}' has the source_size {size}, but '{group_key}' in the same group has "
                    f"{sizes[group_key]}."
                )
            output_size = self._geometry.compute_output_size(size)
            if not specs[key].shape[-3:-1].is_compatible_with(output_size):
                raise T2RError(
                    f"ImagePreprocessor.steps transform '{key}' from {size} to {output_size}, but "
                    f"the model declares {specs[key].shape[-3:-1]}."
                )


def _assign_groups(
    keys: list[str], groups: KeyGroups, feature_specs: Mapping[str, ExtendedTensorSpec]
) -> dict[str, str]:
    """Maps each key to the first key of its group. An ungrouped label joins the only image."""
    explicit_groups = {key: group[0] for group in groups for key in group}
    group_by_key = {key: key for key in keys} | explicit_groups
    feature_groups = list(dict.fromkeys(group_by_key[key] for key in keys if key in feature_specs))
    for key in keys:
        if feature_groups and key not in feature_specs and key not in explicit_groups:
            if len(feature_groups) > 1:
                raise T2RError(
                    f"The label '{key}' must be cropped and flipped with one of the images "
                    f"{feature_groups}. Put both keys in one list in ImagePreprocessor.groups."
                )
            group_by_key[key] = feature_groups[0]
    return group_by_key


def _is_image(spec: ExtendedTensorSpec) -> bool:
    return (spec.shape.rank or 0) >= 3 and spec.shape[-1] in (1, 3, 4)
