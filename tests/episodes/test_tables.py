import numpy as np
import pytest

from t2r.episodes import open_episodes
from t2r.errors import T2RError
from tests.episodes.helpers import SPECS, read_steps


@pytest.mark.parametrize(
    ("columns", "expected_lengths"),
    [
        ({"terminals": [0, 1, 0, 0, 0], "timeouts": [0, 0, 0, 1, 0]}, [2, 2, 1]),
        ({"next.done": [0, 1, 1, 0, 1]}, [2, 1, 2]),
        ({"Traj ID": [7, 7, 3, 3, 3]}, [2, 3]),
        ({"low": [0, 0], "high": [1, 1], "dt": [1] * 4}, [5]),
        ({"is_first": [1, 0, 0, 1, 1]}, [3, 1, 1]),
        ({"episode_index": [7, 7, 3, 3, 3], "done": [1] * 5}, [2, 3]),
        ({"observations": [0] * 6, "task": "lift"}, [5]),
    ],
)
def test_columns_determine_episode_boundaries(columns, expected_lengths, tmp_path):
    np.savez(tmp_path / "log", actions=np.arange(5), **columns)
    episodes = open_episodes(tmp_path / "log.npz").episodes()
    assert [episode.length for episode in episodes] == expected_lengths


def test_pickled_array_is_rejected(tmp_path):
    np.savez(tmp_path / "log", state=np.array([{}, {}]))
    with pytest.raises(T2RError, match="'state' cannot be read.*pickle"):
        read_steps(tmp_path / "log.npz", SPECS)
