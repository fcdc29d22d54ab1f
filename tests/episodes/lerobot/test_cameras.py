import io

import numpy as np
import pytest
from PIL import Image

from t2r.episodes import open_episodes
from t2r.errors import T2RError
from tests.episodes.helpers import EPISODES
from tests.episodes.lerobot.helpers import CAMERA, VIDEO_FILE, add_feature, read_key
from tests.fixtures.episode_files import concatenate_episodes, encode_png, write_video

IMAGES = concatenate_episodes(EPISODES)["image"]
MILLIMETERS = 1000 + 5 * np.arange(21)[:, None, None] + 20 * np.arange(66) + np.zeros((64, 1))


def write_depth_video(path, codes, pixel_format="gray12le", **feature):
    options = {"x265-params": "lossless=1:log-level=none"}
    write_video(path / VIDEO_FILE, np.uint16(np.rint(codes)), None, "hevc", pixel_format, options)
    add_feature(path, CAMERA, dtype="video", **feature)


def encode_cell(pixels, image_format):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, image_format)
    return {"bytes": file.getvalue(), "path": "frame.tiff"}


@pytest.mark.parametrize(
    "feature",
    [{"info": {"is_depth_map": True}}, {"video_info": {"video.is_depth_map": True}}],
)
def test_depth_video_has_the_default_logarithmic_quantization(v3_path, feature):
    codes = 4095 * np.log((MILLIMETERS + 3500) / 3510) / np.log(13500 / 3510)
    write_depth_video(v3_path, codes, **feature)
    depth = read_key(v3_path, CAMERA)
    assert (depth.dtype, depth.shape) == (np.uint16, (21, 64, 66, 1))
    np.testing.assert_allclose(depth[..., 0], MILLIMETERS, atol=1)


@pytest.mark.parametrize("step_size", [1, 100], ids=["uint16", "beyond_uint16"])
def test_depth_video_has_its_declared_linear_quantization(v3_path, step_size):
    settings = {"video.depth_min": 0.5, "video.depth_max": 0.5 + 4.095 * step_size}
    info = settings | {"is_depth_map": True, "video.use_log": False, "depth_unit": "m"}
    write_depth_video(v3_path, MILLIMETERS, info=info)
    np.testing.assert_equal(read_key(v3_path, CAMERA)[..., 0], 500 + step_size * MILLIMETERS)
    assert open_episodes(v3_path).dimensions[CAMERA].units == ("mm",)


def test_8_bit_depth_rendering_is_rgb(v3_path):
    add_feature(v3_path, CAMERA, dtype="video", info={"video.is_depth_map": True})
    np.testing.assert_equal(read_key(v3_path, CAMERA), IMAGES)


def test_quantized_depth_with_8_bits_is_rejected(v3_path):
    add_feature(v3_path, CAMERA, dtype="video", info={"is_depth_map": True, "video.shift": 3.5})
    with pytest.raises(T2RError, match=f"{VIDEO_FILE} has 8 bits"):
        read_key(v3_path, CAMERA)


@pytest.mark.parametrize(("unit", "dtype", "scale"), [("mm", "uint16", 1), ("m", "float32", 1000)])
def test_depth_tiff_is_one_channel_of_millimeters(v3_path, unit, dtype, scale):
    cells = [encode_cell((depth / scale).astype(dtype), "TIFF") for depth in MILLIMETERS]
    info = {"is_depth_map": True, "depth_unit": unit}
    add_feature(v3_path, "depth", cells, dtype="image", info=info)
    depth = read_key(v3_path, "depth")
    assert depth.dtype == dtype
    np.testing.assert_allclose(depth, MILLIMETERS[..., None], rtol=1e-6)


def test_other_image_formats_are_decoded(v3_path):
    add_feature(v3_path, "wrist", [encode_cell(image, "BMP") for image in IMAGES], dtype="image")
    np.testing.assert_equal(read_key(v3_path, "wrist"), IMAGES)


@pytest.mark.parametrize("prefix", ["", "/home/user/images/dataset/", "C:\\dataset\\"])
def test_images_stored_by_path_are_read_from_the_dataset(v3_path, prefix):
    files = [encode_png(image) for image in IMAGES]
    (v3_path / "images").mkdir()
    for row, file in enumerate(files):
        (v3_path / f"images/{row}.png").write_bytes(file)
    cells = [{"bytes": None, "path": f"{prefix}images/{row}.png"} for row in range(21)]
    add_feature(v3_path, "wrist", cells, dtype="image")
    assert read_key(v3_path, "wrist").tolist() == files


@pytest.mark.parametrize(
    ("path", "message"),
    [("images/0.png", "v3/images/0.png"), ("../0.png", "outside"), ("/data/0.png", "outside")],
)
def test_invalid_image_path_is_named(v3_path, path, message):
    add_feature(v3_path, "wrist", [path] * 21, dtype="image")
    with pytest.raises(T2RError, match=message):
        read_key(v3_path, "wrist")
