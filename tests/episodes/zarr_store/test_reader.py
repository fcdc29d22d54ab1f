import json
import shutil
import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
import zarr

from t2r.episodes import open_episodes
from t2r.errors import T2RError
from t2r.specs import ExtendedTensorSpec as Spec
from tests.episodes.helpers import EPISODES, inspect_dataset, read_steps, update_json
from tests.fixtures.episode_files import SIZE, concatenate_episodes, write_zarr
from tests.fixtures.shared_data import SHARED, needs_shared

STEPS = concatenate_episodes(EPISODES)  # The episodes end at the rows 5, 6, 15, 19 and 21.
# The configurations that UMI's own codec classes store.
UMI_CODECS = {
    "jpegxl": {"level": 99, "numthreads": 1}
    | dict.fromkeys(["effort", "distance", "lossless", "decodingspeed", "photometric", "planar"])
    | dict.fromkeys(["usecontainer", "index", "keeporientation"]),
    "jpeg2k": {"level": 50, "verbose": 0}
    | dict.fromkeys(["codecformat", "colorspace", "tile", "reversible", "bitspersample"])
    | dict.fromkeys(["resolutions", "numthreads"]),
}
READ_UNDER_CAPS = """
import json, resource, sys, time
import zarr
from t2r.episodes import open_episodes
from t2r.errors import T2RError

used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 10,) * 2)
errors = []
for path in sys.argv[1:]:
    try:
        open_episodes(path).episodes()[0].read("state", 0, 1)
        errors.append("")
    except T2RError as error:
        errors.append(str(error))
print(json.dumps(errors))
"""


def read_key(path, key, **options):
    episodes = open_episodes(path, **options).episodes()
    return np.concatenate([episode.read(key) for episode in episodes])


def create_archive(directory, *, has_top_level_directory=False):
    roots = (directory.parent, directory.name) if has_top_level_directory else (directory,)
    return shutil.make_archive(f"{directory}.zarr", "zip", *roots)


def write_umi(path, codec):
    """Stores each image as one chunk, which is a complete image file."""
    write_zarr(path, EPISODES)
    for chunk in (path / "data/image").glob("*.0"):
        chunk.unlink()
    compressor = {"id": f"imagecodecs_{codec}"} | UMI_CODECS[codec]
    metadata = {"chunks": [1, SIZE, SIZE, 3], "dtype": "|u1", "fill_value": 0}
    update_json(path / "data/image/.zarray", compressor=compressor, **metadata)
    for row, image in enumerate(STEPS["image"]):
        file = getattr(imagecodecs, f"{codec}_encode")(image)
        (path / f"data/image/{row}.0.0.0").write_bytes(file)
    return path


def test_any_range_of_steps_is_readable(tmp_path, monkeypatch):
    monkeypatch.setattr("t2r.episodes.zarr_store.step_array._MAX_BLOCK_CHUNKS", 1)
    episode = open_episodes(write_zarr(tmp_path / "data", EPISODES)).episodes()[2]
    for start in range(10):
        for stop in range(start, 10):
            expected = EPISODES[2]["state"][start:stop]
            np.testing.assert_equal(episode.read("state", start, stop), expected)


@pytest.mark.parametrize(("version", "chunk"), [(2, "2.0"), (3, "c/2/0")])
@pytest.mark.parametrize("is_zipped", [False, True])
def test_missing_chunk_affects_only_its_episodes(version, chunk, is_zipped, tmp_path):
    path = write_zarr(tmp_path / "data", EPISODES, version)
    (path / "data/action" / chunk).unlink()  # The rows 8 to 11, in the middle of episode 2.
    episodes = open_episodes(create_archive(path) if is_zipped else path).episodes()
    with pytest.raises(T2RError, match=f"data/action/{chunk} is missing.*fill_missing_chunks"):
        episodes[2].read("action", 0, 1)
    for index in (0, 1, 3, 4):
        np.testing.assert_equal(episodes[index].read("action"), EPISODES[index]["action"])


def test_chunk_missing_along_a_later_axis_is_named(tmp_path):
    path = write_zarr(tmp_path / "data", EPISODES)
    zarr.create_array(path / "data/wide", data=np.ones((21, 4)), chunks=(21, 2), zarr_format=2)
    (path / "data/wide/0.1").rename(path / "data/wide/0.2")
    with pytest.raises(T2RError, match="data/wide/0.1 is missing"):
        read_key(path, "wide")


def test_fill_missing_chunks_reads_omitted_chunks(tmp_path):
    data = [{"state": np.float32([[0]] * 9 + [[1]])}]
    path = write_zarr(tmp_path / "data", data, 3, write_empty_chunks=False)
    assert not (path / "data/state/c/0").exists()
    np.testing.assert_equal(read_key(path, "state", fill_missing_chunks=True), data[0]["state"])


