import pytest

from t2r.episodes.paths import get_relative_name


@pytest.mark.parametrize(
    ("dataset_path", "location", "expected_name"),
    [
        ("data", "data/run1.npz", "run1.npz"),
        ("data/*.npz", "data/run1.npz", "run1.npz"),
        ("data.h5", "data.h5, demo_3", "demo_3"),
        ("memory://data", "memory://data/train/a, episode 2", "train/a, episode 2"),
    ],
)
def test_relative_name_omits_the_dataset_path(dataset_path, location, expected_name):
    assert get_relative_name(dataset_path, location) == expected_name
