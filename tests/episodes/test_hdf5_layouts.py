import io
import subprocess
import sys

import h5py
import numpy as np
import pytest
from PIL import Image

from t2r.episodes import Selection, open_episodes
from t2r.errors import T2RError

CAPPED_READ = """
import resource, sys, time
from t2r.cli.main import main
import t2r.reports.episode_inspection
used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 10,) * 2)
for path in sys.argv[1:]:
    try:
        t2r.reports.episode_inspection.inspect_episodes(t2r.episodes.open_episodes(path))
    except t2r.errors.T2RError as error:
        print(repr(str(error)))
"""


def write_arrays(path, arrays, attributes=None):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file[name] = values
        for name, values in (attributes or {}).items():
            file[name].attrs.update(values)
    return path


def create_demos(seeds):
    return {
        f"data/demo_{index}/actions": np.random.default_rng(seed).random((4, 2))
        for index, seed in enumerate(seeds)
    }


def create_jpeg_rows(color):
    stream = io.BytesIO()
    Image.new("RGB", (16, 8), color).save(stream, "JPEG", quality=100)
    return np.tile(np.frombuffer(stream.getvalue().ljust(2000, b"\0"), np.uint8), (4, 1))


def list_names(path, **options):
    episodes = open_episodes(path, **options).episodes()
    return [episode.location.rpartition("/")[2] for episode in episodes]


def test_aloha_jpeg_has_the_channel_order_of_the_recorder(tmp_path):
    arrays = {"action": np.ones((4, 2)), "compress_len": np.ones((1, 4))}
    arrays["observations/images/top"] = create_jpeg_rows((0, 0, 250))  # OpenCV's channel 0.
    reader = open_episodes(write_arrays(tmp_path / "a.hdf5", arrays, {"/": {"compress": True}}))
    assert reader.keys == ["action", "observations/images/top"]
    pixels = reader.episodes()[0].read("observations/images/top")
    np.testing.assert_allclose(pixels, np.broadcast_to([250, 0, 0], (4, 8, 16, 3)), atol=3)


def test_padded_jpeg_rows_are_images(tmp_path):
    arrays = create_demos([0]) | {"data/demo_0/obs/camera": create_jpeg_rows("red")}
    reader = open_episodes(write_arrays(tmp_path / "a.hdf5", arrays))
    assert str(Selection(reader).create_column("camera")) == "uint8 (8, 16, 3) JPEG"


def test_d4rl_transitions_end_at_terminals_and_timeouts(tmp_path):
    arrays = {"actions": np.arange(5), "terminals": [0, 1, 0, 0, 0], "timeouts": [0, 0, 1, 0, 0]}
    reader = open_episodes(write_arrays(tmp_path / "a.hdf5", arrays | {"metadata/seed": 1}))
    assert [e.read("actions").tolist() for e in reader.episodes()] == [[0, 1], [2], [3, 4]]


def test_minari_episode_has_a_final_observation(tmp_path):
    (tmp_path / "data").mkdir()
    arrays = {"episode_0/actions": [5, 6], "episode_0/observations": [1, 2, 3]}
    write_arrays(tmp_path / "data/main_data.hdf5", arrays)
    [episode] = open_episodes(tmp_path).episodes()
    assert (episode.length, list(episode.final_keys)) == (2, ["observations"])


def test_isaac_lab_action_is_the_top_level_key(tmp_path):
    arrays = {"actions": [1.0, 2.0], "obs/actions": [0.0, 1.0], "initial_state/pose": [[7.0, 8.0]]}
    arrays = {f"data/demo_0/{key}": values for key, values in arrays.items()}
    selection = Selection(open_episodes(write_arrays(tmp_path / "a.hdf5", arrays)))
    episode = selection.first_episode
    assert selection.create_column("action").read(episode, 0, 2).tolist() == [1, 2]
    assert episode.read("initial_state/pose").tolist() == [[7, 8], [7, 8]]


def test_failed_demonstrations_are_omitted(tmp_path):
    write_arrays(tmp_path / "a.hdf5", create_demos([0, 1]), {"data/demo_0": {"success": False}})
    write_arrays(tmp_path / "a_failed.hdf5", create_demos([2]))
    assert list_names(tmp_path) == ["a.hdf5, demo_1"]
    assert len(list_names(tmp_path, include_failed=True)) == 3


def test_files_with_the_same_demonstrations_are_rejected(tmp_path):
    write_arrays(tmp_path / "image.hdf5", create_demos([0, 1]))
    write_arrays(tmp_path / "low_dim.hdf5", create_demos([0, 1]))
    with pytest.raises(T2RError, match="image.hdf5, demo_0.*low_dim.hdf5, demo_0.*same actions"):
        open_episodes(tmp_path)


def test_mask_may_list_a_deleted_demonstration(tmp_path):
    arrays = create_demos([0, 1]) | {"mask/train": np.array([b"demo_1", b"demo_9"])}
    reader = open_episodes(write_arrays(tmp_path / "a.hdf5", arrays))
    assert [episode.index for episode in reader.episodes("train")] == [1]


def test_git_lfs_pointer_is_named(tmp_path):
    (tmp_path / "a.hdf5").write_text("version https://git-lfs.github.com/spec/v1\nsize 1\n")
    with pytest.raises(T2RError, match="a.hdf5 is a Git LFS pointer"):
        open_episodes(tmp_path)


def test_unwritten_chunks_are_read_only_on_request(tmp_path):
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file.create_dataset("action", (4,), "f4", chunks=(2,))[:2] = 1
    with pytest.raises(T2RError, match="fill_missing_chunks"):
        open_episodes(tmp_path).episodes()[0].read("action")
    [episode] = open_episodes(tmp_path, fill_missing_chunks=True).episodes()
    assert episode.read("action").tolist() == [1, 1, 0, 0]


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_huge_declared_shapes_are_rejected_within_resource_limits(tmp_path):
    shapes = {"steps, but": (10**12, 2), "values per step": (4, 10**10), "not store": (10**7, 999)}
    paths = [tmp_path / f"{index}.hdf5" for index in range(len(shapes))]
    for path, shape in zip(paths, shapes.values(), strict=True):
        with h5py.File(path, "w") as file:
            file.create_dataset("data/demo_0/actions", shape, "f4", chunks=(2, 2))
    lines = subprocess.check_output([sys.executable, "-c", CAPPED_READ, *paths], text=True)
    for expected_text, line in zip(shapes, lines.splitlines(), strict=True):
        assert expected_text in line
