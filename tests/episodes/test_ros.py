import sqlite3
import struct
import uuid

import fsspec
import numpy as np
import pytest
from rosbags import rosbag1
from ruamel.yaml import YAML

from t2r.batch.conversion import convert_dataset
from t2r.episodes import open_episodes
from t2r.errors import T2RError
from tests.fixtures.episode_files import encode_png
from tests.fixtures.ros_bags import (
    TYPES,
    create_clock,
    create_joint_state,
    create_message,
    write_bag,
)

CLOCK = {"x": "/clock"}
PIXELS = np.random.default_rng(0).integers(256, size=(8, 9, 4), dtype=np.uint8)
DEPTH = np.uint16(PIXELS[..., :1]) * 200


def read_values(path, topics=CLOCK, rate=10):
    episodes = open_episodes(path, topics=topics, rate=rate).episodes()
    return [{key: episode.read(key).tolist() for key in topics} for episode in episodes]


def read_message(tmp_path, message, field=""):
    path = write_bag(tmp_path / "bag", [(0, "/x", message), (100, "/x", message)])
    reader = open_episodes(path, topics={"x": f"/x{field}"}, rate=10)
    return reader.episodes()[0].read("x")[1], reader.dimensions.get("x")


@pytest.mark.parametrize("compression", ["NONE", "FILE", "MESSAGE"])
@pytest.mark.parametrize("storage", ["MCAP", "SQLITE3"])
def test_step_takes_latest_message_at_or_before_it(tmp_path, storage, compression):
    messages = create_clock([0, 40, 149, 151, 250, 351, 400]) + create_clock([50, 360], "/slow")
    path = write_bag(tmp_path / "bag", messages, storage, compression)
    assert read_values(path, CLOCK | {"y": "/slow"}) == [{"x": [40, 149, 250, 250], "y": [50] * 4}]


@pytest.mark.parametrize("seed", range(3))
def test_any_range_matches_a_linear_search(tmp_path, seed):
    rng = np.random.default_rng(seed)
    times = np.cumsum(rng.integers(0, 90, 100)).tolist()  # Some times repeat.
    messages = [(time, "/x", create_message("std_msgs/Int32", n)) for n, time in enumerate(times)]
    path = write_bag(tmp_path / "bag", messages, ["MCAP", "SQLITE3"][seed % 2])
    (episode,) = open_episodes(path, topics={"x": "/x"}, rate=25).episodes()
    expected = [
        sum(time <= now for time in times) - 1 for now in range(times[0], times[-1] + 1, 40)
    ]
    assert episode.length == len(expected)
    for start, stop in np.sort(rng.integers(len(expected), size=(20, 2))):
        assert episode.read("x", start, stop).tolist() == expected[start:stop]


@pytest.mark.parametrize(
    ("pattern", "expected"), [("", [2, 10]), ("run_*", [2, 10]), ("run_10/run_10.mcap", [10])]
)
def test_each_bag_is_an_episode(tmp_path, pattern, expected):
    write_bag(tmp_path / "run_2", create_clock([2]), "SQLITE3")
    write_bag(tmp_path / "run_10", create_clock([10]))
    assert read_values(tmp_path / pattern) == [{"x": [time]} for time in expected]


def test_split_bag_is_one_episode(tmp_path):
    path = write_bag(tmp_path / "a", create_clock([0, 90]))
    (write_bag(tmp_path / "b", create_clock([210, 300])) / "b.mcap").rename(path / "b.mcap")
    metadata = YAML().load(path / "metadata.yaml")
    metadata["rosbag2_bagfile_information"]["relative_file_paths"].append("b.mcap")
    YAML().dump(metadata, path / "metadata.yaml")
    assert read_values(path) == [{"x": [0, 90, 90, 300]}]


def test_bag_without_definitions_uses_standard_types(tmp_path):
    path = write_bag(tmp_path / "bag", create_clock([0, 100]), "SQLITE3")
    database = sqlite3.connect(path / "bag.db3")
    database.executescript("UPDATE schema SET schema_version = 3; DROP TABLE message_definitions")
    database.close()
    assert read_values(path) == [{"x": [0, 100]}]


