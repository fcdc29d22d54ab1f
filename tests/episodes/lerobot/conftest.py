import pytest

from tests.episodes.helpers import EPISODES
from tests.fixtures.episode_files import write_lerobot_v2, write_lerobot_v3


@pytest.fixture
def v2_path(tmp_path):
    return write_lerobot_v2(tmp_path / "v2", EPISODES)


@pytest.fixture
def v3_path(tmp_path):
    """A dataset whose episodes end at the rows 5, 6, 15, 19 and 21 of its shared files."""
    return write_lerobot_v3(tmp_path / "v3", EPISODES)
