"""Crops, resizes and flips images, using the JPEG decoder's cropping and downscaling if it can."""

import functools
import itertools
from collections.abc import Callable, Sequence

import tensorflow as tf

from t2r.errors import T2RError
from t2r.graphs.assertions import assert_in_graph
from t2r.preprocessors.deferred import materialize_deferred
from t2r.preprocessors.encoded_images import EncodedImages, Window, crop_and_downscale, map_images
from t2r.preprocessors.image_steps import CenterCrop, RandomCrop, RandomFlip, Resize, SizedStep

type Size = Sequence[int | tf.Tensor]  # (height, width)
type Images = tf.Tensor | EncodedImages
# Takes a window and a downscaling ratio, and returns (frames, height, width, channels).
type _ReadFn = Callable[[Window | None, int], tf.Tensor]


class GeometryTransform:
    """Applies the crops, resizes and flips among `steps`.

    Encoded images and arrays use the same windows and downscaling ratios, so that a model gets the
    same input from a record as from a camera.
    """

    def __init__(self, steps: Sequence[object]) -> None:
        self._steps = [step for step in steps if isinstance(step, SizedStep)]
        self._flips = [step for step in steps if isinstance(step, RandomFlip)]
        self._leading_crops = list(
            itertools.takewhile(lambda step: not isinstance(step, Resize), self._steps)
        )

    def compute_output_size(self, image_size: Sequence[int | None]) -> tuple[int | None, ...]:
        """Returns the (height, width) after all steps, for an input of `image_size`.

        Raises:
            T2RError: A crop is larger than its input.
        """
        for step in self._steps:
            for input_length, length in zip(image_size, step.size, strict=True):
                if not isinstance(step, Resize) and length > (input_length or length):
                    raise T2RError(f"{step} is larger than its input size, {tuple(image_size)}.")
            image_size = step.size
        return tuple(image_size)

    def transform_images(
        self, images: Images, seed: tf.Tensor | None, interpolate: bool, for_serving: bool = False
    ) -> tf.Tensor:
        """Transforms images with the shape (batch, ..., height, width, channels).

        Args:
            images: Pixels or encoded images.
            seed: The seed of the crops and flips. With None, crops are centered and nothing flips.
            interpolate: Whether resizing is bilinear instead of nearest neighbor. The result is
                then float32, with the value range of the input.
            for_serving: Whether to prefer ops that are fast in LiteRT.
        """
        is_random = seed is not None and any(isinstance(step, RandomCrop) for step in self._steps)
        transform_frames = functools.partial(self._transform_frames, seed, interpolate)
        if self._steps and isinstance(images, EncodedImages):
            images = images.dispatch_by_format(transform_frames)
        else:
            images = tf.convert_to_tensor(materialize_deferred(images))
            if is_random:
                images = transform_frames(images)
            elif self._steps:
                images = self._transform_batch(images, interpolate, for_serving)
        return images if seed is None else self._flip_images(images, tf.random.fold_in(seed, 1))

    def _transform_batch(
        self, images: tf.Tensor, interpolate: bool, for_serving: bool
    ) -> tf.Tensor:
        """Applies the same window to all frames, without a loop."""
        frames = _flatten_to_frames(images)
        if frames.dtype == tf.uint16:  # LiteRT supports only casts of this dtype.
            frames = tf.cast(frames, tf.float32)
        read_frames = functools.partial(crop_and_downscale, frames, for_serving=for_serving)
        frames = self._apply_steps(read_frames, _get_size(frames), None, interpolate)
        frames = frames if interpolate else tf.cast(frames, images.dtype)
        frame_shape = [*self.compute_output_size(images.shape[-3:-1]), images.shape[-1]]
        result = tf.reshape(frames, tf.concat([tf.shape(images)[:-3], frame_shape], 0))
        return tf.ensure_shape(result, [*images.shape[:-3], *frame_shape])

    def _transform_frames(
        self, seed: tf.Tensor | None, interpolate: bool, images: Images
    ) -> tf.Tensor:
        """Transforms one frame at a time. The frames of an example share their crop positions."""
        if isinstance(images, EncodedImages):
            leading_shape, frames = tf.shape(images.contents), tf.reshape(images.contents, [-1])
        else:
            leading_shape, frames = tf.shape(images)[:-3], _flatten_to_frames(images)
        samples_shape = [leading_shape[0], len(self._steps), 2]
        samples = None if seed is None else tf.random.stateless_uniform(samples_shape, seed)
        frames_per_example = tf.reduce_prod(leading_shape[1:])
        size = images.shape[-3:-1]

        def transform_frame(index: tf.Tensor) -> tf.Tensor:
            positions = None if samples is None else samples[index // frames_per_example]
            frame = frames[index]
            if isinstance(images, EncodedImages) and not size.is_fully_defined():
                frame = images.decode_image(frame)

            def read_frame(window: Window | None, ratio: int) -> tf.Tensor:
                if frame.dtype == tf.string:
                    return images.decode_image(frame, window, ratio)[None]
                return crop_and_downscale(frame[None], window, ratio)

            frame_size = size if size.is_fully_defined() else _get_size(frame)
            return self._apply_steps(read_frame, frame_size, positions, interpolate)[0]

        has_resize = self._leading_crops != self._steps
        dtype = tf.float32 if interpolate and has_resize else images.dtype
        frame_spec = tf.TensorSpec([*self.compute_output_size(size), images.shape[-1]], dtype)
        result = map_images(transform_frame, leading_shape, frame_spec)
        return tf.ensure_shape(result, images.shape[:-3] + frame_spec.shape)

    def _apply_steps(
        self, read_frames: _ReadFn, image_size: Size, positions: tf.Tensor | None, interpolate: bool
    ) -> tf.Tensor:
        """Merges the leading crops into one read, and then applies the remaining steps.

        `positions` has a relative (y, x) in [0, 1) for each step, or is None for centered crops.
        """
        source_size = tuple(image_size)
        top = left = 0
        for index, crop in enumerate(self._leading_crops):
            crop_top, crop_left = _compute_crop_origin(crop, image_size, positions, index)
            top, left = top + crop_top, left + crop_left
            image_size = crop.size
        later_steps = self._steps[len(self._leading_crops) :]
        ratio = _choose_ratio(image_size, later_steps[0].size) if later_steps else 1
        window = [value // ratio for value in (top, left, *image_size)]
        image_size = window[2:]
        is_divisible = all(isinstance(length, int) and not length % ratio for length in source_size)
        if not interpolate:  # The window of the color images in the group, at full resolution.
            frames = read_frames([value * ratio for value in window], 1)
        else:
            frames = read_frames(window if self._leading_crops or not is_divisible else None, ratio)

        for index, step in enumerate(later_steps, len(self._leading_crops)):
            if isinstance(step, Resize):
                frames = _resize_frames(frames, image_size, step.size, interpolate)
            else:
                origin = _compute_crop_origin(step, image_size, positions, index)
                frames = crop_and_downscale(frames, [*origin, *step.size], 1)
            image_size = step.size
        return frames

    def _flip_images(self, images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        axes = {-2 for flip in self._flips if flip.horizontal}
        axes |= {-3 for flip in self._flips if flip.vertical}
        for axis in sorted(axes):
            shape = [tf.shape(images)[0], *[1] * (images.shape.rank - 1)]
            is_flipped = tf.random.stateless_uniform(shape, tf.random.fold_in(seed, -axis)) < 0.5
            images = tf.where(is_flipped, tf.reverse(images, [axis]), images)
        return images


def _flatten_to_frames(images: tf.Tensor) -> tf.Tensor:
    if images.shape.rank == 4:
        return images
    return tf.reshape(images, [-1, *_get_size(images), images.shape[-1]])


def _get_size(images: tf.Tensor) -> Size:
    return [images.shape[axis] or tf.shape(images)[axis] for axis in (-3, -2)]


def _compute_crop_origin(
    crop: SizedStep, image_size: Size, positions: tf.Tensor | None, step_index: int
) -> Size:
    """Returns the (top, left) of `crop` in an image of `image_size`."""
    margins = [
        length - crop_length for length, crop_length in zip(image_size, crop.size, strict=True)
    ]
    if any(map(tf.is_tensor, margins)):
        assert_in_graph(tf.stack(margins) >= 0, f"An image is smaller than {crop}.")
    if isinstance(crop, CenterCrop) or positions is None:
        return [margin // 2 for margin in margins]
    max_origin = tf.stack(margins)
    origin = tf.cast(positions[step_index] * tf.cast(max_origin + 1, tf.float32), tf.int32)
    return tf.unstack(tf.minimum(origin, max_origin))


def _choose_ratio(image_size: Size, target_size: Size) -> int:
    """Returns the decoder's largest downscaling ratio whose result is at least `target_size`."""
    if any(map(tf.is_tensor, image_size)):
        return 1
    max_ratio = min(image_size[0] // target_size[0], image_size[1] // target_size[1])
    return max((ratio for ratio in (2, 4, 8) if ratio <= max_ratio), default=1)


def _resize_frames(
    frames: tf.Tensor, image_size: Size, target_size: Size, interpolate: bool
) -> tf.Tensor:
    if not interpolate:
        return tf.image.resize(frames, target_size, "nearest")
    lengths = zip(image_size, target_size, strict=True)
    antialias = any(tf.is_tensor(length) or length > 2 * target for length, target in lengths)
    frames = tf.cast(frames, tf.float32)  # LiteRT cannot resize uint8 inputs to float outputs.
    return tf.image.resize(frames, target_size, "bilinear", antialias=antialias)
