import numpy as np
import pytest

from t2r.episodes import open_episodes
from t2r.reports.episode_inspection import inspect_episodes


@pytest.fixture
def reader(tmp_path):
    np.savez(tmp_path / "data.npz", force=[1, np.nan, -2, 9], episode_ends=[3, 4])
    return open_episodes(tmp_path)


def test_range_excludes_non_finite_values(reader):
    summary = inspect_episodes(reader).to_json()["features"]["force"]
    assert (summary["range"], summary["not_finite"]) == ([-2, 9], 1)


def test_max_episodes_limits_the_inspection(reader):
    assert inspect_episodes(reader, max_episodes=1).episode_lengths == [3]
