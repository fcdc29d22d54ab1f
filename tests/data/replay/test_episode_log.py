import uuid

import pytest
import tensorflow as tf

from t2r.data import EpisodeLog, open_episodes
from t2r.errors import T2RError
from t2r.io import filesystem
from t2r.specs import ExtendedTensorSpec as Spec

SPECS = {key: Spec((), is_sequence=True) for key in ("state", "reward")}


def test_log_rejects_different_specs(tmp_path):
    EpisodeLog(tmp_path, SPECS)
    with pytest.raises(T2RError, match="different specs for these keys:\n  state$"):
        EpisodeLog(tmp_path, SPECS | {"state": Spec((), tf.int64, is_sequence=True)})


def test_write_rejects_sequences_of_different_lengths(tmp_path):
    with pytest.raises(T2RError, match="differ in length.*extra step"):
        EpisodeLog(tmp_path, SPECS).write([{"state": [0, 0, 0], "reward": [0, 1]}])


def test_log_writes_to_a_url():
    url = f"memory://{uuid.uuid4().hex}"
    EpisodeLog(url, SPECS).write([{"state": [1, 2], "reward": [0, 1]}])
    [episode] = open_episodes(url).episodes()
    assert episode.read("state").tolist() == [1, 2]
    filesystem.remove_path(url)
