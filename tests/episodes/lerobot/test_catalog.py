import numpy as np
import pyarrow.parquet as pq
import pytest

from t2r.episodes import open_episodes
from t2r.errors import T2RError
from tests.episodes.helpers import EPISODES, update_json
from tests.episodes.lerobot.helpers import (
    CAMERA,
    DATA_FILE,
    METADATA_FILE,
    VIDEO_FILE,
    read_key,
    update_columns,
)
from tests.fixtures.episode_files import concatenate_episodes

STATES = concatenate_episodes(EPISODES)["state"]


def split_data_file(path, row):
    table = pq.read_table(path / DATA_FILE)
    pq.write_table(table[:row], path / DATA_FILE)
    pq.write_table(table[row:], second_file := path / "data/chunk-000/file-001.parquet")
    return second_file


def test_v2_template_may_use_chunk_index(v2_path):
    template = "data/chunk-{chunk_index:03d}/episode_{episode_index:06d}.parquet"
    update_json(v2_path / "meta/info.json", data_path=template)
    np.testing.assert_equal(read_key(v2_path, "observation.state"), STATES)


def test_unknown_template_field_is_named(v2_path):
    update_json(v2_path / "meta/info.json", data_path="data/{shard}.parquet")
    with pytest.raises(T2RError, match="info.json has the unknown field 'shard'"):
        read_key(v2_path, "action")


@pytest.mark.parametrize("row", [6, 10], ids=["between_episodes", "within_an_episode"])
@pytest.mark.parametrize("file_indices", [[0, 0, 0, 0, 0], [1, 0, 7, 1, 0]])
def test_stale_file_indices_are_resolved(v3_path, row, file_indices):
    split_data_file(v3_path, row)
    update_columns(v3_path / METADATA_FILE, {"data/file_index": file_indices})
    np.testing.assert_equal(read_key(v3_path, "observation.state"), STATES)


def test_episode_with_missing_rows_names_the_file(v3_path):
    split_data_file(v3_path, 20).unlink()
    with pytest.raises(T2RError, match=f"{DATA_FILE} has 1 steps .* its length is 2"):
        read_key(v3_path, "action")


def test_hidden_files_are_ignored(v3_path):
    split_data_file(v3_path, 6)
    for file in list(v3_path.rglob("*.*")):
        file.with_name(f"._{file.name}").write_bytes(b"\0\5\26\7")
    np.testing.assert_equal(read_key(v3_path, "observation.state"), STATES)


def test_interrupted_metadata_file_is_an_entry_that_can_be_excluded(v3_path):
    name = "meta/episodes/chunk-000/file-001.parquet"
    (v3_path / name).write_bytes((v3_path / METADATA_FILE).read_bytes()[:-50])
    reader = open_episodes(v3_path)
    with pytest.raises(T2RError, match=f"(?s){name}.*interrupted.*'{name}'.*exclude_episodes"):
        reader.episodes()
    episodes = [episode for episode in reader._episodes(None, None) if not episode.error]
    np.testing.assert_equal(np.concatenate([x.read("observation.state") for x in episodes]), STATES)


def test_interrupted_data_file_affects_only_its_episodes(v3_path):
    second_file = split_data_file(v3_path, 15)
    second_file.write_bytes(second_file.read_bytes()[:-50])
    update_columns(v3_path / METADATA_FILE, {"data/file_index": [0, 0, 0, 1, 1]})
    episodes = open_episodes(v3_path).episodes()
    np.testing.assert_equal(episodes[2].read("action"), EPISODES[2]["action"])
    with pytest.raises(T2RError, match="data/chunk-000/file-001.parquet.*interrupted"):
        episodes[3].read("action")


def test_repeated_episode_is_listed_once(v2_path):
    file = v2_path / "meta/episodes.jsonl"
    file.write_text('{"episode_index": 1, "length": 7}\n' + file.read_text())
    np.testing.assert_equal(read_key(v2_path, "observation.state"), STATES)


def test_invalid_metadata_line_is_named(v2_path):
    file = v2_path / "meta/episodes.jsonl"
    file.write_text(file.read_text() + '{"episode_index": 5, "len')
    with pytest.raises(T2RError, match="episodes.jsonl, line 6"):
        open_episodes(v2_path)


def test_huge_length_is_rejected(v3_path):
    update_columns(v3_path / METADATA_FILE, {"length": [5, 1, 9, 4, 10**12]})
    with pytest.raises(T2RError, match="episode 4.*limit"):
        open_episodes(v3_path)


@pytest.mark.parametrize(
    ("file", "key"),
    [
        ("meta/info.json", "action"),
        ("meta/tasks.parquet", "task"),
        (METADATA_FILE, "action"),
        (DATA_FILE, "action"),
        (VIDEO_FILE, CAMERA),
    ],
)
def test_git_lfs_pointer_is_named(v3_path, file, key):
    (v3_path / file).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9")
    with pytest.raises(T2RError, match=f"{file} is a Git LFS pointer"):
        read_key(v3_path, key)
