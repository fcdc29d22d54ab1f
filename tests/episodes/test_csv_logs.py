import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from t2r.episodes import csv_logs, open_episodes
from t2r.errors import T2RError
from t2r.io import filesystem
from t2r.io.atomic import write_atomically
from t2r.specs import ExtendedTensorSpec as Spec
from tests.episodes.helpers import EPISODES, inspect_dataset, read_steps
from tests.fixtures.episode_files import write_csv
from tests.fixtures.shared_data import SHARED, needs_shared


@pytest.fixture
def csv_with_empty_cell(tmp_path):
    (tmp_path / "log.csv").write_text("x,y\n1,2\n3,\n5,6\n")
    return tmp_path / "log.csv"


def test_non_contiguous_episode_rows_are_rejected(tmp_path):
    (tmp_path / "log.csv").write_text("episode,x\n0,1\n1,2\n0,3\n")
    with pytest.raises(T2RError, match="Sort them by 'episode'"):
        open_episodes(tmp_path / "log.csv")


@pytest.mark.parametrize(
    "encode_text",
    [
        lambda text: text.replace(",", ";").replace(".", ",").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: ("Arm log, run 3\n\n" + text).encode(),
        lambda text: text.replace("\n", "\r\n\r\n").encode(),
        lambda text: text.upper().encode(),
    ],
    ids=["decimal_comma", "byte_order_mark", "preamble", "blank_lines", "uppercase"],
)
def test_csv_dialect_does_not_change_values(encode_text, tmp_path):
    path = write_csv(tmp_path / "data", EPISODES)
    specs = {"state": Spec((2, 3), window=(0, 1))}
    expected = read_steps(path, specs)
    path.write_bytes(encode_text(path.read_text()))
    np.testing.assert_equal(read_steps(path, specs), expected)


def test_empty_cell_in_unused_column_is_ignored(csv_with_empty_cell):
    assert read_steps(csv_with_empty_cell, {"x": Spec(())})["x"].tolist() == [1, 3, 5]


def test_empty_cell_error_names_line_and_column(csv_with_empty_cell):
    with pytest.raises(T2RError, match="line 3, column 'y'"):
        read_steps(csv_with_empty_cell, {"y": Spec(())})


def test_integer_column_may_contain_fractions_in_a_later_file(tmp_path):
    (tmp_path / "1.csv").write_text("x\n0\n1\n")
    (tmp_path / "2.csv").write_text("x\n0.5\n")
    assert inspect_dataset(tmp_path)["features"]["x"]["range"] == [0, 1]


@needs_shared
def test_real_csv_values_equal_those_of_numpy():
    directory = SHARED / "data/imu"
    rename = {"gyro": [f"gyroscope {axis} (deg/s)" for axis in "xyz"]}
    expected = np.loadtxt(directory / "sensor_data.csv", np.float32, delimiter=",", skiprows=1)
    actual = read_steps(directory, {"gyro": Spec(3)}, rename=rename)
    np.testing.assert_allclose(actual["gyro"], expected[:, 1:4])


def read_key(path, key, **options):
    episodes = open_episodes(path, **options).episodes()
    return [episode.read(key).tolist() for episode in episodes]


def write_image(path, gray_level):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (12, 8), (gray_level,) * 3).save(path)
    return path.read_bytes()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Log\ntime,x\n1,5\n\n3,6\n2,7\n", "'time' decreases at line 6"),
        ("Time (s),x\n1,5\n2,6\n2,7\n", r"'Time \(s\)' repeats at line 4"),
        ("time,x\n9:00:01,5\n9:00:03,6\n9:00:02,7\n", "'time' decreases at line 4"),
        ("stamp,x\n1700000000000000002,5\n1700000000000000001,6\n", "decreases at line 3"),
        ("time,x\n1,5\n2,6\n,7\n", "line 4, column 'time': the cell is empty"),
        ("x\n1\n\n3\n", "line 3, column 'x': the cell is empty"),
    ],
)
def test_invalid_step_is_an_error_with_its_line(tmp_path, text, message):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(T2RError, match=f"log.csv.*{message}"):
        read_key(tmp_path, "x")


