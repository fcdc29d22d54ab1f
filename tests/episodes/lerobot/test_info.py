import pytest

from t2r.episodes import open_episodes
from t2r.episodes.reader import Dimensions
from t2r.errors import T2RError
from tests.episodes.helpers import update_json
from tests.episodes.lerobot.helpers import add_feature


def test_frame_rate_is_fps(v3_path):
    assert open_episodes(v3_path).frame_rate == 10


@pytest.mark.parametrize(
    "names",
    [
        ["x", "y"],
        [["x", "y"]],
        {"motors": ["x", "y"]},
        {"arm": ["x"], "hand": ["y"]},
        {"y": 1, "x": 0},
    ],
)
def test_every_form_of_names_gives_dimensions(v3_path, names):
    add_feature(v3_path, "action", dtype="float32", shape=[2], names=names)
    assert open_episodes(v3_path).dimensions == {"action": Dimensions(("x", "y"))}


@pytest.mark.parametrize(
    ("shape", "names"), [([2], None), ([2], ["actions"]), ([2, 2], ["rows", "columns"])]
)
def test_axis_labels_are_not_dimensions(v3_path, shape, names):
    add_feature(v3_path, "action", dtype="float32", shape=shape, names=names)
    assert open_episodes(v3_path).dimensions == {}


def test_v1_error_names_the_version_and_the_converter(tmp_path):
    (tmp_path / "meta_data").mkdir()
    (tmp_path / "meta_data/info.json").write_text('{"codebase_version": "v1.6"}')
    with pytest.raises(T2RError, match="LeRobot v1.6.*convert_dataset_v1_to_v2"):
        open_episodes(tmp_path)


def test_other_storage_format_is_named(v3_path):
    update_json(v3_path / "meta/info.json", storage_format="lance")
    with pytest.raises(T2RError, match="info.json.*storage_format is 'lance'"):
        open_episodes(v3_path)
