import pytest

from t2r.episodes import Selection, open_episodes
from tests.episodes.helpers import EPISODES
from tests.fixtures.episode_files import WRITERS


@pytest.mark.parametrize(
    ("format_name", "expected_lengths"),
    [("npz", [[5], [1, 9], [4, 2]]), ("rlds", [[5, 1], [9, 4, 2]])],
)
def test_partitions_contain_each_episode_once(format_name, expected_lengths, tmp_path):
    selection = Selection(open_episodes(WRITERS[format_name](tmp_path / "data", EPISODES)))
    unit_ranges = selection.list_partitions(min_bytes=1, min_steps=5)
    partitions = map(selection.restrict_to_partition, unit_ranges)
    lengths = [[episode.length for episode in partition.episodes()] for partition in partitions]
    assert lengths == expected_lengths