def test_totals_row_is_not_a_step(tmp_path):
    (tmp_path / "log.csv").write_text("episode,x\n0,1\n0,5\n1,2\nTotal,8\n")
    assert read_key(tmp_path, "x") == [[1, 5], [2]]


def test_numbered_columns_are_one_vector(tmp_path):
    values = np.random.default_rng(0).random((2, 20, 3), np.float32)
    for index, rows in enumerate(values):
        np.savetxt(tmp_path / f"{index}.csv", rows)
    actual = read_steps(tmp_path, {"state": Spec(2)}, rename={"state": "column[:2]"})
    np.testing.assert_array_equal(actual["state"], values.reshape(40, 3)[:, :2])


def test_list_cells_are_vectors(tmp_path):
    (tmp_path / "log.csv").write_text('episode,state,v\n0,"[0, 2]",[1]\n1,[1. 3.],[1 2]\n')
    assert read_steps(tmp_path, {"state": Spec(2)})["state"].tolist() == [[0, 2], [1, 3]]


def test_columns_of_files_are_matched_by_name(tmp_path):
    (tmp_path / "1.csv").write_text("x,joint_angle\n1,2\n")
    (tmp_path / "2.csv").write_text("Joint Angle;x\n4,5;3\n")
    assert open_episodes(tmp_path).keys == ["x", "joint_angle"]
    assert read_key(tmp_path, "joint_angle") == [[2], [4.5]]


@pytest.mark.parametrize("narrow_name", ["0.csv", "2.csv"])
def test_file_that_lacks_a_vector_element_is_named(tmp_path, narrow_name):
    (tmp_path / narrow_name).write_text("x0,x1\n1,2\n")
    (tmp_path / "1.csv").write_text("x0,x1,x2\n1,2,3\n")
    [error] = inspect_dataset(tmp_path)["episode_errors"]
    assert f"{narrow_name}: 'x2'" in error
    with pytest.raises(T2RError, match=f"{narrow_name}.*'x2' is missing"):
        read_key(tmp_path, "x2")


def test_files_beyond_the_cache_limit_are_parsed_again(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_logs, "MAX_CACHE_BYTES", 40)
    for index in range(6):
        (tmp_path / f"{index}.csv").write_text(f"x\n{index}\n0.5\n")
    episodes = open_episodes(tmp_path).episodes()
    for index in range(2):
        (tmp_path / f"{index}.csv").write_text("x\n9\n9\n")
    assert [episode.read("x")[0] for episode in episodes] == [0, 9, 2, 3, 4, 5]


@pytest.mark.parametrize(
    "cell",
    [
        "IMG/left/1.png",
        "./IMG/left/1.png",
        r"IMG\left\1.png",
        "../run/IMG/left/1.png",
        "data/run/IMG/left/1.png",
        "/home/robot/run/IMG/left/1.png",
        r" C:\Users\robot\Desktop\IMG\left\1.png",
        "{directory}/IMG/left/1.png",
    ],
)
def test_image_path_resolves_below_the_csv_directory(tmp_path, cell):
    directory = tmp_path / "run"
    expected = write_image(directory / "IMG/left/1.png", 10)
    write_image(directory / "left/1.png", 20)
    write_image(directory / "1.png", 30)
    (directory / "log.csv").write_text(f"{cell.format(directory=directory)}, 0.5\n")
    assert read_key(directory / "log.csv", "column_0") == [[expected]]


@pytest.mark.parametrize("suffix", ["png", "JPG", "bmp", "tiff"])
def test_image_column_has_pixels(tmp_path, suffix):
    for level in (50, 200):
        write_image(tmp_path / f"images/{level}.{suffix}", level)
    (tmp_path / "log.csv").write_text(f"frame,x\nimages/50.{suffix},1\nimages/200.{suffix},2\n")
    images = read_steps(tmp_path, {"frame": Spec((8, 12, 3), tf.uint8)})["frame"]
    np.testing.assert_allclose(images.mean((1, 2, 3)), [50, 200], atol=1)


