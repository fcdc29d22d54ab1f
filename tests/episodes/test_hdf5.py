import h5py
import numpy as np
import pytest

from t2r.batch.conversion import convert_dataset
from t2r.episodes import open_episodes
from t2r.errors import T2RError
from t2r.specs import ExtendedTensorSpec as Spec
from tests.episodes.helpers import EPISODES, read_steps
from tests.fixtures.episode_files import write_hdf5


@pytest.fixture(scope="module")
def masked_path(tmp_path_factory):
    masks = {"train": [0, 2, 4], "valid": [3], "few": [1]}
    return write_hdf5(tmp_path_factory.mktemp("hdf5") / "data", EPISODES, masks)


def read_episode_indices(path, mode="eval", **options):
    return set(read_steps(path, {"state": Spec(3)}, mode, **options)["state"][:, 0])


def test_masks_define_the_splits(masked_path):
    assert read_episode_indices(masked_path, "train") == {0, 2, 4}
    assert read_episode_indices(masked_path, "eval") == {3}


def test_conversion_keeps_all_splits(masked_path, tmp_path):
    assert not convert_dataset(masked_path, tmp_path / "output")["left_out"]
    assert read_episode_indices(tmp_path / "output", "train") == {0, 2, 4}
    assert read_episode_indices(tmp_path / "output", "eval") == {3}


def test_split_argument_selects_any_mask(masked_path):
    assert read_episode_indices(masked_path, split="few") == {1}


def test_unknown_split_error_suggests_a_name(masked_path):
    with pytest.raises(T2RError, match="no split 'val'. Did you mean 'valid'"):
        read_episode_indices(masked_path, split="val")


def test_external_link_is_rejected(tmp_path):
    path, other_path = (write_hdf5(tmp_path / name, EPISODES) for name in ("a", "b"))
    with h5py.File(path, "a") as file:
        file["data/demo_0/extra"] = h5py.ExternalLink(other_path, "data/demo_0/actions")
    with pytest.raises(T2RError, match="refers to another file"):
        open_episodes(path).episodes()


def test_array_with_wrong_row_count_is_rejected(tmp_path):
    path = write_hdf5(tmp_path / "data", EPISODES)
    with h5py.File(path, "a") as file:
        file["data/demo_0/force"] = np.zeros(20)
    with pytest.raises(T2RError, match="20 rows, but the episode has 5 steps"):
        read_steps(path, {"force": Spec(())})


def test_mixing_files_with_and_without_masks_is_rejected(tmp_path):
    write_hdf5(tmp_path / "a", EPISODES)
    write_hdf5(tmp_path / "b", EPISODES, {"train": [0]})
    with pytest.raises(T2RError, match="a.hdf5 has no group 'mask'"):
        open_episodes(tmp_path)