def test_shard_index_distinguishes_empty_from_missing_chunks(tmp_path):
    data = [{"state": np.float32([[0]] * 7 + [[1]] * 9)}]
    path = write_zarr(tmp_path / "data", data, 3, write_empty_chunks=False, shards=(8, 1))
    np.testing.assert_equal(read_key(path, "state"), data[0]["state"])
    (path / "data/state/c/1/0").unlink()
    with pytest.raises(T2RError, match="data/state/c/1/0 is missing"):
        read_key(path, "state")


def test_missing_episode_ends_are_never_filled(tmp_path):
    path = write_zarr(tmp_path / "data", EPISODES)
    (path / "meta/episode_ends/0").unlink()
    with pytest.raises(T2RError, match="episode_ends/0 is missing"):
        open_episodes(path, fill_missing_chunks=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"x" * 20, "data/state in the rows 19 to 20"), (b"version https://git-lfs.", "Git LFS")],
)
def test_corrupt_chunk_affects_only_its_episodes(content, message, tmp_path):
    path = write_zarr(tmp_path / "data", EPISODES)
    (path / "data/state/4.0").write_bytes(content)
    episodes = open_episodes(path).episodes()
    np.testing.assert_equal(episodes[2].read("state"), EPISODES[2]["state"])
    with pytest.raises(T2RError, match=message):
        episodes[4].read("state")


@pytest.mark.parametrize("version", [2, 3])
def test_archive_may_have_a_top_level_directory(version, tmp_path):
    path = write_zarr(tmp_path / "data", EPISODES, version)
    archive = create_archive(path, has_top_level_directory=True)
    np.testing.assert_equal(read_key(archive, "state"), STEPS["state"])


@pytest.mark.parametrize("codec", UMI_CODECS)
def test_umi_image_codecs_are_decoded(codec, tmp_path):
    archive = create_archive(write_umi(tmp_path / "data", codec))
    np.testing.assert_equal(read_key(archive, "image"), STEPS["image"])


def test_missing_codec_affects_only_its_key(tmp_path, monkeypatch):
    path = write_umi(tmp_path / "data", "jpegxl")
    monkeypatch.setitem(sys.modules, "imagecodecs.numcodecs", None)
    errors = inspect_dataset(path)["unreadable"]
    assert list(errors) == ["image"]
    assert "imagecodecs_jpegxl" in errors["image"]
    assert "pip install 't2r[imagecodecs]'" in errors["image"]


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_huge_metadata_is_rejected_under_memory_and_cpu_caps(tmp_path):
    state, ends = "data/state/.zarray", "meta/episode_ends/.zarray"
    shard_grid = {"name": "regular", "configuration": {"chunk_shape": [2**40, 3]}}
    cases = [
        (state, {"shape": [10**12, 3]}, "steps, but the limit"),
        (state, {"shape": [21, 10**12]}, "values per step"),
        (state, {"chunks": [10**10, 3]}, "bytes per chunk"),
        (state, {"shape": [21, 10**7], "chunks": [1, 1]}, "chunks per step"),
        (state, {"dtype": "|S2000000000", "fill_value": None}, "bytes per step"),
        (state, {"dtype": "<U500000000", "fill_value": ""}, "bytes per step"),
        (state, {"chunks": [0, 3]}, "chunk"),
        (ends, {"shape": [10**8], "chunks": [1]}, "episodes, but the limit"),
        (ends, {"shape": [5 * 10**6], "chunks": [1]}, "episode_ends/1 is missing"),
        (ends, {"chunks": [10**12]}, "bytes per chunk"),
        ("data/state/zarr.json", {"chunk_grid": shard_grid}, "chunks per shard"),
    ]
    paths = [tmp_path / str(index) for index in range(len(cases))]
    for path, (file, changes, _) in zip(paths, cases, strict=True):
        options = {"version": 3, "shards": (8, 3)} if file.endswith("json") else {}
        write_zarr(path, [{"state": STEPS["state"]}], **options)
        update_json(path / file, **changes)
    output = subprocess.check_output([sys.executable, "-c", READ_UNDER_CAPS, *paths])
    for error, path, (_, _, message) in zip(json.loads(output), paths, cases, strict=True):
        assert message in error
        assert str(path) in error


@needs_shared
def test_real_values_equal_those_of_the_zarr_library():
    directory = SHARED / "data/pusht"
    root = zarr.open_group(next(directory.glob("*.zarr")), mode="r")
    actual = read_steps(directory, {"agent": Spec(2)}, rename={"agent": "state[:2]"})
    np.testing.assert_equal(actual["agent"], root["data/state"][:, :2])