def test_ros1_bag_is_readable(tmp_path):
    with rosbag1.Writer(tmp_path / "run.bag") as writer:
        connection = writer.add_connection("/clock", "std_msgs/msg/Float64", typestore=TYPES)
        for time, _, message in create_clock([0, 100]):
            writer.write(
                connection, time * 10**6, TYPES.serialize_ros1(message, message.__msgtype__)
            )
    assert read_values(tmp_path) == [{"x": [0, 100]}]


def test_bag_is_readable_from_a_url(tmp_path):
    url = f"memory://{uuid.uuid4().hex}/bag"
    path = write_bag(tmp_path / "bag", create_clock([0, 100]))
    fsspec.filesystem("memory").put(str(path), url, recursive=True)
    assert read_values(url) == [{"x": [0, 100]}]


def test_joints_are_ordered_by_name_across_publishers(tmp_path):
    states = {0: {"j10": 1, "j2": 2}, 10: {"grip": 3}, 100: {"j2": 4, "j10": 5}, 120: {"grip": 6}}
    states[130] = {"j2": 7, "j10": 8}
    messages = [(time, "/joints", create_joint_state(**state)) for time, state in states.items()]
    path = write_bag(tmp_path / "bag", messages)
    topics = {"q": "/joints", "dq": "/joints.velocity"}
    expected = {"q": [[3, 2, 1], [3, 4, 5]], "dq": [[-3, -2, -1], [-3, -4, -5]]}
    assert read_values(path, topics) == [expected]
    assert open_episodes(path, topics=topics, rate=10).dimensions["q"].names == (
        "grip",
        "j2",
        "j10",
    )


def test_bag_with_other_joints_is_an_error(tmp_path):
    for name, joint in {"a": "knee", "b": "elbow", "c": "elbow"}.items():
        write_bag(tmp_path / name, [(0, "/joints", create_joint_state(**{joint: 1}))])
    with pytest.raises(T2RError, match=r"(?s)/a: '/joints' has the joints \('knee',\).*exclude"):
        read_values(tmp_path, {"q": "/joints"})


