import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from t2r.episodes import open_episodes
from t2r.errors import T2RError
from tests.episodes.helpers import EPISODES
from tests.episodes.lerobot.helpers import DATA_FILE, add_feature, read_key


@pytest.mark.parametrize("block_rows", [4, 8, 100])
def test_any_range_of_steps_is_readable_across_blocks(v3_path, block_rows, monkeypatch):
    monkeypatch.setattr("t2r.episodes.lerobot.parquet._MAX_BLOCK_ROWS", block_rows)
    episode = open_episodes(v3_path).episodes()[2]
    for start in range(10):
        for stop in range(start, 10):
            actual = episode.read("observation.state", start, stop)
            np.testing.assert_array_equal(actual, EPISODES[2]["state"][start:stop], strict=True)


def test_interleaved_episodes_are_separated(v3_path):
    table = pq.read_table(v3_path / DATA_FILE).sort_by("timestamp")
    pq.write_table(table, v3_path / DATA_FILE)
    episode = open_episodes(v3_path).episodes()[2]
    np.testing.assert_equal(episode.read("action", 1, 7), EPISODES[2]["action"][1:7])


def test_footer_is_parsed_once_and_each_column_decoded_once(v3_path, monkeypatch):
    episodes = open_episodes(v3_path).episodes()
    has_footer = []
    open_file = pq.ParquetFile

    def record_open(source, metadata):
        has_footer.append(metadata is not None)
        return open_file(source, metadata=metadata)

    monkeypatch.setattr(pq, "ParquetFile", record_open)
    for episode in episodes:
        episode.read("action")
    assert has_footer == [False, True, True]  # The footer, episode_index and action.


def test_modifying_a_result_does_not_change_the_cache(v3_path):
    episode = open_episodes(v3_path).episodes()[0]
    episode.read("action")[:] = 7
    np.testing.assert_equal(episode.read("action"), EPISODES[0]["action"])


def test_matrix_and_text_columns_are_converted(v3_path):
    matrices = np.arange(21 * 6.0).reshape(21, 2, 3)
    add_feature(v3_path, "matrix", matrices.tolist(), dtype="float64")
    add_feature(v3_path, "label", pa.array(["ä"] * 21).dictionary_encode(), dtype="string")
    np.testing.assert_equal(read_key(v3_path, "matrix"), matrices)
    assert read_key(v3_path, "label").tolist() == ["ä".encode()] * 21


@pytest.mark.parametrize(("last_cell", "message"), [(None, "null"), ([1.0], "size varies")])
def test_invalid_cell_affects_only_its_episode(v3_path, last_cell, message):
    add_feature(v3_path, "force", [[1.0, 2.0]] * 20 + [last_cell], dtype="float64")
    episodes = open_episodes(v3_path).episodes()
    assert episodes[3].read("force").tolist() == [[1, 2]] * 4
    with pytest.raises(T2RError, match=f"{DATA_FILE}, episode 4: 'force'.*{message}"):
        episodes[4].read("force")


def test_step_size_limit_applies_to_the_footer(v3_path, monkeypatch):
    monkeypatch.setattr("t2r.episodes.limits.MAX_STEP_VALUES", 2)
    with pytest.raises(T2RError, match=f"{DATA_FILE}.*3 values per step"):
        read_key(v3_path, "timestamp")
