"""Reads the image files that a column of a CSV file names."""

import io
import os
import posixpath
import re
from collections.abc import Callable

import numpy as np
from PIL import Image

from t2r.errors import T2RError
from t2r.io import filesystem
from t2r.io.csv import IMAGE_SUFFIXES

_SUFFIXES = tuple(suffix.encode() for suffix in IMAGE_SUFFIXES)
_ENCODED_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n")
_PATH_ROOT = re.compile(r"[A-Za-z]:/|[A-Za-z][\w+.-]*://|~?/")
_MAX_SAMPLE_ROWS = 100


def has_image_paths(values: np.ndarray) -> bool:
    """Returns whether most nonempty cells in a sample of a column end with an image suffix."""
    if not values.dtype.hasobject:
        return False
    cells = list(filter(None, values[:: len(values) // _MAX_SAMPLE_ROWS + 1]))
    return 2 * sum(cell.lower().endswith(_SUFFIXES) for cell in cells) > len(cells)


class ImageColumn:
    """The images of one column, which are read on demand.

    A path is relative to the CSV file. If its directory does not exist, or it is an absolute path
    outside the dataset, its longest trailing components that exist next to the CSV file are used.

    Args:
        cells: The paths as bytes, with slashes or backslashes.
        csv_path: The location of the CSV file.
        dataset_directory: No file outside this directory is read.
        describe_row: Returns the location of a row's cell, for error messages.
    """

    def __init__(
        self,
        cells: np.ndarray,
        csv_path: str,
        dataset_directory: str,
        describe_row: Callable[[int], str],
    ) -> None:
        self._cells = cells
        self._describe_row = describe_row
        self._csv_directory = _normalize_path(posixpath.dirname(csv_path))
        self._dataset_directory = _normalize_path(dataset_directory)
        self._directories: dict[str, str | None] = {}
        self._paths = [self._resolve_path(cell.decode()) for cell in cells]
        first_rows: dict[str, int] = {}
        for row, path in enumerate(self._paths):
            other_cell = cells[first_rows.setdefault(path, row)] if path else cells[row]
            if other_cell != cells[row] and _normalize_cell(other_cell) != _normalize_cell(
                cells[row]
            ):
                raise T2RError(
                    f"{describe_row(row)}: {cells[row].decode()} and {other_cell.decode()} both "
                    f"resolve to {path}. Make the paths relative to the CSV file."
                )

    def read_images(self, rows: range) -> np.ndarray:
        """Returns the bytes of JPEG and PNG files, or the pixels of images in other formats.

        Raises:
            T2RError: An image is missing, corrupt or outside the dataset's directory.
        """
        images = list(map(self._read_image, rows))
        if all(isinstance(image, bytes) for image in images):
            return np.array(images, object)
        for row, image in zip(rows, images, strict=True):
            if np.shape(image) != np.shape(images[0]):
                raise T2RError(
                    f"{self._describe_row(row)}: {self._paths[row]} differs from "
                    f"{self._paths[rows[0]]} in its format or size."
                )
        return np.stack(images)

    def validate_files(self, rows: range) -> None:
        """Raises a T2RError that names the first image of `rows` that does not exist."""
        for row in rows:
            if not filesystem.is_file(path := self._get_path(row)):
                raise T2RError(f"{self._describe_row(row)}: the image {path} does not exist.")

    def _read_image(self, row: int) -> bytes | np.ndarray:
        path = self._get_path(row)
        try:
            content = filesystem.read_bytes(path)
            if content.startswith(_ENCODED_SIGNATURES):
                return content
            with Image.open(io.BytesIO(content), formats=("BMP", "TIFF", "WEBP", "PPM")) as image:
                return np.atleast_3d(image.convert("RGB") if image.mode == "P" else image)
        except FileNotFoundError:
            problem = "does not exist"
        except Image.UnidentifiedImageError:
            problem = "is not a JPEG, PNG, BMP, TIFF, WebP or PPM file"
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            problem = f"cannot be read: {error}"
        raise T2RError(f"{self._describe_row(row)}: the image {path} {problem}.")

    def _get_path(self, row: int) -> str:
        if path := self._paths[row]:
            return path
        if not (text := self._cells[row].decode()):
            raise T2RError(f"{self._describe_row(row)}: the cell is empty.")
        raise T2RError(
            f"{self._describe_row(row)}: the image {text} is outside the dataset's directory "
            f"{self._dataset_directory}."
        )

    def _resolve_path(self, text: str) -> str | None:
        directory, name = posixpath.split(text.replace("\\", "/"))
        if directory not in self._directories:
            self._directories[directory] = self._resolve_directory(directory, name)
        resolved_directory = self._directories[directory]
        if resolved_directory is None or name in ("", ".", ".."):
            return None
        return posixpath.join(resolved_directory, name)

    def _resolve_directory(self, directory: str, name: str) -> str | None:
        """Returns the location of the `directory` of the image `name`, or None if it is outside."""
        root_match = _PATH_ROOT.match(f"{directory}/") if directory else None
        is_native = not root_match or (
            root_match[0] == "/" and filesystem.is_local(self._csv_directory)
        )
        location = _normalize_path(posixpath.join(self._csv_directory, directory))
        is_contained = is_native and f"{location}/".startswith(
            self._dataset_directory.rstrip("/") + "/"
        )
        if is_contained and (not directory or filesystem.is_directory(location)):
            return location
        components = posixpath.normpath(directory[root_match.end() if root_match else 0 :]).split(
            "/"
        )
        if ".." in components:
            return location if is_contained else None
        for start in range(len(components)):
            candidate = _normalize_path(posixpath.join(self._csv_directory, *components[start:]))
            if filesystem.is_directory(candidate):
                return candidate
        # The images may be next to the CSV file. Otherwise, errors show the most likely location.
        if filesystem.is_file(posixpath.join(self._csv_directory, name)):
            return self._csv_directory
        return location if is_contained else posixpath.join(self._csv_directory, components[-1])


def _normalize_cell(cell: bytes) -> bytes:
    return posixpath.normpath(cell.replace(b"\\", b"/"))


def _normalize_path(path: str) -> str:
    """Removes '.' and '..' from a path or a URL, and makes a local path absolute."""
    if scheme := filesystem.get_scheme(path):
        return f"{scheme}://{posixpath.normpath(path.removeprefix(f'{scheme}://'))}"
    return os.path.abspath(path)
