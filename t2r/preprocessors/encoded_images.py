"""JPEG and PNG images that are decoded only when, and as far as, their pixels are needed."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import override

import keras
import tensorflow as tf

from t2r.graphs.assertions import assert_in_graph
from t2r.preprocessors.deferred import Deferred
from t2r.specs import ExtendedTensorSpec

MAX_IMAGE_PIXELS = 2**26

# (top, left, height, width), in pixels of the downscaled image.
Window = Sequence[int | tf.Tensor]

# TensorFlow's default method is faster but less accurate, and disagrees with Pillow and OpenCV.
_DCT_METHOD = "INTEGER_ACCURATE"
_START_OF_FRAME_MARKERS = [0xC0 + kind for kind in range(16) if kind not in (4, 8, 12)]
_FRAME_HEADER_BYTES = 10  # The marker, length, precision, height, width and channel count.
_DECODE_CHUNK_SIZE = 16  # One loop iteration costs 20% of decoding a small image.
_PNG_SIGNATURE = list(b"\x89PNG")
# The PNG color types that decode losslessly, by channel count: gray 0, RGB 2, palette 3, RGBA 6.
_PNG_COLOR_TYPES = {1: [0], 3: [0, 2, 3], 4: [3, 6]}
_SIZE_HINT = "Resize in a preprocessor, or change the spec."
_CHANNELS_HINT = "Declare the channels that the image has."
_BIT_DEPTH_HINT = "Declare uint8 for an 8-bit image, and uint16 for a 16-bit one."


@dataclasses.dataclass(frozen=True)
class EncodedImages(Deferred):
    """A tensor of encoded images that reports the shape and dtype of the decoded pixels.

    A preprocessor can decode only the region that it needs, at a reduced scale.

    Attributes:
        contents: A string tensor with the bytes of each image. An empty string is padding.
        spec: The spec of the decoded images.
        are_validated_jpegs: Whether all images are JPEGs whose headers match `spec`.
    """

    contents: tf.Tensor
    spec: ExtendedTensorSpec
    are_validated_jpegs: bool = False

    @property
    @override
    def shape(self) -> tf.TensorShape:
        return self.contents.shape.concatenate(self.spec.shape[-3:])

    @property
    @override
    def dtype(self) -> tf.DType:
        return self.spec.dtype

    @override
    def compute_tensor(self) -> tf.Tensor:
        return self.dispatch_by_format(EncodedImages._decode_all_images)

    def dispatch_by_format(self, decode_images: Callable[[EncodedImages], tf.Tensor]) -> tf.Tensor:
        """Calls `decode_images`, on a fast path if all images are JPEGs with the same header.

        The fast path validates one header. Validating each slows small images by a sixth.
        """
        if self.shape[-1] == 4 or self.dtype != tf.uint8:  # JPEG cannot represent these images.
            return decode_images(self)
        first_image_bytes = tf.strings.reduce_join(tf.reshape(self.contents, [-1])[:1])
        header = _extract_jpeg_header(first_image_bytes)
        has_same_header = tf.strings.substr(self.contents, 0, tf.strings.length(header)) == header

        def decode_validated_jpegs() -> tf.Tensor:
            with tf.control_dependencies(self._create_jpeg_assertions(first_image_bytes)):
                contents = tf.identity(self.contents)
            return decode_images(EncodedImages(contents, self.spec, are_validated_jpegs=True))

        use_fast_path = _is_jpeg(header) & tf.reduce_all(has_same_header)
        return tf.cond(use_fast_path, decode_validated_jpegs, lambda: decode_images(self))

    def decode_image(
        self, image_bytes: tf.Tensor, window: Window | None = None, ratio: int = 1
    ) -> tf.Tensor:
        """Decodes one image. Its header is validated against the spec before pixels are allocated.

        Args:
            image_bytes: One element of `contents`.
            window: The region to decode. The default is the full image.
            ratio: The downscaling factor: 1, 2, 4 or 8.
        """

        def decode_png_or_padding() -> tf.Tensor:
            image = tf.cond(
                image_bytes == b"", self._create_padding, lambda: self._decode_png(image_bytes)
            )
            return crop_and_downscale(image[None], window, ratio)[0]

        def decode_jpeg() -> tf.Tensor:
            channel_count = min(self.shape[-1], 3)
            options = {"channels": channel_count, "ratio": ratio, "dct_method": _DCT_METHOD}
            assertions = (
                [] if self.are_validated_jpegs else self._create_jpeg_assertions(image_bytes)
            )
            with tf.control_dependencies(assertions):
                if window is None:
                    return tf.cast(tf.io.decode_jpeg(image_bytes, **options), self.dtype)
                return tf.cast(
                    tf.io.decode_and_crop_jpeg(image_bytes, window, **options), self.dtype
                )

        if self.are_validated_jpegs:
            return decode_jpeg()
        return tf.cond(_is_jpeg(image_bytes), decode_jpeg, decode_png_or_padding)

    def _decode_all_images(self) -> tf.Tensor:
        max_chunk_size = _DECODE_CHUNK_SIZE if self.are_validated_jpegs else 1
        chunk_size = math.gcd(self.contents.shape.num_elements() or 1, max_chunk_size)
        chunks = tf.reshape(self.contents, [-1, chunk_size])
        images = map_images(
            lambda index: tf.stack(list(map(self.decode_image, tf.unstack(chunks[index])))),
            tf.shape(chunks)[:1],
            tf.TensorSpec([chunk_size, *self.shape[-3:]], self.dtype),
        )
        shape = tf.concat([tf.shape(self.contents), tf.shape(images)[2:]], 0)
        return tf.ensure_shape(tf.reshape(images, shape), self.shape)

    def _create_jpeg_assertions(self, image_bytes: tf.Tensor) -> list[tf.Operation]:
        jpeg_shape = tf.image.extract_jpeg_shape(image_bytes)
        assertions = self._create_size_assertions(jpeg_shape[:2])
        if self.dtype != tf.uint8:
            assertions.append(assert_in_graph(False, _BIT_DEPTH_HINT))
        if self.shape[-1] != 3:
            is_grayscale = self.shape[-1] == 1 and jpeg_shape[2] == 1
            assertions.append(assert_in_graph(is_grayscale, _CHANNELS_HINT))
        return assertions

    def _decode_png(self, image_bytes: tf.Tensor) -> tf.Tensor:
        header = tf.cast(tf.io.decode_raw(image_bytes, tf.uint8, fixed_length=26), tf.int64)
        width_height = tf.reduce_sum(tf.reshape(header[16:24], [2, 4]) * [2**24, 2**16, 256, 1], 1)
        color_type = header[25]
        bit_depth = tf.where(color_type == 3, tf.constant(8, tf.int64), header[24])
        is_png = header[:4] == _PNG_SIGNATURE
        is_lossless = tf.reduce_any(color_type == _PNG_COLOR_TYPES[self.shape[-1]])
        assertions = [
            assert_in_graph(is_png, "Only JPEG and PNG images can be decoded."),
            *self._create_size_assertions(width_height[::-1]),
            assert_in_graph(is_lossless, _CHANNELS_HINT),
            assert_in_graph(bit_depth == 8 * self.dtype.size, _BIT_DEPTH_HINT),
        ]
        with tf.control_dependencies(assertions):
            return tf.io.decode_png(image_bytes, self.shape[-1], self.dtype)

    def _create_size_assertions(self, actual_size: tf.Tensor) -> list[tf.Operation]:
        static_size = self.shape[-3:-1]
        if static_size.is_fully_defined():
            return [assert_in_graph(actual_size == static_size.as_list(), _SIZE_HINT)]
        expected_size = tf.constant([length or 0 for length in static_size], actual_size.dtype)
        is_within_limit = tf.reduce_prod(tf.cast(actual_size, tf.float64)) <= MAX_IMAGE_PIXELS
        return [
            assert_in_graph((expected_size == 0) | (actual_size == expected_size), _SIZE_HINT),
            assert_in_graph(is_within_limit, f"The limit is {MAX_IMAGE_PIXELS:,} pixels."),
        ]

    def _create_padding(self) -> tf.Tensor:
        value = tf.cast(self.spec.varlen_default_value or 0, self.dtype)
        return tf.fill([length or 1 for length in self.shape[-3:]], value)


def _is_jpeg(image_bytes: tf.Tensor) -> tf.Tensor:
    return tf.strings.substr(image_bytes, 0, 2) == b"\xff\xd8"


def _extract_jpeg_header(image_bytes: tf.Tensor) -> tf.Tensor:
    """Returns the prefix that ends with the last frame header. A thumbnail's header comes first."""
    data = tf.io.decode_raw(image_bytes, tf.uint8)
    marker_offsets = tf.cast(tf.where(data[:-1] == 0xFF)[:, 0], tf.int32)
    markers = tf.gather(data, marker_offsets + 1)
    is_frame_header = tf.reduce_any(markers[:, None] == _START_OF_FRAME_MARKERS, 1)
    end_offsets = tf.where(is_frame_header, marker_offsets + _FRAME_HEADER_BYTES, 0)
    return tf.strings.substr(image_bytes, 0, tf.maximum(tf.reduce_max(end_offsets), 0))


