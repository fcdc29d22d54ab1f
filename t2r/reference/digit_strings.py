"""Reads strings of handwritten digits from left to right, one column of pixels at a time."""

import os
import zlib
from pathlib import Path
from typing import Any, override

import gin
import keras
import numpy as np
import tensorflow as tf
from absl import logging

from t2r.data import DefaultRecordInputGenerator, RecordWriter
from t2r.errors import T2RError, require_positive
from t2r.io.filesystem import PathLike
from t2r.models.ctc_model import CTCModel
from t2r.modes import ModeKeys
from t2r.preprocessors import NoOpPreprocessor
from t2r.progress import create_progress_bar
from t2r.specs import ExtendedTensorSpec, TensorSpecStruct
from t2r.training import Run

_IMAGE_SIZE = 28
_MAX_DIGITS = 8
_MAX_GAP_COLUMNS = 6
_MARGIN_COLUMNS = 8  # Blank columns at the end, in which a causal model can emit the last digit.
_HELD_OUT_FRACTION = 0.2
_STRING_CHUNK_SIZE = 500
_PLOTTED_STRING_COUNT = 12
_FEATURES = {"columns": ExtendedTensorSpec((None, _IMAGE_SIZE), tf.uint8, data_format="raw")}
_LABELS = {"digits": ExtendedTensorSpec((None,), tf.int64, is_ragged=True)}
_SOURCE_SPECS = {
    "image_floats": ExtendedTensorSpec((_IMAGE_SIZE * _IMAGE_SIZE,), tf.float32),
    "image_class": ExtendedTensorSpec((), tf.int64),
}


@gin.configurable
class DigitStringModel(CTCModel):
    """Predicts `digits` from the `columns` of an image that is 28 pixels high and of any width.

    Args:
        network: A Keras network that maps (batch, time, features) to (batch, time, width).
        **kwargs: Arguments of `CTCModel`.
    """

    def __init__(self, network: keras.Layer = gin.REQUIRED, **kwargs: Any) -> None:
        super().__init__(network, _FEATURES, _LABELS, classes=10, **kwargs)

    @override
    def join_frames(self, features: TensorSpecStruct, mode: ModeKeys) -> tf.Tensor:
        return super().join_frames(features, mode) / 255


@gin.configurable
def compose_digit_strings(
    source: PathLike, folder: PathLike, held_out: bool = False, strings: int = 1000, seed: int = 0
) -> str:
    """Writes records of 1 to 8 digits each, unless they exist, and returns their path.

    Args:
        source: Records with 784 `image_floats`, in which ink is high, and an `image_class`.
        folder: The parent directory of the dataset.
        held_out: Whether to use the held-out fifth of the digits, undistorted. Otherwise the
            training digits are used, with a new random distortion in each string.
        strings: The number of strings.
        seed: The seed of the strings. It does not affect which digits are held out.
    """
    require_positive(strings=strings)
    images, classes = _read_digits(source, held_out)
    source_checksum = zlib.crc32(images.tobytes() + classes.tobytes())
    split = "held-out" if held_out else "training"
    path = (
        Path(folder).expanduser() / f"{strings}-{split}-strings-{source_checksum:08x}-seed-{seed}"
    )
    if path.exists():
        return str(path)
    logging.info(f"Composing {strings:,} strings from {len(images):,} {split} digits in {path}.")
    rng = np.random.default_rng([seed, held_out])
    with (
        RecordWriter(path, _FEATURES | _LABELS) as writer,
        create_progress_bar("Composing", "strings") as progress_bar,
    ):
        for start in range(0, strings, _STRING_CHUNK_SIZE):
            lengths = rng.integers(1, _MAX_DIGITS + 1, min(_STRING_CHUNK_SIZE, strings - start))
            image_indices = rng.integers(len(images), size=lengths.sum())
            digit_images = images[image_indices]
            if not held_out:
                digit_images = _distort_images(digit_images, rng)
            for positions in np.split(np.arange(len(image_indices)), np.cumsum(lengths)[:-1]):
                columns = _concatenate_digits(digit_images[positions], rng)
                writer.write({"columns": columns, "digits": classes[image_indices[positions]]})
            progress_bar.update(len(lengths))
    return str(path)


