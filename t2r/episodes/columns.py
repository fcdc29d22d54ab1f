"""Resolves a spec's name to stored keys, and reads them with the spec's shape and dtype."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import tensorflow as tf

from t2r.episodes.dimensions import collect_dimensions
from t2r.episodes.reader import Episode, EpisodeReader
from t2r.errors import T2RError, format_suggestion
from t2r.graphs.assertions import GRAPH_ERRORS
from t2r.graphs.error_tags import extract_tag
from t2r.preprocessors.encoded_images import EncodedImages
from t2r.records.byte_formats import read_image_header
from t2r.schema.arrays import convert_to_array
from t2r.schema.key_resolver import KeyResolver, KeySelection
from t2r.specs import ExtendedTensorSpec

KeyNames = str | Sequence[str]  # A key, a slice such as 'state[:2]', or a list to concatenate.
_CHANNEL_COUNTS = (1, 3, 4)
_MIN_IMAGE_SIZE = 8
_MIN_UNNAMED_FRAME_SIZE = 32  # For a matrix whose name does not suggest an image.
_MIN_BYTE_RANGE_VALUE = 16
_IMAGE_NAME = re.compile("(?i)image|img|depth|cam|frame|pixels|gr[ae]y|mono")
_NON_IMAGE_NAME = re.compile("(?i)action|embed|token|feature|latent|point|cloud|trinsic")


class UnknownKeyError(T2RError):
    """No key of a dataset matches a name."""


class Column:
    """One or more keys of a dataset, optionally sliced, and concatenated along the last axis.

    Args:
        reader: The dataset.
        names: The names to resolve against `reader.keys`.
        first_episode: The episode from which `spec` is inferred.

    Attributes:
        spec: The spec of one step. Images have their channels last.
        is_encoded: Whether each step is the bytes of a JPEG or PNG file.
        value_count: The number of values in one step.
        encoded_bytes: The size of the first such file, or 0.
        pixel_range: '0..1' or '0..255' for RGB pixels, once a frame has shown which it is.

    Raises:
        UnknownKeyError: A name matches no key.
    """

    def __init__(self, reader: EpisodeReader, names: KeyNames, first_episode: Episode) -> None:
        names = [names] if isinstance(names, str) else names
        self.name = " + ".join(names)
        self._selections = [
            selection for name in names for selection in _resolve_name(name, reader, first_episode)
        ]
        sample = self._read_stored(first_episode, 0, 1)[0, ...]
        is_string = sample.dtype.hasobject and sample.ndim == 0
        header = read_image_header(sample.item()) if is_string else None
        self.is_encoded = header is not None
        self._stored_shape = header.shape if header else sample.shape
        self.value_count = math.prod(self._stored_shape)
        self.encoded_bytes = len(sample.item()) if header else 0
        self.pixel_range: str | None = None
        self._pixel_range_location = ""
        if header:
            dtype = tf.uint16 if header.bits == 16 else tf.uint8
            self.spec = ExtendedTensorSpec(header.shape, dtype, data_format=header.format)
            self.spec = self.spec.from_spec(self.spec, frame_rate=reader.frame_rate)
            return
        if sample.ndim == 3 and sample.dtype.kind == "f":  # A camera's first frame may be black.
            middle_step = first_episode.length // 2
            middle_frame = self._read_stored(first_episode, middle_step, middle_step + 1)[0]
            sample = max(sample, middle_frame, key=lambda frame: frame.max(initial=0))
        spec = _infer_spec(sample, self.name)
        self._is_channels_first = sample.ndim == 3 and spec.shape != sample.shape
        self._is_rgb = is_image_shape(spec) and spec.shape[2] == 3
        if self._is_rgb:
            self._validate_pixel_range(sample, first_episode.location)
        dimensions = collect_dimensions(reader, self._selections, first_episode, spec)
        self.spec = spec.from_spec(
            spec,
            dimension_names=dimensions.names,
            units=dimensions.units,
            frame_rate=reader.frame_rate,
        )

    def __str__(self) -> str:
        data_format = (self.spec.data_format or "").upper()
        return f"{self.spec.dtype.name} {self.spec.shape} {data_format}".strip()

    @property
    def stored_keys(self) -> set[str]:
        """The keys of the dataset that this column reads."""
        return {selection.key for selection in self._selections}

    def is_compatible_with(self, spec: ExtendedTensorSpec) -> bool:
        """Returns whether a step of this column can be read as `spec`."""
        shape, stored_shape = tuple(spec.shape), self._stored_shape
        if self.is_encoded and spec.dtype == tf.string:
            return not shape
        if self.is_encoded:
            is_gray_as_rgb = stored_shape[2] == 1 and shape == (*stored_shape[:2], 3)
            return (shape == stored_shape or is_gray_as_rgb) and spec.dtype == self.spec.dtype
        if (spec.dtype == tf.string) != (self.spec.dtype == tf.string):
            return False
        is_flattened = len(shape) <= 1 and math.prod(shape) == math.prod(stored_shape)
        accepted_shapes = map(_squeeze_shape, (stored_shape, self.spec.shape))
        return is_flattened or _squeeze_shape(shape) in accepted_shapes

    def read(
        self, episode: Episode, start: int, stop: int, spec: ExtendedTensorSpec | None = None
    ) -> np.ndarray:
        """Returns steps [start, stop) as `spec`, by default `self.spec`. Images stay encoded."""
        spec = self.spec if spec is None else spec
        values = self._read_stored(episode, start, stop)
        if self.is_encoded:
            return values
        description = f"{episode.location}: '{self.name}'"
        if values.shape[1:] != self._stored_shape:
            raise T2RError(
                f"{description} has the shape {values.shape[1:]}, but {self._stored_shape} in the "
                "first episode."
            )
        if self._is_rgb and (values.dtype.kind == "f" or self.pixel_range != "0..255"):
            self._validate_pixel_range(values, episode.location)
        if self._is_channels_first and _squeeze_shape(spec.shape) == _squeeze_shape(
            self.spec.shape
        ):
            values = np.moveaxis(values, 1, -1)
        # Some formats store pixels as floats.
        dtype = spec.array_spec.numpy_dtype
        values = convert_to_array(values, dtype, description, allow_integral_floats=True)
        return values.reshape(len(values), *spec.array_spec.step_shape)

    def is_short(self, episode: Episode) -> bool:
        """Returns whether the last step of `episode` is invalid in this column."""
        return any(key in episode.invalid_last_keys for key, _ in self._selections)

    def decode_images(
        self, files: np.ndarray, spec: ExtendedTensorSpec, location: str
    ) -> np.ndarray:
        """Returns the pixels of JPEG or PNG `files`. `location` prefixes any error message."""
        if not all(files):
            raise T2RError(f"{location}: an image of '{self.name}' is empty.")
        try:
            return create_image_decoder(spec)(tf.constant(files)).numpy()
        except GRAPH_ERRORS as error:
            headers = {str(read_image_header(file) or "non-image data") for file in files}
            reason = extract_tag(error) or "An image is corrupt."
            raise T2RError(
                f"{location}: '{self.name}' contains {' and '.join(sorted(headers))}, but the spec "
                f"is {spec.dtype.name} {spec.shape}. {reason}"
            ) from None

    def find_common_key(self, other: Column, episode: Episode) -> str | None:
        """Returns a stored key of which both columns read a common element, or None."""
        for own_selection, other_selection in itertools.product(
            self._selections, other._selections
        ):
            if own_selection.key == other_selection.key:
                indices = range(episode.read(own_selection.key, 0, 1).shape[-1])
                own_indices = set(indices[own_selection.last_axis or slice(None)])
                if own_indices.intersection(indices[other_selection.last_axis or slice(None)]):
                    return own_selection.key
        return None

    def _validate_pixel_range(self, pixels: np.ndarray, location: str) -> None:
        pixel_range = _find_pixel_range(pixels)
        if not self.pixel_range:
            self.pixel_range, self._pixel_range_location = pixel_range, location
        elif pixel_range not in (None, self.pixel_range):
            raise T2RError(
                f"{location}: the pixels of '{self.name}' are in {pixel_range}, but those of "
                f"{self._pixel_range_location} are in {self.pixel_range}. Store all images in one "
                "range, or use exclude_episodes."
            )

    def _read_stored(self, episode: Episode, start: int, stop: int) -> np.ndarray:
        arrays = []
        for key, last_axis in self._selections:
            values = episode.read(key, start, stop)
            if last_axis is None and len(self._selections) == 1:
                return values
            if values.ndim == 1:
                values = values[:, None]
            size = values.shape[-1]
            if last_axis and max((last_axis.start or 0) + 1, last_axis.stop or 0) > size:
                raise T2RError(f"'{self.name}' is out of range: a step has {size} values.")
            arrays.append(values[..., last_axis or slice(None)])
        if len({(array.shape[:-1], array.dtype.hasobject) for array in arrays}) > 1:
            types = ", ".join(f"{array.dtype} {array.shape[1:]}" for array in arrays)
            raise T2RError(
                f"{episode.location}: '{self.name}' cannot be concatenated from {types}."
            )
        return np.concatenate(arrays, -1)


def is_image_shape(spec: ExtendedTensorSpec) -> bool:
    """Returns whether `spec` is (height, width, 1, 3 or 4), with at least 8 pixels per side."""
    shape = spec.shape
    return shape.rank == 3 and shape[2] in _CHANNEL_COUNTS and min(shape[:2]) >= _MIN_IMAGE_SIZE


def _find_pixel_range(pixels: np.ndarray) -> str | None:
    """Returns None for dark frames, and for standardized pixels."""
    max_value = pixels.max(initial=0)
    if max_value >= _MIN_BYTE_RANGE_VALUE:
        return "0..255"
    return "0..1" if max_value <= 1 and pixels.min(initial=0) >= 0 and (pixels % 1).any() else None


def _is_frame_without_channels(sample: np.ndarray, name: str) -> bool:
    if sample.ndim != 2 or sample.dtype.kind not in "uf" or _NON_IMAGE_NAME.search(name):
        return False
    short_side, long_side = sorted(sample.shape)
    if _IMAGE_NAME.search(name):
        return short_side >= _MIN_IMAGE_SIZE
    return short_side >= _MIN_UNNAMED_FRAME_SIZE and long_side <= 4 * short_side


def _infer_spec(sample: np.ndarray, name: str) -> ExtendedTensorSpec:
    """Returns the spec of a step. Images are channels-last, and RGB is uint8 if its values are."""
    if _is_frame_without_channels(sample, name):
        sample = sample[..., None]
    spec = ExtendedTensorSpec.from_tensor(sample)
    if sample.ndim == 3 and not is_image_shape(spec):
        transposed_spec = spec.from_spec(spec, shape=(*sample.shape[1:], sample.shape[0]))
        spec = transposed_spec if is_image_shape(transposed_spec) else spec
    is_float_rgb = is_image_shape(spec) and spec.dtype.is_floating and spec.shape[2] == 3
    if is_float_rgb and sample.max() > 1 and np.array_equal(sample, sample.clip(0, 255).round()):
        return spec.from_spec(spec, dtype=tf.uint8)
    return spec


def _resolve_name(name: str, reader: EpisodeReader, episode: Episode) -> list[KeySelection]:
    if name in reader.keys:  # Avoids indexing all keys for each column of a wide table.
        return [KeySelection(name)]

    def is_numeric_scalar(key: str) -> bool:
        values = episode.read(key, 0, 1)
        return values.size == 1 and not values.dtype.hasobject

    if selections := KeyResolver(reader.keys, reader.path).find_selections(name, is_numeric_scalar):
        return selections
    raise UnknownKeyError(
        f"{reader.path} has no key '{name}'. {format_suggestion(name, reader.keys)}"
    )


def _squeeze_shape(shape: Iterable[int]) -> list[int]:
    return [size for size in shape if size != 1]


@functools.cache
def create_image_decoder(spec: ExtendedTensorSpec) -> Callable[[tf.Tensor], tf.Tensor]:
    """Returns a function that decodes a vector of JPEG or PNG files to pixels of `spec`."""
    decode_files = tf.function(
        lambda files: EncodedImages(files, spec).compute_tensor(), autograph=False
    )
    return decode_files.get_concrete_function(tf.TensorSpec([None], tf.string))
