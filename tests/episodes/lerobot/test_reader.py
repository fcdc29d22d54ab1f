import av
import numpy as np
import pytest

from t2r.episodes import open_episodes
from t2r.errors import T2RError
from tests.episodes.helpers import EPISODES
from tests.episodes.lerobot.helpers import (
    CAMERA,
    DATA_FILE,
    METADATA_FILE,
    VIDEO_FILE,
    read_key,
    update_columns,
)
from tests.fixtures.episode_files import WRITERS, create_gray_frames, write_video
from tests.fixtures.shared_data import SHARED, needs_shared

V2_VIDEO_FILE = f"videos/chunk-000/{CAMERA}/ep_000002.mp4"
STEPS = np.concatenate([np.arange(len(episode["state"])) for episode in EPISODES])


def write_numbered_frames(path, times):
    write_video(path, create_gray_frames(np.arange(len(times))), times)


def read_frame_numbers(path, episode_index, start=0, stop=None):
    episode = open_episodes(path).episodes()[episode_index]
    return episode.read(CAMERA, start, stop)[:, 0, 0, 0].tolist()


@pytest.fixture(scope="module", params=["lerobot_v2.1", "lerobot_v3.0"])
def episodes(request, tmp_path_factory):
    path = WRITERS[request.param](tmp_path_factory.mktemp("lerobot") / "data", EPISODES)
    return open_episodes(path).episodes()


def test_video_is_readable_from_any_step(episodes):
    for start in range(9):
        frames = episodes[2].read("observation.images.image", start, start + 2)
        np.testing.assert_equal(frames, EPISODES[2]["image"][start : start + 2])


def test_task_key_contains_the_task_text(episodes):
    assert episodes[3].read("task").tolist() == ["zieh schön".encode()] * 4


@pytest.mark.parametrize("step_period", [0.08, 0.13])
@pytest.mark.parametrize("has_stop_times", [True, False])
def test_measured_timestamps_keep_one_frame_per_step(v3_path, step_period, has_stop_times):
    write_numbered_frames(v3_path / VIDEO_FILE, np.arange(21) / 10)
    update_columns(v3_path / DATA_FILE, {"timestamp": np.float32(STEPS * step_period)})
    if not has_stop_times:
        update_columns(v3_path / METADATA_FILE, {f"videos/{CAMERA}/to_timestamp": None})
    assert read_key(v3_path, CAMERA)[:, 0, 0, 0].tolist() == list(range(21))


def test_variable_rate_with_one_frame_per_step(v2_path, v3_path):
    times = np.cumsum([0, *np.resize([0.03, 0.3, 0.1], 21)])
    write_numbered_frames(v2_path / V2_VIDEO_FILE, times[:9])
    assert read_frame_numbers(v2_path, 2) == list(range(9))
    write_numbered_frames(v3_path / VIDEO_FILE, times[:21])
    ranges = {
        f"videos/{CAMERA}/from_timestamp": times[[0, 5, 6, 15, 19]],
        f"videos/{CAMERA}/to_timestamp": times[[5, 6, 15, 19, 21]],
    }
    update_columns(v3_path / METADATA_FILE, ranges)
    assert read_key(v3_path, CAMERA)[:, 0, 0, 0].tolist() == list(range(21))


def test_dropped_frames_repeat_the_previous_frame(v2_path, v3_path):
    write_numbered_frames(v2_path / V2_VIDEO_FILE, np.delete(np.arange(9), [3, 4]) / 10)
    assert read_frame_numbers(v2_path, 2) == [0, 1, 2, 2, 2, 3, 4, 5, 6]
    write_numbered_frames(v3_path / VIDEO_FILE, np.delete(np.arange(21), [9, 10]) / 10)
    assert read_frame_numbers(v3_path, 2) == [6, 7, 8, 8, 8, 9, 10, 11, 12]
    assert read_frame_numbers(v3_path, 3) == [13, 14, 15, 16]


def test_faster_video_is_sampled_at_the_timestamps(v3_path):
    write_numbered_frames(v3_path / VIDEO_FILE, np.arange(63) / 30)
    assert read_frame_numbers(v3_path, 3) == [45, 48, 51, 54]


def test_short_episode_never_takes_frames_of_the_next(v3_path):
    ranges = {
        f"videos/{CAMERA}/from_timestamp": [0, 0.5, 0.6, 1.4, 1.8],
        f"videos/{CAMERA}/to_timestamp": [0.5, 0.6, 1.4, 1.8, 2.0],
    }
    update_columns(v3_path / METADATA_FILE, ranges)
    with pytest.raises(T2RError, match=f"{VIDEO_FILE}, episode 2.* 8 frames .* 9 steps"):
        read_frame_numbers(v3_path, 2)


def test_short_video_is_detected_at_the_first_step(v2_path):
    write_numbered_frames(v2_path / V2_VIDEO_FILE, np.arange(8) / 10)
    with pytest.raises(T2RError, match=f"{V2_VIDEO_FILE}.* 8 frames .* 9 steps"):
        read_frame_numbers(v2_path, 2, 0, 1)


def test_shared_video_that_ends_before_an_episode_is_named(v3_path):
    write_numbered_frames(v3_path / VIDEO_FILE, np.arange(15) / 10)
    assert read_frame_numbers(v3_path, 2, 8) == [14]
    with pytest.raises(T2RError, match=f"{VIDEO_FILE}, episode 3.*no frame at 1.500 s"):
        read_frame_numbers(v3_path, 3, 0, 1)


def test_missing_video_is_named(v2_path):
    (v2_path / V2_VIDEO_FILE).unlink()
    with pytest.raises(T2RError, match=f"{V2_VIDEO_FILE} is missing"):
        read_frame_numbers(v2_path, 2, 0, 1)


@needs_shared
def test_real_frames_equal_sequential_decoding():
    directory = SHARED / "data/lerobot_v2"
    episode = open_episodes(directory).episodes()[4]
    with av.open(next(directory.glob("videos/*/*/*4.mp4"))) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    np.testing.assert_equal(episode.read("observation.images.ego_view", 245), frames[245:])