@gin.configurable
def report_digit_strings(run: Run) -> None:
    """A hook that prints the final label error, and plots predictions in `readings.png`."""
    if not (run.is_last and run.evaluators):
        return
    name, evaluator = next(iter(run.evaluators.items()))
    examples = []
    with run.model.averaged():
        for features, labels in evaluator.dataset.take(_PLOTTED_STRING_COUNT):
            batch = features | labels | {"predicted": run.model.predict(features)}
            keys = ("columns", "digits", "predicted/digits")
            examples.append([batch[key][0, : batch[f"{key}_length"][0]].numpy() for key in keys])
    path = run.model_dir / "readings.png"
    metrics = run.evaluations[name]
    _plot_predictions(examples, path)
    print(
        f"On {metrics['examples']:,} strings of unseen digits the label error is "
        f"{metrics['label_error']:.1%}, and {1 - metrics['sequence_error']:.0%} have no "
        f"errors.\nSee {path}."
    )


def _read_digits(source: PathLike, held_out: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns uint8 images and their classes. Duplicate images are in the same split."""
    generator = DefaultRecordInputGenerator(
        os.fspath(source), 1024, eval_fraction=_HELD_OUT_FRACTION
    )
    mode = ModeKeys.EVAL if held_out else ModeKeys.TRAIN
    batches = [
        batch
        for batch, _ in generator.read_one_pass(NoOpPreprocessor(lambda _: _SOURCE_SPECS), mode)
    ]
    pixels, classes = (np.concatenate([batch[key] for batch in batches]) for key in _SOURCE_SPECS)
    if not (np.isin(classes, range(10)).all() and 0 < np.ptp(pixels) < np.inf):
        raise T2RError(f"{source} must have finite, non-blank images of classes 0 to 9.")
    images = np.round(255 * (pixels - pixels.min()) / np.ptp(pixels)).astype(np.uint8)
    return images.reshape(-1, _IMAGE_SIZE, _IMAGE_SIZE), classes


def _distort_images(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Applies a random projective transform and a random stroke weight to each image."""
    image_count = len(images)
    translation = np.eye(3)
    translation[:2, 2] = (_IMAGE_SIZE - 1) / 2
    stddev = [[0.12, 0.18, 0], [0.12, 0.08, 1.0], [0.012, 0.012, 0]]
    centered_transforms = np.eye(3) + rng.normal(0, stddev, (image_count, 3, 3))
    transforms = translation @ centered_transforms @ np.linalg.inv(translation)
    warped_images = tf.raw_ops.ImageProjectiveTransformV3(
        images=np.float32(images[..., None] / 255),
        transforms=np.float32(transforms / transforms[:, 2:, 2:]).reshape(image_count, 9)[:, :8],
        output_shape=[_IMAGE_SIZE, _IMAGE_SIZE],
        fill_value=0,
        interpolation="BILINEAR",
    )
    weights = np.float32(np.exp(rng.normal(0, 0.5, (image_count, 1, 1))))
    return (255 * np.clip(warped_images[..., 0], 0, 1) ** weights).astype(np.uint8)


def _concatenate_digits(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns the columns of the digits, cropped to their ink and separated by random gaps."""
    segments = []
    for image in images:
        ink_columns = np.flatnonzero(image.any(0))
        ink = image.T[ink_columns[0] : ink_columns[-1] + 1] if len(ink_columns) else image.T
        segments += [np.zeros((rng.integers(1, _MAX_GAP_COLUMNS + 1), _IMAGE_SIZE), np.uint8), ink]
    return np.concatenate([*segments, np.zeros((_MARGIN_COLUMNS, _IMAGE_SIZE), np.uint8)])


def _plot_predictions(examples: list[list[np.ndarray]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5.5), layout="constrained")
    max_width = max(len(columns) for columns, _, _ in examples)
    for index, (columns, *digit_lists) in enumerate(examples):
        axes = figure.add_subplot(
            _PLOTTED_STRING_COUNT // 2, 2, index + 1, xlim=(0, max_width), anchor="W"
        )
        axes.imshow(columns.T, cmap="gray_r")
        expected, predicted = ("".join(map(str, digits)) for digits in digit_lists)
        is_correct = predicted == expected
        title = predicted if is_correct else f"{predicted} (expected {expected})"
        axes.set_title(title, fontsize=9, loc="left", color="black" if is_correct else "C3")
        axes.axis("off")
    figure.savefig(path, dpi=100)
