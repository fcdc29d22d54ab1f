import numpy as np
import pytest
import zarr

from t2r.episodes import open_episodes
from t2r.errors import T2RError
from tests.fixtures.episode_files import create_gray_frames, write_video, write_zarr

LENGTH = 24


def write_recording(path, frame_count, has_timestamps=True, name="replay_buffer.zarr"):
    """Writes 2 episodes at 10 Hz, and videos at 30 Hz whose frame n has the level n + offset."""
    store = write_zarr(path / name, [{"state": np.ones((LENGTH, 1))}] * 2)
    if has_timestamps:
        timestamps = np.add.outer([1.7e9, 1.7e9 + 60.03], np.arange(LENGTH) / 10).ravel()
        zarr.create_array(store / "data/timestamp", data=timestamps, zarr_format=2)
    frames = np.arange(frame_count)
    for episode, camera in np.ndindex(2, 2):
        images = create_gray_frames(frames + 100 * episode + 50 * camera)
        write_video(path / f"videos/{episode}/{camera}.mp4", images, frames / 30)
    (path / "videos/0/._0.mp4").touch()
    return path


def read_frame_indices(path, start=0, stop=None):
    return open_episodes(path).episodes()[1].read("camera_1", start, stop)[:, 0, 0, 0] - 150


@pytest.mark.parametrize("name", ["", "replay_buffer.zarr"])
def test_cameras_are_keys_of_the_store_and_its_parent(name, tmp_path):
    reader = open_episodes(write_recording(tmp_path, LENGTH) / name)
    assert reader.keys == ["camera_0", "camera_1", "state", "timestamp"]


def test_another_store_has_no_side_videos(tmp_path):
    path = write_recording(tmp_path, LENGTH, name="other.zarr")
    assert open_episodes(path).keys == ["state", "timestamp"]


def test_one_frame_per_step_needs_no_timestamps(tmp_path):
    path = write_recording(tmp_path, LENGTH, has_timestamps=False)
    np.testing.assert_equal(read_frame_indices(path), np.arange(LENGTH))


def test_faster_video_is_sampled_at_the_steps(tmp_path):
    path = write_recording(tmp_path, 3 * LENGTH + 7)
    np.testing.assert_equal(read_frame_indices(path), 3 * np.arange(LENGTH))
    np.testing.assert_equal(read_frame_indices(path, 5, 7), [15, 18])


def test_last_frame_repeats_if_video_is_slightly_shorter_than_episode(tmp_path):
    np.testing.assert_equal(read_frame_indices(write_recording(tmp_path, 65), 20), [60, 63, 64, 64])


@pytest.mark.parametrize(
    ("frame_count", "has_timestamps", "message"),
    [(38, True, "ends at 1.233 s of 2.300 s"), (72, False, "no data/timestamp")],
)
def test_video_that_cannot_be_matched_is_named(frame_count, has_timestamps, message, tmp_path):
    path = write_recording(tmp_path, frame_count, has_timestamps)
    with pytest.raises(T2RError, match=f"videos/1/1.mp4 has {frame_count} frames.*{message}"):
        read_frame_indices(path, 0, 1)


def test_missing_video_is_named(tmp_path):
    (write_recording(tmp_path, LENGTH) / "videos/1/1.mp4").unlink()
    with pytest.raises(T2RError, match="videos/1/1.mp4 is missing"):
        read_frame_indices(tmp_path)
