import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from t2r.errors import T2RError
from t2r.records.inspection import inspect_records
from t2r.reports.inspection_plot import draw_inspection
from tests.fixtures.models import serialize_example, write_records


def test_plot_has_an_image_row_and_a_histogram_row(tmp_path):
    depth = tf.io.encode_png(np.full((2, 3, 1), 7, np.uint16)).numpy()
    records = [serialize_example(depth=depth, joints=[0.5, -1.0])] * 4
    draw_inspection(
        inspect_records(write_records(tmp_path / "data", records)), tmp_path / "plot.png"
    )
    with Image.open(tmp_path / "plot.png") as image:
        assert image.width > 600
        assert image.height > 300  # A row is 210 pixels high.


def test_inspection_without_images_or_numbers_is_rejected(tmp_path):
    path = write_records(tmp_path / "data", [serialize_example(text=b"open")])
    with pytest.raises(T2RError, match="neither images nor numbers"):
        draw_inspection(inspect_records(path), tmp_path / "plot.png")