def test_images_are_read_from_a_url():
    write_atomically("memory://csv_images/IMG/1.png", b"\x89PNG\r\n\x1a\ncontent")
    write_atomically("memory://csv_images/log.csv", b"image\n/home/IMG/1.png\n")
    assert read_key("memory://csv_images", "image") == [[b"\x89PNG\r\n\x1a\ncontent"]]
    filesystem.remove_path("memory://csv_images")


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("images/1.png", "the image .*/run/images/1.png does not exist"),
        ("{outside}/1.png", "the image .*/run/outside/1.png does not exist"),
        ("../outside/1.png", "the image ../outside/1.png is outside the dataset's directory"),
        (r"images\..\..\outside\1.png", "is outside the dataset's directory"),
        ("text.png", "text.png is not a JPEG, PNG"),
        ("", "the cell is empty"),
    ],
)
def test_unreadable_image_is_named_when_its_step_is_read(tmp_path, cell, message):
    write_image(tmp_path / "outside/1.png", 20)
    expected = write_image(tmp_path / "run/images/0.png", 10)
    (tmp_path / "run/text.png").write_text("not an image")
    cell = cell.format(outside=tmp_path / "outside")
    (tmp_path / "run/log.csv").write_text(f"image,x\nimages/0.png,1\n{cell},2\n")
    [episode] = open_episodes(tmp_path / "run").episodes()
    assert episode.read("image", 0, 1).tolist() == [expected]
    with pytest.raises(T2RError, match=f"log.csv, line 3, column 'image': .*{message}"):
        episode.read("image", 1, 2)


def test_different_paths_cannot_resolve_to_one_image(tmp_path):
    write_image(tmp_path / "IMG/0.png", 10)
    (tmp_path / "log.csv").write_text("image\n/day1/IMG/0.png\n/day2/IMG/0.png\n")
    with pytest.raises(T2RError, match="line 3.*both resolve to"):
        read_key(tmp_path, "image")


def test_headers_provide_units(tmp_path):
    header = "Gyro X (deg/s),a [m/s^2],torque (N·m),q (rad),x[0],gripper (left),y"
    (tmp_path / "log.csv").write_text(f'{header}\n1,2,3,"[1, 2]",5,6,7\n')
    assert open_episodes(tmp_path).dimensions == {
        "Gyro X (deg/s)": (("Gyro X",), ("deg/s",)),
        "a [m/s^2]": (("a",), ("m/s^2",)),
        "torque (N·m)": (("torque",), ("N·m",)),
        "q (rad)": (None, ("rad", "rad")),
    }


@pytest.mark.parametrize(
    ("name", "times_by_file", "expected"),
    [
        ("Time (s)", [np.arange(9) / 20], 20),
        ("time_ms", [np.round(np.arange(31) * 1000 / 30)] * 2, 30),
        ("timestamp [ns]", [17 * 10**17 + np.arange(5) * 10**7], 100),
        ("time", [[f"2024-05-01T10:00:00.{tenths}" for tenths in range(5)]], 10),
        ("time_s", [[0, 0.5, 1, 0, 0.5, 1]], 2),
        ("time", [np.arange(9) / 20], None),
        ("Time (s)", [[0, 0.1, 0.5, 0.6, 2]], None),
        ("Time (s)", [np.arange(9) / 20, np.arange(9) / 10], None),
    ],
)
def test_regular_times_with_a_unit_give_the_frame_rate(tmp_path, name, times_by_file, expected):
    for index, times in enumerate(times_by_file):
        (tmp_path / f"{index}.csv").write_text(f"{name},x\n" + "".join(f"{t},1\n" for t in times))
    assert open_episodes(tmp_path).frame_rate == expected


@needs_shared
def test_real_log_has_units_and_a_frame_rate():
    reader = open_episodes(SHARED / "data/imu")
    units = [reader.dimensions[key].units[0] for key in reader.keys]
    assert units == ["s", *["deg/s"] * 3, *["g"] * 3, *["uT"] * 3]
    assert reader.frame_rate == pytest.approx(100, abs=0.5)


def test_column_limit_is_applied_to_the_header(tmp_path):
    (tmp_path / "log.csv").write_text(",".join(f"x{index}" for index in range(100_000)))
    with pytest.raises(T2RError, match="log.csv has 100,000 columns, but the limit is 20,000"):
        open_episodes(tmp_path)
