"""Plots the sample images and value histograms of an inspection."""

import math
import os

import tensorflow as tf

from t2r.errors import T2RError
from t2r.records.inspection import Inspection

_COLUMN_COUNT = 6
_MAX_ROW_COUNT = 12
_HISTOGRAMS_PER_ROW = _COLUMN_COUNT // 2


def draw_inspection(inspection: Inspection, path: str | os.PathLike[str]) -> None:
    """Saves a figure with a row of samples per image feature, and a histogram per numeric feature.

    Raises:
        T2RError: The inspection has neither kind of feature.
    """
    from matplotlib.figure import Figure

    features = [feature for feature in inspection.features.values() if len(feature.sample)]
    if not features:
        raise T2RError("The data contains neither images nor numbers to plot.")
    image_features = [feature for feature in features if feature.sample.dtype == object]
    numeric_features = [feature for feature in features if feature.sample.dtype != object]
    del image_features[_MAX_ROW_COUNT:], numeric_features[_MAX_ROW_COUNT * _HISTOGRAMS_PER_ROW :]
    row_count = len(image_features) + math.ceil(len(numeric_features) / _HISTOGRAMS_PER_ROW)
    figure = Figure(figsize=(2 * _COLUMN_COUNT, 2.1 * row_count), layout="constrained")
    grid = figure.add_gridspec(row_count, _COLUMN_COUNT)
    for row, feature in enumerate(image_features):
        dtype = inspection.specs[feature.name].dtype
        for column, file in enumerate(feature.sample):
            axes = figure.add_subplot(grid[row, column])
            axes.axis("off")
            pixels = tf.io.decode_image(
                file, dtype=dtype if dtype == tf.uint16 else tf.uint8
            ).numpy()
            axes.imshow(pixels if pixels.shape[-1] == 1 else pixels / dtype.max, cmap="gray")
            if column == 0:
                axes.set_title(feature.name, loc="left", fontsize=9, parse_math=False)
    for index, feature in enumerate(numeric_features):
        row, column = divmod(2 * index, _COLUMN_COUNT)
        axes = figure.add_subplot(grid[len(image_features) + row, column : column + 2])
        axes.hist(feature.sample.astype(float), bins=40)
        axes.set_title(feature.name, loc="left", fontsize=9, parse_math=False)
    figure.savefig(path, dpi=100, bbox_inches="tight")
