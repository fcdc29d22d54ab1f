import hypothesis
import numpy as np
import pytest
from hypothesis import strategies

from t2r.episodes import open_episodes
from t2r.episodes.boundaries import find_boundaries
from t2r.episodes.table import Table
from t2r.errors import T2RError


class ArrayTable(Table):
    location = "table"

    def __init__(self, arrays):
        self.arrays = {key: np.asarray(values) for key, values in arrays.items()}
        self.shapes = {key: array.shape for key, array in self.arrays.items()}

    def read_array(self, key, index):
        return self.arrays[key][index]


def find_lengths(arrays, row_count, rule=None):
    return np.diff(find_boundaries(ArrayTable(arrays), row_count, rule).ends, prepend=0).tolist()


def create_markers(lengths):
    steps = np.concatenate([np.arange(length) for length in lengths])
    ids = np.arange(len(lengths)).repeat(lengths)
    is_last = steps == np.repeat(lengths, lengths) - 1
    ends = np.cumsum(lengths)
    return [
        *({name: ids} for name in ("ep", "Trial #", "episodeId", "rollout_num", "Demo Name")),
        *({name: steps == 0} for name in ("episode_starts", "isFirst", "new_episode", "reset")),
        *({name: is_last} for name in ("is_terminal", "Done", "episode_end", "truncations")),
        {"meta/episode_ends": ends},
        {"episode_starts": ends - lengths},
        {"traj_lengths": lengths},
        {"step": steps},
        {"Time (s)": steps / 10},
    ]


@hypothesis.settings(derandomize=True, max_examples=25, deadline=None)
@hypothesis.given(strategies.lists(strategies.integers(2, 6), min_size=1, max_size=5))
def test_every_marker_gives_the_original_lengths(lengths):
    for marker in create_markers(lengths):
        assert find_lengths(marker, sum(lengths)) == lengths, marker


@pytest.mark.parametrize(
    ("arrays", "expected_lengths"),
    [
        ({"session": [0, 0, 0, 1, 1, 1], "trial": [0, 0, 1, 1, 1, 1]}, [2, 1, 3]),
        ({"eps": np.linspace(1, 0, 6), "done": [0, 0, 1, np.nan, 0, 1]}, [3, 3]),
        ({"trial": [1] * 6, "done": [0, 0, 1, 0, 1, 1]}, [3, 3]),
        ({"episode": [1] * 6, "frame": [0, 1, 2, 3, 0, 1]}, [6]),
        ({"done": [0, 1, 0, 0, 0, 0], "t": [0, 1, 0, 1, 0, 1]}, [2, 2, 2]),
        ({"start": [0, 0, 1, 1, 0, 0], "timeout": [5.0] * 6, "run": [0, 1, 1, 1, 0, 0]}, [6]),
        ({"obs": np.c_[[0, 1, 2, 7, 8, 9]], "next_obs": np.c_[[1, 2, 3, 8, 9, 10]]}, [3, 3]),
    ],
)
def test_markers_are_combined(arrays, expected_lengths):
    assert find_lengths(arrays, 6) == expected_lengths


@pytest.mark.parametrize(
    ("rule", "expected_lengths"),
    [("file", [6]), (2, [2, 2, 2]), ("id:x", [2, 4]), ("last:y", [3, 3]), ("time:t", [3, 3])],
)
def test_explicit_rule_overrides_detection(rule, expected_lengths):
    arrays = {"x": [4, 4, 9, 9, 9, 9], "y": [0, 0, 1, 0, 0, 0], "t": [5, 6, 7, 1, 1, 2]}
    assert find_lengths(arrays, 6, rule) == expected_lengths


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"time": [0, 1, 3, 2, 4, 5]}, "'time' decreases at row 3"),
        ({"time": [0, 1, 2, 2, 4, 5]}, "'time' repeats at row 3"),
        ({"time": [0, 1, 2, 900, 901, 902]}, "'time' jumps .* at row 3"),
        ({"episode": [0, 1, 0, 1, 0, 1]}, "not contiguous at row 2"),
        ({"episode_returns": [1.0, 2.0]}, "suggests 2 episodes"),
    ],
)
def test_ambiguous_table_is_rejected(arrays, message):
    with pytest.raises(ValueError, match=message):
        find_lengths(arrays, 6)


def test_imitation_archive_keeps_final_observations(tmp_path):
    arrays = {"obs": [0, 1, 2, 10, 11, 12, 13], "acts": [0, 1, 10, 11, 12], "indices": [2]}
    np.savez(tmp_path / "demos", **arrays, terminal=[True, False])
    _, episode = open_episodes(tmp_path).episodes()
    assert episode.read("obs").tolist() == episode.read("actions").tolist() == [10, 11, 12]
    assert episode.read_final("obs").tolist() == [13]


def test_mask_gives_the_lengths_along_an_episode_axis(tmp_path):
    actions = np.arange(12).reshape(2, 3, 2)
    np.savez(tmp_path / "demos", actions=actions, mask=[[1, 1, 0], [1, 1, 1]])
    values = [episode.read("actions").tolist() for episode in open_episodes(tmp_path).episodes()]
    assert values == [actions[0, :2].tolist(), actions[1].tolist()]


def test_episode_axis_without_a_mask_needs_a_rule(tmp_path):
    np.savez(tmp_path / "demos", actions=np.ones((4, 20, 2)), observations=np.ones((4, 20, 5)))
    with pytest.raises(T2RError, match="boundaries='axis'"):
        open_episodes(tmp_path)
    assert [e.length for e in open_episodes(tmp_path, boundaries="axis").episodes()] == [20] * 4
