import shutil
import sys
import uuid

import fsspec
import numpy as np
import pytest

from t2r.batch.conversion import convert_dataset
from t2r.episodes import FORMATS, Episode, EpisodeFormat, IndexedReader, open_episodes
from t2r.errors import T2RError
from t2r.specs import ExtendedTensorSpec as Spec
from tests.episodes.helpers import EPISODES, SPECS, inspect_dataset, read_steps, update_json
from tests.fixtures.episode_files import WRITERS, concatenate_episodes, write_npz, write_zarr
from tests.fixtures.shared_data import SHARED, needs_shared


def write_zipped_zarr(path, episodes):
    shutil.make_archive(f"{path}.zarr", "zip", write_zarr(path, episodes))
    return path.with_suffix(".zarr.zip")


ALL_WRITERS = WRITERS | {"zarr_zip": write_zipped_zarr}


@pytest.fixture(scope="module", params=ALL_WRITERS)
def dataset_path(request, tmp_path_factory):
    return ALL_WRITERS[request.param](tmp_path_factory.mktemp("format") / "data", EPISODES)


@pytest.fixture
def memory_url(dataset_path):
    """The URL of a copy of the dataset in an in-memory file system."""
    root = f"memory://{uuid.uuid4().hex}"
    filesystem = fsspec.filesystem("memory")
    for file in filter(lambda path: path.is_file(), dataset_path.parent.rglob("*")):
        filesystem.pipe(f"{root}/{file.relative_to(dataset_path.parent)}", file.read_bytes())
    yield f"{root}/{dataset_path.name}"
    filesystem.rm(root, recursive=True)


def assert_contains_episodes(path, has_images):
    specs = {key: spec for key, spec in SPECS.items() if has_images or key != "image"}
    expected = {key: concatenate_episodes(EPISODES)[key] for key in specs}
    np.testing.assert_equal(read_steps(path, specs), expected)


def test_same_specs_read_every_format(dataset_path):
    assert_contains_episodes(dataset_path, has_images=dataset_path.suffix != ".csv")


def test_every_format_is_readable_from_a_url(dataset_path, memory_url):
    assert_contains_episodes(memory_url, has_images=dataset_path.suffix != ".csv")


def test_inspection_counts_episodes_and_steps(dataset_path):
    summary = inspect_dataset(dataset_path)
    assert (summary["episodes"], summary["steps"], summary["unreadable"]) == (5, 21, {})


def test_conversion_preserves_values(dataset_path, tmp_path):
    assert convert_dataset(dataset_path, tmp_path / "output")["steps"] == 21
    assert_contains_episodes(tmp_path / "output", has_images=dataset_path.suffix != ".csv")


def test_row_in_format_table_adds_a_format(tmp_path, monkeypatch):
    class NpyReader(IndexedReader):
        format = "npy"

        def __init__(self, path, files):
            values = np.load(files[0])
            episode = Episode(0, files[0], len(values), lambda key, steps: values[steps])
            super().__init__(path, ["state"], [episode])

    formats = [*FORMATS, EpisodeFormat(NpyReader, file_suffixes=(".npy",))]
    monkeypatch.setattr("t2r.episodes.formats.FORMATS", formats)
    np.save(tmp_path / "episode.npy", [1.0, 2.0])
    assert read_steps(tmp_path, {"state": Spec(())})["state"].tolist() == [1, 2]


def test_directory_with_several_datasets_is_rejected(tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        write_npz(tmp_path / name / "data", EPISODES)
    with pytest.raises(T2RError, match="several datasets.*first, .*second"):
        open_episodes(tmp_path)


def test_missing_library_error_shows_install_command(tmp_path, monkeypatch):
    path = write_zarr(tmp_path / "data", EPISODES)
    monkeypatch.setitem(sys.modules, "zarr", None)
    with pytest.raises(T2RError, match=r"pip install 't2r\[zarr]'"):
        open_episodes(path)


@pytest.mark.parametrize(
    ("format_name", "file", "changes", "message"),
    [
        ("rlds", "dataset_info.json", {"name": "../data"}, "outside"),
        ("rlds", "dataset_info.json", {"name": "other"}, "2 of 2 shards are missing"),
        ("lerobot_v2.1", "meta/info.json", {"data_path": "/tmp/x.parquet"}, "outside"),
        ("lerobot_v2.1", "meta/info.json", {"video_path": "../x.mp4"}, "outside"),
        ("lerobot_v2.1", "meta/info.json", {"codebase_version": "v1.6"}, "reads v2.0"),
        ("zarr_2", "data/state/.zarray", {"filters": [{"id": "pickle"}]}, "pickle"),
        ("zarr_2", "data/state/.zarray", {"shape": [20, 3]}, "episodes end at 21"),
    ],
)
def test_invalid_metadata_is_rejected(format_name, file, changes, message, tmp_path):
    path = WRITERS[format_name](tmp_path / "data", EPISODES)
    update_json(path / file, **changes)
    with pytest.raises(T2RError, match=message):
        read_steps(path, SPECS)


@pytest.mark.parametrize(
    "format_name", ["rlds", "lerobot_v2.1", "lerobot_v3.0", "hdf5", "npz", "records"]
)
def test_truncated_file_error_names_the_dataset(format_name, tmp_path):
    path = WRITERS[format_name](tmp_path / "data", EPISODES)
    files = [file for file in tmp_path.rglob("*") if file.is_file() and "json" not in file.suffix]
    largest_file = max(files, key=lambda file: file.stat().st_size)
    largest_file.write_bytes(largest_file.read_bytes()[:-300])
    with pytest.raises(T2RError, match="data"):
        read_steps(path, SPECS)


@needs_shared
@pytest.mark.parametrize(
    ("name", "episode_count", "step_count", "unreadable_keys"),
    [
        ("pusht", 206, 25_650, []),
        ("rlds_bridge", 25, 250, []),
        ("lerobot_v2", 5, 2096, ["observation.images.egoview"]),
        ("lerobot_v3", 3, 899, ["observation.image"]),
        ("imu", 1, 13_514, []),
    ],
)
def test_real_dataset_has_expected_counts(name, episode_count, step_count, unreadable_keys):
    summary = inspect_dataset(SHARED / "data" / name)
    assert (summary["episodes"], summary["steps"]) == (episode_count, step_count)
    assert list(summary["unreadable"]) == unreadable_keys