def crop_and_downscale(
    frames: tf.Tensor, window: Window | None, ratio: int, for_serving: bool = False
) -> tf.Tensor:
    """Crops frames and averages blocks of pixels, as the JPEG decoder does for an encoded image.

    Args:
        frames: Pixels with the shape (frames, height, width, channels).
        window: The region to keep, or None for the full image.
        ratio: The side length of a block.
        for_serving: Whether to use ops that are fast in LiteRT. The values are the same.
    """
    if window is not None:
        top, left, height, width = (value * ratio for value in window)
        frames = tf.slice(frames, [0, top, left, 0], [-1, height, width, -1])
    if ratio == 1:
        return frames
    if for_serving:  # LiteRT is slow at adding rows.
        means = tf.nn.avg_pool2d(tf.cast(frames, tf.float32), ratio, ratio, "VALID")
    else:  # TensorFlow is slow at pooling images with few channels.
        _, height, width, channel_count = keras.ops.shape(frames)
        rows = tf.unstack(tf.reshape(frames, [-1, ratio, width * channel_count]), ratio, 1)
        row_sums = tf.add_n([tf.cast(row, tf.float32) for row in rows])
        row_sums = tf.reshape(row_sums, [-1, height // ratio, width, channel_count])
        means = tf.nn.avg_pool2d(row_sums, (1, ratio), (1, ratio), "VALID") / ratio
    return tf.cast(tf.round(means), frames.dtype)


def map_images(
    create_image: Callable[[tf.Tensor], tf.Tensor], leading_shape: tf.Tensor, spec: tf.TensorSpec
) -> tf.Tensor:
    """Calls `create_image` with each flat index, and returns (*leading_shape, *spec.shape)."""
    images = tf.map_fn(
        lambda index: tf.ensure_shape(create_image(index), spec.shape),
        tf.range(tf.reduce_prod(leading_shape)),
        fn_output_signature=spec,
        parallel_iterations=1 if tf.executing_eagerly() else 8,
    )
    images = tf.reshape(images, tf.concat([leading_shape, tf.shape(images)[1:]], 0))
    return tf.ensure_shape(images, [None] * leading_shape.shape[0] + spec.shape.as_list())