@pytest.mark.parametrize(
    ("encoding", "stored", "expected"),
    [
        ("rgb8", PIXELS[..., :3], PIXELS[..., :3]),
        ("bgr8", PIXELS[..., [2, 1, 0]], PIXELS[..., :3]),
        ("rgba8", PIXELS, PIXELS[..., :3]),
        ("bgra8", PIXELS[..., [2, 1, 0, 3]], PIXELS[..., :3]),
        ("mono8", PIXELS[..., :1], PIXELS[..., :1]),
        ("mono16", DEPTH.astype(">u2"), DEPTH),
        ("16UC1", DEPTH, DEPTH),
        ("32FC1", DEPTH.astype(">f4"), np.float32(DEPTH)),
    ],
)
def test_raw_image_with_row_padding(tmp_path, encoding, stored, expected):
    data = np.frombuffer(b"".join(row.tobytes() + b"pad" for row in stored), np.uint8)
    is_big_endian = int(stored.dtype.byteorder == ">")
    image = create_message("sensor_msgs/Image", 8, 9, encoding, is_big_endian, len(data) // 8, data)
    np.testing.assert_array_equal(read_message(tmp_path, image)[0], expected, strict=True)


def create_compressed_image(image_format, data):
    return create_message("sensor_msgs/CompressedImage", image_format, np.frombuffer(data, "u1"))


@pytest.mark.parametrize(("name", "header"), [("png", b""), ("16UC1; compressedDepth", bytes(12))])
def test_compressed_image_stays_encoded(tmp_path, name, header):
    png = encode_png(DEPTH[..., 0])
    assert read_message(tmp_path, create_compressed_image(name, header + png))[0] == png


def test_compressed_image_with_swapped_channels_becomes_rgb(tmp_path):
    image = create_compressed_image("rgb8; png compressed rgb8", encode_png(PIXELS[..., [2, 1, 0]]))
    np.testing.assert_array_equal(read_message(tmp_path, image)[0], PIXELS[..., :3])


def test_compressed_float_depth_is_dequantized(tmp_path):
    data = struct.pack("<iff", 0, 10100, -1009) + encode_png(np.uint16([[9091, 4041, 0]]))
    depth, _ = read_message(tmp_path, create_compressed_image("32FC1; compressedDepth png", data))
    np.testing.assert_array_equal(depth, np.float32([[[1], [2], [np.nan]]]), strict=True)


VECTOR = create_message("geometry_msgs/Vector3", 1, 2, 3)
QUATERNION = create_message("geometry_msgs/Quaternion", 4, 5, 6, 7)
POSE = create_message(
    "geometry_msgs/Pose", create_message("geometry_msgs/Point", 1, 2, 3), QUATERNION
)
IMU = create_message("sensor_msgs/Imu", QUATERNION, np.ones(9), *[VECTOR, np.ones(9)] * 2)
LAYOUT = create_message("std_msgs/MultiArrayLayout", [], 0)


@pytest.mark.parametrize(
    ("message", "field", "expected", "last_name"),
    [
        (create_message("geometry_msgs/Twist", VECTOR, VECTOR), "", [1, 2, 3] * 2, "angular.z"),
        (create_message("geometry_msgs/Wrench", VECTOR, VECTOR), ".force", [1, 2, 3], "z"),
        (create_message("geometry_msgs/PoseStamped", POSE), "", range(1, 8), "pose.orientation.w"),
        (create_message("geometry_msgs/PoseArray", [POSE]), ".poses.0.position.y", 2, None),
        (IMU, "", [4, 5, 6, 7, 1, 2, 3, 1, 2, 3], "linear_acceleration.z"),
        (create_message("std_msgs/Float64MultiArray", LAYOUT, np.ones(2)), "", [1, 1], None),
        (create_message("std_msgs/String", "schön"), "", "schön".encode(), None),
        (create_message("lab/Grip", 0.5, np.int16([1, 2]), "cup"), "", [0.5, 1, 2], "force.1"),
    ],
)
def test_message_is_flattened(tmp_path, message, field, expected, last_name):
    actual, dimensions = read_message(tmp_path, message, field)
    np.testing.assert_array_equal(actual, expected)
    assert (dimensions and dimensions.names[-1]) == last_name


def test_dropout_is_an_error_unless_the_topic_is_held(tmp_path):
    path = write_bag(tmp_path / "bag", create_clock([0, 100, 200, 1000]))
    with pytest.raises(T2RError, match="bag .*'/clock' has no message for 0.80 s after 0.20 s"):
        read_values(path)
    assert read_values(path, {"x": "/clock:hold"}) == [{"x": [0, 100, *[200] * 8, 1000]}]


def test_stopped_topic_ends_the_episode_and_is_reported(tmp_path):
    messages = create_clock(range(0, 2001, 100)) + create_clock([0, 100, 200], "/camera")
    options = {"topics": CLOCK | {"y": "/camera"}, "rate": 10}
    path = write_bag(tmp_path / "bag", messages)
    result = convert_dataset(path, tmp_path / "records", read_options=options)
    assert result["steps"] == 3
    assert "last 1.80 s are omitted: '/camera' stops" in result["left_out"][str(path)]


def test_single_instruction_is_held(tmp_path):
    messages = [*create_clock([0, 100, 200]), (0, "/task", create_message("std_msgs/String", "a"))]
    path = write_bag(tmp_path / "bag", messages)
    assert read_values(path, CLOCK | {"task": "/task"})[0]["task"] == [b"a"] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"topics=\{'state': '/clock'}, rate=10.*\n  /clock: std_msgs/msg/Float64, 3 .* 10 Hz"),
        ({"topics": CLOCK}, "set `topics`.* and `rate`"),
        ({"topics": CLOCK, "rate": 0}, "rate must be a positive number"),
        ({"topics": CLOCK, "rate": 1e12}, "steps, but the limit is"),
        ({"topics": {"x": "/clok"}, "rate": 1}, "no topic '/clok'. Did you mean '/clock'"),
        ({"topics": {"x": "/clock.dat"}, "rate": 1}, "no field 'dat'. Did you mean 'data'"),
    ],
)
def test_invalid_options_are_explained(tmp_path, options, message):
    path = write_bag(tmp_path / "bag", create_clock([0, 100, 200]))
    with pytest.raises(T2RError, match=message):
        open_episodes(path, **options).episodes()


@pytest.mark.parametrize(("storage", "name"), [("MCAP", "b.mcap"), ("SQLITE3", "b.db3")])
def test_truncated_bag_is_an_excludable_error(tmp_path, storage, name):
    write_bag(tmp_path / "a", create_clock([0]))
    file = write_bag(tmp_path / "b", create_clock(range(1000)), storage) / name
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with pytest.raises(T2RError, match=rf"{name} cannot be read.*\n.*\['b'] to exclude_episodes"):
        read_values(tmp_path)
