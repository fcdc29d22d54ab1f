import numpy as np
import pytest

from t2r.episodes import Selection, open_episodes
from t2r.errors import T2RError


def read_column(directory, arrays, name):
    np.savez(directory / "episode.npz", **arrays)
    selection = Selection(open_episodes(directory))
    return selection.create_column(name).read(selection.first_episode, 0, 2).tolist()


@pytest.mark.parametrize(
    ("arrays", "name"),
    [
        ({"observation.state_0": [1, 3], "observation.state_1": [2, 4]}, "state"),
        ({"observation.state": [[1, 2], [3, 4]]}, "state"),
        ({"actions": [[1, 2], [3, 4]]}, "action"),
        ({"state": [[0, 1, 2], [0, 3, 4]]}, "state[1:]"),
    ],
)
def test_name_resolves_to_stored_keys(arrays, name, tmp_path):
    assert read_column(tmp_path, arrays, name) == [[1, 2], [3, 4]]


def test_ambiguous_name_error_lists_both_keys(tmp_path):
    with pytest.raises(T2RError, match="'obs/state', 'observation.state'"):
        read_column(tmp_path, {"obs/state": [1, 2], "observation.state": [1, 2]}, "state")
