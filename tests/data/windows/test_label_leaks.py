import numpy as np
import pytest

from t2r.data import EpisodeInputGenerator
from t2r.errors import T2RError
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures.models import create_noop_preprocessor


def read_renamed_feature(directory, stored_name, spec):
    np.savez(directory / "episode.npz", action=np.ones((4, 2)))
    generator = EpisodeInputGenerator(directory, rename={"last": stored_name})
    preprocessor = create_noop_preprocessor({"last": spec}, {"action": Spec(2)})
    features, _ = next(iter(generator.create_dataset(preprocessor, "train")))
    return features["last"]


@pytest.mark.parametrize(
    ("stored_name", "spec"), [("action", Spec(2)), ("action[1:]", Spec((2, 1), window=(-1, 0)))]
)
def test_feature_that_reads_the_label_is_rejected(stored_name, spec, tmp_path):
    with pytest.raises(T2RError, match="features/last and labels/action both read 'action'"):
        read_renamed_feature(tmp_path, stored_name, spec)


def test_feature_may_read_the_previous_label(tmp_path):
    assert read_renamed_feature(tmp_path, "action", Spec((1, 2), window=(-1,))).shape == (32, 1, 2)
