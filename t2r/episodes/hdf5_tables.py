"""Presents the groups of HDF5 files as tables, and rejects data that a file does not store."""

import functools
import io
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, override

import numpy as np
from PIL import Image

from t2r.episodes.limits import MAX_KEYS, validate_count, validate_step_shape
from t2r.episodes.step_arrays import convert_image_rows
from t2r.episodes.table import Table

if TYPE_CHECKING:
    import h5py

# ALOHA's JPEG sizes, and D4RL's description of the behavior policy.
_METADATA_PREFIXES = ("compress_len", "metadata/")


class Hdf5Table(Table):
    """The arrays below one group. Nested groups give keys such as `obs/eef_pos`.

    Args:
        location: Names the table.
        open_group: Returns the group. Its file may be closed between calls.
        fill_missing_chunks: Whether to read chunks that were never written as the fill value.
        has_opencv_jpegs: Whether the JPEG files were encoded by OpenCV, which reverses channels.
    """

    def __init__(
        self,
        location: str,
        open_group: Callable[[], h5py.Group],
        fill_missing_chunks: bool,
        has_opencv_jpegs: bool = False,
    ) -> None:
        self.location = location
        self.shapes = _LazyShapes(open_group)
        self._open_group = open_group
        self._fill_missing_chunks = fill_missing_chunks
        self._has_opencv_jpegs = has_opencv_jpegs
        self._complete_keys: set[str] = set()

    @override
    def read_array(self, key: str, index: tuple[int | slice, ...]) -> np.ndarray:
        array = get_node(self._open_group(), key)
        if key not in self._complete_keys and not self._fill_missing_chunks:
            _validate_storage(array)
            self._complete_keys.add(key)
        values = np.asarray(array[index], array.dtype)
        if self._has_opencv_jpegs and values.ndim == 2:
            images = convert_image_rows(values)
            if images is not values and any(image.startswith(b"\xff\xd8") for image in images):
                return np.stack(list(map(_decode_opencv_jpeg, images)))
        return values


class _LazyShapes(Mapping[str, tuple[int, ...]]):
    """Opens an array only when its shape is needed, since a file can have millions of arrays."""

    def __init__(self, open_group: Callable[[], h5py.Group]) -> None:
        self._open_group = open_group
        self._shapes: dict[str, tuple[int, ...]] = {}

    def __getitem__(self, key: str) -> tuple[int, ...]:
        if key not in self._shapes:
            if is_group(node := get_node(self._open_group(), key)):
                raise KeyError(key)
            self._shapes[key] = node.shape or ()
        return self._shapes[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    @functools.cached_property
    def _keys(self) -> list[str]:
        shapes = dict(itertools.islice(_list_shapes(self._open_group()), MAX_KEYS + 1))
        validate_count(len(shapes), MAX_KEYS, "or more keys")
        self._shapes |= shapes
        return [key for key in shapes if not key.startswith(_METADATA_PREFIXES)]


def get_node(group: h5py.Group, path: str) -> h5py.Group | h5py.Dataset:
    """Returns the node at `path`, and rejects links and storage that refer to other files."""
    import h5py

    node = group
    for name in path.split("/"):
        if not node.id.links.exists(name.encode()):
            raise KeyError(path)
        is_external = node.id.links.get_info(name.encode()).type == h5py.h5l.TYPE_EXTERNAL
        if is_external or (child := node[name]).id.fileno != node.id.fileno:
            raise ValueError(f"'{path}' refers to another file")
        node = child
    if isinstance(node, h5py.Dataset) and (node.external or node.is_virtual):
        raise ValueError(f"'{path}' refers to another file")
    return node


def is_group(node: h5py.Group | h5py.Dataset) -> bool:
    """Returns whether `node` is a group."""
    return isinstance(node, Mapping)


def _list_shapes(group: h5py.Group, prefix: str = "") -> Iterator[tuple[str, tuple[int, ...]]]:
    for name in group:
        child = get_node(group, name)
        if is_group(child):
            yield from _list_shapes(child, f"{prefix}{name}/")
        else:
            yield prefix + name, child.shape or ()


def _validate_storage(array: h5py.Dataset) -> None:
    """HDF5 returns the fill value for data that was declared and never written."""
    if array.chunks:
        chunk_count = math.prod(
            math.ceil(size / chunk_size)
            for size, chunk_size in zip(array.shape, array.chunks, strict=True)
        )
        is_complete = array.id.get_num_chunks() >= chunk_count
    else:
        is_complete = array.id.get_storage_size() or not array.size
    if not is_complete:
        raise ValueError(
            f"its shape is {array.shape}, but the file does not store all of that data. If the "
            f"unwritten values are meant to be {array.fillvalue}, set fill_missing_chunks=True"
        )


def _decode_opencv_jpeg(data: bytes) -> np.ndarray:
    """Returns the array that was passed to `cv2.imencode`, as the robot's camera provides it."""
    if not data:
        raise ValueError("an image is empty")
    image = Image.open(io.BytesIO(data))
    validate_step_shape((*image.size, 3))
    return np.atleast_3d(np.asarray(image))[..., ::-1]
